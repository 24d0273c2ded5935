"""The commands that are made from the declarations of actions."""

import inspect
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from llmgw.cli.config import pass_down
from llmgw.cli.session import Command, Session, option, with_session
from llmgw.util.errors import Refused

if TYPE_CHECKING:
    from llmgw.proto.actions.action import Action, Answer
    from llmgw.proto.actions.inputs import Input


def group(*path: str) -> type[TyperGroup]:
    """The class of the group at `path` under `llmgw ctl`."""

    class Group(TyperGroup):
        """Adds its declared commands only when one is asked for: loading them would slow every listing down."""

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name not in self.commands:
                self.list_commands(ctx)
            return self.commands.get(cmd_name)

        def list_commands(self, ctx: Any) -> list[str]:
            from llmgw.proto.actions.catalog import ACTIONS

            for action in ACTIONS:
                *place, name = action.command.split() or [""]
                if name and tuple(place) == path and name not in self.commands:
                    app = typer.Typer(add_completion=False, rich_markup_mode=None)
                    app.command(name)(command_of(action))
                    self.add_command(typer.main.get_command(app))
            return sorted(self.commands)

    return Group


def group_app(*path: str, help: str) -> typer.Typer:
    """A group that has the declared commands at `path`, and takes the connection's options before them."""
    return typer.Typer(cls=group(*path), help=help, no_args_is_help=True, callback=pass_down)


def command_of(action: "Action[Any, Any]") -> Command:
    def run(session: Session, **typed: object) -> None:
        answer = session.run(action, **{name: value for name, value in typed.items() if value is not False})
        if action.name in _REVERSED and answer.operations and not session.no_wait:
            _refuse_if_reversed(session, answer, *_REVERSED[action.name])

    run.__doc__ = f"{action.summary} {action.about}".strip()
    own = [_parameter(each) for each in action.fields]
    return with_session(run, own, dry_run=action.has_dry_run, follows=action.follows)


def _parameter(field: "Input") -> inspect.Parameter:
    several: Any = list[str]
    kinds = {"check": bool, "number": int, "nodes": several, "list": several, "pairs": several}
    kind: Any = Literal[tuple(field.options)] if field.kind == "select" else kinds.get(field.kind, str)
    words = f"{field.label}." if field.kind == "check" else field.hint
    if field.example and not words:
        words = f"Such as {field.example}."
    if field.argument:
        info = typer.Argument(metavar=field.metavar, help=words)
    else:
        short = ["-y"] if field.flag == "--yes" else []
        info = typer.Option(field.flag, *short, metavar=field.metavar or None, help=words)
    if field.required:
        return option(field.name, Annotated[kind, info])
    if field.kind == "check":
        return option(field.name, Annotated[bool, info], False)
    return option(field.name, Annotated[kind | None, info], None)


_REVERSED = {
    "lend": (("llmgw", "reclaiming"), "reclaimed before the lend had ended"),
    "reclaim": (("lent", "lending"), "lent again before the reclaim had ended"),
}


def _refuse_if_reversed(
    session: Session, answer: "Answer[Any]", unwanted: tuple[str, str], words: str
) -> None:
    """A handover that was reversed also comes to rest, which a script must not take for success."""
    phases = {each["node"]: each["phase"] for each in session.client.get("/slurm")["nodes"]}
    nodes = [id.partition("/")[2] for id in answer.operations]
    if others := [node for node in nodes if phases.get(node, "llmgw") in unwanted]:
        raise Refused(f"{', '.join(others)}: {words}; `llmgw ctl events` shows by whom")
