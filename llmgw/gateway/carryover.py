"""What a stopping gateway tells the next one through files, so that keys' limits and replicas' slots hold for both."""

import asyncio
import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from llmgw.gateway.shared import RING, WINDOW, Shared
from llmgw.relay.errors import ApiError
from llmgw.util.files import fact

EVERY = 0.25
STALE_AFTER = 5.0
"""A gateway that has not written its counts for so long was killed, or was not replaced after all."""
_BOOT = Path("/proc/sys/kernel/random/boot_id")

Counts = dict[int, int]
"""By a key's or a backend's mark."""


class _Minutes(msgspec.Struct):
    boot: str
    """The monotonic clock starts again with the machine."""
    keys: dict[int, tuple[int, list[int]]]
    """The second of a key's last use, and its two rings."""


class _Open(msgspec.Struct):
    at: float
    keys: Counts
    backends: Counts


class Carryover:
    """Only the first worker uses it. A file that cannot be read or written costs only the counts."""

    def __init__(self, folder: Path, name: str, shared: Shared) -> None:
        self._shared = shared
        self._sheets = shared.keys, shared.backends
        self._folder, self._pattern = folder, f"{name}.*.open"
        self._minutes = folder / f"{name}.minutes"
        self._own = folder / self._pattern.replace("*", secrets.token_hex(6))
        self._taken: tuple[Counts, Counts] = {}, {}
        """Earlier gateways' open requests, which this worker counts as its own."""

    def take_minutes(self) -> None:
        """Call it once, before the workers start."""
        sheet, workers = self._shared.keys, self._shared.workers
        with suppress(OSError, msgspec.DecodeError, ApiError):
            minutes = msgspec.json.decode(self._minutes.read_bytes(), type=_Minutes)
            for mark, (second, rings) in minutes.keys.items() if minutes.boot == fact(_BOOT) else ():
                row = sheet.find(mark)
                sheet.words[row - 1] = second
                for place, word in enumerate(rings[: 2 * RING], row + workers):
                    sheet.words[place] = word

    def take_open(self) -> bool:
        """False once no earlier gateway is left."""
        files = [file for file in self._folder.glob(self._pattern) if file != self._own]
        totals: tuple[Counts, Counts] = {}, {}
        for file in files:
            with suppress(OSError, msgspec.DecodeError):
                told = msgspec.json.decode(file.read_bytes(), type=_Open)
                if (age := abs(time.monotonic() - told.at)) > WINDOW:
                    file.unlink()
                for total, counts in zip(totals, (told.keys, told.backends), strict=True):
                    for mark, count in counts.items() if age < STALE_AFTER else ():
                        total[mark] = total.get(mark, 0) + count
        with self._shared.lock:
            for sheet, taken, total in zip(self._sheets, self._taken, totals, strict=True):
                for mark in {*taken, *total}:
                    with suppress(ApiError):
                        cell = sheet.find(mark) + self._shared.worker
                        sheet.words[cell] += total.get(mark, 0) - taken.get(mark, 0)
                        taken[mark] = total.get(mark, 0)
        return bool(files)

    async def keep_taking(self) -> None:
        while self.take_open():
            await asyncio.sleep(EVERY)

    def tell(self) -> None:
        """For a gateway that is about to start."""
        sheet, workers, long_ago = self._shared.keys, self._shared.workers, time.monotonic() - WINDOW
        keys = {
            mark: (sheet.words[row - 1], list(sheet.words[row + workers : row + workers + 2 * RING]))
            for mark, row in sheet.rows()
            if sheet.words[row - 1] > long_ago
        }
        _write(self._minutes, _Minutes(fact(_BOOT), keys))
        self._tell_open()

    def _tell_open(self) -> bool:
        """False if no worker has a request open."""
        workers = self._shared.workers
        keys, backends = (
            {
                mark: count
                for mark, row in sheet.rows()
                if (count := sum(sheet.words[row : row + workers]) - taken.get(mark, 0)) > 0
            }
            for sheet, taken in zip(self._sheets, self._taken, strict=True)
        )
        _write(self._own, _Open(time.monotonic(), keys, backends))
        return bool(keys or backends)

    async def keep_telling(self, served: asyncio.Event) -> None:
        """From a stop until `served` is set and the other workers have finished too."""
        while self._tell_open() or not served.is_set():
            await asyncio.sleep(EVERY)
        with suppress(OSError):
            self._own.unlink()


def _write(file: Path, content: msgspec.Struct) -> None:
    """With no fsync, which would stall every stream for counts that mean nothing after a reboot."""
    with suppress(OSError):
        (unfinished := file.with_name(f".{file.name}")).write_bytes(msgspec.json.encode(content))
        unfinished.replace(file)
