"""Long work, under way or ended."""

from functools import partial
from typing import Annotated, Any

import typer

from llmgw.cli.client import segment
from llmgw.cli.follow import follow, refuse_failed
from llmgw.cli.output import ago, show_json, show_table
from llmgw.cli.progress import amount, flatten, shown_state
from llmgw.cli.session import Session, command


def _row(depth: int, view: dict[str, Any]) -> list[object]:
    step = view["step"]
    if view["state"] == "running" and (transfer := view.get("transfer")):
        step += f" [{transfer['what']} {amount(transfer)}]"
    return ["> " * depth + view["id"], shown_state(view), ago(view["started_at"]), view["author"], step]


@command(follows=True)
def operations(
    session: Session,
    operation: Annotated[str | None, typer.Argument(metavar="[OPERATION]", help="Follow this one.")] = None,
) -> None:
    """List the operations, or follow one until it ends."""
    client = session.client
    headers = ["OPERATION", "STATE", "STARTED", "BY", "STEP"]
    if operation is None:
        session.show_table(client.get("/operations"), headers, partial(_row, 0), empty="No operations.")
        return
    # Asked once first, so that a server that was never there is an error and not a wait.
    view = client.get(f"/operations/{segment(operation)}")
    if not session.no_wait:
        [view] = follow(client, [operation], plain=session.plain)
    if session.as_json:
        show_json(view)
    elif session.no_wait:
        show_table(headers, (_row(depth, part) for depth, part in flatten([view])))
    refuse_failed([view])
