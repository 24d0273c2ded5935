"""Choosing the nodes to lend to Slurm's waiting jobs."""

from collections import Counter
from functools import cached_property
from math import inf
from typing import NamedTuple

from llmgw.placement.lending.need import gpus_of
from llmgw.placement.lending.room import Outcome, Room
from llmgw.placement.lending.situation import Situation
from llmgw.proto.names import LOCATION_PREFIX
from llmgw.proto.slurm_auto import Decision
from llmgw.slurm.demand import Demand, Match
from llmgw.util.readable import count, few

MOST_EMPTYING = 2
"""A model moves one replica at a time, so emptying more nodes together would only delay the first."""
MOST_TRIES = 32
"""Each plans the whole fleet. The next decision lends the rest."""


class _Use(NamedTuple):
    """Ranks the nodes that could be lent. The lowest goes first."""

    replicas_gpus: int
    replicas: int
    of_use_to_models: bool
    minus_open_in_rack: int
    """So that the models keep room in every rack."""
    node: str


class Lender:
    """Lends nodes, one waiting job after another, for as long as the models can do without them."""

    def __init__(self, seen: Situation, room: Room, away: set[str]) -> None:
        self._seen, self._room = seen, room
        self.away = set(away)
        self.lends: list[tuple[Decision, Match]] = []
        self.obstacle = ""
        """Why the first job that got no node got none."""
        self._replicas: Counter[str] = Counter()
        self._gpus: Counter[str] = Counter()
        for replica in seen.fleet.replicas:
            for shard in replica.shards:
                self._replicas[shard.node] += 1
                self._gpus[shard.node] += len(shard.gpus)
        lending = [node for node, member in seen.members.items() if member.phase == "lending"]
        self._emptying = {node for node in lending if self._replicas[node]}

    @cached_property
    def _present(self) -> Outcome:
        return self._room.without(self.away, "peak")

    def lend(self, demand: Demand, candidates: list[str]) -> None:
        left = set(filter(self._seen.is_fit, candidates))
        if not any(demand.matches(sorted(left))):
            return
        too_large: set[str] = set()
        for _ in range(MOST_TRIES):
            offered = self._offer(left)
            match = next((m for m in demand.matches(offered) if m.job.first not in too_large), None)
            if match is None:
                break
            if obstacle := self._in_the_way(match):
                self.obstacle = self.obstacle or obstacle
                if len(match.nodes) > 1:
                    too_large.add(match.job.first)
                    continue
                left -= self._idle_like(match.nodes[0], left)
            else:
                self._take(match)
                demand.give(match)
            left.difference_update(match.nodes)
        if not self.obstacle and (match := next(iter(demand.matches(sorted(left))), None)):
            self.obstacle = self._why_not_offered(match)

    def _idle_like(self, node: str, others: set[str]) -> set[str]:
        """Those that would be refused for the same reason, and so would only use up the tries."""
        hosts = self._present.capacity.hosts

        def kind(id: str) -> object:
            host = hosts[id]
            labels = {
                key: value for key, value in host.node.labels.items() if not key.startswith(LOCATION_PREFIX)
            }
            return host.node.gpus, host.caps, host.node.fabrics, labels, self._present.capacity.is_open(host)

        if self._replicas[node]:
            return set()
        return {id for id in others if not self._replicas[id] and kind(id) == kind(node)}

    def _offer(self, nodes: set[str]) -> list[str]:
        """Leaves out those for which simple sums show that the spare would not last."""
        capacity = self._present.capacity
        may_move, beyond_spare = len(self._emptying) < MOST_EMPTYING, self._beyond_spare
        open_in_rack = Counter(host.rack for host in capacity.open)
        ranks = [
            _Use(
                self._gpus[node],
                self._replicas[node],
                self._gpus_lost(node) > 0,
                -open_in_rack[capacity.hosts[node].rack],
                node,
            )
            for node in nodes
            if self._gpus_lost(node) <= beyond_spare and (may_move or not self._replicas[node])
        ]
        return [rank.node for rank in sorted(ranks)]

    @property
    def _beyond_spare(self) -> float:
        room = self._room
        return max(self._present.free - room.spare - room.margin, 0) if room.spare else inf

    def _gpus_lost(self, node: str) -> int:
        """The least by which lending it lowers the free GPUs. Shares may find room on GPUs that are in use."""
        capacity = self._present.capacity
        host = capacity.hosts[node]
        if not capacity.is_open(host) or not self._room.is_usable(host):
            return 0
        return host.free + len(host.whole)

    def _why_not_offered(self, match: Match) -> str:
        if any(self._gpus_lost(node) > self._beyond_spare for node in match.nodes):
            return self._kept_in_words(self._present)
        return f"replicas would have to move, and {count(len(self._emptying), 'node')} must be emptied first"

    def _kept_in_words(self, outcome: Outcome) -> str:
        room = self._room
        peak = sum(room.size(model, "peak") * gpus_of(model) for model in self._seen.fleet.models)
        return (
            f"the models keep {count(peak, 'GPU')} for their recent peak and {room.spare + room.margin} spare, "
            f"with {outcome.free} free"
        )

    def _in_the_way(self, match: Match) -> str | None:
        before, after = self._present, self._room.without(self.away.union(match.nodes), "peak")
        nodes = few(match.nodes)
        for node in match.nodes:
            host = after.capacity.hosts[node]
            if host.caps and host.blind:
                return f"{host.caps[0]} has a cap, and {node}'s full draw is unknown; set facility.estimates"
            if after.capacity.over_cap(host):
                return f"{nodes} at full power would break the cap of {few(host.caps)}"
        for name, replicas in after.unplaced.items():
            if replicas > before.unplaced.get(name, 0):
                return f"without {nodes}, {name} would have no room for {count(replicas, 'replica')}"
        if before.free - after.free > self._beyond_spare:
            return self._kept_in_words(before)
        if starved := self._room.left_without_spare(before, after):
            return f"without {nodes}, {starved} would have no spare"
        if any(self._replicas[node] for node in match.nodes):
            for name, kinds in after.single_points.items():
                if added := sorted(kinds - before.single_points.get(name, kinds)):
                    return f"without {nodes}, all replicas of {name} would depend on one {added[0]}"
        return None

    def _take(self, match: Match) -> None:
        self.away.update(match.nodes)
        del self._present
        self._emptying.update(node for node in match.nodes if self._replicas[node])
        job, replicas = match.job, sum(self._replicas[node] for node in match.nodes)
        wants = count(job.gpus, "GPU") if job.gpus else "CPUs only"
        if job.nodes > 1:
            wants += f" on {job.nodes} nodes"
        moves = f"{count(replicas, 'replica')} must leave" if replicas else "no replica must leave"
        reason = f"job {job.first} waits for {wants}; {moves}, and {self._kept_in_words(self._present)}"
        self.lends.append(
            (Decision(at=self._seen.now, action="lend", nodes=match.nodes, reason=reason), match)
        )
