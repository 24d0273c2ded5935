"""What a node remembers of the jobs that it has requeued."""

import time
from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError

from llmgw.proto.base import Message
from llmgw.proto.slurm_queue import Count
from llmgw.util.files import private_dir, write_atomic


class _Record(Message):
    """The content of the file."""

    total: Count = 0
    notice_ends: dict[int, float] = Field(default_factory=dict)
    """For each job that has had its SIGTERM, when Slurm kills it."""


class Requeues:
    """Counts requeues, and knows which jobs are still saving their state. It outlasts a restart of the agent."""

    def __init__(self, data_dir: Path) -> None:
        self._file = data_dir / "slurm" / "requeues.json"

    def _read(self) -> _Record:
        try:
            return _Record.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return _Record()

    def total(self) -> int:
        return self._read().total

    def saving(self) -> dict[int, float]:
        """The jobs whose notice has yet to end, each with the time at which it does."""
        return {job: ends for job, ends in self._read().notice_ends.items() if ends > time.time()}

    def note(self, job: int, kill_wait: float, *, requeued: bool) -> None:
        """The job has had its SIGTERM."""
        notice_ends = self.saving() | {job: time.time() + kill_wait}
        record = _Record(total=self.total() + int(requeued), notice_ends=notice_ends)
        # A full disk must not hold up a take-back.
        with suppress(OSError):
            private_dir(self._file.parent)
            write_atomic(self._file, record.model_dump_json())
