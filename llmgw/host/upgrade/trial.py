"""A release on trial. The old agent arms it, the guard switches, and the new agent is told to keep it.

Those are two releases, so the record's name and fields never change their meaning.
"""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from llmgw.host import machine, systemd
from llmgw.host.upgrade import unit
from llmgw.host.upgrade.releases import Releases
from llmgw.proto.onboarding import AGENT_UNIT
from llmgw.proto.reports import TrialReport
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.files import write_atomic

GUARD_UNIT = "llmgw-upgrade-guard.service"
GUARD = "llmgw.host.upgrade.guard"


class Record(TrialReport):
    """The state of the last trial, as the agents and the guard keep it in upgrade.json."""

    patience: float
    boot_id: str
    deadline: float = 0.0
    """By the monotonic clock, which a correction of the time does not move."""


def _guard_unit(python: Path, root: Path) -> str:
    command = systemd.command_line([python, "-I", "-m", GUARD, root])
    return (
        "# llmgw removes this file when the upgrade has ended.\n"
        f"[Unit]\nDescription=llmgw upgrade guard\nBefore={AGENT_UNIT}\n"
        f"RequiresMountsFor={systemd.quoted(root)}\nStartLimitIntervalSec=0\n\n"
        f"[Service]\nExecStartPre={command} before\nExecStart={command} watch\n"
        "Restart=on-failure\nRestartSec=2\nOOMScoreAdjust=-900\n\n"
        "[Install]\nWantedBy=multi-user.target\n"
    )


class Trials:
    """Starts and ends the trial of a new release, and keeps its record."""

    def __init__(self, releases: Releases) -> None:
        self.releases = releases
        self._file = releases.root / "upgrade.json"

    def read(self) -> Record | None:
        """The last trial's record, which stays until the next."""
        with suppress(FileNotFoundError, ValidationError):
            return Record.model_validate_json(self._file.read_bytes())
        return None

    def report(self) -> TrialReport | None:
        return TrialReport.model_validate(dict(record)) if (record := self.read()) else None

    def write(self, record: Record, **changes: object) -> Record:
        record = record.model_copy(update=changes)
        write_atomic(self._file, record.model_dump_json(), 0o644)
        return record

    def arm(self, attempt: str, new: str, patience: float, setup: str) -> None:
        """Safe to repeat. Only the guard switches, so no release is ever tried without one."""
        with self.releases.turn():
            earlier, old = self.read(), self.releases.running()
            if earlier and earlier.attempt == attempt:
                return
            if earlier and earlier.open:
                raise Unavailable(f"the trial of {earlier.new} has yet to end")
            if old is None or old != self.releases.current():
                raise Refused(
                    f"its agent does not run from {self.releases.root / 'current'}; "
                    f"restart {AGENT_UNIT} there, or run `llmgw node add` again"
                )
            if not self.releases.has(new):
                raise Unavailable(f"{new} was removed before it could be tried")
            self.releases.prepare_link(old)
            unit.prepare(unit.of_release(self.releases.folder / new, setup))
            record = Record(
                attempt=attempt, old=old, new=new, state="armed", patience=patience, boot_id=machine.boot_id()
            )
            try:
                python = self.releases.folder / old / "bin/python"
                systemd.install(GUARD_UNIT, _guard_unit(python, self.releases.root))
                self.write(record)
                systemd.systemctl("restart", GUARD_UNIT)
            except (LlmgwError, OSError):
                self.call_off()
                raise

    def keep(self, attempt: str) -> None:
        with self.releases.turn():
            record = self.read()
            if record and (record.attempt, record.state) == (attempt, "kept"):
                return
            if not (
                record
                and (record.attempt, record.state, record.boot_id) == (attempt, "trying", machine.boot_id())
                and record.new == self.releases.running() == self.releases.current()
            ):
                raise Refused("its trial had ended before it was told to keep the release")
            self.write(record, state="kept")

    def call_off(self) -> None:
        """Leaves the link as it is. The caller has the turn."""
        self._file.unlink(missing_ok=True)
        unit.forget()
        if (systemd.UNITS / GUARD_UNIT).exists():
            with suppress(LlmgwError):
                systemd.systemctl("stop", GUARD_UNIT)
                self.remove_guard()

    @staticmethod
    def remove_guard() -> None:
        unit.forget()
        if (file := systemd.UNITS / GUARD_UNIT).exists():
            systemd.systemctl("disable", "--no-reload", GUARD_UNIT)
            file.unlink()
            systemd.systemctl("daemon-reload")

    def tidy(self, older_than: float) -> list[str]:
        with self.releases.turn():
            if (record := self.read()) and record.open:
                # In case the agent that armed it ended before the guard was started.
                systemd.systemctl("start", "--no-block", GUARD_UNIT)
                return []
            return self.remove_unused(older_than)

    def remove_unused(self, older_than: float = 0.0) -> list[str]:
        """Keeps the last release that worked before this one. The caller has the turn."""
        record, current = self.read(), self.releases.current()
        if record and (record.state, record.new) == ("kept", current):
            return self.releases.remove_unused([record.old], older_than)
        failed = record.new if record and record.state == "undone" else None
        others = [name for name in self.releases.newest_first() if name not in (current, failed)]
        return self.releases.remove_unused(others[:1], older_than)


def overdue(record: Record) -> bool:
    return time.monotonic() > record.deadline
