"""Long work, under way or ended."""

from typing import Annotated, Any

import typer

from llmgw.cli.client import connect, segment
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.follow import amount, flatten, follow, refuse_failed, shown_state
from llmgw.cli.output import ago, one_line, show, show_json, show_table


def _row(depth: int, view: dict[str, Any]) -> list[object]:
    step = view["step"]
    if view["state"] == "running" and (transfer := view.get("transfer")):
        step += f" [{transfer['what']} {amount(transfer)}]"
    return ["> " * depth + view["id"], shown_state(view), ago(view["started_at"]), view["author"], step]


def operations(
    operation: Annotated[str | None, typer.Argument(metavar="[ID]", help="Follow this one.")] = None,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the operations, or follow one until it ends."""
    client = connect(config, admin, token_file)
    headers = ["OPERATION", "STATE", "STARTED", "BY", "STEP"]
    if operation is None:
        found = client.get("/operations")
        if as_json:
            show_json(found)
        else:
            show_table(headers, (_row(0, view) for view in found), empty="No operations.")
        return
    # Asked once first, so that a server that was never there is an error and not a wait.
    view = client.get(f"/operations/{segment(operation)}")
    if not no_wait:
        [view] = follow(client, [operation], plain=plain)
    if as_json:
        show_json(view)
    elif no_wait:
        show_table(headers, (_row(depth, part) for depth, part in flatten([view])))
    refuse_failed([view])


def cancel(
    operation: Annotated[str, typer.Argument(metavar="ID", help="As `llmgw ctl operations` lists it.")],
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Cancel an operation."""
    cancelled = connect(config, admin, token_file).post("/operations/cancel", {"id": operation})
    if as_json:
        show_json(cancelled)
    else:
        show(one_line(cancelled["outcome"]))
