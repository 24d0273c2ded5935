"""The files through which keys' limits and replicas' slots hold across a restart of the gateway."""

import asyncio
import secrets
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from llmgw.gateway.shared import RING, WINDOW, Shared
from llmgw.relay.errors import ApiError
from llmgw.util.files import read_system_file

EVERY = 0.25
STALE_AFTER = 5.0
"""A gateway that has not written its counts for so long was killed, or was not replaced after all."""
_BOOT = Path("/proc/sys/kernel/random/boot_id")

Counts = dict[int, int]
"""By a key's or a backend's hash."""


class _Rates(msgspec.Struct):
    """The file with what each key has used in the last minute."""

    boot: str
    """The monotonic clock starts again with the machine."""
    keys: dict[int, tuple[int, list[int]]]
    """The second of a key's last use, and its two rings."""


class _Open(msgspec.Struct):
    """The file with the requests that a stopping gateway still has open."""

    at: float
    keys: Counts
    backends: Counts


class Carryover:
    """Passes the counts of keys and backends from a stopping gateway to the next.

    Only the first worker uses it. A file that cannot be read or written costs only the counts.
    """

    def __init__(self, folder: Path, name: str, shared: Shared) -> None:
        self._shared = shared
        self._counters = shared.keys, shared.backends
        self._folder, self._pattern = folder, f"{name}.*.open"
        self._rates_file = folder / f"{name}.minutes"
        self._own = folder / self._pattern.replace("*", secrets.token_hex(6))
        self._inherited: tuple[Counts, Counts] = {}, {}
        """Earlier gateways' open requests, which this worker counts as its own."""

    def load_rates(self) -> None:
        """Call it once, before the workers start."""
        counters, workers = self._shared.keys, self._shared.workers
        with suppress(OSError, msgspec.DecodeError, ApiError):
            rates = msgspec.json.decode(self._rates_file.read_bytes(), type=_Rates)
            if rates.boot != read_system_file(_BOOT):
                return
            for hashed, (second, rings) in rates.keys.items():
                row = counters.find(hashed)
                counters.words[row - 1] = second
                for place, word in enumerate(rings[: 2 * RING], row + workers):
                    counters.words[place] = word

    def load_open(self) -> bool:
        """False once no earlier gateway is left."""
        files = [file for file in self._folder.glob(self._pattern) if file != self._own]
        totals = Counter[int](), Counter[int]()
        for file in files:
            with suppress(OSError, msgspec.DecodeError):
                saved = msgspec.json.decode(file.read_bytes(), type=_Open)
                if (age := abs(time.monotonic() - saved.at)) > WINDOW:
                    file.unlink()
                if age < STALE_AFTER:
                    totals[0].update(saved.keys)
                    totals[1].update(saved.backends)
        with self._shared.lock:
            for counters, inherited, total in zip(self._counters, self._inherited, totals, strict=True):
                for hashed in {*inherited, *total}:
                    with suppress(ApiError):
                        cell = counters.find(hashed) + self._shared.worker
                        counters.words[cell] += total[hashed] - inherited.get(hashed, 0)
                        inherited[hashed] = total[hashed]
        return bool(files)

    async def keep_loading(self) -> None:
        while self.load_open():
            await asyncio.sleep(EVERY)

    def save(self) -> None:
        """For a gateway that is about to start."""
        counters, workers, long_ago = self._shared.keys, self._shared.workers, time.monotonic() - WINDOW
        keys = {
            hashed: (counters.words[row - 1], list(counters.words[row + workers : row + workers + 2 * RING]))
            for hashed, row in counters.rows()
            if counters.words[row - 1] > long_ago
        }
        _write(self._rates_file, _Rates(read_system_file(_BOOT), keys))
        self._save_open()

    def _save_open(self) -> bool:
        """False if no worker has a request open."""
        workers = self._shared.workers
        keys, backends = (
            {
                hashed: count
                for hashed, row in counters.rows()
                if (count := sum(counters.words[row : row + workers]) - inherited.get(hashed, 0)) > 0
            }
            for counters, inherited in zip(self._counters, self._inherited, strict=True)
        )
        _write(self._own, _Open(time.monotonic(), keys, backends))
        return bool(keys or backends)

    async def keep_saving(self, served: asyncio.Event) -> None:
        """From a stop until `served` is set and the other workers have finished too."""
        while self._save_open() or not served.is_set():
            await asyncio.sleep(EVERY)
        with suppress(OSError):
            self._own.unlink()


def _write(file: Path, content: msgspec.Struct) -> None:
    """With no fsync, which would stall every stream for counts that mean nothing after a reboot."""
    with suppress(OSError):
        (unfinished := file.with_name(f".{file.name}")).write_bytes(msgspec.json.encode(content))
        unfinished.replace(file)
