"""Switches a node to a new release, and back again unless the server says in time to keep it.

`python -m llmgw.host.upgrade.guard ROOT before|watch`, under systemd and from the old release, so it needs
nothing of the new one, and no server. It can be killed anywhere and started again.
"""

import logging
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from llmgw.host import machine, systemd
from llmgw.host.upgrade import unit
from llmgw.host.upgrade.releases import Releases
from llmgw.host.upgrade.trial import Record, Trials, overdue
from llmgw.proto.onboarding import AGENT_UNIT
from llmgw.util.errors import LlmgwError
from llmgw.util.logs import log_to_stderr
from llmgw.util.readable import format_duration

log = logging.getLogger(__name__)

POLL = 0.25


def _agent() -> psutil.Process | None:
    pid = systemd.main_pid(AGENT_UNIT)
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid) if pid else None
    return None


def _last_log_line() -> str:
    """The agent's own, if it had any, rather than systemd's about it."""
    with suppress(OSError):
        lines = systemd.journal_tail(AGENT_UNIT, 40).splitlines()
        starts = [index for index, line in enumerate(lines) if line.startswith("Started ")]
        lines = lines[starts[-1] + 1 :] if starts else lines
        own = [line for line in lines if line.strip() and not re.match(rf"{AGENT_UNIT}: |Stopp|Failed", line)]
        return (own or lines or [""])[-1].strip()[-500:]
    return ""


class Guard:
    """Switches the agent to a release on trial, watches it, and rolls back unless it is kept."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._releases = trials, trials.releases

    def before(self) -> None:
        """At boot the agent waits for this, so a release that may have brought the machine down never runs."""
        # Looked at without the turn, which the agent that starts this unit is holding.
        if (record := self._trials.read()) and record.open and record.boot_id != machine.boot_id():
            self._roll_back(record, "reboot", "the node restarted during the trial")

    def watch(self) -> None:
        record = self._begin()
        if record and record.state == "trying":
            record = self._follow(record)
        if record and record.state == "undoing":
            self._restart_old_agent(record)
        with self._releases.turn():
            if not ((last := self._trials.read()) and last.open):
                self._trials.remove_guard()

    def _begin(self) -> Record | None:
        with self._releases.turn():
            record = self._trials.read()
            if record is None or record.state != "armed":
                return record
            try:
                # Noted first: whatever happens from here on is undone.
                record = self._trials.write(
                    record, state="trying", deadline=time.monotonic() + record.patience
                )
                log.info("switching from %s to %s", record.old, record.new)
                self._releases.switch(record.new)
                unit.switch("new")
                systemd.systemctl("restart", AGENT_UNIT)
                return self._trials.write(record, deadline=time.monotonic() + record.patience)
            except (LlmgwError, OSError) as error:
                why = f"the new agent could not be started: {error}"
        return self._roll_back(record, "crash", why)

    def _follow(self, record: Record) -> Record | None:
        agent = _agent()
        while (now := self._trials.read()) and now.attempt == record.attempt and now.state == "trying":
            if self._releases.current() != now.new:
                return self._roll_back(now, "interrupted", "the switch to the new release was cut short")
            if agent is None or not machine.is_alive(agent):
                words = _last_log_line()
                return self._roll_back(
                    now, "crash", f"the new agent stopped: {words}" if words else "the new agent stopped"
                )
            if overdue(now):
                why = f"the server did not confirm the new agent within {format_duration(now.patience)}"
                return self._roll_back(now, "timeout", why)
            time.sleep(POLL)
        return now

    def _roll_back(self, record: Record, cause: str, why: str) -> Record | None:
        with self._releases.turn():
            now = self._trials.read()
            if now is None or now.attempt != record.attempt or not now.open:
                return now
            log.warning("rolling back to %s: %s", now.old, why)
            # Any other release was put there by `node add`.
            if self._releases.current() == now.new:
                self._releases.switch(now.old)
            unit.switch("old")
            if now.state != "undoing":
                now = now.model_copy(update={"state": "undoing", "cause": cause, "why": why[:1000]})
                # A full disk must not keep the old agent from coming back.
                with suppress(OSError):
                    self._trials.write(now)
            return now

    def _restart_old_agent(self, record: Record) -> None:
        program = ""
        with suppress(psutil.Error):
            program = agent.exe() if (agent := _agent()) else ""
        if not program or self._releases.of_program(program) != self._releases.current():
            systemd.systemctl("restart", AGENT_UNIT)
        with self._releases.turn():
            if (now := self._trials.read()) and now.attempt == record.attempt:
                self._trials.write(record, state="undone")


def main() -> None:
    log_to_stderr()
    root, verb = sys.argv[1:]
    guard = Guard(Trials(Releases(Path(root))))
    try:
        {"before": guard.before, "watch": guard.watch}[verb]()
    except (LlmgwError, OSError) as error:
        sys.exit(f"the guard starts again after: {error}")


if __name__ == "__main__":
    main()
