"""Moving replicas off draining nodes, and deciding what becomes of those that cannot move.

A replica whose replacement fails is stopped only by a deadline. One with nowhere to go is also stopped when a
grace ends, if its model then keeps as many replicas as that claim promises.
"""

from collections.abc import Iterator
from math import inf

from llmgw.placement.draft import Draft
from llmgw.placement.preemption import Eviction
from llmgw.placement.rejections import Survey, in_words
from llmgw.placement.roster import Drain, Roster
from llmgw.placement.scorers import failures
from llmgw.placement.scorers.spread import Spread, most_crowded
from llmgw.placement.search import places
from llmgw.placement.surplus import lost_stops_at
from llmgw.proto.fleet import Fallback, Keeps, Leaving, Replica

_FAILED = "its replacement has failed"


def versions_for(roster: Roster) -> list[Fallback]:
    """A replica that must be started anyway is the new version's trial, unless that has failed before."""
    if roster.on_trial and roster.may_try and not roster.model.failures:
        return [roster.latest, roster.proven]
    return [roster.proven]


def advance(draft: Draft, roster: Roster) -> None:
    """Starts the next replacement, once the last move is over."""
    if not roster.drains or not roster.draining or roster.missing != 0 or roster.winding_down:
        return
    drain = roster.drains[roster.draining[0].id]
    for version in versions_for(roster):
        if draft.place(roster, version):
            return
        if eviction := _eviction(draft, roster, version, drain):
            draft.evict(roster, version, eviction)
            return


def _eviction(draft: Draft, roster: Roster, version: Fallback, drain: Drain) -> Eviction | None:
    """Room for a replacement by preemption, which takes no model below what the drain must keep serving."""
    # A priority is a request to stop lower ones, so it needs no grace.
    promises: list[Keeps] = ["keep_serving" if c.keeps == "all" else c.keeps for c in drain.claims]
    spared: set[str] = set()
    while preemption := draft.preemption(roster, version, spared):
        if (eviction := preemption.find(version.profiles)) is None:
            return None
        if not (needed := _must_stay(draft, eviction, promises)):
            return eviction
        spared.update(needed)
    return None


def _must_stay(draft: Draft, eviction: Eviction, promises: list[Keeps]) -> list[str]:
    """The victims that their models cannot spare, or whose own successors would preempt such replicas."""
    needed = []
    for name in sorted({victim.model for victim in eviction.victims}):
        other = draft.rosters[name]
        own = [victim for victim in eviction.victims if victim.model == name]
        preemption = draft.preemption(other, other.proven)
        further = preemption and preemption.find(other.proven.profiles)
        if further and _must_stay(draft, further, promises):
            needed += [victim.id for victim in own]
        else:
            spare = max(0, other.healthy - min(map(other.floor, promises)))
            needed += [victim.id for victim in own if victim.phase == "serving"][spare:]
    return needed


def conclude(draft: Draft) -> list[Leaving]:
    """Plays the remaining moves through in `draft.later`, which is good for nothing else afterwards."""
    rosters = [roster for roster in draft.rosters.values() if roster.drains]
    rosters.sort(key=lambda roster: -roster.model.priority)
    queues = {roster: roster.draining for roster in rosters}
    leaving: list[Leaving] = []
    if any(queues.values()):
        leaving += _finish_moves_under_way(draft, queues)
    # One model's move can free the power that another's needs, so go round until nobody gets further.
    while moved := [each for roster, queue in queues.items() for each in _rehearse(draft, roster, queue)]:
        leaving += moved
    for roster, queue in queues.items():
        leaving += _stuck(draft, roster, queue)
        for replica in roster.lost:
            if drain := roster.drains.get(replica.id):
                why = "it does not answer, and nothing serves in its place yet"
                leaving.append(Leaving(replica.id, why, _moment(draft, lost_stops_at(draft, drain))))
    return sorted(leaving, key=lambda each: each.replica)


def _moment(draft: Draft, time: float) -> float | None:
    return None if time == inf else max(time, draft.now)


def _waiting(draft: Draft, roster: Roster, replica: Replica, why: str, *, blocked: bool) -> Leaving:
    """For a replica that only a deadline stops."""
    return Leaving(replica.id, why, _moment(draft, roster.drains[replica.id].deadline), blocked)


def _move_in_words(roster: Roster, failed: bool) -> str:
    if not roster.loading:
        return f"it waits for {', '.join(each.id for each in roster.serving if each.restarting)} to restart"
    nodes = ", ".join(shard.node for shard in roster.loading[-1].shards)
    doing = "waits for room" if roster.waiting else "is loading"
    who = f"{_FAILED}, and another" if failed else "its replacement"
    return f"{who} {doing} on {nodes}"


