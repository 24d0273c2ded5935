"""`llmgw node upgrade`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.follow import follow, how_to_attach, refuse_failed
from llmgw.cli.output import say, show_json, show_table
from llmgw.util.errors import BadInput


def upgrade(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME...", help="The nodes' ids.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every node that can be upgraded.")] = False,
    releases: Annotated[
        str | None, typer.Option(metavar="DIR|URL", help="Take the bundle from there.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the order, and change no node.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the upgrade after the node in hand.")] = False,
    no_wait: NoWaitOption = False,
    plain: PlainOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Give nodes the server's release, rack by rack and without ssh. Engines keep running."""
    if cancel and (names or every or releases is not None or dry_run):
        raise BadInput("--cancel ends the whole upgrade, and takes no nodes, --all, --releases or --dry-run")
    if not cancel and bool(names) == every:
        raise BadInput("name the nodes or give --all, and not both")
    if releases and "://" not in releases:
        releases = str(Path(releases).expanduser().absolute())
    client = connect(config, admin, token_file)
    if cancel:
        roll = client.post("/upgrade/cancel")
    else:
        request = {"nodes": names or [], "all": every, "releases": releases, "dry_run": dry_run}
        roll = client.post("/upgrade", request)
    ended = []
    if no_wait and not dry_run:
        say(f"Follow it with {how_to_attach(client, [roll['operation']])}")
    elif not dry_run:
        ended = follow(client, [roll["operation"]], plain=plain)
        roll = client.get("/upgrade")
    if as_json:
        show_json(roll)
    elif dry_run or not no_wait:
        show_table(["NODE", "RACK", "FROM", "TO", "RESULT"], (_row(node, dry_run) for node in roll["nodes"]))
    # Whoever cancels has got what they asked for, unless a node failed meanwhile.
    if not cancel or any(node["state"] == "failed" for node in roll["nodes"]):
        refuse_failed(ended)


def _row(node: dict[str, Any], dry_run: bool) -> list[object]:
    waiting = "would be upgraded" if dry_run else "not reached"
    words = {"waiting": waiting, "current": "has it already", "skipped": f"left out: {node['detail']}"}
    return [node["node"], node["rack"], node["was"], node["to"], words.get(node["state"], node["state"])]
