"""`llmgw gateway run` and `llmgw agent run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from llmgw.cli.config import AGENT_CONFIG, ConfigOption, load_config, read_file

gateway_app = typer.Typer(help="The process that clients send requests to.", no_args_is_help=True)
agent_app = typer.Typer(help="The process that makes a machine a node.", no_args_is_help=True)


@gateway_app.command("run")
def run_gateway(config: ConfigOption = None) -> None:
    """Run the gateway in the foreground. It replaces one that runs on the same folder and port."""
    from llmgw.gateway.certificate import gateway_files
    from llmgw.gateway.main import run
    from llmgw.proto.address import Address
    from llmgw.security.credentials import Credentials
    from llmgw.server.listener_tls import renew_if_server
    from llmgw.util.errors import Refused
    from llmgw.util.logs import log_to_stderr

    settings = load_config(config)
    settings.check_gateway_tls()
    folder = settings.gateway_dir
    # Root would follow that user's links, and leave files that the service cannot read.
    if folder.exists() and folder.stat().st_uid != os.geteuid():
        raise Refused(
            f"{folder} belongs to another user; run the gateway as that user: `systemctl start llmgw-gateway`"
        )
    if not Credentials(folder / "pki").exist():
        raise Refused(
            f"{folder} holds no certificate; run `llmgw server init`, "
            "after deleting `gateway` from the state directory if it is there. "
            "On a machine without a server, use the folder that `llmgw server issue-gateway` writes"
        )
    log_to_stderr()
    servers = settings.gateway.servers or [settings.local_agent_api]
    renew_if_server(settings)
    gateway = settings.gateway.model_copy(update={"tls": gateway_files(settings)})
    run(Address.parse(settings.listen), servers, folder, settings=gateway)


@gateway_app.command("prepare", hidden=True)
def prepare_gateway(config: ConfigOption = None) -> None:
    """What the gateway's systemd unit runs as root before each start."""
    from llmgw.gateway.service import UNIT_VARIABLE
    from llmgw.server import gateway_view
    from llmgw.server.listener_tls import renew_if_server

    settings = load_config(config)
    # Until `server init` has rewritten the unit of 0.1.0, a reboot brings the gateway back as it was.
    if UNIT_VARIABLE in os.environ:
        settings.check_gateway_tls()
    renew_if_server(settings)
    gateway_view.prepare(settings)


@agent_app.command("run")
def run_agent(
    config: Annotated[Path, typer.Option(help="The node's agent.yaml.")] = AGENT_CONFIG,
) -> None:
    """Run the agent in the foreground. Engines keep serving when it stops."""
    from llmgw.proto.agent_config import AgentConfig
    from llmgw.util.logs import log_to_stderr
    from llmgw.util.tasks import freeze_imports

    settings = read_file(config, AgentConfig)
    with freeze_imports():
        from llmgw.worker.node import run

    log_to_stderr()
    run(settings)
