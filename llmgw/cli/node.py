"""`llmgw node`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin
from llmgw.cli.config import pass_down, read_file
from llmgw.cli.follow import wait_for
from llmgw.cli.node_add import ServerOption, add, split_commas
from llmgw.cli.node_roll import roll
from llmgw.cli.node_upgrade import upgrade
from llmgw.cli.output import one_line, say, show, show_json
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput

app = typer.Typer(
    help="Bring machines into the cluster, upgrade and maintain them, and remove them.",
    no_args_is_help=True,
    callback=pass_down,
)

app.command()(add)
app.command()(upgrade)
app.command()(roll)


def issue_into(admin: Admin, name: str, folder: Path, servers: list[str], **extra: Any) -> Path:
    """Writes a node's certificate and `agent.yaml` into `folder`, keeping the settings that it has."""
    from llmgw.config import yamlfile
    from llmgw.proto.actions.nodes import ISSUE_CERTIFICATE
    from llmgw.proto.agent_config import AgentConfig
    from llmgw.proto.names import check_node_id
    from llmgw.security import keys
    from llmgw.security.credentials import Credentials
    from llmgw.util.files import private_dir, write_atomic

    try:
        check_node_id(name)
    except ValueError as error:
        raise BadInput(str(error)) from None
    file = folder / "agent.yaml"
    earlier = read_file(file, AgentConfig) if file.exists() else None
    if earlier and earlier.node != name:
        raise BadInput(f"{file} belongs to node {earlier.node}; give {name} a folder of its own")
    credentials = Credentials(earlier.pki_dir if earlier else folder / "pki")
    key = keys.new_key()
    request = {"node": name, "csr": keys.signing_request(key, name), "servers": servers}
    issued = admin.perform(ISSUE_CERTIFICATE, ISSUE_CERTIFICATE.parse(request)).result
    private_dir(folder)
    credentials.save(issued.certificates, key)
    if not earlier:
        write_atomic(file, yamlfile.dump({"node": name, "servers": issued.servers, "data_dir": ".", **extra}))
    elif servers and issued.servers != earlier.servers:
        say(f"Keeping {file}, which names other servers; edit `servers` there.")
    return file


@app.command()
@command()
def issue(
    session: Session,
    name: Annotated[str, typer.Argument(help="The node's id.")],
    out: Annotated[Path, typer.Option(help="The folder to write; the agent keeps its state there too.")],
    server: ServerOption = None,
) -> None:
    """Write a node's agent.yaml and certificate, for Ansible or an image."""
    file = issue_into(session.client, name, out.absolute(), split_commas(server))
    if session.as_json:
        show_json({"node": name, "config": str(file)}, indent=None)
    else:
        say(f"Issued {name}. Start it with: llmgw agent run --config {shlex.quote(str(file))}")


@app.command()
@command(dry_run=True, follows=True)
def remove(
    session: Session,
    names: Annotated[list[str], typer.Argument(metavar="NODE...", help="Names, or a host list.")],
    uninstall: Annotated[
        bool, typer.Option("--uninstall", help="Drain them first, and take llmgw off their machines.")
    ] = False,
) -> None:
    """Forget nodes, and revoke their certificates. Without --uninstall, they must be lost."""
    from llmgw.proto.actions.nodes import REMOVE_NODE, UNINSTALL_NODE, OneNode

    request = UNINSTALL_NODE.parse({"nodes": names}, as_flags=True)
    if session.dry_run and not uninstall:
        raise BadInput("--dry-run shows the moves of --uninstall; a lost node has nothing to move")
    if uninstall:
        answer = session.send(UNINSTALL_NODE, request)
        wait_for(session.client, answer.operations, plain=session.plain, no_wait=session.no_wait)
        if session.dry_run or session.no_wait:
            session.report(UNINSTALL_NODE, answer)
            return
    for name in request.nodes:
        if not uninstall:
            session.send(REMOVE_NODE, OneNode(id=name))
        if not session.as_json:
            show(one_line(f"{name} is removed, and its certificate is revoked"))
    if session.as_json:
        removed = [{"removed": name} for name in request.nodes]
        show_json(removed if len(removed) > 1 else removed[0])
