"""Finds the best place for one replica after another, without looking at every node each time.

Nodes are read from the capacity index, fullest first, only until none further on could rank better. Those read
wait in a heap for each rack and feed, since one placement changes the spread of all its neighbours alike.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from heapq import heappop, heappush, heapreplace
from typing import Any, NamedTuple

from llmgw.placement import scorers, teams
from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters import fit
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Emptiness, Gpus, Host
from llmgw.placement.scorers import weights
from llmgw.placement.scorers.scorer import Request
from llmgw.placement.spread import Spread
from llmgw.placement.teams import Shards, Team
from llmgw.proto.fleet import Shard
from llmgw.proto.models import Profile

_Scores = list[Any]
"""One from each scorer of a list."""


class _NodeRank(NamedTuple):
    """Ranks the nodes of one cell."""

    scores: _Scores
    emptiness: Emptiness


class _Head(NamedTuple):
    """Ranks a cell among the others, by its own scores and then by its best node."""

    scores: _Scores
    node: _NodeRank
    cell: list[_NodeRank]
    """A heap of its nodes that have been read, and may fit."""


class _TeamRank(NamedTuple):
    """Ranks the nodes that could join the first node of a replica. In one rack, it depends on one rack."""

    is_other: bool
    failures: int
    in_other_rack: bool
    replicas_on_node: int
    emptiness: Emptiness


class Search:
    """Yields the best places for one profile.

    It is valid while the capacity changes only by taking what it finds, and `spread` is told of that.
    """

    def __init__(
        self,
        capacity: CapacityIndex,
        profile: Profile,
        spread: Spread,
        failed: Mapping[str, int],
        among: Iterable[Host] | None = None,
        have_weights: Collection[str] = (),
    ) -> None:
        self._capacity, self._profile, self._spread, self._failed = capacity, profile, spread, failed
        self._have_weights = have_weights
        self._request = Request(profile, spread, failed)
        self._cells: dict[object, list[_NodeRank]] = {}
        self._heads: list[_Head] = []
        self._spent: set[Team] = set()
        self._among = None if among is None else {host for host in among if capacity.is_open(host)}
        self._refused = capacity.refused(profile) if among is None else set()
        # The index does not know whose shared GPUs have room for this profile, so those are read first.
        self._early = self._among or set()
        if profile.gpu_memory is not None and among is None:
            self._early = capacity.sharing() - self._refused
        for host in sorted(self._early, key=lambda host: host.position):
            self._offer(host)
        indexed = capacity.fullest_first(profile) if among is None else ()
        if have_weights:
            indexed = weights.in_order(indexed, capacity.open, have_weights)
        self._unread = (each for each in indexed if capacity.open[each.position] not in self._refused)
        self._next = next(self._unread, None)
        self._find_lowest()

    def __iter__(self) -> Iterator[Shards]:
        while best := self._best():
            host, gpus = best
            shards = (Shard(host.id, gpus),) if self._profile.nodes == 1 else self._team_round(host)
            if shards:
                yield shards
                self._offer(host)

    def _find_lowest(self) -> None:
        self._lowest_of_cell = [scorer.lowest(self._request) for scorer in scorers.OF_CELL]
        self._lowest_of_node = [scorer.lowest(self._request) for scorer in scorers.OF_NODE]

    def _judge(self, host: Host) -> tuple[_NodeRank, Gpus] | None:
        gpus = fit(self._capacity, host, self._profile)
        if isinstance(gpus, Objection):
            self._refused.add(host)
            return None
        scores = [scorer.score(self._request, host, gpus) for scorer in scorers.OF_NODE]
        return _NodeRank(scores, weights.rank(host, self._have_weights)), gpus

    def _cell_scores(self, node: _NodeRank) -> _Scores:
        host = self._capacity.open[node.emptiness.position]
        return [scorer.score(self._request, host, ()) for scorer in scorers.OF_CELL]

    def _offer(self, host: Host) -> None:
        if judged := self._judge(host):
            self._enter(host, judged[0])

    def _enter(self, host: Host, rank: _NodeRank) -> None:
        cell = self._cells.setdefault((self._failed.get(host.id, 0), host.rack, host.feeds), [])
        heappush(cell, rank)
        if cell[0] is rank:
            self._announce(cell)

    def _announce(self, cell: list[_NodeRank]) -> None:
        if cell:
            heappush(self._heads, _Head(self._cell_scores(cell[0]), cell[0], cell))

    def _head(self) -> _Head | None:
        """The best of the nodes that have been read. Placements have made some heads outdated."""
        while self._heads:
            head = self._heads[0]
            if not head.cell or head.cell[0] is not head.node:
                heappop(self._heads)
            elif (scores := self._cell_scores(head.node)) != head.scores:
                heapreplace(self._heads, _Head(scores, head.node, head.cell))
            else:
                return head
        return None

    def _could_be_beaten(self, head: _Head, unread: Emptiness) -> bool:
        if head.scores != self._lowest_of_cell:
            return head.scores > self._lowest_of_cell
        return head.node > (self._lowest_of_node, unread)

    def _best(self) -> tuple[Host, Gpus] | None:
        head = self._head()
        # The lowest scores only rise, and finding them takes a look at every rack.
        if self._next and head and head.scores > self._lowest_of_cell:
            self._find_lowest()
        while head or self._next:
            if self._next and (head is None or self._could_be_beaten(head, self._next)):
                # It enters with the best rank that it could have, and is judged only if that comes first.
                unread, self._next = self._next, next(self._unread, None)
                if (host := self._capacity.open[unread.position]) not in self._early:
                    self._enter(host, _NodeRank(self._lowest_of_node, unread))
                if not self._heads or self._heads[0] is head:
                    continue
            elif head:
                heappop(self._heads)
                heappop(head.cell)
                self._announce(head.cell)
                host = self._capacity.open[head.node.emptiness.position]
                if judged := self._judge(host):
                    rank, gpus = judged
                    if rank == head.node:
                        return host, gpus
                    self._enter(host, rank)
            head = self._head()
        return None

    def _team_round(self, first: Host) -> Shards | None:
        capacity, profile = self._capacity, self._profile

        def rank(host: Host) -> _TeamRank:
            failures, here = self._failed.get(host.id, 0), self._spread.nodes.get(host.id, 0)
            emptiness = weights.rank(host, self._have_weights)
            return _TeamRank(host is not first, failures, host.rack != first.rack, here, emptiness)

        def members(team: Team, hosts: Iterable[Host]) -> list[Host]:
            allowed = (host for host in hosts if self._among is None or host in self._among)
            joined = (h for h in allowed if capacity.is_open(h) and team in teams.teams_of(h, profile))
            return sorted(joined, key=rank)

        for team in teams.teams_of(first, profile):
            if team in self._spent:
                continue
            near = [host for host in capacity.cells[first.rack, first.feeds] if host.id not in self._failed]
            if shards := teams.gather(capacity, profile, team, members(team, near)):
                return shards
            hosts = members(team, capacity.members[team.domain] if team.domain else capacity.open)
            found = teams.gather(capacity, profile, team, hosts) or teams.thriftiest(
                capacity, profile, team, hosts
            )
            if found and not isinstance(found, Objection):
                return found
            self._spent.add(team)
        return None


def places(
    capacity: CapacityIndex,
    profiles: Iterable[Profile],
    spread: Spread,
    failed: Mapping[str, int],
    among: Iterable[Host] | None = None,
    have_weights: Collection[str] = (),
) -> Iterator[tuple[Profile, Shards]]:
    """Each place must be taken before the next is asked for. A profile is used until it fits no more."""
    for profile in profiles:
        for shards in Search(capacity, profile, spread, failed, among, have_weights):
            yield profile, shards
