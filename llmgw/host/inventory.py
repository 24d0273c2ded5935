"""Watches the machine from threads of its own, so that a program that hangs never delays a report."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmgw.host import power, supplied
from llmgw.host.gpu_watch import GpuState, GpuWatch, rounded
from llmgw.host.probe import Probe
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.reports import InstalledEngine
from llmgw.util.tasks import in_background


@dataclass(frozen=True)
class Intervals:
    """Says how often the inventory polls and how long it waits, in seconds."""

    gpus: float = 5.0
    """The shortest pause between polls. A slow nvidia-smi gets up to six times as long."""
    patience: float = 20.0
    """With one run of nvidia-smi. Eight GPUs without persistence mode can take over ten seconds."""
    kernel_log: float = 0.5
    others: float = 30.0


class Inventory:
    """Polls the GPUs, the power draw and the supplied engines in threads, and keeps the latest answers."""

    def __init__(
        self,
        config: AgentConfig,
        engine_pids: Callable[[], Collection[int]],
        intervals: Intervals | None = None,
    ) -> None:
        """`engine_pids` gives the leaders of this node's engines' process groups."""
        self._programs, self._intervals = config.supplied_engines, intervals or Intervals()
        self.gpus = GpuWatch(config, engine_pids, self._intervals.patience)
        self._probes = {name: Probe() for name in ("power", *self._programs)}
        self._tried: dict[str, tuple[int, int] | None] = {}
        self._first = {name: threading.Event() for name in ("gpus", *self._programs)}
        self._stopped = threading.Event()
        self.power: float | None = None
        self.supplied: dict[str, InstalledEngine] = dict.fromkeys(self._programs, supplied.UNKNOWN)

    @property
    def state(self) -> GpuState:
        return self.gpus.state

    def start(self) -> list[Future[None]]:
        """A watcher ends only with `stop`, or with an error."""
        # First, so that the first look at the GPUs has what was logged while no agent ran.
        self.gpus.read_kernel_log()
        polls = {"gpus": self._poll_gpus, "kernel log": self._poll_kernel_log, "power": self._poll_power}
        polls |= {name: partial(self._poll_engine, name, path) for name, path in self._programs.items()}
        return [in_background(partial(self._repeat, name, poll)) for name, poll in polls.items()]

    def await_first_look(self, at_most: float) -> None:
        deadline = time.monotonic() + at_most
        for looked in self._first.values():
            looked.wait(max(0.0, deadline - time.monotonic()))

    def stop(self) -> None:
        self._stopped.set()
        self.gpus.stop()
        for probe in self._probes.values():
            probe.abandon()

    def _repeat(self, name: str, poll: Callable[[], float]) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            pause = poll()
            if name in self._first:
                self._first[name].set()

    def _poll_gpus(self) -> float:
        shortest, began = self._intervals.gpus, time.monotonic()
        self.gpus.poll()
        if self.state.problems:
            return shortest
        return min(max(shortest, 20 * (time.monotonic() - began)), 6 * shortest)

    def _poll_kernel_log(self) -> float:
        return self._intervals.kernel_log if self.gpus.read_kernel_log() else self._intervals.others

    def _poll_power(self) -> float:
        had, self.power = self.power, rounded(power.measure(self._probes["power"]))
        return self._intervals.others * (10 if had is None and self.power is None else 1)

    def _poll_engine(self, name: str, program: Path) -> float:
        try:
            status = program.stat()
            stamp = (status.st_ino, status.st_ctime_ns)
        except OSError:
            stamp = None
        # Starting vLLM costs many seconds of a core, so one that works is tried again only when it changes.
        if stamp is None or stamp != self._tried.get(name) or self.supplied[name].problem:
            self._tried[name] = stamp
            self.supplied[name] = supplied.try_out(name, program, self._probes[name], 120)
        return self._intervals.others
