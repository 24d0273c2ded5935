"""Reads `nvidia-smi -q -x` of any driver since 418. Each value may be absent, `N/A` or an error's text.

This module and `nvidia.py` need only the standard library, so that `make test-gpu-node` can run them.
"""

import re
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from llmgw.host.gpu_names import gpu_class

MAX_GPUS = 64
VERSION = r"[0-9]{1,5}(?:\.[0-9]{1,5}){1,3}"
_CARD = "<gpu id="
# The clocks are most of a report's bulk.
_UNWANTED = re.compile(r"<supported_clocks>.*?</supported_clocks>|[\x00-\x08\x0b\x0c\x0e-\x1f]", re.DOTALL)
_ACTIONS = "None|Reset|Reboot|Drain P2P|Drain and Reset"
_AWAITS_RESET = (
    "remapped_rows/remapped_row_pending",
    "retired_pages/pending_retirement",
    "retired_pages/pending_blacklist",
    "ecc_errors/channel_repair_pending",
    "ecc_errors/tpc_repair_pending",
    "gpu_reset_status/reset_required",
    "gpu_reset_status/drain_and_reset_recommended",
)
_WORN_OUT = ("remapped_rows/remapped_row_failure", "ecc_errors/aggregate/sram_threshold_exceeded")


@dataclass(frozen=True)
class Device:
    """What nvidia-smi says a GPU is. `reports.Gpu` has the same fields, and explains them."""

    index: int
    minor: int | None = None
    uuid: str | None = None
    name: str | None = None
    gpu_class: str | None = None
    compute_capability: str | None = None
    memory: int | None = None
    unified_memory: bool = False
    power_limit: float | None = None
    unusable: str | None = None
    serial: str | None = None


@dataclass(frozen=True)
class Card:
    """One GPU in a reading: what it is, and its present load and errors."""

    gpu: Device
    bus: str = ""
    power_draw: float | None = None
    used_memory: int | None = None
    processes: list[tuple[int, int | None]] = field(default_factory=list)
    """The pid of each, and the memory that it holds."""
    ecc: dict[str, int] = field(default_factory=dict)
    """Uncorrectable errors: `volatile` since the driver was loaded, `aggregate` in the GPU's life."""
    fabric_state: str | None = None
    """How far it has got in joining an NVSwitch fabric. GPUs before the H100 do not say."""
    fabric_error: str | None = None
    recovery_action: str | None = None
    """What the driver asks for, such as `None`, `Reset` or `Reboot`. Older drivers do not say."""
    awaits_reset: list[str] = field(default_factory=list)
    """The fields that say that only a reset completes a repair."""
    worn_out: list[str] = field(default_factory=list)
    """The fields that say that it is past repair, and for which NVIDIA takes a card back."""
    denied: list[str] = field(default_factory=list)
    """The fields of those two kinds that say No. One that is in none of the three lists is unknown."""
    recovery_unreadable: bool = False
    """An error's text stands in place of the recovery action."""


@dataclass(frozen=True)
class Reading:
    """The result of one run of nvidia-smi."""

    cards: list[Card] = field(default_factory=list)
    driver: str | None = None
    cuda: str | None = None


class Imitated(ValueError):
    """A report has text from a process's name that cannot be told from a card."""


def parse(text: str) -> Reading:
    """Raises `ValueError` for what is not a whole report.

    Any user chooses a process's name, and nvidia-smi does not escape it, so nothing tells where one ends. A card's
    processes follow all else that is read of it. So only the text from a card's start to its processes is taken as
    XML. A name can add the start of a card but remove none, and `attached_gpus`, before any name, gives that away.
    """
    # Warnings may stand before and after it.
    start, end = text.find("<nvidia_smi_log"), text.rfind("</nvidia_smi_log>")
    if not 0 <= start < end:
        raise ValueError("no whole XML report")
    head, *parts = text[start:end].split(_CARD)
    log = _element(f"{head}</nvidia_smi_log>")
    if "<process_name>" in text and len(parts) > (_count(log, "attached_gpus") or 0):
        raise Imitated("more GPUs than are attached, so the name of a process imitates one")
    cards: list[Card] = []
    for index, part in enumerate(parts[:MAX_GPUS]):
        own, _, processes = part.partition("<processes>")
        element = _element(f"{_CARD}{own.partition('</gpu>')[0]}</gpu>")
        cards.append(_card(index, element, _processes(processes), taken={card.gpu.uuid for card in cards}))
    return Reading(
        cards,
        driver=_find(log, f"({VERSION})", "driver_version", "kmd_version"),
        cuda=_find(log, f"({VERSION})", "cuda_version", "cuda_umd_version"),
    )


def _element(text: str) -> Element:
    try:
        return ElementTree.fromstring(_UNWANTED.sub("", text))
    except ElementTree.ParseError as error:
        raise ValueError(f"broken XML ({error})") from None


