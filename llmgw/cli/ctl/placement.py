"""Questions for the planner."""

import sys
from typing import Annotated

import typer

from llmgw.cli.client import segment
from llmgw.cli.ctl.models import ModelArgument
from llmgw.cli.moments import moment
from llmgw.cli.output import say
from llmgw.cli.placement_text import show_explanation, show_headroom
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput
from llmgw.util.readable import count


@command()
def explain_placement(
    session: Session,
    model: ModelArgument,
) -> None:
    """Say why a model's replicas are where they are, or have no place."""
    found = session.client.get(f"/placement/{segment(model)}")
    session.show(found, show_explanation)


@command()
def headroom(session: Session) -> None:
    """Say how many more replicas of each model fit, and which rack or PDU each depends on."""
    session.show(session.client.get("/headroom"), show_headroom)


@command()
def export(
    session: Session,
    load: Annotated[
        bool,
        typer.Option("--load", help="Print its recorded load instead, as CSV for `llmgw plan --replay`."),
    ] = False,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="With --load. Such as 7d or 2026-03-01. 31 days are kept."),
    ] = None,
) -> None:
    """Print the cluster as a fleet file, for `llmgw plan`."""
    if load:
        session.show(session.client.get("/export/load", since=moment("--since", since)), _show_load)
    elif since is not None:
        raise BadInput("--since chooses how much load is printed; add --load")
    else:
        session.show(session.client.get("/export"), _show_fleet)


def _show_fleet(fleet: object) -> None:
    from llmgw.config.yamlfile import dump

    print(dump(fleet), end="")


def _show_load(found: object) -> None:
    from llmgw.config.load_file import dump
    from llmgw.proto.traffic import LoadHistory

    history = LoadHistory.model_validate(found)
    sys.stdout.buffer.write(dump(history).encode())
    sys.stdout.flush()
    if not history.times:
        say("No load is recorded for this period. It is recorded while every gateway is heard.")
    elif unknown := next(iter(history.models.values()), []).count(None):
        say(
            f"The cells of {count(unknown, 'minute')} are empty, because a gateway or the server was not heard."
        )
