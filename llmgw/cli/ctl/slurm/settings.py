"""The cluster and its settings."""

from typing import Annotated, Any, Literal

import typer

from llmgw.cli.client import Admin, connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.follow import wait_for
from llmgw.cli.node_add import split_commas
from llmgw.cli.output import show_json
from llmgw.util.errors import BadInput

NamesOption = Annotated[
    list[str] | None,
    typer.Option("--name", metavar="NODE=NAME", help="With --existing: what Slurm calls a node. Repeatable."),
]
NodesArgument = Annotated[list[str], typer.Argument(metavar="NODE...")]


def start(
    client: Admin, path: str, request: dict[str, Any], as_json: bool, plain: bool, no_wait: bool
) -> None:
    started = client.post(f"/slurm/{path}", request)
    if as_json:
        show_json(started)
    wait_for(client, started["operations"], plain=plain, no_wait=no_wait)


def _pairs(flag: str, form: str, given: list[str] | None) -> dict[str, str]:
    pairs = [each.partition("=") for each in split_commas(given)]
    if not all(equals for _, equals, _ in pairs):
        raise BadInput(f"{flag} takes {form}")
    return {key: value for key, _, value in pairs}


def enable(
    controller: Annotated[str, typer.Option(metavar="NODE", help="The node that runs slurmctld.")],
    nodes: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The nodes that may be lent.")
    ] = None,
    all_nodes: Annotated[
        bool, typer.Option("--all-nodes", help="Every node that serves, later ones too.")
    ] = False,
    existing: Annotated[
        bool, typer.Option("--existing", help="Use the site's Slurm, and write no file.")
    ] = False,
    name: NamesOption = None,
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="Default: llmgw.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Default: batch.")] = None,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Set Slurm up, or join a Slurm that is there. Nodes stay llmgw's until they are lent."""
    request = {
        "controller": controller,
        "nodes": split_commas(nodes),
        "all_nodes": all_nodes,
        "existing": existing,
        "names": _pairs("--name", "NODE=NAME", name),
        "cluster": cluster,
        "partition": partition,
    }
    start(connect(config, admin, token_file), "enable", request, as_json, plain, no_wait)


def disable(
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Take every node back, waiting for its jobs, and then stop Slurm. Schedules are deleted."""
    start(connect(config, admin, token_file), "disable", {}, as_json, plain, no_wait)


def nodes(
    change: Annotated[Literal["add", "remove"], typer.Argument(metavar="add|remove")],
    names: NodesArgument,
    name: NamesOption = None,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Change which nodes may be lent. One with jobs cannot be removed."""
    request = {change: split_commas(names), "names": _pairs("--name", "NODE=NAME", name)}
    start(connect(config, admin, token_file), "nodes", request, as_json, plain, no_wait)


def shared(
    path: Annotated[str, typer.Argument(metavar="PATH|none")],
    server: Annotated[str | None, typer.Option(metavar="NODE", help="Export it from this node.")] = None,
    nfs: Annotated[
        str | None, typer.Option(metavar="HOST:PATH", help="Mount it from your NFS server.")
    ] = None,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Give every machine one folder. With neither option, it is taken to be there already."""
    request = {"shared": None if path == "none" else {"path": path, "server": server, "nfs": nfs}}
    start(connect(config, admin, token_file), "shared", request, as_json, plain, no_wait)


def users(
    kept_by: Annotated[Literal["llmgw", "site"], typer.Argument(metavar="llmgw|site")],
    controller_logins: Annotated[
        bool,
        typer.Option("--controller-logins", help="Let accounts log in to a controller that serves models."),
    ] = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Make each account a Linux user on every machine, or leave users to the site."""
    request = {"users": kept_by, "controller_logins": controller_logins}
    start(connect(config, admin, token_file), "users", request, as_json, plain, no_wait)


def containers(
    state: Annotated[Literal["on", "off"], typer.Argument(metavar="on|off")],
    sha256: Annotated[
        list[str] | None, typer.Option("--sha256", metavar="FILE=DIGEST", help="Of a download. Repeatable.")
    ] = None,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Let jobs run in containers, with enroot and pyxis."""
    request = {"on": state == "on", "digests": _pairs("--sha256", "FILE=DIGEST", sha256)}
    start(connect(config, admin, token_file), "containers", request, as_json, plain, no_wait)
