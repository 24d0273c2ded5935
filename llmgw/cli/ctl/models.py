"""What is served."""

from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.config import (
    read_file_or_stdin,
)
from llmgw.cli.output import show_json, show_table
from llmgw.cli.session import Session, command

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]


def _row(model: dict[str, Any]) -> list[object]:
    serving = None if model["endpoints"] else f"{model['serving']}/{model['replicas']}"
    serving = "{} ({}-{})".format(serving, *model["range"]) if model["range"] else serving
    aliases = f"; also called {', '.join(model['aliases'])}" if model["aliases"] else ""
    source = model["source"] or " ".join(model["endpoints"])
    return [model["name"], model["state"], serving, model["version"], source, model["detail"] + aliases]


@command()
def models(session: Session) -> None:
    """List the models."""
    found = session.client.get("/models")
    if session.as_json:
        show_json(found)
        return
    show_table(
        ["MODEL", "STATE", "SERVING", "VERSION", "SOURCE", "DETAIL"],
        map(_row, found),
        empty="No models; add some with `llmgw ctl apply -f models.yaml`.",
    )


@command(dry_run=True, follows=True)
def apply(
    session: Session,
    file: Annotated[
        Path,
        typer.Option("-f", "--file", metavar="FILE", readable=False, help="models.yaml, or - for stdin."),
    ],
    stage: Annotated[
        bool, typer.Option("--stage", help="Also copy the weights to every node that could run it.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes",
            "-y",
            help="Stop a model's only replica, or go below keep_serving, if its new version needs the room.",
        ),
    ] = False,
) -> None:
    """Create or update the models in a file. Models that it does not name stay."""
    from llmgw.proto.actions.models import APPLY
    from llmgw.proto.models import ModelsFile

    session.run(APPLY, models=read_file_or_stdin(file, ModelsFile).models, stage=stage, may_interrupt=yes)
