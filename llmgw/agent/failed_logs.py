"""The whole logs of failed replicas, which a node keeps after the replicas' folders are gone."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from llmgw.host import clock
from llmgw.proto.runner import LOG_FILE
from llmgw.util.files import private_dir, write_atomic

MOST_LOGS = 10
KEPT_FOR = 7 * 86400.0
NOTE_CLOCK_EVERY = 3600.0


class FailedLogs:
    """Keeps the logs of this node's last failed replicas, and removes them by age and number."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "failed"
        self._timeline = data_dir / "clock.json"

    def keep(self, replica: str, runner_folder: Path) -> bytes:
        """Copies the log from the runner's folder, and returns it."""
        content = b""
        for name in (f"{LOG_FILE}.1", LOG_FILE):
            with suppress(FileNotFoundError):
                content += (runner_folder / name).read_bytes()
        if content:
            # A full disk must not keep the replica from stopping, nor the server from getting the log.
            with suppress(OSError):
                write_atomic(private_dir(self._folder) / f"{replica}.log", content)
            self.tidy()
        return content

    def tidy(self) -> None:
        """Removes those that are too old, and all but the newest."""
        logs, too_old = [], self._look_at_clock().before(KEPT_FOR)
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                logs.append((path.stat().st_mtime, path))
        for number, (written, path) in enumerate(sorted(logs, reverse=True)):
            if number >= MOST_LOGS or written < too_old:
                path.unlink(missing_ok=True)

    def _look_at_clock(self) -> clock.Timeline:
        try:
            known = clock.Timeline.model_validate_json(self._timeline.read_bytes())
        except (OSError, ValidationError):
            known = None
        reading = clock.read()
        new = known.advanced(reading) if known else clock.Timeline(last=reading)
        if not known or known.jumps != new.jumps or new.passed - known.passed > NOTE_CLOCK_EVERY:
            with suppress(OSError):
                write_atomic(self._timeline, new.model_dump_json())
        return new
