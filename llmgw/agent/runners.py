"""A node's runners: starting them, finding them again, and stopping them."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import ValidationError

from llmgw.agent.ledger import Entry, Ledger, already_stopped
from llmgw.host.machine import is_alive
from llmgw.proto.ports import RUNNER_PORTS, PortRange
from llmgw.proto.reports import ShardReport
from llmgw.proto.runner import LOCK_FILE, SPEC_FILE, STATUS_FILE, RunnerSpec, RunnerStatus
from llmgw.runner.leftovers import kill_leftover, kill_strays
from llmgw.runner.status import read_status
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.files import explain, in_use, locked, private_dir, write_atomic

MODULE = "llmgw.runner"
RUNNER_LOG = "runner.log"
START_TIMEOUT = 60.0
STOP_MARGIN = 60.0
HALT_TIMEOUT = 10.0
RETRY_AFTER = 15.0
"""For a runner that could not be revived. Just after a boot, its address or its disk may not be there yet."""
_POLL = 0.02


class Runners:
    """Starts, restarts and stops this node's runner processes.

    It holds nothing in memory that matters, so a new agent adopts what an earlier one started.
    """

    def __init__(self, data_dir: Path) -> None:
        self.ledger = Ledger(data_dir)
        self._root = private_dir(data_dir / "replicas")
        self.ledger.reserve_space()
        self._stopping: set[str] = set()
        """Stops that the ledger could not record."""
        self._kill_at: dict[str, float] = {}
        """So that a stop which is asked for again keeps its first deadline."""
        self._children: list[subprocess.Popen[bytes]] = []
        self._cannot_start: dict[str, tuple[str, float]] = {}
        """Why, and since when."""

    def folder(self, replica: str) -> Path:
        return self._root / replica

    def alive(self, replica: str) -> bool:
        try:
            return in_use(self.folder(replica) / LOCK_FILE)
        except FileNotFoundError:
            return False

    def status(self, replica: str) -> RunnerStatus | None:
        return read_status(self.folder(replica) / STATUS_FILE)

    @contextmanager
    def _turn(self, replica: str, *, wait: bool = True) -> Iterator[None]:
        """One start, revival or stop of a replica at a time."""
        with locked(private_dir(self.folder(replica)) / "turn.lock", wait=wait):
            yield

    def start(
        self,
        replica: str,
        entry: Entry,
        memory_of: Mapping[str, int | None],
        spec_for: Callable[[Path], RunnerSpec],
    ) -> None:
        """Safe to repeat. `spec_for` is given the replica's folder."""
        try:
            self.ledger.claim(replica, entry, memory_of)
            with self._turn(replica):
                # Again: a stop may have passed while this start waited for its turn.
                self.ledger.claim(replica, entry, memory_of)
                if replica in self._stopping:
                    raise already_stopped(replica)
                if not self.alive(replica):
                    folder = self.folder(replica)
                    spec = spec_for(folder)
                    self._refuse_lone_rank(spec)
                    write_atomic(folder / SPEC_FILE, spec.model_dump_json())
                    self._spawn(replica)
        except OSError as error:
            raise explain(error, None if error.filename else self._root) from None

    def _refuse_lone_rank(self, spec: RunnerSpec) -> None:
        """A rank that has run before cannot meet its peers again."""
        if spec.rank is not None and (status := self.status(spec.replica)):
            kill_leftover(status)
            kill_strays(self.folder(spec.replica))
            raise Refused(
                status.detail
                if status.state == "failed"
                else f"rank {spec.rank}: its runner ended, or its node restarted"
            )

    def _spawn(self, replica: str) -> None:
        folder = self.folder(replica)
        with (folder / RUNNER_LOG).open("wb") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", MODULE, str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        self._children.append(child)
        deadline = time.monotonic() + START_TIMEOUT
        while not ((status := self.status(replica)) and status.runner_pid == child.pid):
            if child.poll() is not None or time.monotonic() > deadline:
                child.kill()
                words = (folder / RUNNER_LOG).read_text(errors="replace").strip().rpartition("\n")[2]
                if not words and not shutil.disk_usage(folder).free:
                    words = f"the disk that holds {folder} is full; free some space"
                raise Refused(f"the runner did not start: {words[-800:] or 'it gave no reason'}")
            time.sleep(_POLL)
        self._cannot_start.pop(replica, None)

    def missing(self) -> list[str]:
        """Runners that should be there and are not, as after a reboot or a `kill -9`."""
        for child in [child for child in self._children if child.poll() is not None]:
            self._children.remove(child)
        state = self.ledger.read()
        now = time.monotonic()
        resting = {each for each, (_, at) in self._cannot_start.copy().items() if now - at < RETRY_AFTER}
        wanted = state.replicas.keys() - state.stopped.keys() - self._stopping - resting
        return sorted(replica for replica in wanted if not self.alive(replica))

    def revive(self, host: str, ports: PortRange = RUNNER_PORTS) -> None:
        for replica in self.missing():
            with suppress(BlockingIOError), self._turn(replica, wait=False):
                self._revive(replica, host, ports)

    def _revive(self, replica: str, host: str, ports: PortRange) -> None:
        file = self.folder(replica) / SPEC_FILE
        stopped = replica in self.ledger.read().stopped or replica in self._stopping
        if stopped or self.alive(replica) or not file.exists():
            return
        try:
            spec = RunnerSpec.model_validate_json(file.read_bytes())
            self._refuse_lone_rank(spec)
            if (spec.host, spec.ports) != (host, ports):
                write_atomic(file, spec.model_copy(update={"host": host, "ports": ports}).model_dump_json())
            self._spawn(replica)
        except (LlmgwError, OSError, ValidationError) as error:
            why = explain(error) if isinstance(error, OSError) else error
            self._cannot_start[replica] = (str(why)[:1000], time.monotonic())

    def reports(self) -> dict[str, ShardReport]:
        reports = {}
        for replica, entry in self.ledger.read().replicas.items():
            status = self.status(replica)
            if failure := self._cannot_start.get(replica):
                status = RunnerStatus(state="failed", runner_pid=0, port=0, detail=failure[0])
            elif status and not self.alive(replica):
                status = status.model_copy(update={"state": "stopped", "pid": None})
            seen = {"gpus": sorted(entry.gpus.values()), "status": status}
            reports[replica] = ShardReport.model_validate(dict(entry) | seen)
        return reports

    def stop(
        self,
        replica: str,
        tick: Callable[[], None] = lambda: None,
        *,
        at_once: bool = False,
        confirm_free: Callable[[], None] = lambda: None,
    ) -> None:
        """When this returns, the engine is gone and the replica never starts again.

        `confirm_free` is asked once the engine has ended. It raises to keep the GPUs in the ledger.
        """
        try:
            self.ledger.mark_stopped(replica)
        except (LlmgwError, OSError):
            # The engine must end even if the ledger is damaged, or its disk has turned read-only.
            self._stopping.add(replica)
        patience = STOP_MARGIN
        # A turn of its own first, so that a start that is under way has ended before the runner is looked for.
        # If the turn's file cannot be made, no start has it either.
        with suppress(OSError), self._turn(replica):
            pass
        with suppress(OSError, ValidationError):
            spec = RunnerSpec.model_validate_json((self.folder(replica) / SPEC_FILE).read_bytes())
            patience += spec.finish_streams
        if at_once:
            self._end(replica, signal.SIGINT, HALT_TIMEOUT, tick)
        else:
            kill_at = self._kill_at.setdefault(replica, time.monotonic() + patience)
            self._end(replica, signal.SIGTERM, kill_at - time.monotonic(), tick)
        self._kill_at.pop(replica, None)
        if self.status(replica):
            confirm_free()
        if replica in self._stopping:
            # With no spec, the next agent cannot revive it. Deleting its files may also make room for the ledger.
            shutil.rmtree(self.folder(replica), ignore_errors=True)
            self.ledger.mark_stopped(replica)
            self._stopping.discard(replica)
        self.ledger.release(replica)
        self._cannot_start.pop(replica, None)
        shutil.rmtree(self.folder(replica), ignore_errors=True)

    def halt_all(self) -> None:
        """Ends every engine at once and keeps the ledger, so that the next agent starts them again."""
        for replica in self.ledger.read().replicas:
            self._end(replica, signal.SIGINT, HALT_TIMEOUT, lambda: None)

    def _end(self, replica: str, first: signal.Signals, patience: float, tick: Callable[[], None]) -> None:
        deadline, sent = time.monotonic() + patience, None
        runners = self._processes(replica)
        while (runners := [each for each in runners if is_alive(each)]) or self.alive(replica):
            number = first if time.monotonic() < deadline else signal.SIGKILL
            if number != sent:
                for each in runners:
                    with suppress(psutil.NoSuchProcess):
                        each.send_signal(number)
                sent = number
            tick()
            time.sleep(_POLL)
        if status := self.status(replica):
            kill_leftover(status)
            kill_strays(self.folder(replica))

    def _processes(self, replica: str) -> list[psutil.Process]:
        """By command line: a runner whose agent ended just after starting it has no lock or status yet."""
        found = []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                line = process.cmdline()
                if line[-3:-1] == ["-m", MODULE] and self.folder(replica).samefile(line[-1]):
                    # Another user's look-alike could not be signalled, and would be waited for in vain.
                    process.send_signal(0)
                    found.append(process)
        return found
