"""Watches the machine from threads of its own, so that a program that hangs never delays a report."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from llmgw.host import machine, power, supplied
from llmgw.host.gpu_memory import ours_and_foreign
from llmgw.host.health import BaselineFile, Verdict
from llmgw.host.nvidia import Fault, Smi
from llmgw.host.probe import Probe
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.reports import Gpu, GpuLoad, InstalledEngine
from llmgw.util.tasks import in_background

log = logging.getLogger(__name__)

_SILENT = Fault(
    "nvidia-smi has not answered yet", "If this lasts, run it by hand and read `dmesg | grep -i nvrm`"
)


@dataclass(frozen=True)
class Intervals:
    """Says how often the inventory polls and how long it waits, in seconds."""

    gpus: float = 5.0
    """The shortest pause between polls. A slow nvidia-smi gets up to six times as long."""
    patience: float = 20.0
    """With one run of nvidia-smi. Eight GPUs without persistence mode can take over ten seconds."""
    others: float = 30.0


@dataclass(frozen=True)
class GpuState:
    """What the last poll found of the GPUs, ready for the node's report."""

    gpus: list[Gpu] = field(default_factory=list)
    loads: list[GpuLoad] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    driver: str | None = None
    cuda: str | None = None
    unified: int = 0
    """Host memory that this node's engines hold through a GPU."""


def _rounded(watts: float | None) -> float | None:
    return None if watts is None else round(watts, -1)


def state_of(verdict: Verdict, engines: Collection[int]) -> GpuState:
    loads, unified = [], 0
    for index, card in verdict.cards.items():
        ours, foreign = ours_and_foreign(card, engines)
        if card.gpu.unified_memory:
            unified += ours
        foreign = foreign and machine.coarse(foreign)
        loads.append(GpuLoad(index=index, power_draw=_rounded(card.power_draw), foreign_memory=foreign))
    problems = [str(fault)[-2000:] for fault in verdict.faults]
    return GpuState(verdict.gpus, loads, problems, verdict.baseline.driver, verdict.baseline.cuda, unified)


class Inventory:
    """Polls the GPUs, the power draw and the supplied engines in threads, and keeps the latest answers."""

    def __init__(
        self,
        config: AgentConfig,
        engine_pids: Callable[[], Collection[int]],
        intervals: Intervals | None = None,
    ) -> None:
        """`engine_pids` gives the leaders of this node's engines' process groups."""
        self._programs, self._engine_pids, self._intervals = (
            config.supplied_engines,
            engine_pids,
            intervals or Intervals(),
        )
        self._smi, self._baseline = Smi(config.nvidia_smi), BaselineFile(config.data_dir)
        self._probes = {name: Probe() for name in ("power", *self._programs)}
        self._state = state_of(self._baseline.compare(_SILENT), ())
        self._overdue_at = float("inf")
        self._tried: dict[str, tuple[int, int] | None] = {}
        self._first = {name: threading.Event() for name in ("gpus", *self._programs)}
        self._stopped = threading.Event()
        self.power: float | None = None
        self.supplied: dict[str, InstalledEngine] = dict.fromkeys(self._programs, supplied.UNKNOWN)

    @property
    def state(self) -> GpuState:
        # No timeout covers starting a program from a network disk that hangs.
        if time.monotonic() > self._overdue_at:
            return replace(self._state, loads=[], problems=[str(_SILENT)])
        return self._state

    def start(self) -> list[Future[None]]:
        """A watcher ends only with `stop`, or with an error."""
        polls = {"gpus": self._poll_gpus, "power": self._poll_power}
        polls |= {name: partial(self._poll_engine, name, path) for name, path in self._programs.items()}
        return [in_background(partial(self._repeat, name, poll)) for name, poll in polls.items()]

    def await_first_look(self, at_most: float) -> None:
        deadline = time.monotonic() + at_most
        for looked in self._first.values():
            looked.wait(max(0.0, deadline - time.monotonic()))

    def stop(self) -> None:
        self._stopped.set()
        for probe in (self._smi.probe, *self._probes.values()):
            probe.abandon()

    def _repeat(self, name: str, poll: Callable[[], float]) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            pause = poll()
            if name in self._first:
                self._first[name].set()

    def _poll_gpus(self) -> float:
        intervals, began = self._intervals, time.monotonic()
        self._overdue_at = began + 3 * intervals.patience
        # Before and after, so that an engine that starts or ends meanwhile is not taken for a stranger.
        engines = set(self._engine_pids())
        reading = self._smi.read(intervals.patience)
        if self._stopped.is_set():
            return 0.0
        state = state_of(self._baseline.update(reading), engines.union(self._engine_pids()))
        if state.problems != self._state.problems and (state.problems or self._first["gpus"].is_set()):
            log.warning("GPU health: %s", "; ".join(state.problems) or "recovered")
        self._state, self._overdue_at = state, float("inf")
        if state.problems:
            return intervals.gpus
        return min(max(intervals.gpus, 20 * (time.monotonic() - began)), 6 * intervals.gpus)

    def _poll_power(self) -> float:
        had, self.power = self.power, _rounded(power.measure(self._probes["power"]))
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
