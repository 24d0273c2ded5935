"""The cluster as one file: `get` and `apply`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmgw.cli.asking import confirm
from llmgw.cli.config import read_source
from llmgw.cli.output import one_line, say
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput
from llmgw.util.readable import count
from llmgw.util.text import decode

if TYPE_CHECKING:
    from llmgw.proto.desired import ClusterFile

FIRST_LINE = "# Printed by `llmgw ctl get`."
LAST_LINE = "# End of the cluster file."
_ABOUT = """\
# `llmgw ctl apply -f` takes it back. (unchanged) stands for a secret, which then stays as it is stored.
# It is no backup: it lacks nodes, holds, secrets, passwords, keys, tokens and usage.
"""


def as_text(sections: dict[str, Any]) -> str:
    from llmgw.config.yamlfile import dump

    return f"{FIRST_LINE}\n{_ABOUT}{dump(sections)}{LAST_LINE}\n"


def _show(sections: dict[str, Any]) -> None:
    from llmgw.config.yamltree import MAX_BYTES

    content = as_text(sections).encode()
    typer.echo(content, nl=False)
    if len(content) > MAX_BYTES:
        say(
            f"warning: `apply` takes at most {MAX_BYTES // 2**20} MiB at a time; split this into several files"
        )


@command()
def get(session: Session) -> None:
    """Print all that operators have asked for, with no secret, as YAML that `apply` takes."""
    session.show(session.client.get("/desired-state"), _show)


def _read(path: Path, *, prune: bool) -> "ClusterFile":
    from llmgw.config.yamlfile import parse
    from llmgw.proto.desired import ClusterFile
    from llmgw.proto.models import ModelsFile

    content, name = read_source(path)
    text = decode(content)
    if FIRST_LINE in text and LAST_LINE not in text:
        raise BadInput(
            f"{name} is cut short: it lacks the last line that `get` prints, `{LAST_LINE}` "
            "If it is whole, put that line back"
        )
    file = parse(content, ClusterFile, name=name)
    if file.sections:
        return file
    if prune or "models" not in text:
        raise BadInput(f"{name} is empty; write a section such as `models`, or start from `llmgw ctl get`")
    return ClusterFile(models=parse(content, ModelsFile, name=name).models)


def _confirmed(session: Session, request: dict[str, object]) -> list[str]:
    from llmgw.proto.actions.desired import APPLY_FILE
    from llmgw.proto.desired import Edit

    tried = session.client.perform(APPLY_FILE, APPLY_FILE.parse(request), dry=True)
    removed = [each.what for each in tried.result if isinstance(each, Edit) and each.action == "deleted"]
    if removed:
        say("\n".join(["The file lacks these:", *(f"- {one_line(what)}" for what in removed)]))
        confirm(f"Remove {count(len(removed), 'item')}?")
    return removed


@command(dry_run=True, follows=True)
def apply(
    session: Session,
    file: Annotated[
        Path,
        typer.Option(
            "-f",
            "--file",
            metavar="FILE",
            readable=False,
            help="models.yaml or what `get` prints, or - for stdin.",
        ),
    ],
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what the file's sections lack, after asking.")
    ] = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Leave out what cannot be applied yet, and apply the rest.")
    ] = False,
    refresh: Annotated[
        bool,
        typer.Option(
            "--refresh",
            help="Read each model's source again, and retry failed models. A file of only models always does.",
        ),
    ] = False,
    stage: Annotated[
        bool, typer.Option("--stage", help="Also copy the weights to every node that could run it.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help="Prune without asking. Also stop a model's only replica, or go below keep_serving, if its new "
            "version needs the room.",
        ),
    ] = False,
) -> None:
    """Make the cluster as a file says, all or nothing. What the file does not name stays, unless you prune."""
    from llmgw.proto.actions.desired import APPLY_FILE
    from llmgw.proto.actions.models import APPLY

    wanted = _read(file, prune=prune)
    request: dict[str, object] = {name: getattr(wanted, name) for name in wanted.sections}
    request |= {"stage": stage, "may_interrupt": yes}
    only_models = wanted.sections == ["models"]
    if only_models and not (prune or partial):
        session.run(APPLY, **request)
        return
    request |= {"prune": prune, "partial": partial, "refresh": refresh or only_models}
    if prune and not (yes or session.dry_run):
        request["confirmed"] = _confirmed(session, request)
    session.run(APPLY_FILE, **request)
