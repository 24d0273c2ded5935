"""Sets up Prometheus' node exporter on this machine. Needs root."""

import http.client
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from llmgw.host import programs, systemd
from llmgw.proto.address import Address, check_host
from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import explain, write_atomic

PORT = 9100
PROGRAM = Path("/opt/llmgw/node_exporter")
UNIT = "llmgw-node-exporter.service"
USER = "llmgw-exporter"

_PACKAGED_UNIT = "prometheus-node-exporter.service"
_START_SECONDS = 20
_DOWNLOAD_SECONDS = 60
_INSTALL_SECONDS = 180
_OTHERWISE = (
    "give the server a route to GitHub or a cache that `llmgw prefetch` filled, or pass --no-node-exporter"
)


def set_up(program: Path | None, address: str) -> str:
    """Says what was done. `program` is used up."""
    try:
        listen = Address(check_host(address), PORT)
    except ValueError as error:
        raise BadInput(f"the node exporter cannot listen there: {error}") from None
    try:
        return _set_up(program, listen)
    except OSError as error:
        raise explain(error) from error
    finally:
        if program and program != PROGRAM:
            with suppress(OSError):
                program.unlink()


def _set_up(program: Path | None, listen: Address) -> str:
    if holder := _other_listener():
        if (systemd.UNITS / UNIT).exists():
            # Or the two would race for the port at every boot.
            systemd.systemctl("disable", "--now", UNIT)
        if not _answers(listen):
            raise Refused(
                f"{holder} holds port {PORT} and was left alone, but http://{listen}/metrics gives no node "
                "metrics; let it listen there, or free the port and add the node again"
            )
        return f"A node exporter already answers on {listen}, and was left alone."
    if program or PROGRAM.exists():
        replaced = program is not None and _put_in_place(program)
        _start(listen)
        return f"{'Installed' if replaced else 'Kept'} the node exporter on {listen}."
    _install_package()
    systemd.systemctl("enable", "--now", _PACKAGED_UNIT)
    _wait_for(listen, _PACKAGED_UNIT)
    return f"Installed the distribution's node exporter, which listens on port {PORT} of every address."


def _other_listener() -> str | None:
    ours = systemd.main_pid(UNIT)
    for socket in psutil.net_connections("tcp"):
        if socket.status == psutil.CONN_LISTEN and socket.laddr[1:] == (PORT,) and socket.pid != ours:
            with suppress(psutil.Error):
                if socket.pid:
                    return f"{psutil.Process(socket.pid).name()!r} (pid {socket.pid})"
            return "another program"
    return None


def _answers(listen: Address) -> bool:
    # Not urllib, which would ask a proxy.
    connection = http.client.HTTPConnection(*listen.dialable(), timeout=5)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/metrics")
        answer = connection.getresponse()
        return answer.status == 200 and b"\nnode_" in answer.read(2**22)
    return False


def _wait_for(listen: Address, unit: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _answers(listen):
        state = systemd.properties(unit, "SubState")["SubState"]
        if state in ("auto-restart", "failed", "dead") or time.monotonic() > deadline:
            raise Refused(f"the node exporter does not answer on {listen}; `journalctl -u {unit}` says why")
        time.sleep(0.05)


def _run(command: list[str], seconds: float) -> str | None:
    """Why the command failed, or None."""
    unattended = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1"}
    return programs.failure(programs.attempt(*command, seconds=seconds, env=unattended))


def _put_in_place(program: Path) -> bool:
    """Whether that changed anything."""
    content = program.read_bytes()
    if PROGRAM.exists() and PROGRAM.read_bytes() == content:
        return False
    if not PROGRAM.parent.exists():
        PROGRAM.parent.mkdir(parents=True)
        PROGRAM.parent.chmod(0o755)
    # Tried beside the old one first, so that a program which cannot run here replaces nothing.
    fresh = PROGRAM.with_name(f".{PROGRAM.name}.new")
    write_atomic(fresh, content, 0o755)
    if failure := _run([str(fresh), "--version"], _START_SECONDS):
        fresh.unlink()
        raise Refused(
            f"the node exporter does not run on this machine ({failure}); "
            "check `github` in the server's configuration, or pass --no-node-exporter"
        )
    fresh.replace(PROGRAM)
    return True


def _start(listen: Address) -> None:
    # Not DynamicUser: its read-only mounts would be reported as the machine's.
    programs.system_user(USER, "make it, or pass --no-node-exporter")
    unit = systemd.service(
        "Prometheus node exporter for llmgw",
        [PROGRAM, f"--web.listen-address={listen}"],
        {"User": USER, "NoNewPrivileges": "yes", "CapabilityBoundingSet": ""},
    )
    systemd.install(UNIT, unit)
    # By what runs and not by what was just written, since an earlier attempt may have ended in between.
    systemd.systemctl("start" if _runs_current() and _answers(listen) else "restart", UNIT)
    _wait_for(listen, UNIT)


def _runs_current() -> bool:
    pid = systemd.main_pid(UNIT)
    with suppress(OSError):
        return PROGRAM.samefile(f"/proc/{pid}/exe")
    return False


def _install_package() -> None:
    """Downloads first, under a short limit: a download can be ended safely, and an install cannot."""
    if shutil.which("apt-get"):
        options = ["Acquire::Retries=0", "Acquire::http::Timeout=3", "Acquire::https::Timeout=3"]
        options += ["DPkg::Lock::Timeout=20", "Dpkg::Options::=--force-confold"]
        apt = ["apt-get", "--quiet", "--yes", *(word for option in options for word in ("-o", option))]
        install = [*apt, "install", "--no-install-recommends", "--no-remove", "prometheus-node-exporter"]
        if failure := _run([*install, "--download-only"], _DOWNLOAD_SECONDS):
            # Its own failure is no verdict: one broken source among several gives one too.
            _run([*apt, "update"], _DOWNLOAD_SECONDS)
            failure = _run([*install, "--download-only"], _DOWNLOAD_SECONDS)
    elif shutil.which("dnf"):
        # By the unit's path, because the package's name differs between releases.
        options = ["--setopt=timeout=3", "--setopt=retries=1", "--setopt=install_weak_deps=False"]
        install = ["dnf", "--assumeyes", *options, "install", f"/usr/lib/systemd/system/{_PACKAGED_UNIT}"]
        failure = _run([*install, "--downloadonly"], _DOWNLOAD_SECONDS)
    else:
        raise Refused(f"there is no node exporter to install, and neither apt nor dnf; {_OTHERWISE}")
    if failure := failure or _run(install, _INSTALL_SECONDS):
        raise Refused(f"the distribution's node exporter cannot be installed ({failure}); {_OTHERWISE}")
