"""Compares what the driver says with what the machine had before, so that a loss never reads as "no GPUs"."""

import itertools
import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import Field, ValidationError

from llmgw.host import machine, symptoms
from llmgw.host.kernel_log import Record
from llmgw.host.nvidia import ACCEPT, SILENT, Fault
from llmgw.host.nvidia_xml import MAX_GPUS, Card, Reading
from llmgw.host.symptoms import Signs, symptom
from llmgw.host.xids import XidLog
from llmgw.proto.base import Message
from llmgw.proto.gpu_faults import NEEDS, GpuFault, Remedy
from llmgw.proto.reports import Gpu, Version
from llmgw.util.errors import Refused
from llmgw.util.files import locked, private_dir, write_atomic
from llmgw.util.readable import count

log = logging.getLogger(__name__)

_STABLE = ("name", "gpu_class", "compute_capability", "memory", "power_limit", "serial")
_ACCEPT = f"`llmgw ctl accept-gpus NODE`, or on the node {ACCEPT}"
_FIXES: dict[Remedy, str] = {
    "reset": f"Reset it or reboot. If the fault is still shown, run {_ACCEPT}",
    "reboot": f"Reboot. If it was removed on purpose, run {_ACCEPT}",
    "replace": f"Replace the card, then run {_ACCEPT}",
    "accept": f"Run {_ACCEPT}",
}


class KnownGpu(Message):
    """Records a GPU that the machine has had, so that its loss or new errors are noticed."""

    gpu: Gpu
    bus: str = ""
    ecc: dict[str, int] = Field(default_factory=dict)
    """The uncorrectable errors that are not news."""
    ecc_expected: bool = False
    """A repair could not read its lifetime count, so the next one that is read is not news."""
    signs: Signs = Signs()
    lags_since: float | None = None
    """Since when it has not joined a fabric that others have."""
    fault: GpuFault | None = None
    """As last judged. It stands while nvidia-smi gives no answer."""


class Baseline(Message):
    """Records the GPUs and the driver that the machine is expected to have."""

    gpus: list[KnownGpu] = Field(default_factory=list, max_length=MAX_GPUS)
    driver: Version | None = None
    cuda: Version | None = None
    without_gpus: bool = False
    """The operator has accepted that the driver is absent, or finds nothing."""
    log: XidLog = XidLog()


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
        kept = [_last_known(known, baseline.log, asked=reading is not SILENT) for known in baseline.gpus]
        return _verdict(baseline.model_copy(update={"gpus": kept}), {}, faults)
    earlier = {known.gpu.uuid: known for known in baseline.gpus if known.gpu.uuid}
    present = {card.gpu.uuid for card in reading.cards}
    absent = [known for uuid, known in earlier.items() if uuid not in present]
    # A GPU that has fallen off the bus may still be listed, with errors for values. That is no new GPU.
    answering = [card for card in reading.cards if card.gpu.uuid or card.bus not in {k.bus for k in absent}]
    cards = _numbered(answering, {uuid: known.gpu.index for uuid, known in earlier.items()})
    read, seen = list(cards.values()), []
    for index, card in cards.items():
        if known := earlier.get(card.gpu.uuid or ""):
            # Another driver may lack a field for good. It came with a reboot, which leaves only wear.
            same_driver = reading.driver in (None, baseline.driver)
            signs = known.signs if same_driver else Signs(worn_out=known.signs.worn_out, ecc=known.signs.ecc)
            cards[index] = signs.fill(card)
    for index, card in cards.items():
        known = earlier.get(card.gpu.uuid or "")
        seen.append(_updated(known, card, index, lags=symptoms.lags(card, cards.values())))
    # GPUs that are absent give way first, where those of another machine were remembered.
    kept = sorted((seen + absent)[:MAX_GPUS], key=lambda known: known.gpu.index)
    xids = baseline.log
    for card in read:
        if (needs := symptoms.needs_recovery(card)) is not None:
            xids = xids.as_the_driver_says(card.bus, needs_recovery=needs)
    after = Baseline(
        gpus=[
            known.model_copy(update={"fault": symptoms.diagnose(_symptoms(known, cards, xids))})
            for known in kept
        ],
        log=xids,
        driver=reading.driver or baseline.driver,
        cuda=reading.cuda or baseline.cuda,
        without_gpus=baseline.without_gpus and not kept,
    )
    return _verdict(after, cards, [])


