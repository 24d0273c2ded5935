"""Turns what the kernel's log and nvidia-smi say of one GPU into one fault."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from llmgw.host.nvidia_xml import Card
from llmgw.host.xids import Xid
from llmgw.proto.gpu_faults import MOST_EVIDENCE, GpuFault, Remedy

_RECOVERY: dict[str | None, Remedy] = {
    "Reset": "reset",
    "Drain P2P": "reset",
    "Drain and Reset": "reset",
    "Reboot": "reboot",
}


def symptom(remedy: Remedy, cause: str, evidence: str) -> GpuFault:
    return GpuFault(remedy=remedy, cause=cause, evidence=[evidence[:300]])


def needs_recovery(card: Card) -> bool | None:
    """None for a driver that does not say."""
    if card.recovery_action in _RECOVERY:
        return True
    return False if card.recovery_action == "None" else None


def logged(xids: Iterable[Xid]) -> Iterator[GpuFault]:
    return (symptom(xid.remedy, f"Xid {xid.code}", xid.line) for xid in xids if xid.remedy)


def shown(card: Card, neighbours: Iterable[Card]) -> Iterator[GpuFault]:
    for field in card.worn_out:
        yield symptom("replace", "memory that cannot be repaired", f"nvidia-smi: {field} is Yes")
    for field in card.awaits_reset:
        yield symptom("reset", "a pending repair", f"nvidia-smi: {field} is Yes")
    if remedy := _RECOVERY.get(card.recovery_action):
        yield symptom(
            remedy, "the driver's request", f"nvidia-smi: gpu_recovery_action is {card.recovery_action}"
        )
    # If no GPU has joined, the fault is Fabric Manager's.
    if card.fabric_error and any(n.fabric_state == "Completed" and not n.fabric_error for n in neighbours):
        yield symptom(
            "reset", "an NVSwitch fabric error", f"nvidia-smi: fabric status is {card.fabric_error}"
        )


def diagnose(symptoms: Sequence[GpuFault]) -> GpuFault | None:
    """The first of the gravest names the fault, and all are its evidence."""
    if not symptoms:
        return None
    ranked = sorted(symptoms, key=lambda each: -get_args(Remedy).index(each.remedy))
    evidence = dict.fromkeys(line for each in ranked for line in each.evidence)
    return ranked[0].model_copy(update={"evidence": list(evidence)[:MOST_EVIDENCE]})
