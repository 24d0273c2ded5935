"""A fault of a GPU's hardware, as its node reports it."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message

Remedy = Literal["reset", "reboot", "replace", "accept"]
"""What ends a fault, the mildest first. `accept` is for a card that another has taken the place of."""
NEEDS: dict[Remedy, str] = {
    "reset": "needs a reset",
    "reboot": "needs a reboot",
    "replace": "must be replaced",
    "accept": "has been replaced",
}
MOST_XIDS = 32
MOST_EVIDENCE = 8


class GpuFault(Message):
    """Says what a GPU needs before it is used again, and how that is known."""

    remedy: Remedy
    cause: Annotated[str, StringConstraints(max_length=256)]
    """In a few words, such as `Xid 79`."""
    evidence: list[Annotated[str, StringConstraints(max_length=300)]] = Field(
        default_factory=list, max_length=MOST_EVIDENCE
    )
    """Lines of the kernel's log, and what nvidia-smi shows."""
