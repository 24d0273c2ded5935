"""What the commands that move replicas share."""

from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin
from llmgw.cli.follow import wait_for
from llmgw.cli.output import one_line, say, show, show_json
from llmgw.cli.placement_text import show_moves, where
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_moment

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print what it would do, and change nothing.")]
GraceOption = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION",
        help="When a replica with nowhere to go is stopped, down to keep_serving. Default: drain_grace, if set.",
    ),
]
DeadlineOption = Annotated[
    str | None, typer.Option(metavar="DURATION", help="When every replica is stopped, replaced or not.")
]


def times(grace: str | None, deadline: str | None) -> dict[str, str | None]:
    from llmgw.proto.units import parse_duration

    given = {"grace": grace, "deadline": deadline}
    for name, text in given.items():
        try:
            if text is not None:
                parse_duration(text)
        except ValueError as error:
            raise BadInput(f"--{name}: {error}") from None
    return given


def _warning(move: dict[str, Any]) -> str:
    """For a replica that is stopped before anything serves in its place, even if something follows it."""
    who, when = f"{move['replica']} ({move['model']})", format_moment(move["at"])
    if move["action"] == "stop":
        return f"{who} has nowhere to go, and is stopped at {when}, when {move['reason']}"
    later = where(move["goes_to"])
    return f"{who} is stopped at {when}, before its replacement on {later} serves, when {move['reason']}"


def announce(moving: dict[str, Any]) -> None:
    for move in moving["moves"]:
        if move["at"]:
            say(one_line(_warning(move)))
        elif move["action"] == "unplaced" and move["replica"]:
            say(one_line(f"{move['replica']} ({move['model']}) stays, and the drain waits: {move['reason']}"))
    if moving["deadline"]:
        say(f"Whatever is left at {format_moment(moving['deadline'])} is stopped.")


def carry_out(client: Admin, moving: dict[str, Any], *, as_json: bool, plain: bool, no_wait: bool) -> None:
    if as_json:
        show_json(moving)
    if moving["operation"] is None:
        if not as_json:
            show_moves(moving["moves"])
        return
    announce(moving)
    wait_for(client, [moving["operation"]], plain=plain, no_wait=no_wait)


def try_out(client: Admin, path: str, body: object = None, *, as_json: bool) -> None:
    """The dry run of a command whose own route takes no `dry_run`."""
    tried = client.post(f"/dry-run{path}", body)
    if as_json:
        show_json(tried)
        return
    for note in tried["notes"]:
        show(one_line(note))
    if tried["moves"] or not tried["notes"]:
        show_moves(tried["moves"])
