"""Switching slurmd off, so that a controller that is away cannot return and use the node."""

import subprocess
from pathlib import Path

import psutil

from llmgw.agent.slurm import gate
from llmgw.util import spares
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.files import write_atomic

UNIT = "slurmd.service"


def slurmd_runs() -> bool:
    found = psutil.process_iter(["name", "status"])
    return any(
        each.info["name"] == "slurmd" and each.info["status"] != psutil.STATUS_ZOMBIE for each in found
    )


def _systemctl(*arguments: str, seconds: float = 15, check: bool = True) -> bool:
    command = ["systemctl", *arguments, UNIT]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=seconds, check=False)
        failure = (done.stderr.strip()[-500:] or "no reason given") if done.returncode else ""
    except (OSError, subprocess.TimeoutExpired) as error:
        failure = str(error)
    if failure and check:
        raise Refused(f"`{' '.join(command)}` failed: {failure}")
    return not failure


def off(data_dir: Path) -> None:
    enabled = _systemctl("is-enabled", check=False)
    if not gate.slurmd_is_off(data_dir):
        # First, or the agent would start it again. It says what to restore.
        write_atomic(gate.off_mark(data_dir), "enabled" if enabled else "disabled")
    if enabled:
        _systemctl("disable")
    # On its way out slurmd waits for its calls to the controller, for up to two minutes.
    if not _systemctl("stop", seconds=1.5, check=False):
        _systemctl("kill", "--kill-who=main", "--signal=KILL", check=False)
        _systemctl("stop", check=False)
    if slurmd_runs():
        raise Refused(f"Slurm's controller does not answer, and stopping {UNIT} left slurmd running; stop it")


def on(data_dir: Path) -> None:
    mark = gate.off_mark(data_dir)
    # So that a full disk cannot keep a later take-back from switching slurmd off.
    spares.reserve(mark)
    if not gate.slurmd_is_off(data_dir):
        return
    if (before := mark.read_text().strip()) == "enabled":
        _systemctl("enable")
    # llmgw's own unit does not start while the mark is there.
    mark.unlink()
    try:
        _systemctl("start", "--no-block")
    except LlmgwError:
        write_atomic(mark, before)
        raise
