"""Fetches the embedded Temporal, and keeps it running."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.host.clock import LEAST_JUMP
from llmgw.proto.files import OnTransfer
from llmgw.server.embedded import jail
from llmgw.util.errors import Refused
from llmgw.util.files import private_dir, write_atomic

log = logging.getLogger(__name__)

VERSION = "1.7.0"
UI_PATH = "/temporal"
EXPOSED = (
    "this machine allows neither a network namespace nor signed sockets, which leaves Temporal on loopback with no "
    "authentication: any local user can then run commands on every node"
)
MARK_EVERY = 10.0

_SETTINGS = {
    # With one partition a queue, 200 idle nodes cost a quarter of the CPU and under half of the memory.
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    # Each node keeps one poll open, and by default the 1,201st is refused.
    "frontend.namespaceCount": 100_000,
    # After a restart every node polls at once. The defaults are 1,200 to 3,000 calls a second.
    **dict.fromkeys(("frontend.rps", "frontend.namespaceRPS", "matching.rps", "history.rps"), 50_000),
    # By default, each node's queue is written once a minute, even when it is empty.
    "matching.updateAckInterval": '"5m"',
    # Takes a third off the time between one activity and the next.
    "history.transferProcessorMaxPollRPS": 1000,
    # Otherwise every workflow that has ended stays in memory, until there are 128,000 of them.
    "history.cacheTTL": '"5m"',
    "history.eventsCacheTTL": '"5m"',
    "history.cacheBackgroundEvict": '{"Enabled": true}',
    # The least allowed. It holds events for replication to other clusters, and takes tens of MB as it fills.
    "history.xdcCacheMaxSizeBytes": 64 * 1024,
}
_JAIL = [sys.executable, "-I", "-S", jail.__file__]


def fetch(cache: Cache, on_transfer: OnTransfer) -> Path:
    return conda.tool(cache, [f"temporalio-cli =={VERSION}"], on_transfer) / "bin" / "temporal"


def _allows(mode: str) -> bool:
    return subprocess.run([*_JAIL, mode], capture_output=True, check=False).returncode == 0


def can_isolate() -> bool:
    """Whether this machine gives the caller a namespace."""
    return _allows("namespace")


def choose_mode(*, loopback_accepted: bool) -> str:
    """How `jail` is to close Temporal's ports."""
    if closed := next(filter(_allows, ("namespace", "signed")), None):
        return closed
    if not loopback_accepted:
        raise Refused(
            f"{EXPOSED}. Allow user namespaces, or use Linux 5.9 or later with seccomp and TCP-MD5. "
            "If nobody else uses this machine, put `temporal_on_loopback: true` in server.yaml"
        )
    log.warning("%s", EXPOSED)
    return "open"


def forget_databases(folder: Path, but: Path | None = None) -> None:
    """On going back to one, its workflows would go on from where they were, unaware of all since."""
    for file in folder.glob("temporal-*.db*"):
        if not (but and file.name.startswith(but.name)):
            file.unlink()


class EmbeddedTemporal:
    """Runs Temporal as a child of the server, and starts it again when it ends."""

    def __init__(self, folder: Path, *, loopback_accepted: bool) -> None:
        self._folder = private_dir(folder)
        self._folder.chmod(0o700)
        self._mode = choose_mode(loopback_accepted=loopback_accepted)
        # By descriptor, since a socket's path is limited to 107 bytes and the state directory's is not.
        here = f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}"
        self.grpc_socket = f"{here}/{jail.GRPC_SOCKET}"
        self.ui_socket = f"{here}/{jail.UI_SOCKET}"
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = threading.Event()
        self._latest = 0.0
        """The latest time that Temporal's database has seen."""
        with suppress(OSError, ValueError):
            self._latest = float((folder / "latest-time").read_text())

    def own_database(self) -> Path:
        """Temporal cannot migrate its database, so each version has its own. The sweep refills an empty one."""
        own = self._folder / f"temporal-{VERSION}.db"
        forget_databases(self._folder, but=own)
        return own

    def keep_running(self, cache: Cache) -> None:
        """Blocks until `stop`. Raises if Temporal cannot be had, or keeps dying."""
        program = fetch(cache, lambda _: None)
        database = self.own_database()
        command = [str(program), "server", "start-dev", "--db-filename", database.name]
        command += [
            "--sqlite-pragma",
            "journal_mode=WAL",
            "--ui-public-path",
            UI_PATH,
            "--log-level",
            "error",
        ]
        for key, value in _SETTINGS.items():
            command += ["--dynamic-config-value", f"{key}={value}"]
        output, quick_deaths = self._folder / "temporal.log", 0
        while not self._stopped.is_set():
            started = time.monotonic()
            if self._clock_went_back():
                log.warning(
                    "the clock went back, so Temporal starts empty; operations carry on from the store"
                )
                forget_databases(self._folder)
                self._mark_time(time.time())
            with output.open("wb") as file:
                self._process = subprocess.Popen(
                    [*_JAIL, self._mode, *command],
                    cwd=self._folder,
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=file,
                    env={"HOME": str(self._folder), "TEMPORAL_NOTIFY_ON_NEW_VERSION": "false"},
                    start_new_session=True,
                )
            ended_by_itself = self._watch(self._process)
            if self._stopped.is_set():
                return
            if not ended_by_itself:
                continue
            quick_deaths = quick_deaths + 1 if time.monotonic() - started < 5 else 0
            words = output.read_text(errors="replace").strip().rpartition("\n")[2][:500]
            if quick_deaths >= 5:
                raise Refused(
                    f"the embedded Temporal keeps stopping: {words or 'is the disk full?'} (see {output}). "
                    f"If its database is damaged, delete {database}*; operations carry on from the store"
                )
            log.warning("the embedded Temporal stopped, and starts again; its last words: %s", words)
            self._stopped.wait(0.5 * quick_deaths)

    def _clock_went_back(self) -> bool:
        """Temporal fires no timer that is set for a time that it believes to have dealt with already."""
        return time.time() < self._latest - LEAST_JUMP

    def _mark_time(self, now: float) -> None:
        self._latest = now
        with suppress(OSError):
            write_atomic(self._folder / "latest-time", str(now))

    def _watch(self, process: "subprocess.Popen[bytes]") -> bool:
        """Returns once it has ended: with False if it was stopped because of the clock."""
        while not self._clock_went_back():
            if (now := time.time()) > self._latest + MARK_EVERY:
                self._mark_time(now)
            if process.poll() is not None or self._stopped.wait(0.5):
                return True
        assert process.stdin is not None
        process.stdin.close()
        process.wait()
        return False

    def stop(self) -> None:
        self._stopped.set()
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.wait()
