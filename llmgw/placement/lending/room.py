"""What the models would lack if some nodes were Slurm's and the rest were theirs. The planner answers that."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from llmgw.placement import planner
from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters import engine, gpus, selector
from llmgw.placement.host import Host
from llmgw.placement.lending.need import gpus_of
from llmgw.placement.lending.situation import Situation
from llmgw.proto.fleet import Model, Node, Replica
from llmgw.proto.models import Profile
from llmgw.proto.slurm import OWNER

SPARE_SHARE = 0.07
"""The default spare is this share of the growing models' peak, and at least one more replica of any of them."""
Sizes = Literal["present", "trimmed", "peak"]
"""Of the models that scale: as the scaler has them, that without its slack, or as at their recent peak."""


class Shortage(NamedTuple):
    """Ranks what the models lack. Less is better, and a replica counts for more than any spare."""

    gpus: int
    replicas: int
    spare: int


@dataclass(frozen=True)
class Outcome:
    """Where the models would stand once every move was over."""

    unplaced: Mapping[str, int]
    """Replicas, by model."""
    shortage: Shortage
    free: int
    """GPUs that the models could grow into."""
    capacity: CapacityIndex

    @cached_property
    def single_points(self) -> dict[str, set[str]]:
        """For each model of several replicas: the kinds of thing of which one failure would stop them all."""
        by_model: dict[str, dict[str, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
        for host in self.capacity.hosts.values():
            feeds = host.feeds if len(host.feeds) == 1 else ()
            places = {("node", host.id), ("rack", host.rack), *(("feed", feed) for feed in feeds)}
            for replica, _ in host.loads.values():
                by_model[replica.model][replica.id] |= places
        return {
            name: {kind for kind, _ in set.intersection(*places.values())}
            for name, places in by_model.items()
            if len(places) > 1
        }


class Room:
    """Tries the models on the fleet with different nodes away, and remembers the outcomes."""

    def __init__(self, seen: Situation) -> None:
        self._seen = seen
        self._outcomes: dict[tuple[frozenset[str], tuple[int, ...], bool], Outcome] = {}
        self._usable: dict[str, bool] = {}
        growing = [m for m in seen.fleet.models if self._can_grow(m) and gpus_of(m)]
        self._spare_for = growing if seen.settings.spare_gpus is None else []
        self._profiles = [profile for m in growing or seen.fleet.models for profile in m.profiles]
        largest = max(map(gpus_of, growing), default=0)
        at_peak = sum(self.size(model, "peak") * gpus_of(model) for model in growing)
        given = seen.settings.spare_gpus
        self.spare = max(largest, int(SPARE_SHARE * at_peak)) if given is None else given
        self.margin = largest // 2 if given is None else 0
        """What a lend must leave free beyond the default spare, so that the next small rise does not undo it."""

    def _can_grow(self, model: Model) -> bool:
        scaled = self._seen.scaled.get(model.name)
        return scaled is not None and scaled.peak < scaled.most

    def size(self, model: Model, sizes: Sizes) -> int:
        scaled = self._seen.scaled.get(model.name)
        if scaled is None or sizes == "present":
            return model.replicas
        return scaled.peak if sizes == "peak" else min(model.replicas, scaled.peak)

    def is_usable(self, host: Host) -> bool:
        """Whether its free GPUs count towards the spare."""
        if host.id not in self._usable:
            on_gpus = [profile for profile in self._profiles if profile.gpu_count]
            self._usable[host.id] = not on_gpus or any(_suits(host, profile) for profile in on_gpus)
        return self._usable[host.id]

    def left_without_spare(self, before: Outcome, after: Outcome) -> str | None:
        """A model for which the default spare would be left only in GPUs that it cannot use."""

        def has_spare(model: Model, outcome: Outcome) -> bool:
            hosts = (host for host in outcome.capacity.open if host.free)
            usable = (h for h in hosts if any(p.gpu_count and _suits(h, p) for p in model.profiles))
            return any(free >= gpus_of(model) for free in accumulate(host.free for host in usable))

        return next(
            (m.name for m in self._spare_for if not has_spare(m, after) and has_spare(m, before)), None
        )

    def without(self, away: Iterable[str], sizes: Sizes) -> Outcome:
        """At the peak, which is what a lend must leave room for, no model that has GPUs may fall back on CPUs."""
        counts = tuple(self.size(model, sizes) for model in self._seen.fleet.models)
        key = frozenset(away), counts, sizes == "peak" and bool(self._could_fall_back)
        if key not in self._outcomes:
            self._outcomes[key] = self._try(*key)
        return self._outcomes[key]

    def _try(self, away: frozenset[str], sizes: tuple[int, ...], gpus_only: bool) -> Outcome:
        seen = self._seen
        # One priority for all, since a replica that is preempted still wants room.
        models = {}
        for model, size in zip(seen.fleet.models, sizes, strict=True):
            profiles = model.profiles
            if gpus_only and model.name in self._could_fall_back:
                profiles = tuple(profile for profile in profiles if profile.gpu_count)
            models[model.name] = Model(
                model.name, size + (model.name in self._replacing), profiles, model.version
            )
        fleet = replace(
            seen.fleet,
            nodes=tuple(lent if lent.id in away else ours for lent, ours in self._nodes),
            models=tuple(models.values()),
            replicas=tuple(
                replica
                for replica in self._staying
                if all(shard.node not in away for shard in replica.shards)
            ),
        )
        plan = planner.decide(fleet, seen.now)
        capacity, stopped = plan.capacity, {stop.replica for stop in plan.stops}
        for replica in fleet.replicas:
            if replica.id in stopped:
                capacity.release(replica)
        unplaced = {name: len(each.unplaced) for name, each in plan.by_model.items() if each.unplaced}
        free = sum(host.free for host in capacity.open if self.is_usable(host))
        shortage = Shortage(
            gpus=sum(count * gpus_of(models[name]) for name, count in unplaced.items()),
            replicas=sum(unplaced.values()),
            spare=max(self.spare - free, 0),
        )
        return Outcome(unplaced, shortage, free, capacity)

    @cached_property
    def _nodes(self) -> list[tuple[Node, Node]]:
        """Each node as it would be if it were lent, and if it were not."""
        pairs = []
        for node in self._seen.fleet.nodes:
            if node.lent:
                pairs.append((node, _returned(node)))
            else:
                pairs.append((replace(node, lent=True), node))
        return pairs

    @cached_property
    def _could_fall_back(self) -> set[str]:
        """The models that run on GPUs, and also have a profile for CPUs."""
        on_gpus = {replica.model for replica in self._active if replica.profile.gpu_count}
        models = self._seen.fleet.models
        return on_gpus & {m.name for m in models if not all(profile.gpu_count for profile in m.profiles)}

    @cached_property
    def _replacing(self) -> set[str]:
        """These need room for one new replica beside the old ones, as for an update or a restart."""
        versions = {model.name: model.version for model in self._seen.fleet.models}
        return {
            each.model for each in self._active if each.must_leave or each.version != versions.get(each.model)
        }

    @cached_property
    def _active(self) -> list[Replica]:
        return [each for each in self._seen.fleet.replicas if each.phase not in ("stopping", "failed")]

    @cached_property
    def _staying(self) -> list[Replica]:
        """As if they served in their models' present versions. Those that a drain moves need a new place."""
        versions = {model.name: model.version for model in self._seen.fleet.models}
        draining = {ours.id for _, ours in self._nodes if any(c.effect == "drain" for c in ours.claims)}
        staying = []
        for replica in self._active:
            if replica.model in versions and all(shard.node not in draining for shard in replica.shards):
                version = versions[replica.model]
                if (
                    replica.phase != "serving"
                    or replica.version != version
                    or replica.restarting
                    or replica.must_leave
                ):
                    replica = replace(
                        replica, phase="serving", version=version, restarting=False, must_leave=None
                    )
                staying.append(replica)
        return staying


def _suits(host: Host, profile: Profile) -> bool:
    return bool(gpus.classes(host, profile)) and not (
        selector.check(host, profile) or engine.check(host, profile)
    )


def _returned(node: Node) -> Node:
    """The memory and the power that it reports now are its jobs'."""
    return replace(
        node,
        lent=False,
        claims=tuple(claim for claim in node.claims if claim.owner != OWNER),
        gpus=tuple(replace(gpu, foreign_memory=0) if gpu.foreign_memory else gpu for gpu in node.gpus),
        memory=node.total_memory or node.memory,
        measured_power=None if node.measured_power is None else 0.0,
    )
