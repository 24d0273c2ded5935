"""A node, and what its reservations take of it."""

from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

from llmgw.proto.facility import Estimates, domains_of
from llmgw.proto.fleet import Gpu, Node, Replica, idle_memory
from llmgw.proto.models import Profile

Gpus = tuple[int, ...]


def is_clear(gpu: Gpu) -> bool:
    """Whether some engine could have it whole."""
    return gpu.foreign_memory <= idle_memory(gpu.memory)


class Emptiness(NamedTuple):
    """Ranks nodes, the fullest first. It is the same for every profile, so that one index serves all."""

    free_gpus: int
    gpus: int
    unused: bool
    minus_memory_used: int
    lacks_weights: bool
    """In the index, every node does. A search knows better."""
    position: int

    def fullness(self) -> tuple[int, ...]:
        return self[:4]


class Host:
    """Keeps account of what the reservations take of one node: GPUs, memory and power.

    Power is in watts. GPUs are counted, not flagged, since room may be promised before it is vacated.
    """

    def __init__(self, node: Node, estimates: Estimates, replicas: Iterable[Replica] = ()) -> None:
        self.node, self.id = node, node.id
        self.domains = domains_of(node.labels)
        # Nodes with no label share the nameless rack or feed: nothing says that they fail apart.
        self.rack = next((each for each in self.domains if each.startswith("rack:")), "")
        self.feeds = tuple([each for each in self.domains if each.startswith("pdu:")]) or ("",)
        self.caps: tuple[str, ...] = ()
        self.held: str | None = None
        self.position = 0
        """Among the open nodes. It breaks ties."""
        self.classes: dict[str, list[Gpu]] = {}
        self.limits: dict[int, float | None] = {}
        for gpu in node.gpus:
            name = (gpu.gpu_class or "").lower()
            self.classes.setdefault(name, []).append(gpu)
            self.limits[gpu.index] = gpu.power_limit or estimates.gpu_power.get(name)
        self.clear = {gpu.index for gpu in node.gpus if not gpu.foreign_memory or is_clear(gpu)}
        self.unified = {gpu.index for gpu in node.gpus if gpu.unified}
        self.base = estimates.base_power if node.base_power is None else node.base_power
        self.load(replicas)

    def load(self, replicas: Iterable[Replica]) -> None:
        """Begins afresh, with these reservations."""
        self.idle = self.base or 0.0
        """The base power, or what of the measured draw its shards do not explain if that is more."""
        self.loads: dict[str, tuple[Replica, Gpus]] = {}
        self.memory_used = 0
        self.whole: dict[int, int] = {}
        self.sharers: dict[int, int] = {}
        self.shared: dict[int, int] = {}
        self.declared = self.derived = 0.0
        self._at_limit: dict[int, int] = {}
        self._unrated = 0
        self._emptiness: Emptiness | None = None
        in_order = sorted(replicas, key=lambda replica: replica.id)
        self._add_shards(replica for replica in in_order if replica.phase not in ("pending", "starting"))
        # A measurement cannot include shards that have yet to load, so those count on top of it.
        if (measured := self.node.measured_power) is not None:
            self.idle = max(self.idle, measured - self.declared - self.derived)
        self._add_shards(replica for replica in in_order if replica.phase in ("pending", "starting"))

    def _add_shards(self, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            for shard in replica.shards:
                if shard.node == self.id:
                    self.add(replica, shard.gpus)

    def without_caps(self) -> "Host":
        """A copy on which shards can be tried, whatever they would draw."""
        trial = copy(self)
        trial.caps, trial.loads, trial._at_limit = (), dict(self.loads), dict(self._at_limit)
        trial.whole, trial.sharers, trial.shared = dict(self.whole), dict(self.sharers), dict(self.shared)
        return trial

    @property
    def gpu_state(self) -> tuple[object, ...]:
        """Equal for nodes whose GPUs can take the same shards, and then draw as much more."""
        used = self.whole, self.sharers, self.shared, self._at_limit, self.node.engine_classes
        return self.node.gpus, *(frozenset(each.items()) for each in used)

    def add(self, replica: Replica, gpus: Gpus) -> None:
        self.loads[replica.id] = replica, gpus
        self._count(replica.profile, gpus, 1)

    def remove(self, id: str) -> None:
        replica, gpus = self.loads.pop(id)
        self._count(replica.profile, gpus, -1)

    def _count(self, profile: Profile, gpus: Gpus, sign: int) -> None:
        self._emptiness = None
        self.memory_used += sign * self.memory_for(profile, gpus)
        share, power = profile.gpu_memory, profile.power
        users = self.whole if share is None else self.sharers
        for index in gpus:
            _tally(users, index, sign)
            if share:
                _tally(self.shared, index, sign * share)
            # A GPU's limit counts once: from its first user's coming to its last one's going.
            if power is None and _tally(self._at_limit, index, sign) == (1 if sign > 0 else 0):
                if (limit := self.limit(index)) is None:
                    self._unrated += sign
                else:
                    self.derived += sign * limit
        if power is not None:
            self.declared += sign * power

    def limit(self, index: int) -> float | None:
        if index in self.limits:
            return self.limits[index]
        # A GPU that has become unusable under a running shard is taken to be like its neighbours.
        return max(filter(None, self.limits.values()), default=None)

    def memory_for(self, profile: Profile, gpus: Gpus) -> int:
        if self.unified and profile.gpu_memory:
            return (profile.memory or 0) + profile.gpu_memory * len(self.unified.intersection(gpus))
        return profile.memory or 0

    def power_for(self, profile: Profile, gpus: Gpus) -> float | None:
        """What one more shard adds. None when that is unknown."""
        if profile.power is not None:
            return profile.power
        total = 0.0
        for index in gpus:
            if (limit := self.limits[index]) is None:
                return None
            if index not in self._at_limit:
                total += limit
        return total

    @property
    def free(self) -> int:
        """How many GPUs a shard could have whole."""
        return len(self.clear.difference(self.whole, self.sharers))

    @property
    def emptiness(self) -> Emptiness:
        if self._emptiness is None:
            self._emptiness = Emptiness(
                self.free, len(self.limits), not self.loads, -self.memory_used, True, self.position
            )
        return self._emptiness

    @property
    def at_full_limits(self) -> float:
        return sum(filter(None, self.limits.values()))

    @property
    def draw(self) -> float:
        draw = self.idle + self.declared + self.derived
        return max(draw, (self.base or 0) + self.at_full_limits) if self.node.lent else draw

    @property
    def unrated(self) -> bool:
        """Whether GPUs are in use whose draw nobody declares, reports or estimates."""
        return self._unrated > 0 or (self.node.lent and None in self.limits.values())

    @property
    def blind(self) -> bool:
        return self.node.measured_power is None and self.unrated


def _tally(counts: dict[int, int], index: int, change: int) -> int:
    if total := counts.get(index, 0) + change:
        counts[index] = total
    else:
        del counts[index]
    return total
