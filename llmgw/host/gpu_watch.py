"""The present state of a node's GPUs, from nvidia-smi and the kernel's log."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from llmgw.host import kernel_log, machine, nvidia, symptoms, xids
from llmgw.host.gpu_memory import ours_and_foreign
from llmgw.host.health import BaselineFile, Verdict
from llmgw.host.nvidia import SILENT, Fault, Smi
from llmgw.host.nvidia_xml import Reading
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.reports import Gpu, GpuLoad

log = logging.getLogger(__name__)

RESET_PATIENCE = 180.0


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


def rounded(watts: float | None) -> float | None:
    return None if watts is None else round(watts, -1)


def _fabric_faults(verdict: Verdict) -> list[Fault]:
    """Fabric Manager's faults, which no repair of a GPU mends. Engines that run are not harmed."""
    cards = [card for card in verdict.cards.values() if card.fabric_state]
    fix = "`sudo llmgw doctor` says what Fabric Manager lacks"
    sick = {gpu.uuid for gpu in verdict.gpus if gpu.fault}
    waiting = [card for card in cards if card.fabric_state != "Completed"]
    # One that is left behind by the others has a fault of its own.
    if waiting := [card for card in waiting if not (card.gpu.uuid in sick and symptoms.lags(card, cards))]:
        return [Fault(f"the NVSwitch fabric's state is {waiting[0].fabric_state}, so CUDA cannot start", fix)]
    if cards and all(card.fabric_error for card in cards) and nvidia.pci_switches(nvidia.PCI_DEVICES):
        return [Fault(f"no GPU has joined the NVSwitch fabric: {cards[0].fabric_error}", fix)]
    return []


def state_of(verdict: Verdict, engines: Collection[int]) -> GpuState:
    loads, unified = [], 0
    for index, card in verdict.cards.items():
        ours, foreign = ours_and_foreign(card, engines)
        if card.gpu.unified_memory:
            unified += ours
        foreign = foreign and machine.coarse(foreign)
        loads.append(GpuLoad(index=index, power_draw=rounded(card.power_draw), foreign_memory=foreign))
    faults = [fault for fault in verdict.faults if not fault.spares_others] + _fabric_faults(verdict)
    problems = [str(fault)[-2000:] for fault in faults]
    return GpuState(verdict.gpus, loads, problems, verdict.baseline.driver, verdict.baseline.cuda, unified)


def _complaints(state: GpuState) -> list[str]:
    return state.problems or [gpu.unusable or "" for gpu in state.gpus if gpu.fault]


class GpuWatch:
    """Keeps the state up to date for several threads. An Xid never waits for nvidia-smi, which a sick GPU can hang."""

    def __init__(
        self, config: AgentConfig, engine_pids: Callable[[], Collection[int]], patience: float
    ) -> None:
        self._engine_pids, self._patience = engine_pids, patience
        self._smi, self._baseline = Smi(config.nvidia_smi), BaselineFile(config.data_dir)
        self._log = kernel_log.KernelLog(config.kernel_log or kernel_log.DEVICE)
        self._smi_turn, self._state_turn, self._log_turn = (
            threading.RLock(),
            threading.Lock(),
            threading.Lock(),
        )
        self._reading: Reading | Fault = SILENT
        self._engines: Collection[int] = ()
        self._state = state_of(self._baseline.compare(SILENT), ())
        self._overdue_at = float("inf")
        self._stopped = self._warned = False
        self.on_change: Callable[[], object] = lambda: None
        """Called, in any thread, when there is news that should not wait for the next report."""

    @property
    def state(self) -> GpuState:
        # No timeout covers starting a program from a network disk that hangs.
        if time.monotonic() > self._overdue_at:
            return replace(self._state, loads=[], problems=[str(SILENT)])
        return self._state

    def stop(self) -> None:
        self._stopped = True
        self._smi.probe.abandon()
        with self._log_turn:
            self._log.close()

    def poll(self, first: Callable[[Reading | Fault], object] = lambda _: None) -> None:
        """Asks nvidia-smi. `first` may change the baseline before the answer is compared with it."""
        with self._smi_turn:
            self._overdue_at = time.monotonic() + 3 * self._patience
            # Before and after, so that an engine that starts or ends meanwhile is not taken for a stranger.
            engines = set(self._engine_pids())
            reading = self._smi.read(self._patience)
            engines.update(self._engine_pids())
            with self._state_turn:
                self._overdue_at = float("inf")
                if not self._stopped:
                    first(reading)
                    self._engines = engines
                    self._publish(self._baseline.update(reading))
                    self._reading = reading

    def read_kernel_log(self) -> bool:
        """False if it cannot be read."""
        with self._log_turn:
            if self._stopped:
                return False
            backlog = not self._log.is_open
            try:
                records = [record for record in self._log.read() if xids.parse(record.text)]
            except OSError as error:
                if self._state.gpus and not self._warned:
                    self._warned = True
                    log.warning("cannot read %s, so Xids go unseen: %s", self._log.path, error.strerror)
                return False
            if records:
                with self._state_turn:
                    self._baseline.note(records, backlog=backlog)
                    self._publish(self._baseline.compare(self._reading))
            return True

    def _publish(self, verdict: Verdict) -> None:
        before, self._state = self._state, state_of(verdict, self._engines)
        now = _complaints(self._state)
        if now != _complaints(before) and (now or self._reading is not SILENT):
            log.warning("GPU health: %s", "; ".join(now) or "recovered")
        if (before.gpus, before.problems) != (self._state.gpus, self._state.problems):
            self.on_change()

    def accept(self, held: Mapping[str, int]) -> None:
        """As `doctor --accept-gpus`."""
        self.poll(lambda reading: self._baseline.accept(reading, held))

    def reset(self, uuids: Collection[str]) -> str | None:
        """Why these GPUs were not all reset, if they were not. No poll runs meanwhile: it would hold them open."""
        with self._smi_turn:
            for uuid in uuids:
                if refusal := self._smi.reset(uuid, RESET_PATIENCE):
                    return refusal
                # A reset takes the GPU's links down, which the driver may log.
                self.read_kernel_log()
                self.poll(partial(self._baseline.forgive, uuids=[uuid], xids_too=True))
            self._await_fabric(uuids)
        return None

    def _await_fabric(self, uuids: Collection[str]) -> None:
        """A GPU that was reset joins the fabric anew. Only then is it known whether the reset has helped."""
        deadline = time.monotonic() + symptoms.JOIN_PATIENCE
        while isinstance(self._reading, Reading) and not self._stopped and time.monotonic() < deadline:
            cards = self._reading.cards
            if not any(card.gpu.uuid in uuids and symptoms.lags(card, cards) for card in cards):
                return
            time.sleep(1)
            self.poll()

    def expect_ecc_errors(self, uuids: Collection[str]) -> None:
        """Takes the present counts of these GPUs as healthy, or the next ones where they cannot be read."""
        self.poll(partial(self._baseline.forgive, uuids=uuids, xids_too=False))
