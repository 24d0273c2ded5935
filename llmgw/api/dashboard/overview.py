"""The fleet as the Cluster page draws it: racks of nodes, who has each, and what each GPU does."""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sqlalchemy import Connection

from llmgw.control.attention import checks, snapshot
from llmgw.control.attention.problem import Problem
from llmgw.control.cluster import Cluster
from llmgw.control.models import model_status
from llmgw.proto.maintenance import DomainView
from llmgw.proto.traffic import ModelTraffic
from llmgw.proto.views import GpuView, Holder, ModelView, NodeView, ReplicaView
from llmgw.store import slurm
from llmgw.store.operations import revision
from llmgw.util.readable import naturally

HOLDERS: dict[Holder, str] = {"llmgw": "llmgw", "slurm": "Slurm", "held": "Held", "unhealthy": "Unhealthy"}
Use = Literal["free", "used", "lent", "broken"]


@dataclass(frozen=True)
class Tile:
    """A node as a page draws it, with what runs on each of its GPUs."""

    node: NodeView
    replicas: list[ReplicaView]
    phase: str | None
    """None for a node that is not one of Slurm's."""

    @cached_property
    def on_gpu(self) -> dict[int, list[ReplicaView]]:
        found: dict[int, list[ReplicaView]] = {}
        for replica in self.replicas:
            for index in (i for shard in replica.shards if shard.node == self.node.id for i in shard.gpus):
                found.setdefault(index, []).append(replica)
        return found

    def use(self, gpu: GpuView) -> Use:
        if gpu.unusable:
            return "broken"
        if gpu.index in self.on_gpu:
            return "used"
        return "lent" if self.phase in ("lent", "reclaiming") else "free"

    @cached_property
    def uses(self) -> list[Use]:
        return [self.use(gpu) for gpu in self.node.gpus]

    @cached_property
    def summary(self) -> str:
        kinds = Counter(gpu.gpu_class or "GPU" for gpu in self.node.gpus)
        used = self.uses.count("used")
        gpus = ", ".join(f"{number} {kind}" for kind, number in kinds.items())
        parts = [f"{self.node.id}: {self.node.status}", f"{gpus}, {used} in use" if gpus else "no GPUs"]
        parts += dict.fromkeys(replica.model for replica in self.replicas)
        parts += [c.owner + (f" ({c.reason})" if c.reason else "") for c in self.node.claims]
        return " · ".join(parts)

    @property
    def names(self) -> list[str]:
        return [*self.node.domains, *(f"{key}={value}" for key, value in self.node.labels.items())]

    def matches(self, words: str) -> bool:
        text = " ".join([self.summary, self.node.holder, self.node.address, *self.names]).lower()
        return all(word in text for word in words.lower().split())


@dataclass(frozen=True)
class Rack:
    """One card of the Cluster page. The nodes that are in no rack share one with no name."""

    name: str | None
    domain: DomainView | None
    tiles: list[Tile]


@dataclass(frozen=True)
class Overview:
    """All that the Cluster page shows."""

    problems: list[Problem]
    tiles: list[Tile]
    domains: list[DomainView]
    models: list[ModelView]
    has_slurm: bool
    recent_traffic: ModelTraffic

    def racks(self, words: str, holder: str) -> list[Rack]:
        inside: defaultdict[str | None, list[Tile]] = defaultdict(list)
        # A whole domain or label comes first, or rack:r1 would bring rack:r10 with it.
        named = [tile for tile in self.tiles if words in tile.names]
        for tile in named or [tile for tile in self.tiles if not words or tile.matches(words)]:
            if holder in ("", tile.node.holder):
                inside[next((d for d in tile.node.domains if d.startswith("rack:")), None)].append(tile)
        domains = {each.domain: each for each in self.domains}
        found = [
            Rack(name and name.removeprefix("rack:"), domains.get(name or ""), tiles)
            for name, tiles in inside.items()
        ]
        return sorted(found, key=lambda rack: (rack.name is None, naturally(rack.name or "")))

    @property
    def other_domains(self) -> list[DomainView]:
        """Those that no rack's card shows."""
        return [each for each in self.domains if not (each.domain.startswith("rack:") and each.nodes)]

    @property
    def holders(self) -> Counter[Holder]:
        return Counter(tile.node.holder for tile in self.tiles)

    @property
    def gpus(self) -> Counter[Use]:
        return Counter(use for tile in self.tiles for use in tile.uses)


def tiles_of(db: Connection, views: list[NodeView]) -> list[Tile]:
    hosted = model_status.replica_views(db)
    phases = {id: member.phase for id, member in slurm.members(db).items()}
    return [Tile(node, [hosted[id] for id in node.replicas], phases.get(node.id)) for node in views]


def read(db: Connection, cluster: Cluster) -> Overview:
    seen = snapshot.read(db, cluster)
    kinds = list(dict.fromkeys(each.domain.partition(":")[0] for each in seen.domains))
    return Overview(
        problems=checks.problems(seen),
        tiles=tiles_of(db, seen.nodes),
        domains=sorted(
            seen.domains,
            key=lambda each: (kinds.index(each.domain.partition(":")[0]), naturally(each.domain)),
        ),
        models=seen.models,
        has_slurm=slurm.settings(db).controller is not None,
        recent_traffic=seen.recent_traffic,
    )


class Shared:
    """One reading for all the pages that refresh themselves, so that ten open tabs cost little more than one.

    It is kept for five times as long as it took, and never past a command, a reservation or a change of health.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._last: tuple[int, float, Overview] | None = None

    async def read(self, cluster: Cluster) -> Overview:
        async with self._turn:
            present, began = await cluster.store.read(revision), time.monotonic()
            if self._last is None or self._last[0] != present or self._last[1] < began:
                seen, now = await cluster.store.read(read, cluster), time.monotonic()
                self._last = present, now + min(5 * (now - began), 5), seen
            return self._last[2]
