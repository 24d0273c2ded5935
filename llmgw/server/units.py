"""The head machine's two systemd services."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import psutil

import llmgw
from llmgw.artifacts.cache import key_of
from llmgw.config.server import ServerConfig
from llmgw.gateway.service import RESTART, UNIT_VARIABLE
from llmgw.host import systemd
from llmgw.host.network import own_listener
from llmgw.proto.address import Address
from llmgw.server import first_upgrade, gateway_view
from llmgw.util.errors import Refused

SERVER = "llmgw-server.service"
GATEWAY = "llmgw-gateway.service"
START_WITHIN = 120.0
STOP_MARGIN = 20
"""Seconds beyond `finish_streams`, for the last usage report."""

_NOBODY = 65534
_HIDDEN = ("/root", "/home", "/run/user", "/tmp", "/var/tmp")
_SANDBOX = {
    "ProtectSystem": "strict",
    "ProtectHome": "yes",
    "PrivateTmp": "yes",
    "PrivateDevices": "yes",
    "ProtectKernelTunables": "yes",
    "ProtectKernelModules": "yes",
    "ProtectControlGroups": "yes",
    "NoNewPrivileges": "yes",
    "RestrictNamespaces": "yes",
    "RestrictRealtime": "yes",
    "LockPersonality": "yes",
    "SystemCallArchitectures": "native",
    # Netlink is how the resolver learns which address families this machine has.
    "RestrictAddressFamilies": "AF_INET AF_INET6 AF_UNIX AF_NETLINK",
    # For a `listen` on port 80.
    "CapabilityBoundingSet": "CAP_NET_BIND_SERVICE",
    "AmbientCapabilities": "CAP_NET_BIND_SERVICE",
    "UMask": "0077",
}
_VARIABLES = {
    "For gated and private models, and for a mirror of the Hub.": [
        "HF_TOKEN",
        "HF_ENDPOINT",
        "HF_HUB_OFFLINE",
    ],
    "For downloads through a proxy.": ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE"],
    "For a mirror of Python packages.": ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"],
    "Where downloads are kept, in place of `cache_dir`.": ["LLMGW_CACHE"],
}


@dataclass(frozen=True)
class Service:
    """One systemd service to install, with the address at which its health is checked."""

    name: str
    unit: str
    address: Address
    tls: bool
    inputs: str = ""
    """The gateway's. Its main process has the same in its environment, unless it is out of date."""


def _program() -> list[str]:
    # Not resolved: the link on the PATH is what follows an upgrade.
    called = Path(sys.argv[0]).absolute()
    if called.name == "llmgw" and called.is_file() and os.access(called, os.X_OK):
        return [str(called)]
    return [sys.executable, "-I", "-m", "llmgw"]


def check_machine() -> None:
    """Refuses, with nothing changed, where the services could not run."""
    otherwise = "pass --no-systemd and run `llmgw server run` and `llmgw gateway run` yourself"
    if not systemd.booted():
        raise Refused(f"systemd does not run on this machine; {otherwise}")
    if os.geteuid() != 0:
        raise Refused(f"only root can set up systemd units; use sudo, or {otherwise}")
    program = _program()
    advice = f"run `sudo make install` in llmgw's checkout and then `sudo llmgw server init`, or {otherwise}"
    for part in map(Path, (program[0], sys.prefix, sys.base_prefix, llmgw.__path__[0])):
        if any(path.is_relative_to(hidden) for path in (part, part.resolve()) for hidden in _HIDDEN):
            raise Refused(f"this llmgw runs from {part}, which the gateway's user may not see; {advice}")
    with suppress(PermissionError):
        trial = subprocess.run(
            [*program, "--version"],
            user=_NOBODY,
            group=_NOBODY,
            extra_groups=[],
            cwd="/",
            env={"PATH": os.defpath},
            capture_output=True,
            check=False,
        )
        if trial.returncode == 0:
            return
    raise Refused(f"only root can run {program[0]}, and the gateway has a user of its own; {advice}")


def environment_file(config_file: Path) -> Path:
    return config_file.with_suffix(".env")


def environment_text(caller: Mapping[str, str]) -> str:
    lines = [f"# The server's environment. After a change: systemctl restart {SERVER}"]
    for purpose, names in _VARIABLES.items():
        lines += ["", f"# {purpose}"]
        for name in names:
            # Where both are set, HTTP clients prefer a proxy's lower-case name.
            value = (name.endswith("_PROXY") and caller.get(name.lower())) or caller.get(name, "")
            if value.strip() and name in ("LLMGW_CACHE", "SSL_CERT_FILE"):
                value = str(Path(value).expanduser().absolute())
            lines.append(systemd.assignment(name, value.strip()) if value.strip() else f"#{name}=")
    return "\n".join(lines) + "\n"


