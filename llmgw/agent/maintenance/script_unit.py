"""The process that runs one script and records its end. It has a systemd unit of its own, and outlives the agent.

`python -m llmgw.agent.maintenance.script_unit FOLDER SECONDS`
"""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from llmgw.proto.turns import LONGEST_OUTPUT, ScriptEnd
from llmgw.util import spares
from llmgw.util.files import write_atomic

SCRIPT, STARTED, OUTPUT, END = "script", "started", "output", "end.json"
SAVE_EVERY = 1.0
TIME_TO_STOP = 10.0


class _Output:
    """The end of what the script has printed. It is saved as it comes, in case the machine goes down."""

    def __init__(self, pipe: int, file: Path) -> None:
        self._pipe, self._file = pipe, file
        self._kept, self._saved, self._saved_at = b"", b"", 0.0

    def read(self, patience: float) -> None:
        if select.select([self._pipe], [], [], patience)[0]:
            # As much as the pipe holds, so that one read after the script's end misses nothing.
            self.add(os.read(self._pipe, fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ)))
        if time.monotonic() - self._saved_at > SAVE_EVERY:
            self.save()

    def add(self, data: bytes) -> None:
        self._kept = (self._kept + data)[-LONGEST_OUTPUT:]

    def save(self) -> None:
        if self._kept != self._saved:
            # A full disk must not end a script that is half done.
            with suppress(OSError):
                write_atomic(self._file, self._kept)
            self._saved, self._saved_at = self._kept, time.monotonic()


def _follow(process: subprocess.Popen[bytes], output: _Output, seconds: float) -> bool:
    """Whether it has ended in time. Its children may keep the pipe open for longer."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        output.read(0.1)
    output.read(0)
    return process.returncode is not None


def _run(script: Path, seconds: float, pipe: int, output: _Output) -> ScriptEnd:
    first_line = script.read_bytes().partition(b"\n")[0]
    shell = [] if first_line.startswith(b"#!") else [shutil.which("bash") or "/bin/sh"]
    try:
        process = subprocess.Popen(
            [*shell, script], stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, cwd="/", process_group=0
        )
    except OSError as error:
        output.add(b"cannot start it with %s: %s\n" % (first_line[:200], str(error.strerror).encode()))
        return ScriptEnd(outcome="exited", status=127)
    if _follow(process, output, seconds):
        return ScriptEnd(outcome="exited", status=process.returncode)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    # systemd kills whatever is left of the unit.
    _follow(process, output, TIME_TO_STOP)
    return ScriptEnd(outcome="timed out")


def main(folder: Path, seconds: float) -> None:
    if (folder / STARTED).exists():
        return
    # A script that fills the disk must still have its end recorded.
    spares.reserve(folder / END)
    # On the disk before the script starts, so that not even a power cut has it run twice.
    write_atomic(folder / STARTED, "")
    read_end, write_end = os.pipe()
    output = _Output(read_end, folder / OUTPUT)
    end = _run(folder / SCRIPT, seconds, write_end, output)
    output.save()
    write_atomic(folder / END, end.model_dump_json())
    # It may hold a password.
    (folder / SCRIPT).unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
