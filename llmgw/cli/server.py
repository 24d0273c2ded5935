"""`llmgw server`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmgw.cli import admin_token, backup, servers
from llmgw.cli.config import (
    ConfigOption,
    SetupConfigOption,
    config_flag,
    find_config,
    load_config,
    pass_down,
    read_bytes,
    settings_at,
    warn_if_exposed,
)
from llmgw.cli.output import say
from llmgw.cli.passwords import ask_secret
from llmgw.util.errors import Refused

if TYPE_CHECKING:
    from llmgw.config.server import ServerConfig

app = typer.Typer(
    help="The control plane: store, Temporal, agent API and admin API.",
    no_args_is_help=True,
    callback=pass_down,
)

_TEMPLATE = """\
# docs/reference/server-settings.md lists the keys.
state_dir: {state_dir}
listen: 0.0.0.0:8080          # the gateway, for clients
gateway:
  tls: cluster                # HTTPS, from the cluster's authority; or off, or files: see docs/guides/tls.md
admin_listen: 127.0.0.1:9090  # the admin API and Temporal's web UI
agent_listen: 0.0.0.0:7443    # the agent API, for nodes and gateways
"""


NoSystemdOption = Annotated[bool, typer.Option("--no-systemd", help="Set up no systemd units.")]


def _check_receivers(settings: "ServerConfig") -> None:
    from llmgw.clients.notify import receivers

    for receiver in receivers(settings.notify):
        receiver.check()


def _check_settings(settings: "ServerConfig") -> None:
    from llmgw.config.gateway import GatewayTls
    from llmgw.gateway.certificate import Certificate

    settings.check_gateway_tls()
    settings.check_admin_tls()
    _check_receivers(settings)
    for setting, tls in (("gateway.tls", settings.gateway.tls), ("admin_tls", settings.admin_tls)):
        if isinstance(tls, GatewayTls):
            Certificate(tls, setting)


@app.command()
def init(config: SetupConfigOption = None, no_systemd: NoSystemdOption = False) -> None:
    """Make the configuration and the cluster's state, and start the server and the gateway. Keeps what exists."""
    import json

    from llmgw.config.gateway import GatewaySettings
    from llmgw.server import units
    from llmgw.server.state import EarlierServerRuns, open_beside_server

    if not no_systemd:
        units.check_machine()
    path, settings = settings_at(config)
    if path.exists():
        warn_if_exposed(settings, path)
    else:
        settings = settings.model_copy(update={"gateway": GatewaySettings(tls="cluster")})
    _check_settings(settings)
    files = [
        (path, _TEMPLATE.format(state_dir=json.dumps(str(settings.state_dir), ensure_ascii=False)), 0o644)
    ]
    services = None
    # All is rendered before anything is written, so that a path or a value that systemd cannot take changes nothing.
    if not no_systemd:
        services = units.services(path, settings)
        files.append((units.environment_file(path), units.environment_text(os.environ), 0o600))
    for file in files:
        _write_unless_there(*file)
    # The store is then migrated when the server restarts, and not under it.
    with suppress(EarlierServerRuns):
        open_beside_server(settings).store.close()
    say(f"The cluster's state is in {settings.state_dir}")
    flag = config_flag(path)
    trust = ""
    if settings.gateway.tls == "cluster":
        trust = f"llmgw ctl ca{flag} > llmgw-ca.pem   (the certificate that the gateway's clients must trust)"
    if services is None:
        steps = [
            f"llmgw server run{flag}",
            f"llmgw gateway run{flag}",
            f"llmgw node add user@host{flag}",
            trust,
        ]
    else:
        units.start(*services, settings)
        scheme = "HTTPS" if settings.gateway_is_https else "plain HTTP"
        say(
            f"{units.SERVER} is running, and {units.GATEWAY} listens on {settings.listen}, in {scheme}\n"
            f"HF_TOKEN and proxies go in {units.environment_file(path)}"
        )
        steps = [f"sudo llmgw node add user@host{flag}", trust and f"sudo {trust}"]
    say("\n  ".join(["Next:", *filter(None, steps)]))


@app.command()
def join(
    file: Annotated[Path, typer.Argument(help="What `server invite` wrote.")],
    config: SetupConfigOption = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Where other servers and nodes reach this one.")
    ] = None,
    no_systemd: NoSystemdOption = False,
) -> None:
    """Make this machine another server of the cluster, and start it as `init` does. Keeps the settings it has."""
    from llmgw.config import yamlfile
    from llmgw.config.server import ServerConfig
    from llmgw.config.services import with_password, without_secrets
    from llmgw.server import invitations, units
    from llmgw.server.state import open_state
    from llmgw.util.files import write_atomic

    if not no_systemd:
        units.check_machine()
    invitation, (path, own) = invitations.read(read_bytes(file), file), settings_at(config)
    joined = invitations.has_joined(invitation, own)
    if advertise and advertise != own.advertise and (joined or "advertise" in own.model_fields_set):
        raise Refused(
            f"`join` keeps this machine's settings; write `advertise: {advertise}` in {path} yourself"
        )
    if joined:
        invitations.join_again(invitation, own, path)
        say("This machine has joined already")
        init(path, no_systemd)
        return
    url = own.store or invitation.store
    if invitation.needs_password and not own.store:
        url = with_password(url, ask_secret(f"Password for {without_secrets(url)}"))
    with invitations.opened(invitation, url, own, file) as contents:
        if advertise:
            contents.settings["advertise"] = advertise
        first = yamlfile.dump({"state_dir": str(own.state_dir)}).encode()
        added = invitations.settings_to_add(contents, own)
        text = yamlfile.with_keys(read_bytes(path) if path.exists() else first, added)
        name = f"{path}, with the invitation's settings added"
        settings = yamlfile.parse(text, ServerConfig, name=name, folder=path.parent)
        settings.check_gateway_tls()
        settings.check_admin_tls()
        invitations.write_secrets(contents, settings)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only for its owner, since it may hold the store's password and Temporal's key.
        write_atomic(path.resolve(), text)
        open_state(settings).store.close()
    say(
        f"This machine has joined. Delete {file} and its copies: an earlier backup of the store still opens it"
    )
    for key in contents.widened:
        if key not in own.model_fields_set:
            say(
                f"warning: `{key}` is {getattr(settings, key)}, where the inviting server listens on one address "
                f"only; to do the same here, change it in {path} and restart the services"
            )
    init(path, no_systemd)


def _write_unless_there(path: Path, text: str, mode: int) -> None:
    from llmgw.util.files import write_atomic

    if path.exists():
        say(f"Keeping {path}")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, text, mode)
        say(f"Wrote {path}")


@app.command()
def run(config: ConfigOption = None) -> None:
    """Run the server in the foreground."""
    from llmgw.server.main import run as serve
    from llmgw.util.logs import log_to_stderr

    settings = load_config(config)
    settings.check_admin_tls()
    _check_receivers(settings)
    log_to_stderr()
    warn_if_exposed(settings, find_config(config))
    serve(settings)


for _step in (backup.backup, backup.restore, backup.confirm_restore):
    app.command()(_step)
app.command()(admin_token.replace_token)
app.command("list")(servers.list_servers)
for _command in (servers.move_store, servers.invite, servers.issue_gateway, servers.revoke_gateway):
    app.command()(_command)
