"""Taking nodes out of service, and labelling them."""

from typing import Annotated, Any

import typer

from llmgw.cli.client import connect, segment
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.ctl.moves import DeadlineOption, DryRunOption, GraceOption, carry_out, times, try_out
from llmgw.cli.node_add import parse_label
from llmgw.cli.output import one_line, say, show, show_json

NodeArgument = Annotated[str, typer.Argument(metavar="NODE", help="The node's id.")]
ReasonOption = Annotated[str, typer.Option(help="Shown to whoever wonders why.")]


def _claims(node: dict[str, Any]) -> list[str]:
    return [
        f"{c['effect']} by {c['owner']}" + (f": {c['reason']}" if c["reason"] else "") for c in node["claims"]
    ]


def _tell(node: dict[str, Any]) -> None:
    why = f" ({'; '.join(_claims(node))})" if node["claims"] else ""
    show(one_line(f"{node['id']} is {node['state']}{why}"))


def cordon(
    node: NodeArgument,
    reason: ReasonOption = "",
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Place nothing new on a node. What runs there stays."""
    client, path = connect(config, admin, token_file), f"/nodes/{segment(node)}/cordon"
    if dry_run:
        try_out(client, path, {"reason": reason}, as_json=as_json)
        return
    (show_json if as_json else _tell)(client.post(path, {"reason": reason}))


def uncordon(
    node: NodeArgument,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """End a cordon or a drain. Other owners' claims stay."""
    client, path = connect(config, admin, token_file), f"/nodes/{segment(node)}/uncordon"
    if dry_run:
        try_out(client, path, as_json=as_json)
        return
    (show_json if as_json else _tell)(client.post(path))


def drain(
    node: NodeArgument,
    reason: ReasonOption = "",
    grace: GraceOption = None,
    deadline: DeadlineOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Move a node's replicas away, and keep it empty until `uncordon`."""
    request = {"reason": reason, "dry_run": dry_run, **times(grace, deadline)}
    client = connect(config, admin, token_file)
    moving = client.post(f"/nodes/{segment(node)}/drain", request)
    carry_out(client, moving, as_json=as_json, plain=plain, no_wait=no_wait)


def label(
    node: NodeArgument,
    changes: Annotated[list[str], typer.Argument(metavar="key=value|key-...")],
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Set or remove labels. llmgw.io/site, room, row, rack and pdu say where a node is."""
    removals = [each for each in changes if each.endswith("-") and "=" not in each]
    request = {
        "set": dict(parse_label(each) for each in changes if each not in removals),
        "remove": [each[:-1] for each in removals],
    }
    client, path = connect(config, admin, token_file), f"/nodes/{segment(node)}/labels"
    if dry_run:
        try_out(client, path, request, as_json=as_json)
        return
    labelled = client.post(path, request)
    for note in labelled["notes"]:
        say(one_line(note))
    if as_json:
        show_json(labelled)
    else:
        show(one_line(f"{node}: {' '.join(map('='.join, labelled['labels'].items())) or 'no labels'}"))
