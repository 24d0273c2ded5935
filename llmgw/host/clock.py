"""Tells time that has passed from time that the wall clock only claims, by the kernel's uptime."""

import time
from pathlib import Path

from pydantic import Field

from llmgw.proto.base import Message

LEAST_JUMP = 60.0
"""A clock that is set by less than this is believed."""
LONGEST_GAP = 120.0
"""Between readings that share no uptime: from before a reboot, or from another machine."""
REMEMBERED_FOR = 401 * 86400.0
"""Longer than anything is kept by age."""
MOST_JUMPS = 100


class Reading(Message):
    """The wall clock and the uptime at one moment, from which a later jump can be told."""

    wall: float
    uptime: float = 0.0
    boot: str = ""

    def jump_since(self, earlier: "Reading") -> float:
        """How much further the wall clock has moved than is known to have passed. Zero on a sound clock."""
        moved = self.wall - earlier.wall
        if self.boot != earlier.boot or self.uptime < earlier.uptime:
            # A machine that was off for a month cannot be told from one that woke with a wrong clock.
            return 0.0 if -LEAST_JUMP < moved < LONGEST_GAP else moved
        jump = moved - (self.uptime - earlier.uptime)
        return 0.0 if abs(jump) < LEAST_JUMP else jump


def read() -> Reading:
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    return Reading(wall=time.time(), uptime=uptime, boot=Path("/proc/sys/kernel/random/boot_id").read_text())


class Jump(Message):
    """Records one time that the wall clock was set."""

    size: float
    """Negative if the clock went back."""
    to: float
    """What the clock read afterwards."""
    passed: float
    """The timeline's `passed` at that moment."""


class Timeline(Message):
    """The last reading of a clock, and the jumps that it has made."""

    last: Reading
    passed: float = 0.0
    """Seconds that are known to have passed since the first reading."""
    jumps: list[Jump] = Field(default_factory=list)

    def advanced(self, reading: Reading, jump: float | None = None) -> "Timeline":
        """`jump` is for a caller that knows better than the two readings."""
        jump = reading.jump_since(self.last) if jump is None else jump
        passed = self.passed + reading.wall - self.last.wall - jump
        jumps = self._within(REMEMBERED_FOR)
        if jump:
            jumps.append(Jump(size=jump, to=reading.wall, passed=passed))
        if len(jumps) > MOST_JUMPS:
            # Merged so that `before` can only get earlier.
            one, two = jumps[:2]
            size = max(one.size + two.size, two.size, 0.0)
            jumps[:2] = [Jump(size=size, to=min(one.to, two.to), passed=two.passed)]
        return Timeline(last=reading, passed=passed, jumps=jumps)

    def _within(self, seconds: float) -> list[Jump]:
        return [jump for jump in self.jumps if jump.passed > self.passed - seconds]

    def lead(self, seconds: float) -> float:
        """How far the jumps of the last `seconds` have put the clock ahead, in all."""
        return sum(jump.size for jump in self._within(seconds))

    def before(self, seconds: float) -> float:
        """The lowest that the clock has read in the last `seconds`. Whatever is dated earlier is at least that old."""
        start = self.last.wall - seconds - max(self.lead(seconds), 0.0)
        return min([start, *(jump.to for jump in self._within(seconds))])

    def is_undone_by(self, jump: float) -> bool:
        """Whether a jump back goes no further than earlier ones went ahead, so that the clock was wrong until now."""
        leads = [sum(each.size for each in self.jumps[first:]) for first in range(len(self.jumps))]
        return 0 < -jump < max(leads, default=0.0) + LEAST_JUMP