def services(config_file: Path, config: ServerConfig) -> tuple[Service, Service]:
    """The server and the gateway."""
    program = _program()
    # systemd ignores X- keys. This one makes the unit differ when what the process has loaded is out of date.
    release = [sys.prefix, llmgw.__version__]
    # JSON hides these two, and a new client secret needs a restart too.
    secrets = config.sso and [config.sso.client_secret, config.sso.remind]
    # No sandbox: it reads root's ~/.ssh, models in homes, and callers' ssh-agent sockets in /tmp.
    server = {
        # Only a unit that names its user gets HOME.
        "User": "root",
        "EnvironmentFile": "-" + systemd.pattern(environment_file(config_file)),
        # The server stops Temporal itself, and would start one again that was signalled beside it.
        "KillMode": "mixed",
        "X-Inputs": key_of(release, config.model_dump(mode="json"), secrets),
    }
    prepare = [*program, "gateway", "prepare", "--config", str(config_file)]
    gateway = {
        "Type": "notify",
        "NotifyAccess": "all",
        "User": gateway_view.USER,
        "ExecStartPre": "+" + systemd.command_line(prepare),
        "BindPaths": f"{systemd.quoted(config.gateway_dir)}:{gateway_view.VIEW.gateway_dir}",
        # A restart ends only the main process, and the rest serve on. `llmgw.gateway.service` explains these three.
        "KillMode": "process",
        "RestartKillSignal": RESTART.name,
        "FileDescriptorStoreMax": "1000",
        # systemd's 90 s would cut long streams.
        "TimeoutStopSec": str(math.ceil(config.gateway.finish_streams) + STOP_MARGIN),
        **_SANDBOX,
    }
    inputs = key_of(release, gateway, gateway_view.settings(config), config.gateway.model_dump(mode="json"))
    gateway["Environment"] = f"{UNIT_VARIABLE}={inputs}"
    server_command = [*program, "server", "run", "--config", str(config_file)]
    gateway_command = [*program, "gateway", "run", "--config", str(gateway_view.SETTINGS_FILE)]
    needs = [config_file, config.state_dir]
    return (
        Service(
            SERVER,
            systemd.service("llmgw server", server_command, server, needs),
            Address.parse(config.admin_listen),
            tls=config.admin_tls not in (None, "off"),
        ),
        Service(
            GATEWAY,
            systemd.service("llmgw gateway", gateway_command, gateway, needs),
            Address.parse(config.listen),
            tls=config.gateway_is_https,
            inputs=inputs,
        ),
    )


def start(server: Service, gateway: Service, config: ServerConfig) -> None:
    """Returns once each is healthy. One that runs with this release and these settings is left alone."""
    gateway_view.hand_over(config.gateway_dir)
    file = systemd.UNITS / SERVER
    # Stopped before the file changes, so that a run cut short cannot leave an old process looking current.
    if file.exists() and file.read_bytes() != server.unit.encode():
        systemd.systemctl("stop", SERVER)
    systemd.install(SERVER, server.unit)
    systemd.systemctl("--no-block", "start", SERVER)
    # The gateway is not touched unless the server starts.
    _wait_for(server)
    old = first_upgrade.find(GATEWAY)
    with first_upgrade.replacing(old, GATEWAY, config.gateway_dir) if old else nullcontext():
        systemd.install(GATEWAY, gateway.unit)
        if not _runs(gateway, int(systemd.properties(GATEWAY, "MainPID")["MainPID"])):
            systemd.systemctl("--no-block", "restart", GATEWAY)
        _wait_for(gateway)


def _runs(service: Service, pid: int) -> bool:
    """What answers on the port may be another program, or a gateway that is being replaced."""
    with suppress(psutil.NoSuchProcess):
        if pid and service.inputs:
            return psutil.Process(pid).environ().get(UNIT_VARIABLE) == service.inputs
        sockets = psutil.Process(pid).net_connections("tcp") if pid else []
        return service.address.port in {
            each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN
        }
    return False


def _ready(service: Service, pid: int) -> bool:
    if not _runs(service, pid):
        return False
    with (
        suppress(OSError, HTTPException),
        closing(own_listener(service.address, service.tls, 2)) as web,
    ):
        web.request("GET", "/health")
        return web.getresponse().status == 200
    return False


def _wait_for(service: Service) -> None:
    deadline, restarts = time.monotonic() + START_WITHIN, set()
    cause = f"is not ready after {START_WITHIN:.0f} s, and may still be downloading"
    while time.monotonic() < deadline:
        state = systemd.properties(service.name, "MainPID", "SubState", "NRestarts")
        if state["SubState"] == "running" and _ready(service, int(state["MainPID"])):
            return
        restarts.add(state["NRestarts"])
        # Only an attempt that began during this wait counts, since an earlier one's cause may have been put right.
        if state["SubState"] == "failed" or (state["SubState"] == "auto-restart" and len(restarts) > 1):
            cause = "does not start"
            break
        time.sleep(0.1)
    raise Refused(
        f"{service.name} {cause}. Its journal ends:\n{systemd.journal_tail(service.name)}\n"
        "Put right what it names, and run this command again"
    )
