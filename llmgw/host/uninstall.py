"""Takes what llmgw made off this machine. It deletes only what it knows by name, and each step is safe to repeat."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from llmgw.host import engine_user, exporter, spares, systemd
from llmgw.host.slurm import daemons, enroot, gate, shared, ssh_access, units, users
from llmgw.host.slurm.programs import attempt, run
from llmgw.host.upgrade import unit
from llmgw.host.upgrade.trial import GUARD_UNIT
from llmgw.proto.config import AgentConfig
from llmgw.proto.onboarding import AGENT_CONFIG, AGENT_UNIT, INSTALL_ROOT, UNINSTALL_UNIT

_COMMAND = Path("/usr/local/bin/llmgw")
_FOLDERS = ("cache", "engines", "failed", "homes", "replicas", "slurm", "turns")
_RECORDS = ("clock", "gpus", "ledger", "servers", "weights")
_LOCKS = ("agent", "gpus", "ledger", "proof", "release")


def remove_slurm(state: Path) -> None:
    """What leaving Slurm keeps, for a machine that may join again: the accounts, and enroot's settings."""
    daemons.leave(state)
    shared.converge(None, state)
    users.remove_all()
    ssh_access.remove()
    enroot.remove_settings()
    _remove_if_empty(gate.PROLOG.parent)


def start_last_step(command: list[str]) -> None:
    if not units.is_active(UNINSTALL_UNIT):
        run("systemd-run", "--collect", f"--unit={UNINSTALL_UNIT}", *command)


def remove_agent(config: AgentConfig, credentials: list[Path]) -> None:
    # The agent's unit spares its children when it stops, such as an engine's installer.
    systemd.systemctl("disable", AGENT_UNIT)
    systemd.systemctl("stop", AGENT_UNIT)
    attempt("systemctl", "kill", "--signal=KILL", AGENT_UNIT)
    for name in (GUARD_UNIT, exporter.UNIT, AGENT_UNIT):
        if (systemd.UNITS / name).exists():
            systemd.systemctl("disable", "--now", name)
            (systemd.UNITS / name).unlink()
    unit.forget()
    systemd.systemctl("daemon-reload")
    # userdel keeps a user that still has a process, as the engines of another agent here would be.
    for user in (exporter.USER, engine_user.DEFAULT):
        attempt("userdel", user)

    data = config.data_dir
    files = [AGENT_CONFIG, exporter.PROGRAM, *credentials, *(data / f"{name}.json" for name in _RECORDS)]
    for file in (*files, *(data / f"{name}.lock" for name in _LOCKS)):
        for each in (file, *spares.spares_of(file)):
            each.unlink(missing_ok=True)
    doomed = [data / name for name in _FOLDERS if data / name != config.cache_dir]
    if not _release_is_in_use():
        if _COMMAND.is_symlink() and _COMMAND.readlink().is_relative_to(INSTALL_ROOT):
            _COMMAND.unlink()
        for each in list(INSTALL_ROOT.iterdir()):
            if each.name in ("current", "setup.lock", "upgrade.json") or each.name.startswith(".link."):
                each.unlink()
        doomed.append(INSTALL_ROOT / "releases")
    for folder in [_set_aside(each) for each in doomed if each.is_dir()]:
        # What a link leads to is the operator's own.
        folder.unlink() if folder.is_symlink() else shutil.rmtree(folder, ignore_errors=True)
    for folder in (config.pki_dir, data, AGENT_CONFIG.parent, INSTALL_ROOT):
        _remove_if_empty(folder)


def _set_aside(folder: Path) -> Path:
    """Deleting takes long, and `node add` may follow at once. A mount point cannot move, and is emptied in place."""
    with suppress(OSError):
        return folder.rename(folder.with_name(f".removed.{folder.name}.{time.time_ns()}"))
    return folder


def _release_is_in_use() -> bool:
    """By a server or a gateway on this machine."""
    if any(f"{INSTALL_ROOT}/" in each.read_text() for each in systemd.UNITS.glob("llmgw-*.service")):
        return True
    others = (each for each in psutil.process_iter(["exe"]) if each.pid != os.getpid())
    return any(Path(each.info["exe"] or "").is_relative_to(INSTALL_ROOT.resolve()) for each in others)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
