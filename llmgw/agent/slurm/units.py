"""The packages' systemd units. A drop-in of llmgw's marks each one that llmgw runs."""

import hashlib
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llmgw.agent.slurm import owned, public_files
from llmgw.host import systemd
from llmgw.host.programs import attempt, run
from llmgw.slurm.conf import HEADER
from llmgw.util.errors import Unavailable
from llmgw.util.files import write_atomic

_START_SECONDS = 120


def drop_in(unit: str) -> Path:
    return systemd.UNITS / f"{unit}.service.d" / "llmgw.conf"


def is_ours(unit: str) -> bool:
    return drop_in(unit).exists()


def systemctl(*arguments: str) -> None:
    run("systemctl", *arguments, seconds=_START_SECONDS)


def states(*units: str) -> dict[str, str]:
    said = attempt("systemctl", "is-active", *units, seconds=10).stdout.split() if units else []
    return dict(zip(units, said, strict=True)) if len(said) == len(units) else dict.fromkeys(units, "unknown")


def is_active(unit: str) -> bool:
    return states(unit)[unit] == "active"


def is_enabled(unit: str) -> bool:
    return attempt("systemctl", "is-enabled", unit).stdout.strip() == "enabled"


def adopt(unit: str) -> None:
    """Before its package is installed, so that a crash never leaves llmgw's work looking like the site's."""
    if not is_ours(unit):
        owned.put(drop_in(unit), HEADER)


def configure(unit: str, conditions: str = "", service: str = "") -> str:
    """Has systemd start it again whenever it ends, as slurmd does until its GPUs and its controller are there."""
    text = f"{HEADER}[Unit]\nStartLimitIntervalSec=0\n{conditions}\n[Service]\nRestart=always\nRestartSec=2\n{service}"
    changed = owned.put(drop_in(unit), text)
    if changed or "yes" in run("systemctl", "show", "--property=NeedDaemonReload", "--value", unit):
        systemctl("daemon-reload")
    return text


def enable(unit: str) -> None:
    if not is_enabled(unit):
        systemctl("enable", unit)


class Applied:
    """What a step last succeeded with. Files alone cannot say: an attempt may have ended after writing them."""

    def __init__(self, state: Path, step: str, *inputs: object) -> None:
        self._path = state / f"applied-{step}"
        self._digest = hashlib.sha256(repr(inputs).encode()).hexdigest()

    def holds(self) -> bool:
        return public_files.holds(self._path, self._digest)

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    def record(self) -> None:
        if not self.holds():
            write_atomic(self._path, self._digest)


def listening(port: int) -> bool:
    """Read from the kernel, because Slurm logs an error for each connection that says nothing."""
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            rows += [line.split() for line in Path("/proc/net", table).read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def start(unit: str, *, again: bool = False, ready: Callable[[], bool] = lambda: True) -> None:
    enable(unit)
    failed = False
    if again or not is_active(unit):
        failed = bool(attempt("systemctl", "restart", unit, seconds=_START_SECONDS).returncode)
    deadline = time.monotonic() + _START_SECONDS
    while not failed and is_active(unit) and time.monotonic() < deadline:
        if ready():
            return
        time.sleep(0.1)
    log = attempt("journalctl", "--unit", unit, "--lines=30", "--output=cat", "--no-pager").stdout
    # Debian's Slurm complains of PMIx at every start, to no effect.
    errors = [line for line in log.splitlines() if re.search("(?i)error|fatal", line) and "pmix" not in line]
    said = f" ({' '.join(errors[-2:])[:600]})" if errors else ""
    raise Unavailable(f"{unit} does not start{said}; `journalctl -u {unit}` on this machine says more")


def stop(unit: str) -> None:
    """Stops and disables it, if it is llmgw's."""
    if not is_ours(unit):
        return
    if is_enabled(unit):
        systemctl("disable", unit)
    if states(unit)[unit] not in ("inactive", "failed"):
        systemctl("stop", unit)


def release(unit: str) -> None:
    if is_ours(unit):
        stop(unit)
        drop_in(unit).unlink()
        with suppress(OSError):
            drop_in(unit).parent.rmdir()
