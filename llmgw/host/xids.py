"""Xids, the errors that NVIDIA's driver writes to the kernel's log: what each asks for, and which still count.

The classes follow NVIDIA's Xid catalogue. An Xid that is not named here takes no GPU out of use by itself, since
a driver that is new enough to have it also announces what it needs, with Xid 154.
"""

import re
from collections.abc import Iterable

from pydantic import Field

from llmgw.host.kernel_log import Record
from llmgw.proto.base import Message
from llmgw.proto.gpu_faults import MOST_XIDS, Remedy

_RESET = frozenset({46, 48, 62, 64, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158})
_OFF_THE_BUS = 79
_NVLINK = frozenset({74, *range(144, 151)})
_ANNOUNCEMENT = 154
_ANNOUNCED: dict[int, Remedy | None] = {1: "reset", 2: "reboot", 3: "reset", 4: "reset"}
"""3 and 4 ask for a drain first. Later ones concern a rack's NVLink domain, and not the GPU."""
_ENDED_BY_RESET = (1, 4)
"""3, Drain P2P, also ends when the traffic between GPUs has stopped."""

_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.[0-7])?"
# A line may quote a process's name, which any user chooses. That has at most 15 characters, so each pattern is
# either bound to the line's start or longer than that.
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): ([0-9]{{1,4}}),")
_FELL_OFF = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_ADDRESS}\b.*fallen off the bus")
_FATAL_LINK = re.compile(r"NVLink: fatal error|\bFatal +XC[01] +i[0-9]+ +Link ")
_NEW_ACTION = re.compile(r"GPU recovery action changed from (?:0x([0-9a-fA-F]+))?.* to 0x([0-9a-fA-F]+)")


def slot(address: str) -> str:
    """A PCI address in one spelling. nvidia-smi writes `00000000:3B:00.0` where the kernel has `0000:3b:00`."""
    if (match := re.fullmatch(_ADDRESS, address)) is None:
        return ""
    domain, _, rest = match[1].lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


class Xid(Message):
    """The first line with one code from one GPU."""

    slot: str
    code: int
    line: str
    remedy: Remedy | None = None
    """None for an application's fault, and for one that needs nothing."""
    all_clear: bool = False
    """The driver announces that the GPU needs nothing any more."""
    was_reset: bool = False
    """With `all_clear`: what the driver had asked for was a reset, so there has been one."""
    driver_decides: bool = False
    """It stops counting when nvidia-smi says that the GPU needs nothing. That is so once nvidia-smi has shown the
    fault too, and for a line from a time when no agent watched, since the GPU may have been reset meanwhile."""


def parse(text: str) -> Xid | None:
    line = text[:300]
    if match := _FELL_OFF.match(text):
        return Xid(slot=slot(match[1]), code=_OFF_THE_BUS, line=line, remedy="reboot")
    if (match := _XID.match(text)) is None:
        return None
    code, action, before = int(match[2]), None, None
    remedy: Remedy | None = None
    if code == _OFF_THE_BUS:
        remedy = "reboot"
    elif code in _RESET or (code in _NVLINK and _FATAL_LINK.search(text)):
        remedy = "reset"
    elif code == _ANNOUNCEMENT and (announced := _NEW_ACTION.search(text)):
        before, action = int(announced[1] or "0", 16), int(announced[2], 16)
        remedy = _ANNOUNCED.get(action)
    return Xid(
        slot=slot(match[1]),
        code=code,
        line=line,
        remedy=remedy,
        all_clear=action == 0,
        was_reset=action == 0 and before in _ENDED_BY_RESET,
    )


class XidLog(Message):
    """The Xids of one boot that still count. They go by PCI address, which names one card for that long."""

    boot_id: str = ""
    position: int = -1
    """The number of the last record taken in. A restarted agent is given the same records again."""
    xids: list[Xid] = Field(default_factory=list)

    def at(self, address: str) -> list[Xid]:
        place = slot(address)
        return [xid for xid in self.xids if xid.slot == place]

    def plus(self, records: Iterable[Record], boot_id: str, *, backlog: bool) -> "XidLog":
        log = self
        for record in records:
            if record.number > log.position and (xid := parse(record.text)):
                xids = log._with(xid.model_copy(update={"driver_decides": backlog}))
                log = XidLog(boot_id=boot_id, position=record.number, xids=xids)
        return log

    def _with(self, new: Xid) -> list[Xid]:
        own = self.at(new.slot)
        if new.all_clear:
            ended = [x for x in own if x.code == _ANNOUNCEMENT or (new.was_reset and x.remedy == "reset")]
            return [xid for xid in self.xids if xid not in ended]
        if same := next((xid for xid in own if (xid.code, xid.remedy) == (new.code, new.remedy)), None):
            # A fault that happens again is live, whatever became of the first.
            again = same.model_copy(update={"driver_decides": same.driver_decides and new.driver_decides})
            return [again if xid is same else xid for xid in self.xids]
        return [*self.xids, new] if new.remedy or len(own) < MOST_XIDS else self.xids

    def without_faults(self, address: str) -> "XidLog":
        gone = [xid for xid in self.at(address) if xid.remedy]
        return self.model_copy(update={"xids": [xid for xid in self.xids if xid not in gone]})

    def as_the_driver_says(self, address: str, *, needs_recovery: bool) -> "XidLog":
        faults = [xid for xid in self.at(address) if xid.remedy]
        xids = []
        for xid in self.xids:
            if xid in faults and needs_recovery:
                xids.append(xid.model_copy(update={"driver_decides": True}))
            elif not (xid in faults and xid.driver_decides):
                xids.append(xid)
        return self.model_copy(update={"xids": xids})
