"""Chooses which nodes' loads to write. Power readings differ in nearly every report, and most differ by little."""

import heapq
from collections.abc import Mapping, Set

from llmgw.proto.reports import Load

AT_ONCE = 20
"""In each second. Up to 100 nodes, that is every reading."""
OTHER_CHANGE = 10_000.0
"""In watts: how much it counts that memory in use has changed, or that a reading has come or gone."""


def _outline(load: Load) -> object:
    gpus = [(gpu.index, gpu.foreign_memory, gpu.power_draw is None) for gpu in load.gpus]
    return load.foreign_memory, load.power is None, gpus


def _distance(one: Load, other: Load) -> float:
    if _outline(one) != _outline(other):
        return OTHER_CHANGE
    pairs = zip(one.gpus, other.gpus, strict=True)
    by_gpus = sum(abs((a.power_draw or 0) - (b.power_draw or 0)) for a, b in pairs)
    return by_gpus + abs((one.power or 0) - (other.power or 0))


class Loads:
    """Holds each node's latest load until it is among those that the store has had most wrong for longest.

    The error that it ranks by is energy. So a large step is written at once, a small one in the end, and what the
    store misses of a short peak it makes up by keeping another for longer.
    """

    def __init__(self) -> None:
        self.latest: dict[str, Load] = {}
        self._stored: dict[str, Load] = {}
        self._distances: dict[str, float] = {}
        """Of each latest load that differs from the stored one."""
        self._errors: dict[str, float] = {}

    def take(self, node: str, load: Load) -> None:
        self.latest[node], stored = load, self._stored.get(node)
        if distance := OTHER_CHANGE if stored is None else _distance(stored, load):
            self._distances[node] = distance
        else:
            self._distances.pop(node, None)

    def due(self, reporting: Set[str]) -> dict[str, Load]:
        """To be asked once a second. A node that is not `reporting` may have given another server a newer one."""
        errors, differing = self._errors, self._distances.keys() & reporting
        for node in differing:
            errors[node] = errors.get(node, 0.0) + self._distances[node]
        return {
            node: self.latest[node] for node in heapq.nlargest(AT_ONCE, differing, key=errors.__getitem__)
        }

    def written(self, loads: Mapping[str, Load]) -> None:
        for node, load in loads.items():
            self._stored[node] = load
            self._errors.pop(node, None)
            # A newer one may have come meanwhile.
            self.take(node, self.latest[node])