def _numbered(cards: list[Card], fixed: Mapping[str, int]) -> dict[int, Card]:
    """Reservations name GPUs by index, so one must not pass to another GPU when nvidia-smi closes a gap."""
    numbered = {fixed[card.gpu.uuid or ""]: card for card in cards if card.gpu.uuid in fixed}
    for card in cards:
        if card.gpu.uuid not in fixed:
            choices = itertools.chain([card.gpu.index], itertools.count())
            numbered[next(n for n in choices if n not in numbered and n not in fixed.values())] = card
    return dict(sorted(numbered.items()))


def _updated(known: KnownGpu | None, card: Card, index: int, *, lags: bool = False) -> KnownGpu:
    gpu, ecc = Gpu.model_validate(asdict(card.gpu) | {"index": index}), card.ecc
    expected, since = False, time.time()
    if known:
        # A value that is N/A for one poll has not changed, and must not wake the planner.
        gaps = {name: getattr(known.gpu, name) for name in _STABLE if getattr(gpu, name) is None}
        gpu = gpu.model_copy(update=gaps)
        gpu = gpu.model_copy(update={"unified_memory": gpu.unified_memory and gpu.memory is None})
        # A counter that was reset starts from its new value, or the next errors would hide below the old one.
        ecc = known.ecc | {span: min(count, known.ecc.get(span, count)) for span, count in ecc.items()}
        expected, since = known.ecc_expected, known.lags_since or since
        if expected and "aggregate" in card.ecc:
            ecc["aggregate"], expected = card.ecc["aggregate"], False
    return KnownGpu(
        gpu=gpu,
        bus=card.bus,
        ecc=ecc,
        ecc_expected=expected,
        signs=Signs.of(card),
        lags_since=since if lags else None,
    )


def _symptoms(known: KnownGpu, cards: Mapping[int, Card], xids: XidLog) -> list[GpuFault]:
    logged = list(symptoms.logged(xids.at(known.bus)))
    if (card := cards.get(known.gpu.index)) is None:
        if successor := next((each for each in cards.values() if known.bus and each.bus == known.bus), None):
            return [
                symptom(
                    "accept",
                    "another card in its slot",
                    f"nvidia-smi: {successor.gpu.uuid} is at {known.bus}",
                )
            ]
        condemned = [known.fault] if known.fault and known.fault.remedy == "replace" else []
        return [*condemned, *logged, symptom("reboot", "it has disappeared", "nvidia-smi no longer lists it")]
    lagged = None if known.lags_since is None else time.time() - known.lags_since
    found = [*logged, *symptoms.shown(card, cards.values(), lagged)]
    if new := max((count - known.ecc[span] for span, count in card.ecc.items()), default=0):
        errors = count(new, "new uncorrectable ECC error")
        found.append(symptom("reset", errors, f"nvidia-smi: {errors}"))
    return found


def _last_known(known: KnownGpu, xids: XidLog, *, asked: bool) -> KnownGpu:
    """While nvidia-smi fails, as it often does because of a sick GPU, the kernel's log is the only news.

    An Xid that may have been mended while no agent watched waits until nvidia-smi has been asked.
    """
    earlier = [known.fault] if known.fault else []
    logged = symptoms.logged(xid for xid in xids.at(known.bus) if asked or not xid.driver_decides)
    return known.model_copy(update={"fault": symptoms.diagnose([*earlier, *logged])})


def _forgiven(known: KnownGpu, card: Card | None) -> KnownGpu:
    counts = card.ecc if card else {}
    changes = {
        "ecc": known.ecc | counts,
        "ecc_expected": "aggregate" not in counts,
        "signs": known.signs.model_copy(update={"ecc": {}}),
        "fault": None if card else known.fault,
    }
    return known.model_copy(update=changes)


