"""`llmgw node upgrade`."""

from typing import Annotated, Any

import typer

from llmgw.cli.follow import follow, how_to_attach, refuse_failed
from llmgw.cli.node_add import releases_place
from llmgw.cli.output import say, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput


@command(dry_run=True, follows=True)
def upgrade(
    session: Session,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NODE...", help="Names, or a host list.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every node that can be upgraded.")] = False,
    releases: Annotated[
        str | None, typer.Option(metavar="DIR|URL", help="Take the bundle from there.")
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the upgrade after the node in hand.")] = False,
) -> None:
    """Give nodes the server's release, rack by rack and without ssh. Engines keep running."""
    from llmgw.proto.actions.nodes import CANCEL_UPGRADE, UPGRADE_NODES

    if cancel and (names or every or releases is not None or session.dry_run):
        raise BadInput("--cancel ends the whole upgrade, and takes no nodes, --all, --releases or --dry-run")
    if cancel:
        answer = session.send(CANCEL_UPGRADE, CANCEL_UPGRADE.parse({}))
    else:
        typed = {"nodes": names or None, "all": every, "releases": releases_place(releases)}
        answer = session.send(UPGRADE_NODES, UPGRADE_NODES.parse(typed, as_flags=True))
    client, roll = session.client, answer.result.model_dump(mode="json")
    ended = []
    if session.no_wait and not session.dry_run:
        say(f"Follow it with {how_to_attach(client, [roll['operation']])}")
    elif not session.dry_run:
        ended = follow(client, [roll["operation"]], plain=session.plain)
        roll = client.get("/upgrade")
    if session.as_json:
        show_json(roll)
    elif session.dry_run or not session.no_wait:
        show_table(
            ["NODE", "RACK", "FROM", "TO", "RESULT"], (_row(node, session.dry_run) for node in roll["nodes"])
        )
    # Whoever cancels has got what they asked for, unless a node failed meanwhile.
    if not cancel or any(node["state"] == "failed" for node in roll["nodes"]):
        refuse_failed(ended)


def _row(node: dict[str, Any], dry_run: bool) -> list[object]:
    waiting = "would be upgraded" if dry_run else "not reached"
    words = {"waiting": waiting, "current": "has it already", "skipped": f"left out: {node['detail']}"}
    return [node["node"], node["rack"], node["was"], node["to"], words.get(node["state"], node["state"])]
