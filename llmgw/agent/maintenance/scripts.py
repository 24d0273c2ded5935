"""Runs an operator's script as root, at most once for each permit, and tells how it ended."""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from llmgw.agent.maintenance import script_unit
from llmgw.agent.maintenance.script_unit import END, OUTPUT, SCRIPT, STARTED
from llmgw.host import own_unit, systemd
from llmgw.host.programs import run
from llmgw.proto.turns import Permit, ScriptEnd
from llmgw.util.errors import Refused
from llmgw.util.files import exclusive, private_dir, sync_folder, write_atomic

UNIT = "llmgw-script.service"
"""One name for all, so that no two scripts ever run together."""
ATTEMPT = "attempt"
"""The file that names the turn which started a run."""
LOOK_EVERY = 0.2
RUNS_KEPT = 20


def is_running() -> bool:
    return systemd.properties(UNIT, "ActiveState")["ActiveState"] not in ("inactive", "failed")


class Scripts:
    """Keeps a folder for each run of a script, which says whether it has started and how it ended."""

    def __init__(self, data_dir: Path, node: str) -> None:
        self._root, self._node = data_dir.absolute() / "scripts", node

    def run(self, permit: Permit, beat: Callable[[], None]) -> ScriptEnd:
        """A second call with the same permit only waits for the first one's script."""
        own_unit.require()
        folder = self._root / permit.run
        with exclusive(private_dir(self._root) / "lock", beat):
            self._wait(beat)
            if not (folder / STARTED).exists():
                # Raises if the step was called off meanwhile.
                beat()
                self._start(folder, permit)
                self._wait(beat)
            # Also that of a run which did not end.
            (folder / SCRIPT).unlink(missing_ok=True)
        if (folder / END).exists():
            return ScriptEnd.model_validate_json((folder / END).read_bytes())
        if (folder / STARTED).exists():
            inherited = (folder / ATTEMPT).exists() and (folder / ATTEMPT).read_text() != permit.attempt
            return ScriptEnd(outcome="unknown", inherited=inherited)
        raise Refused(f"the script was not started: {systemd.journal_tail(UNIT, 3)}")

    def output(self, permit: Permit) -> str:
        try:
            return (self._root / permit.run / OUTPUT).read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _start(self, folder: Path, permit: Permit) -> None:
        runs = sorted(self._root.glob("*/"), key=lambda each: each.stat().st_mtime)
        for old in runs[:-RUNS_KEPT]:
            shutil.rmtree(old)
        write_atomic(private_dir(folder) / SCRIPT, permit.script, 0o700)
        write_atomic(folder / ATTEMPT, permit.attempt)
        sync_folder(self._root)
        run(
            "systemd-run",
            "--collect",
            f"--unit={UNIT}",
            "--description=A script of llmgw node roll",
            "--property=TimeoutStopSec=10",
            "--property=OOMPolicy=continue",
            "--setenv=HOME=/root",
            "--setenv=DEBIAN_FRONTEND=noninteractive",
            f"--setenv=LLMGW_NODE={self._node}",
            *(sys.executable, "-I", "-m", script_unit.__name__),
            # systemd expands variables in the arguments.
            *(str(folder).replace("$", "$$"), str(permit.seconds)),
        )

    @staticmethod
    def _wait(beat: Callable[[], None]) -> None:
        while is_running():
            beat()
            time.sleep(LOOK_EVERY)