def _verdict(baseline: Baseline, cards: dict[int, Card], faults: list[Fault]) -> Verdict:
    gpus = []
    for known in baseline.gpus:
        gpu = known.gpu
        if harmless := sorted({xid.code for xid in baseline.log.at(known.bus) if not xid.remedy}):
            gpu = gpu.model_copy(update={"harmless_xids": harmless})
        if fault := known.fault:
            which = f"GPU {gpu.index} ({gpu.name or 'unnamed'}, {gpu.uuid or known.bus})"
            detail = f"{which} {NEEDS[fault.remedy]}: {fault.cause}"
            # Once a GPU is lost or the driver wants a reboot, CUDA often fails to start on the others too.
            spares_others = fault.remedy in ("reset", "replace") and (not cards or gpu.index in cards)
            spares_others &= all(xid.remedy != "reboot" for xid in baseline.log.at(known.bus))
            faults.append(Fault(detail, _FIXES[fault.remedy], spares_others=spares_others))
            gpu = gpu.model_copy(update={"fault": fault, "unusable": detail})
        gpus.append(gpu)
    return Verdict(baseline, gpus, cards, faults)


class BaselineFile:
    """Keeps the baseline in a node's data directory. The agent and `doctor --accept-gpus` both write it."""

    def __init__(self, data_dir: Path) -> None:
        self._file = data_dir / "gpus.json"
        self._lock = data_dir / "gpus.lock"
        self._stored: bytes | None = None
        self._baseline = Baseline()
        self._boot_id = machine.boot_id()

    def _load(self) -> Fault | None:
        try:
            stored = self._file.read_bytes() if self._file.exists() else None
            # While the file is as it was, what is held here is as new, or newer if the disk is full.
            if stored != self._stored:
                self._baseline = Baseline() if stored is None else Baseline.model_validate_json(stored)
                self._stored = stored
                if self._baseline.log.boot_id != self._boot_id:
                    self._baseline = self._baseline.model_copy(update={"log": XidLog()})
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
        self._change(lambda baseline: judge(baseline, reading).baseline)
        return self.compare(reading)

    def note(self, records: list[Record], *, backlog: bool) -> None:
        """Takes in records of the kernel's log."""

        def noted(baseline: Baseline) -> Baseline:
            return baseline.model_copy(
                update={"log": baseline.log.plus(records, self._boot_id, backlog=backlog)}
            )

        self._change(noted)

    def forgive(self, reading: Reading | Fault, uuids: Collection[str], *, xids_too: bool) -> None:
        """Makes these GPUs' ECC errors history, also of one that does not answer. What the driver asks for stays."""
        cards = {} if isinstance(reading, Fault) else {card.gpu.uuid: card for card in reading.cards}

        def forgiven(baseline: Baseline) -> Baseline:
            xids, gpus = baseline.log, []
            for known in baseline.gpus:
                if known.gpu.uuid in uuids:
                    card = cards.get(known.gpu.uuid)
                    if card and xids_too:
                        xids = xids.without_faults(card.bus)
                    gpus.append(_forgiven(known, card))
                else:
                    gpus.append(known)
            return baseline.model_copy(update={"gpus": gpus, "log": xids})

        self._change(forgiven)

    def _change(self, change: Callable[[Baseline], Baseline]) -> None:
        """A record that cannot be read is not overwritten. On a full disk, the change is kept in memory."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self._lock))
            except OSError as error:
                log.warning("cannot lock %s: %s", self._lock, error.strerror)
            unreadable = self._load()
            self._baseline = change(self._baseline)
            content = self._baseline.model_dump_json().encode()
            if not unreadable and content != self._stored and self._baseline != Baseline():
                try:
                    write_atomic(self._file, content)
                    self._stored = content
                except OSError as error:
                    log.warning("cannot save %s: %s", self._file, error.strerror)

    def accept(self, reading: Reading | Fault, held: Mapping[str, int]) -> list[Gpu]:
        """Makes the present GPUs and their error counts the baseline, and forgets their Xids.

        All are numbered afresh, except those in `held`, which replicas have under their present index.
        """
        if isinstance(reading, Fault) and not reading.may_be_meant:
            raise Refused(f"there is nothing to accept while the GPUs cannot be seen: {reading}")
        private_dir(self._file.parent)
        with locked(self._lock):
            self._load()
            # The position stays, or the same Xids would be news again after a restart.
            xids = self._baseline.log.model_copy(update={"xids": []})
            baseline = Baseline(without_gpus=True, log=xids)
            if isinstance(reading, Reading):
                cards = _numbered(reading.cards, dict(held))
                gpus = [_updated(None, card, index) for index, card in cards.items()]
                baseline = Baseline(gpus=gpus, driver=reading.driver, cuda=reading.cuda, log=xids)
            write_atomic(self._file, baseline.model_dump_json())
        return [known.gpu for known in baseline.gpus]
