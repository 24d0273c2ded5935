"""What every command that talks to the server shares: its options, its client, and how it runs an action."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from llmgw.cli import completion
from llmgw.cli.client import Admin, connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.follow import wait_for
from llmgw.cli.output import one_line, say, show, show_json, show_table
from llmgw.cli.placement_text import announce, show_moves
from llmgw.util.errors import NeedsConsent, Refused

if TYPE_CHECKING:
    from pydantic import BaseModel

    from llmgw.proto.actions.action import Action, Answer

R = TypeVar("R", bound="BaseModel")
T = TypeVar("T")
Command = Callable[..., None]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print what it would do, and change nothing.")]


@dataclass
class Session:
    """One run of a command, with the options that it has in common with others."""

    as_json: bool
    config: Path | None
    admin: str | None
    token_file: Path | None
    dry_run: bool = False
    plain: bool = False
    no_wait: bool = False

    @cached_property
    def client(self) -> Admin:
        return connect(self.config, self.admin, self.token_file)

    def show(self, found: Any, as_text: Callable[[Any], None]) -> None:
        (show_json if self.as_json else as_text)(found)

    def show_table(
        self,
        found: list[dict[str, Any]],
        headers: Sequence[str],
        row: Callable[[dict[str, Any]], Sequence[object]],
        *,
        empty: str,
    ) -> None:
        """Prints a listing: as it is with `--json`, and otherwise with a `row` for each entry."""
        if self.as_json:
            show_json(found)
        else:
            show_table(headers, map(row, found), empty=empty)

    def run(self, action: "Action[Any, T]", **typed: object) -> "Answer[T]":
        """Sends what was typed, prints the answer, and follows the operations that it has started."""
        answer = self.send(action, action.parse(typed, as_flags=True))
        self.report(action, answer)
        if answer.operations and answer.moves:
            announce([move.model_dump() for move in answer.moves])
        if answer.refusals and answer.operations and not self.no_wait:
            say("\n".join(map(one_line, answer.refusals)))
        wait_for(self.client, answer.operations, plain=self.plain, no_wait=self.no_wait)
        if answer.refusals:
            raise Refused("\n".join(map(one_line, answer.refusals)))
        return answer

    def send(self, action: "Action[R, T]", request: R) -> "Answer[T]":
        """On a terminal, it asks before it interrupts a model's service."""
        try:
            return self.client.perform(action, request, dry=self.dry_run)
        except NeedsConsent as error:
            if not (sys.stdin.isatty() and sys.stderr.isatty()):
                raise Refused(f"{error}; run it again with --yes to accept that") from None
            say(f"{error}.")
            if not typer.confirm("Stop it and go on?", err=True):
                raise Refused("nothing was changed") from None
        return self.client.perform(
            action, request.model_copy(update={"may_interrupt": True}), dry=self.dry_run
        )

    def report(self, action: "Action[Any, T]", answer: "Answer[T]") -> None:
        """Warnings go to stderr, except in a dry run, whose result they are."""
        if self.as_json:
            show_json(self.json_of(action, answer))
        elif answer.secret:
            show(answer.secret)
            say(answer.summary)
        else:
            show("\n".join([answer.summary, *answer.details]))
        is_preview = self.dry_run and not self.as_json
        for warning in answer.warnings:
            (show if is_preview else say)(one_line(warning))
        if is_preview and answer.changes and answer.moves is not None:
            show_moves(move.model_dump() for move in answer.moves)

    def json_of(self, action: "Action[Any, T]", answer: "Answer[T]") -> Any:
        """What the admin API gives a program that asks the same."""
        content = answer.model_dump(mode="json")
        if action.per_node and len(content["result"]) == 1:
            (content["result"],) = content["result"]
        return content if self.dry_run and "dry_run" not in action.request.model_fields else content["result"]


def option(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def with_session(
    function: Command, own: list[inspect.Parameter], *, dry_run: bool = False, follows: bool = False
) -> Command:
    """A Typer command with the parameters `own` and the shared ones. `function` gets the latter as a `Session`."""
    shared = [option("dry_run", DryRunOption, False)] if dry_run else []
    shared.append(option("as_json", JsonOption, False))
    if follows:
        shared += [option("plain", PlainOption, False), option("no_wait", NoWaitOption, False)]
    shared += [
        option("config", ConfigOption, None),
        option("admin", AdminOption, None),
        option("token_file", TokenFileOption, None),
    ]

    def run(**given: Any) -> None:
        function(Session(**{each.name: given.pop(each.name) for each in shared}), **given)

    for each in own:
        completion.attach(each.annotation)
    run.__name__, run.__doc__ = function.__name__, function.__doc__
    run.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in own + shared}
    return run


def command(*, dry_run: bool = False, follows: bool = False) -> Callable[[Command], Command]:
    """For a function whose first parameter is a `Session`. The others are its arguments and options."""

    def decorate(function: Command) -> Command:
        _, *own = inspect.signature(function).parameters.values()
        return with_session(function, own, dry_run=dry_run, follows=follows)

    return decorate
