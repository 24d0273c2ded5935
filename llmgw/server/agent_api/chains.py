"""Decides whom each node fetches a set of files from. It is pure, and goes only by what the nodes keep saying.

Each source feeds one node, which passes on what it has while it is still fetching. So the nodes form chains, every
link carries one copy, and a whole chain takes little longer than its first node.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from llmgw.proto.address import Address
from llmgw.proto.peers import ASK_EVERY, Peer, Progress

SERVER = ""
"""Stands for the server where a node's id could be."""
GONE_AFTER = 5 * ASK_EVERY
LEVEL = 0.05
"""Two nodes within this share of the set are level, and either may feed the other."""
RATE_OVER = 10.0
FIRST_TRIAL, LONGEST_BETWEEN_TRIALS = 5.0, 60.0
FASTER = 2.0
SLOW_FOR = 300.0


class Site(NamedTuple):
    """Where a node is, and where others reach it."""

    rack: str | None = None
    row: str | None = None
    host: str = ""
    port: int | None = None

    def distance(self, other: "Site") -> int:
        if self.rack and self.rack == other.rack:
            return 0
        return 1 if self.row and self.row == other.row else 2

    def serves(self, other: "Site") -> bool:
        """On another machine, a loopback address would mean that machine itself."""
        return bool(self.port) and (_is_loopback(other.host) or not _is_loopback(self.host))


def _is_loopback(host: str) -> bool:
    return host == "::1" or host.startswith("127.")


class _Rank(NamedTuple):
    """Ranks the sources that a node could have. The lowest is best."""

    distance: int
    taken: bool
    still_fetching: bool
    source: str


_TO_SERVER = 3


@dataclass(eq=False)
class _Member:
    """A node that is fetching the set, or has just finished."""

    id: str
    site: Site
    progress: Progress
    joined_at: float
    asked_at: float
    measured_since: float
    """When it got its source, or that source its first bytes."""
    source: str | None = None
    rate: float = 0.0
    tried_at_rate: float = inf
    """Its rate when the server last proved no faster than its peer."""
    no_trial_before: float = -inf

    @property
    def finished(self) -> bool:
        return self.progress.position >= self.progress.size

    def lead_over(self, other: "_Member") -> float:
        """Each position is as old as its node's last word, so the older one is brought up to date."""
        older = min(self, other, key=lambda each: each.asked_at)
        since = (other.asked_at - self.asked_at) * older.rate
        return self.progress.position - other.progress.position + since

    def is_ahead_of(self, other: "_Member") -> bool:
        return self.lead_over(other) > max(LEVEL * other.progress.size, ASK_EVERY * other.rate)


