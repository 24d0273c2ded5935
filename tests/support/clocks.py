"""A wrong clock for chosen processes, through libfaketime. The machine's own clock is never touched."""

from pathlib import Path

from llmgw.util.files import write_atomic
from tests.support import debian

DAY = 86400


def _library():
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


class WrongClock:
    """Start a process with `env` among its variables. `set` moves its clock within a second, while it runs."""

    def __init__(self, file, seconds=0):
        if not _library():
            debian.install("libfaketime", unless=_library)
        self._file = Path(file)
        self.set(seconds)
        self.env = {
            "LD_PRELOAD": str(_library()),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_CACHE_DURATION": "1",
            # As when a real clock is set: timeouts and files' times stay as they are.
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }

    def set(self, seconds):
        """Ahead by so much, or behind if it is negative."""
        write_atomic(self._file, f"{seconds:+d}\n", 0o644)

    def program(self, command):
        """For `Cluster.spawn(..., program=)`."""
        return ["env", *(f"{name}={value}" for name, value in self.env.items()), *command]
