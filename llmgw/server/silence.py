"""How long each node has been silent, by this server's clock alone: the others' clocks may be wrong."""

import time
from collections.abc import Callable, Mapping

from llmgw.proto.reports import REPORT_EVERY

LARGE_FLEET = 1000
"""With more nodes, reports are the largest cost of an idle server, and come less often."""
LATE_BY = 1.0
FAILOVER = 15.0
"""What a node may take to find another server."""
DARK_AFTER = 5.0
"""A server that has not written its beat for this long has lost its nodes."""


def longest_pause(unreachable_after: float) -> float:
    """Between the routine reports of a large fleet's node. At 4 s, its connection would need pings instead."""
    return min(max(unreachable_after / 3, REPORT_EVERY), 3.5)


def steady_clock() -> float:
    """It never leaps, and it counts the time that the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Changes:
    """Records when each value was last seen to change."""

    def __init__(self) -> None:
        self.values: Mapping[str, float] = {}
        self.at: dict[str, float] = {}

    def observe(self, values: Mapping[str, float], now: float) -> None:
        self.at = {id: self.at[id] if self.values.get(id) == value else now for id, value in values.items()}
        self.values = values


class SilenceTracker:
    """Measures how long each node has been silent, and allows it time to find another server."""

    def __init__(self, last_heard: Callable[[str, float], float | None] = lambda *_: None) -> None:
        """`last_heard` gives the very moment of a stored sign of life, where this server took that report."""
        self._last_heard = last_heard
        self._nodes, self._peers = _Changes(), _Changes()
        self._listening_since = 0.0

    def start_again(self, now: float) -> None:
        """Gives every node a full window."""
        self._listening_since = now

    def observe(self, nodes: Mapping[str, float], peers: Mapping[str, float], now: float) -> None:
        """Takes each node's and each other server's last sign of life, whichever clock wrote it."""
        self._nodes.observe(nodes, now)
        self._peers.observe(peers, now)

    def unchanged(self, now: float) -> list[str]:
        """The nodes that have given no new sign by the look at `now`. No other can be silent."""
        signs, exact = self._nodes.values, self._last_heard
        return [
            node for node, at in self._nodes.at.items() if at < now or exact(node, signs[node]) is not None
        ]

    def of(self, node: str, now: float) -> float:
        exact = self._last_heard(node, self._nodes.values[node])
        since = heard = max(self._nodes.at[node] if exact is None else exact, self._listening_since)
        for beat in self._peers.at.values():
            # It fell silent together with a server, so it may be on its way from that one to another.
            if now - max(beat, self._listening_since) > DARK_AFTER and abs(heard - beat) < DARK_AFTER:
                since = heard + FAILOVER
        return max(now - since, 0.0)