@dataclass
class Chains:
    """Arranges the nodes that fetch one set, so that none waits for itself or stays behind a slow peer."""

    asked_at: float = 0.0
    _members: dict[str, _Member] = field(default_factory=dict)
    _fed: dict[str, _Member] = field(default_factory=dict)
    """The one node that each source is meant to feed. Any other that reads from it looks for a new source."""
    _slow_until: dict[str, float] = field(default_factory=dict)
    _on_trial: _Member | None = None
    _trial_at: float = 0.0
    _between_trials: float = field(default_factory=lambda: FIRST_TRIAL)

    def has(self, node: str) -> bool:
        return node in self._members

    def answer(
        self, node: str, site: Site, progress: Progress, holders: Mapping[str, Site], now: float
    ) -> Peer | None:
        """Whom the node is to fetch from, or None for the server. `holders` have the whole set."""
        self.asked_at = now
        member = self._hear(node, site, progress, now)
        if member.finished:
            self._assign(member, None)
            return None
        has_own_peer = member.source and self._fed.get(member.source) is member
        if not has_own_peer or not self._is_usable(member.source, member, holders):
            self._choose(member, holders)
        self._plan_trial()
        if not member.source or member is self._on_trial:
            return None
        found = self._site_of(member.source, holders)
        assert found and found.port, "a source that is usable serves"
        return Peer(node=member.source, address=str(Address(found.host, found.port)))

    def _hear(self, node: str, site: Site, progress: Progress, now: float) -> _Member:
        # The one that asked longest ago comes first.
        while self._members and (oldest := next(iter(self._members.values()))).asked_at < now - GONE_AFTER:
            self._assign(self._members.pop(oldest.id), None)
        if not self._members:
            self._trial_at = now
        member = self._members.pop(node, None) or _Member(node, site, progress, now, now, now)
        self._members[node] = member
        if (elapsed := now - member.asked_at) > 0:
            rate = max(progress.received - member.progress.received, 0) / elapsed
            if member is self._on_trial and self._trial_at <= member.asked_at:
                self._judge_trial(member, rate, now)
            else:
                member.rate += (rate - member.rate) * min(
                    elapsed / min(max(now - member.measured_since, elapsed), RATE_OVER), 1
                )
        giver = self._members.get(member.source or SERVER)
        if giver and not giver.progress.position and now - member.joined_at < LONGEST_BETWEEN_TRIALS:
            member.measured_since = now
        member.site, member.progress, member.asked_at = site, progress, now
        return member

    def _site_of(self, node: str, holders: Mapping[str, Site]) -> Site | None:
        return self._members[node].site if node in self._members else holders.get(node)

    def _is_slow(self, node: str) -> bool:
        return self._slow_until.get(node, -inf) > self.asked_at

    def _is_usable(self, source: str | None, member: _Member, holders: Mapping[str, Site]) -> bool:
        if not source:
            return source == SERVER
        site = self._site_of(source, holders)
        shunned = source in member.progress.avoid or self._is_slow(source)
        return site is not None and site.serves(member.site) and not shunned

    def _assign(self, member: _Member, source: str | None) -> None:
        if member.source is not None and self._fed.get(member.source) is member:
            del self._fed[member.source]
        if source != member.source:
            member.source, member.measured_since = source, self.asked_at
            if member is self._on_trial:
                self._on_trial = None

    def _choose(self, member: _Member, holders: Mapping[str, Site]) -> None:
        behind, ranks = self._behind(member), []
        for source in {SERVER, *holders, *self._members} - behind:
            if self._is_usable(source, member, holders) and (rank := self._rank(source, member, holders)):
                ranks.append(rank)
        if ranks:
            self._assign(member, best := min(ranks).source)
            self._fed[best] = member
        elif not self._is_usable(member.source, member, holders):
            self._assign(member, SERVER)

    def _behind(self, member: _Member) -> set[str]:
        """It and all that wait for it. To fetch from one of them would close a circle."""
        readers = defaultdict(list)
        for each in self._members.values():
            readers[each.source].append(each.id)
        found = [member.id]
        for node in found:
            found += readers[node]
        return set(found)

    def _rank(self, source: str, member: _Member, holders: Mapping[str, Site]) -> _Rank | None:
        site, giver, taker = self._site_of(source, holders), self._members.get(source), self._fed.get(source)
        slow = self._is_slow(member.id)
        # A slow node goes to the chain's end even if it must wait there. Anywhere else, it would take half a link.
        if giver and not giver.finished and member.is_ahead_of(giver) and not slow:
            return None
        if taker and taker is not member and not self._goes_before(member, taker, site):
            return None
        distance = site.distance(member.site) if site else _TO_SERVER
        return _Rank(distance, taker not in (None, member), bool(giver and not giver.finished), source)

    def _goes_before(self, member: _Member, taker: _Member, source: Site | None) -> bool:
        """Whether `member` may have the source that feeds `taker`, which then moves down the chain."""
        if self._is_slow(member.id):
            return self._is_slow(taker.id)
        if self._is_slow(taker.id) or taker.id in member.progress.avoid or member.is_ahead_of(taker):
            return True
        if not member.site.port or taker.lead_over(member) > LEVEL * member.progress.size:
            return False
        nearer = source is not None and source.distance(member.site) < source.distance(taker.site)
        return nearer or not taker.site.port

    def _plan_trial(self) -> None:
        """All behind a slow link have its rate, so rates do not show one. Reading from the server for a moment does."""
        now = self.asked_at
        if now < self._trial_at + self._between_trials:
            return
        untried = [
            each
            for each in self._members.values()
            if each.source
            and not self._is_slow(each.id)
            and each.asked_at - each.measured_since >= FIRST_TRIAL
            and each.rate * FASTER < each.tried_at_rate
            and each.no_trial_before <= now
        ]
        least = min((each.rate for each in untried), default=0.0)
        slowest = {each.id: each for each in untried if each.rate <= least * FASTER}
        self._on_trial = next((each for each in slowest.values() if each.source not in slowest), None)
        self._trial_at = now

    def _judge_trial(self, member: _Member, rate: float, now: float) -> None:
        self._on_trial = None
        if member.source and rate > member.rate * FASTER:
            self._slow_until[member.source] = now + SLOW_FOR
            self._between_trials = RATE_OVER
            member.rate = rate
        elif not rate:
            # It may be stuck itself, as on a disk that hangs. Only a trial of the node behind it can show that.
            member.no_trial_before = now + LONGEST_BETWEEN_TRIALS
            self._between_trials = RATE_OVER
        else:
            member.tried_at_rate = member.rate
            self._between_trials = min(2 * self._between_trials, LONGEST_BETWEEN_TRIALS)
