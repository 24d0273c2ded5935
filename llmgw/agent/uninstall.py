"""Takes what llmgw made off this machine. It deletes only what it knows by name, and each step is safe to repeat."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from llmgw.agent import engine_user
from llmgw.agent.slurm import daemons, enroot, gate, mounts, shared, ssh_access, units, users
from llmgw.host import command_links, exporter, systemd
from llmgw.host.programs import attempt, run
from llmgw.host.upgrade import unit
from llmgw.host.upgrade.trial import GUARD_UNIT
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.names import ENGINES
from llmgw.proto.onboarding import AGENT_CONFIG, AGENT_UNIT, INSTALL_ROOT, UNINSTALL_UNIT
from llmgw.util import spares

_FOLDERS = ("activities", "cache", "engines", "failed", "homes", "replicas", "scripts", "slurm", "turns")
_FILES = (
    *(f"{name}.json" for name in ("clock", "gpus", "ledger", "servers", "sets", "weights")),
    *(f"{name}.lock" for name in ("agent", "gpus", "ledger", "proof", "release")),
    "agent.lock.turn",
)
_INSTALLED = ("current", "releases", "setup.lock", "upgrade.json")
OWN_FOLDER: Path = AgentConfig.model_fields["data_dir"].default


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

    for file in (AGENT_CONFIG, exporter.PROGRAM):
        file.unlink(missing_ok=True)
    if not _release_is_in_use():
        command_links.remove(INSTALL_ROOT)
        for each in list(INSTALL_ROOT.resolve().iterdir()):
            if each.name in _INSTALLED or each.name.startswith(".link."):
                _delete(each, _mount_points())
    remove_data(config, credentials)
    for folder in (AGENT_CONFIG.parent, INSTALL_ROOT):
        _remove_if_empty(folder)


def has_own_folder(config: AgentConfig) -> bool:
    """Another `data_dir`, such as /scratch, may have a `homes` or a `cache` that is the site's too."""
    return config.data_dir == OWN_FOLDER and not OWN_FOLDER.is_symlink()


def _recognised(data: Path) -> Iterator[Path]:
    """What can only be llmgw's, wherever it lies."""
    for engine in ENGINES:
        if (data / "engines" / engine / "current.json").exists():
            yield data / "engines" / engine
        yield from data.glob(f"homes/{engine}-[0-9]*")
    yield from data.glob("cache/blobs/" + "[0-9a-f]" * 64)
    yield data / "slurm" / "orders.json"


def remove_data(config: AgentConfig, credentials: list[Path]) -> None:
    data = config.data_dir.resolve()
    for file in (*credentials, *(data / name for name in _FILES)):
        for each in (file, *spares.spares_of(file)):
            each.unlink(missing_ok=True)
    kept = _mount_points() | {path.resolve() for path in (config.cache_dir,) if path}
    # The folder itself may be a disk of its own.
    kept = {path for path in kept if not data.is_relative_to(path)}
    folders = [data / name for name in _FOLDERS]
    for each in folders if has_own_folder(config) else list(_recognised(data)):
        _delete(each, kept)
    for folder in (data / "cache" / "blobs", *folders, config.pki_dir, data):
        _remove_if_empty(folder)


def _mount_points() -> set[Path]:
    points = {Path(row[1]) for row in mounts.fields(mounts.MOUNTS)}
    return {point for point in points if not INSTALL_ROOT.resolve().is_relative_to(point)}


def _delete(path: Path, kept: set[Path]) -> None:
    """It follows no link, and enters none of `kept`."""
    if path.parent.resolve() != path.parent or any(path.is_relative_to(each) for each in kept):
        return
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif any(each.is_relative_to(path) for each in kept):
        for child in list(path.iterdir()):
            _delete(child, kept)
    else:
        # Under another name, because deleting takes long and `node add` may follow at once.
        with suppress(OSError):
            path = path.rename(path.with_name(f".removed.{time.time_ns()}"))
        shutil.rmtree(path)


def _release_is_in_use() -> bool:
    """By a server or a gateway on this machine."""
    if any(f"{INSTALL_ROOT}/" in each.read_text() for each in systemd.UNITS.glob("llmgw-*.service")):
        return True
    others = (each for each in psutil.process_iter(["exe"]) if each.pid != os.getpid())
    return any(Path(each.info["exe"] or "").is_relative_to(INSTALL_ROOT.resolve()) for each in others)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
