"""The runner's status, and the file that mirrors it."""

import asyncio
import logging
from pathlib import Path

from pydantic import ValidationError

from llmgw.proto.runner import RunnerStatus
from llmgw.util import spares
from llmgw.util.files import explain, write_atomic

log = logging.getLogger(__name__)


def read_status(path: Path) -> RunnerStatus | None:
    try:
        return RunnerStatus.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


class StatusFile:
    """Holds the runner's status, and keeps the file that the agent reads in step with it."""

    def __init__(self, path: Path, first: RunnerStatus) -> None:
        """Raises `OSError` if it cannot be written: nobody would find an engine that started unrecorded."""
        self.current = first
        self._path = path
        self._retry: asyncio.TimerHandle | None = None
        write_atomic(path, first.model_dump_json())
        spares.reserve(path)

    def update(self, **changes: object) -> None:
        self.current = self.current.model_copy(update=changes)
        self._write()

    def _write(self) -> None:
        failing = self._retry is not None
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
        try:
            write_atomic(self._path, self.current.model_dump_json())
        except OSError as error:
            if not failing:
                log.warning("%s", explain(error, self._path))
            self._retry = asyncio.get_running_loop().call_later(0.5, self._write)
