"""`llmgw node`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmgw.cli.config import (
    AdminOption,
    ConfigOption,
    JsonOption,
    NoWaitOption,
    PlainOption,
    TokenFileOption,
    pass_down,
)
from llmgw.cli.node_add import ServerOption, add, split_commas
from llmgw.cli.node_upgrade import upgrade

if TYPE_CHECKING:
    from llmgw.cli.client import Admin

app = typer.Typer(
    help="Bring machines into the cluster, upgrade them, and remove them.",
    no_args_is_help=True,
    callback=pass_down,
)

app.command()(add)
app.command()(upgrade)


def issue_into(admin: "Admin", name: str, folder: Path, servers: list[str], **extra: Any) -> Path:
    """Writes a node's certificate and `agent.yaml` into `folder`, keeping the settings that it has."""
    from llmgw.cli.config import read_file
    from llmgw.config import yamlfile
    from llmgw.proto.agent_config import AgentConfig
    from llmgw.proto.names import check_node_id
    from llmgw.proto.views import IssuedNode
    from llmgw.security import keys
    from llmgw.security.credentials import Credentials
    from llmgw.util.errors import BadInput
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
    issued = IssuedNode.model_validate(admin.post("/nodes/issue", request))
    private_dir(folder)
    credentials.save(issued.certificates, key)
    if not earlier:
        write_atomic(file, yamlfile.dump({"node": name, "servers": issued.servers, "data_dir": ".", **extra}))
    elif servers and issued.servers != earlier.servers:
        typer.echo(f"Keeping {file}, which names other servers; edit `servers` there.", err=True)
    return file


@app.command()
def issue(
    name: Annotated[str, typer.Argument(help="The node's id.")],
    out: Annotated[Path, typer.Option(help="The folder to write; the agent keeps its state there too.")],
    server: ServerOption = None,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a node's agent.yaml and certificate, for Ansible or an image."""
    import json
    import shlex

    from llmgw.cli.client import connect

    file = issue_into(connect(config, admin, token_file), name, out.absolute(), split_commas(server))
    if as_json:
        typer.echo(json.dumps({"node": name, "config": str(file)}))
    else:
        typer.echo(
            f"Issued {name}. Start it with: llmgw agent run --config {shlex.quote(str(file))}", err=True
        )


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="The node's id.")],
    uninstall: Annotated[
        bool, typer.Option("--uninstall", help="Drain it first, and take llmgw off its machine.")
    ] = False,
    no_wait: NoWaitOption = False,
    plain: PlainOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forget a node, and revoke its certificate. Without --uninstall, it must be lost."""
    from llmgw.cli.client import connect, segment
    from llmgw.cli.follow import wait_for
    from llmgw.cli.output import show, show_json

    server, path = connect(config, admin, token_file), f"/nodes/{segment(name)}"
    if uninstall:
        started = server.post(f"{path}/uninstall")
        wait_for(server, started["operations"], plain=plain, no_wait=no_wait)
        if no_wait:
            if as_json:
                show_json(started)
            return
    else:
        server.delete(path)
    if as_json:
        show_json({"removed": name})
    else:
        show(f"{name} is removed, and its certificate is revoked")
