"""Turns what the kernel's log and nvidia-smi say of one GPU into one fault."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

from pydantic import Field

from llmgw.host.nvidia_xml import Card
from llmgw.host.xids import Xid
from llmgw.proto.base import Message
from llmgw.proto.gpu_faults import MOST_EVIDENCE, GpuFault, Remedy

_RECOVERY: dict[str | None, Remedy] = {
    "Reset": "reset",
    "Drain P2P": "reset",
    "Drain and Reset": "reset",
    "Reboot": "reboot",
}
JOIN_PATIENCE = 60.0
"""How long a GPU may take to join the NVSwitch fabric once another has, as after a boot or its own reset."""


class Signs(Message):
    """What nvidia-smi last said against a GPU. Each stands until a value that can be read takes its place."""

    awaits_reset: list[str] = Field(default_factory=list)
    worn_out: list[str] = Field(default_factory=list)
    ecc: dict[str, int] = Field(default_factory=dict)
    recovery_action: str | None = None
    fabric_state: str | None = None
    fabric_error: str | None = None

    @classmethod
    def of(cls, card: Card) -> "Signs":
        return cls(
            awaits_reset=card.awaits_reset,
            worn_out=card.worn_out,
            ecc=card.ecc,
            recovery_action=card.recovery_action if card.recovery_action in _RECOVERY else None,
            fabric_state=None if _has_joined(card) else card.fabric_state,
            fabric_error=card.fabric_error,
        )

    def fill(self, card: Card) -> Card:
        """The card, with these in place of its unknown values."""
        if card.recovery_unreadable and self.recovery_action:
            card = replace(card, recovery_action=self.recovery_action)
        if self.fabric_state and not card.fabric_state:
            card = replace(card, fabric_state=self.fabric_state, fabric_error=self.fabric_error)
        return replace(
            card,
            awaits_reset=sorted({*self.awaits_reset, *card.awaits_reset}.difference(card.denied)),
            worn_out=sorted({*self.worn_out, *card.worn_out}.difference(card.denied)),
            ecc=self.ecc | card.ecc,
        )


def _has_joined(card: Card) -> bool:
    return card.fabric_state == "Completed" and not card.fabric_error


def lags(card: Card, neighbours: Collection[Card]) -> bool:
    """It has yet to join a fabric that others have joined."""
    return card.fabric_state not in (None, "Completed") and any(map(_has_joined, neighbours))


def symptom(remedy: Remedy, cause: str, evidence: str) -> GpuFault:
    return GpuFault(remedy=remedy, cause=cause, evidence=[evidence[:300]])


def needs_recovery(card: Card) -> bool | None:
    """None for a driver that does not say, and for a request that can end with no reset."""
    if card.recovery_action == "Drain P2P":
        return None
    if card.recovery_action in _RECOVERY:
        return True
    return False if card.recovery_action == "None" else None


def logged(xids: Iterable[Xid]) -> Iterator[GpuFault]:
    return (symptom(xid.remedy, f"Xid {xid.code}", xid.line) for xid in xids if xid.remedy)


def shown(card: Card, neighbours: Iterable[Card], lagged: float | None) -> Iterator[GpuFault]:
    """`lagged` is for how many seconds `lags` has held, or None."""
    for field in card.worn_out:
        yield symptom("replace", "memory that cannot be repaired", f"nvidia-smi: {field} is Yes")
    for field in card.awaits_reset:
        yield symptom("reset", "a pending repair", f"nvidia-smi: {field} is Yes")
    if remedy := _RECOVERY.get(card.recovery_action):
        yield symptom(
            remedy, "the driver's request", f"nvidia-smi: gpu_recovery_action is {card.recovery_action}"
        )
    # If no GPU has joined, the fault is Fabric Manager's.
    if card.fabric_error and any(map(_has_joined, neighbours)):
        yield symptom(
            "reset", "an NVSwitch fabric error", f"nvidia-smi: fabric status is {card.fabric_error}"
        )
    if lagged is not None and lagged >= JOIN_PATIENCE:
        yield symptom(
            "reset",
            "it has not joined the NVSwitch fabric",
            f"nvidia-smi: fabric state is {card.fabric_state}",
        )


def diagnose(symptoms: Sequence[GpuFault]) -> GpuFault | None:
    """The first of the gravest names the fault, and all are its evidence."""
    if not symptoms:
        return None
    ranked = sorted(symptoms, key=lambda each: -get_args(Remedy).index(each.remedy))
    evidence = dict.fromkeys(line for each in ranked for line in each.evidence)
    return ranked[0].model_copy(update={"evidence": list(evidence)[:MOST_EVIDENCE]})