def _processes(text: str) -> list[tuple[int, int | None]]:
    """The pid precedes the name, and the memory follows it. A name can still imitate a further process."""
    found = []
    for entry in text.split("<process_info>")[1:]:
        pid = re.match(r"\s*([0-9]{1,9})\s*<", entry.partition("<pid>")[2])
        size = re.match(r"\s*([0-9]{1,9}) MiB\s*<", entry.rpartition("<used_memory>")[2])
        found.append((int(pid[1]) if pid else 0, int(size[1]) * 2**20 if size else None))
    return found


def _find(parent: Element, pattern: str, *paths: str) -> str | None:
    matches = (re.fullmatch(pattern, parent.findtext(path, "").strip()) for path in paths)
    return next((match[1] for match in matches if match), None)


def _count(parent: Element, path: str, digits: int = 18) -> int | None:
    found = _find(parent, f"([0-9]{{1,{digits}}})", path)
    return int(found) if found else None


def _size(parent: Element, path: str) -> int | None:
    found = _find(parent, r"([0-9]{1,9}) MiB", path)
    return int(found) * 2**20 if found else None


def _watts(gpu: Element, *names: str) -> float | None:
    # Driver 535 renamed the block. `module_power_readings` is left out: it includes a Grace CPU.
    paths = [f"{block}/{name}" for block in ("gpu_power_readings", "power_readings") for name in names]
    found = _find(gpu, r"([0-9]{1,5}(?:\.[0-9]+)?) W", *paths)
    return float(found) if found else None


def _uncorrectable(gpu: Element) -> dict[str, int]:
    counts = {}
    for span in ("volatile", "aggregate"):
        # Older drivers count by the number of bits. Newer ones count by place, and have since split SRAM in two.
        places = [each.tag for each in gpu.findall(f"ecc_errors/{span}/*") if "_uncorrectable" in each.tag]
        found = [_count(gpu, f"ecc_errors/{span}/{path}") for path in places or ["double_bit/total"]]
        if known := [count for count in found if count is not None]:
            counts[span] = sum(known)
    return counts


def _saying(answer: str, gpu: Element, paths: tuple[str, ...]) -> list[str]:
    return [path.rpartition("/")[2] for path in paths if _find(gpu, f"({answer})", path)]


def _recovery_action(gpu: Element) -> str | None:
    if action := _find(gpu, f"({_ACTIONS})", "gpu_recovery_action"):
        return action
    # Such a GPU answers most questions with this error.
    return (
        "Reset"
        if _find(gpu, r"\[?(GPU requires reset)\]?", "performance_state", "temperature/gpu_temp")
        else None
    )


def _card(
    index: int, element: Element, processes: list[tuple[int, int | None]], taken: set[str | None]
) -> Card:
    name = _find(element, r"(?!\[|N/A|Unknown Error|GPU is lost|GPU requires)(.{1,256})", "product_name")
    uuid = _find(element, r"(GPU-[A-Za-z0-9-]{1,76})", "uuid")
    kind = gpu_class(name or "")
    memory = _size(element, "fb_memory_usage/total") or None
    unusable = None
    if uuid is None or uuid in taken:
        uuid, unusable = None, "nvidia-smi gives it no UUID of its own, so no engine can be pointed at it"
    elif _find(element, "(Enabled)", "mig_mode/current_mig"):
        unusable = f"it is in MIG mode; `sudo nvidia-smi -i {uuid} -mig 0` turns that off"
    elif _find(element, "(Prohibited)", "compute_mode"):
        unusable = f"its compute mode is Prohibited; `sudo nvidia-smi -i {uuid} -c DEFAULT` changes that"
    # A GH200 has ATS as well, but memory of its own.
    shares = kind in ("gb10", "thor", "orin") or bool(_find(element, "(ATS)", "addressing_mode"))
    return Card(
        Device(
            index=index,
            minor=_count(element, "minor_number", digits=6),
            uuid=uuid,
            name=name,
            gpu_class=kind,
            memory=memory,
            unified_memory=shares and memory is None,
            power_limit=_watts(element, "current_power_limit", "enforced_power_limit", "power_limit") or None,
            unusable=unusable,
            serial=_find(element, "([0-9A-Za-z-]{4,40})", "serial"),
        ),
        bus=element.get("id", "")[:40],
        power_draw=_watts(element, "average_power_draw", "power_draw", "instant_power_draw"),
        used_memory=_size(element, "fb_memory_usage/used"),
        processes=processes,
        ecc=_uncorrectable(element),
        fabric_state=_find(element, "(Not Started|In Progress|Completed)", "fabric/state"),
        fabric_error=_find(element, r"(?!Success|NVML_SUCCESS|N/A|Not Supported)(.{1,100})", "fabric/status"),
        recovery_action=_recovery_action(element),
        awaits_reset=_saying("Yes", element, _AWAITS_RESET),
        worn_out=_saying("Yes", element, _WORN_OUT),
        denied=_saying("No", element, _AWAITS_RESET + _WORN_OUT),
        recovery_unreadable=bool(_find(element, r"(?i)(.*(?:error|lost|requires).*)", "gpu_recovery_action")),
    )