def _finish_moves_under_way(draft: Draft, queues: dict[Roster, list[Replica]]) -> Iterator[Leaving]:
    for roster in draft.rosters.values():
        if len(roster.serving) + len(roster.loading) <= roster.model.replicas:
            continue
        if queue := queues.get(roster):
            failed = roster.fails(roster.proven)
            yield _waiting(draft, roster, queue[0], _move_in_words(roster, failed), blocked=failed)
            draft.expect_gone(queue.pop(0))
        elif old := next(
            most_crowded(draft.room, roster.outdated, roster.staying(roster.model.version)), None
        ):
            draft.expect_gone(old)


def _rehearse(draft: Draft, roster: Roster, queue: list[Replica]) -> Iterator[Leaving]:
    """Takes those off the queue that will find a place."""
    if not queue or roster.missing > 0 or roster.fails(roster.proven):
        return
    versions = versions_for(roster)
    while queue and any(_suppose(draft, roster, each, roster.drains[queue[0].id]) for each in versions):
        replica = queue.pop(0)
        draft.expect_gone(replica)
        why = "it waits its turn: a model moves one replica at a time"
        yield _waiting(draft, roster, replica, why, blocked=False)


def _suppose(draft: Draft, roster: Roster, version: Fallback, drain: Drain) -> bool:
    room = draft.later
    spread = Spread(room, roster.staying(version.version))
    if found := next(places(room, version.profiles, spread, failures.by_node(version.failures)), None):
        room.suppose(*found)
        return True
    if eviction := _eviction(draft, roster, version, drain):
        for victim in eviction.victims:
            draft.expect_gone(victim)
        room.suppose(eviction.profile, eviction.shards)
    return bool(eviction)


def _obstacle(draft: Draft, roster: Roster) -> str | None:
    """Why no grace may stop this model's replicas, though they find no place.

    A failure can take the place with it, as when the node turns unhealthy, so it is asked about first.
    """
    if roster.fails(roster.proven) or roster.fails(roster.latest):
        return _FAILED
    newest = max(each.created_at for each in roster.serving)
    if any(each.model == roster.model.name and each.created_at > newest for each in draft.unanswering):
        return "its replacement is on a node that has gone silent"
    # Once it is stopped, its successor is a missing replica, which preempts whatever it can.
    preemption = draft.preemption(roster, roster.proven)
    if eviction := preemption and preemption.find(roster.proven.profiles):
        names = ", ".join(sorted({victim.model for victim in eviction.victims}))
        return f"it fits only by preempting {names}, which would leave a model with too few replicas"
    return None


def _stuck(draft: Draft, roster: Roster, queue: list[Replica]) -> Iterator[Leaving]:
    """Stops those with no place that a grace allows, and says what the others wait for."""
    if not queue:
        return
    if obstacle := _obstacle(draft, roster):
        yield from (_waiting(draft, roster, replica, obstacle, blocked=True) for replica in queue)
        return
    nowhere = f"it has nowhere to go ({in_words(Survey(draft.later).of(roster.proven.profiles))})"
    quiet, left = not roster.loading and not roster.winding_down, roster.healthy
    # Before any stop, since each of those frees power.
    fitting = {replica.id for replica in queue if _fits_once_stopped(draft, roster, replica)}
    for replica in queue:
        drain, fits = roster.drains[replica.id], replica.id in fitting
        why = f"{nowhere} while it runs" if fits else nowhere
        serving = left + 1 if replica.restarting else left
        ends = _grace_end(roster, drain, serving)
        if ends == inf:
            yield _waiting(draft, roster, replica, f"{why}, and {_kept_by(roster, serving)}", blocked=True)
            continue
        # Of those that come back, stopping all together would be an outage, where one after the other is not.
        stop_now = ends <= draft.now and (quiet or not fits)
        if stop_now:
            draft.stop(replica, f"the grace for draining {drain.node} has ended, and {why}", "drain")
        else:
            yield Leaving(replica.id, why, _moment(draft, min(ends, drain.deadline)))
        if fits:
            quiet = False
        if (stop_now or not fits) and not replica.restarting:
            left -= 1


def _grace_end(roster: Roster, drain: Drain, serving: int) -> float:
    """The first grace that may stop one of this many serving replicas."""
    allowed = [claim.grace_ends for claim in drain.claims if serving > roster.floor(claim.keeps)]
    return min((moment for moment in allowed if moment is not None), default=inf)


def _kept_by(roster: Roster, serving: int) -> str:
    if serving <= roster.floor("keep_serving"):
        return f"{roster.model.name} has keep_serving {roster.model.keep_serving}"
    if serving == 1:
        return f"it is the last replica of {roster.model.name}"
    return "no --grace was given"


def _fits_once_stopped(draft: Draft, roster: Roster, replica: Replica) -> bool:
    room = draft.later
    hosts = room.hosts_of(replica.shards)
    held = all(replica.id in host.loads for host in hosts) and draft.can_free(replica)
    if not held or not any(host.caps or room.is_open(host) for host in hosts):
        return False
    with room.without([replica]):
        return any(places(room, roster.proven.profiles, Spread(room), {}))
