"""Compares what the driver says with what the machine had before, so that a loss never reads as "no GPUs"."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from llmgw.host.nvidia import ACCEPT, Fault
from llmgw.host.nvidia_xml import MAX_GPUS, Card, Reading
from llmgw.proto.base import Message
from llmgw.proto.reports import Gpu, Version
from llmgw.util.errors import Refused
from llmgw.util.files import locked, private_dir, write_atomic
from llmgw.util.readable import counted

log = logging.getLogger(__name__)

_STABLE = ("name", "gpu_class", "compute_capability", "memory", "power_limit")


class KnownGpu(Message):
    """Records a GPU that the machine has had, so that its loss or new errors are noticed."""

    gpu: Gpu
    bus: str = ""
    ecc: dict[str, int] = Field(default_factory=dict)
    """The uncorrectable errors that are not news."""


class Baseline(Message):
    """Records the GPUs and the driver that the machine is expected to have."""

    gpus: list[KnownGpu] = Field(default_factory=list, max_length=MAX_GPUS)
    driver: Version | None = None
    cuda: Version | None = None
    without_gpus: bool = False
    """The operator has accepted that the driver is absent, or finds nothing."""


@dataclass(frozen=True)
class Verdict:
    """The result of comparing a reading with the baseline: the GPUs to report, and their faults."""

    baseline: Baseline
    gpus: list[Gpu]
    cards: dict[int, Card]
    """Those that answered, by their index in `gpus`."""
    faults: list[Fault]


def judge(baseline: Baseline, reading: Reading | Fault) -> Verdict:
    if isinstance(reading, Fault):
        faults = [] if reading.may_be_meant and baseline.without_gpus else [reading]
        return Verdict(baseline, [known.gpu for known in baseline.gpus], {}, faults)
    earlier = {known.gpu.uuid: known for known in baseline.gpus if known.gpu.uuid}
    present = {card.gpu.uuid for card in reading.cards}
    absent = [known for uuid, known in earlier.items() if uuid not in present]
    # A GPU that has fallen off the bus may still be listed, with errors for values. That is no new GPU.
    answering = [card for card in reading.cards if card.gpu.uuid or card.bus not in {k.bus for k in absent}]
    cards = _numbered(answering, {uuid: known.gpu.index for uuid, known in earlier.items()})
    seen = [_updated(earlier.get(card.gpu.uuid or ""), card, index) for index, card in cards.items()]
    # GPUs that are absent give way first, where those of another machine were remembered.
    kept = sorted((seen + absent)[:MAX_GPUS], key=lambda known: known.gpu.index)
    gpus, faults = [], []
    for known in kept:
        if fault := _fault_of(known, cards.get(known.gpu.index)):
            faults.append(fault)
        gpus.append(known.gpu.model_copy(update={"unusable": fault.detail}) if fault else known.gpu)
    after = Baseline(
        gpus=kept,
        driver=reading.driver or baseline.driver,
        cuda=reading.cuda or baseline.cuda,
        without_gpus=baseline.without_gpus and not kept,
    )
    return Verdict(after, gpus, cards, faults)


def _numbered(cards: list[Card], fixed: Mapping[str, int]) -> dict[int, Card]:
    """Reservations name GPUs by index, so one must not pass to another GPU when nvidia-smi closes a gap."""
    numbered = {fixed[card.gpu.uuid or ""]: card for card in cards if card.gpu.uuid in fixed}
    for card in cards:
        if card.gpu.uuid not in fixed:
            choices = itertools.chain([card.gpu.index], itertools.count())
            numbered[next(n for n in choices if n not in numbered and n not in fixed.values())] = card
    return dict(sorted(numbered.items()))


def _updated(known: KnownGpu | None, card: Card, index: int) -> KnownGpu:
    gpu, ecc = Gpu.model_validate(asdict(card.gpu) | {"index": index}), card.ecc
    if known:
        # A value that is N/A for one poll has not changed, and must not wake the planner.
        gaps = {name: getattr(known.gpu, name) for name in _STABLE if getattr(gpu, name) is None}
        gpu = gpu.model_copy(update=gaps)
        gpu = gpu.model_copy(update={"unified_memory": gpu.unified_memory and gpu.memory is None})
        # A counter that was reset starts from its new value, or the next errors would hide below the old one.
        ecc = known.ecc | {span: min(count, known.ecc.get(span, count)) for span, count in ecc.items()}
    return KnownGpu(gpu=gpu, bus=card.bus, ecc=ecc)


def _fault_of(known: KnownGpu, card: Card | None) -> Fault | None:
    which = f"GPU {known.gpu.index} ({known.gpu.name or 'unnamed'}, {known.gpu.uuid or known.bus})"
    if card is None:
        return Fault(
            f"{which} has disappeared",
            f"Read `dmesg | grep -i xid` and reboot. If it was removed or replaced on purpose, run {ACCEPT}",
        )
    if new := max((count - known.ecc[span] for span, count in card.ecc.items()), default=0):
        return Fault(
            f"{which} has {counted(new, 'new uncorrectable ECC error')}",
            f"Reset it or reboot, so that the bad memory is retired, or replace it. Then run {ACCEPT}",
        )
    return None


class BaselineFile:
    """Keeps the baseline in a node's data directory. The agent and `doctor --accept-gpus` both write it."""

    def __init__(self, data_dir: Path) -> None:
        self._file = data_dir / "gpus.json"
        self._lock = data_dir / "gpus.lock"
        self._stored: bytes | None = None
        self._baseline = Baseline()

    def _load(self) -> Fault | None:
        try:
            stored = self._file.read_bytes() if self._file.exists() else None
            # While the file is as it was, what is held here is as new, or newer if the disk is full.
            if stored != self._stored:
                self._baseline = Baseline() if stored is None else Baseline.model_validate_json(stored)
                self._stored = stored
        except (OSError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            detail = f"cannot read {self._file}, the record of this machine's GPUs: {cause}"
            return Fault(detail, f"Check that `nvidia-smi -L` lists them all, then run {ACCEPT}")
        return None

    def compare(self, reading: Reading | Fault) -> Verdict:
        """Changes nothing."""
        unreadable = self._load()
        verdict = judge(self._baseline, reading)
        if unreadable:
            verdict.faults.append(unreadable)
        return verdict

    def update(self, reading: Reading | Fault) -> Verdict:
        try:
            with locked(self._lock):
                if self._load():
                    return self.compare(reading)
                verdict = judge(self._baseline, reading)
                self._baseline = verdict.baseline
                content = verdict.baseline.model_dump_json().encode()
                if content != self._stored and verdict.baseline != Baseline():
                    write_atomic(self._file, content)
                    self._stored = content
                return verdict
        except OSError as error:
            log.warning("cannot save %s: %s", self._file, error.strerror)
            verdict = self.compare(reading)
            self._baseline = verdict.baseline
            return verdict

    def accept(self, reading: Reading | Fault, held: Mapping[str, int]) -> list[Gpu]:
        """Makes the present GPUs and their error counts the baseline.

        All are numbered afresh, except those in `held`, which replicas have under their present index.
        """
        if isinstance(reading, Fault) and not reading.may_be_meant:
            raise Refused(f"there is nothing to accept while the GPUs cannot be seen: {reading}")
        private_dir(self._file.parent)
        with locked(self._lock):
            baseline = Baseline(without_gpus=True)
            if isinstance(reading, Reading):
                cards = _numbered(reading.cards, dict(held))
                gpus = [_updated(None, card, index) for index, card in cards.items()]
                baseline = Baseline(gpus=gpus, driver=reading.driver, cuda=reading.cuda)
            write_atomic(self._file, baseline.model_dump_json())
        return [known.gpu for known in baseline.gpus]
