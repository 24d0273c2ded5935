"""Running a program that asks the hardware, and that may therefore hang where no signal reaches it."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmgw.util.readable import format_duration, format_size

MAX_OUTPUT = 8 * 2**20


class NoAnswer(Exception):
    """A program gave no usable answer. The text continues a sentence that begins with its name."""


class TooSlow(NoAnswer):
    """A program did not end in time."""


@dataclass(frozen=True)
class Answer:
    """The exit status and the output of a program that has ended."""

    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        # Where a document was printed as well, the cause is in the lines that are not part of it.
        lines = [line for line in f"{self.out}\n{self.err}".splitlines() if not line.lstrip().startswith("<")]
        words = " ".join(" ".join(lines).split())[-400:].rstrip(".")
        ending = f"exit code {self.status}" if self.status >= 0 else f"signal {-self.status}"
        return f"failed with {ending}" + (f": {words}" if words else "")


class Probe:
    """Runs one program at a time. While the last has not died, it starts no other."""

    def __init__(self) -> None:
        self._last: subprocess.Popen[bytes] | None = None

    def run(
        self, command: Sequence[str | Path], timeout: float, env: Mapping[str, str] | None = None
    ) -> Answer:
        if self._last and self._last.poll() is None:
            raise TooSlow(f"is stuck in the kernel (pid {self._last.pid}) and cannot be killed")
        try:
            self._last = process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,
            )
        except OSError as error:
            raise NoAnswer(f"cannot be run: {error.strerror}") from None
        assert process.stdout and process.stderr
        deadline = time.monotonic() + timeout
        try:
            with process.stdout, process.stderr:
                out, err = _read([process.stdout.fileno(), process.stderr.fileno()], deadline)
            return Answer(process.wait(max(0.1, deadline - time.monotonic())), out, err)
        except (TimeoutError, subprocess.TimeoutExpired):
            raise TooSlow(f"gave no answer in {format_duration(timeout)}") from None
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Kills the program that is running, if one is. `subprocess.run` would wait for its death for ever."""
        if (process := self._last) and process.returncode is None:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(0.5)


def _read(pipes: list[int], deadline: float) -> list[str]:
    received = {pipe: bytearray() for pipe in pipes}
    with selectors.PollSelector() as waiting:
        for pipe in pipes:
            waiting.register(pipe, selectors.EVENT_READ)
        while waiting.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            for ready, _ in waiting.select(left):
                if not (data := os.read(ready.fd, 2**16)):
                    waiting.unregister(ready.fd)
                received[ready.fd] += data
                if len(received[ready.fd]) > MAX_OUTPUT:
                    raise NoAnswer(f"printed more than {format_size(MAX_OUTPUT)}")
    return [data.decode(errors="replace") for data in received.values()]
