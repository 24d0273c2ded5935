"""What is served."""

from typing import Annotated, Any

import typer

from llmgw.cli.placement_text import serving
from llmgw.cli.session import Session, command

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]


def _row(model: dict[str, Any]) -> list[object]:
    aliases = f"; also called {', '.join(model['aliases'])}" if model["aliases"] else ""
    source = model["source"] or " ".join(model["endpoints"])
    return [
        model["name"],
        model["state"],
        serving(model),
        model["version"],
        source,
        model["detail"] + aliases,
    ]


@command()
def models(session: Session) -> None:
    """List the models."""
    session.show_table(
        session.client.get("/models"),
        ["MODEL", "STATE", "SERVING", "VERSION", "SOURCE", "DETAIL"],
        _row,
        empty="No models; add some with `llmgw ctl apply -f models.yaml`.",
    )
