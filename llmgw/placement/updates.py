"""The next step of a rolling update."""

from llmgw.placement.draft import Draft
from llmgw.placement.preemption import Eviction
from llmgw.placement.roster import Roster
from llmgw.placement.scorers import failures
from llmgw.placement.scorers.spread import Spread, most_crowded
from llmgw.placement.search import places
from llmgw.proto.fleet import Replica


def advance(draft: Draft, roster: Roster) -> None:
    """Starts one new replica beside the old ones, or else makes room for one."""
    model, latest = roster.model, roster.latest
    if not (roster.outdated or roster.on_trial) or not model.replicas:
        return
    if not roster.may_try or roster.winding_down or len(roster.serving + roster.loading) > model.replicas:
        return
    if draft.place(roster, latest):
        if roster.unplaced:
            roster.unplaced.pop()
        return
    if roster.healthy <= roster.floor("last") < len(roster.serving) and not model.may_interrupt:
        # It can spare one again once those that restart are back.
        return
    roster.update_stuck = True
    # A version that has failed must not cost another replica, of any model, just to be tried again.
    if roster.loading or (latest.failures and (roster.on_trial or roster.missing > 0)):
        return
    if draft.split and roster.lost:
        return
    allowed = len(roster.serving) > roster.floor("last") or model.may_interrupt
    swap = _in_place_of_old(draft, roster, preempting=False)
    if not (swap and allowed) and draft.preempt(roster, latest):
        roster.update_stuck = False
    elif (swap := swap or _in_place_of_old(draft, roster, preempting=True)) and allowed:
        draft.stop(swap[0], f"to make room for version {model.version}", "update")
        draft.evict(roster, latest, swap[1])
        roster.update_stuck = False
    else:
        roster.needs_consent = swap is not None


def _in_place_of_old(draft: Draft, roster: Roster, *, preempting: bool) -> tuple[Replica, Eviction] | None:
    latest, room = roster.latest, draft.later
    preemption = draft.preemption(roster, latest) if preempting else None
    if preempting and not preemption:
        return None
    current = roster.staying(latest.version)
    spread, failed = Spread(room, current), failures.by_node(latest.failures)
    single = all(profile.nodes == 1 for profile in latest.profiles)
    for old in most_crowded(room, roster.outdated, current):
        hosts = room.hosts_of(old.shards)
        if not draft.can_free(old) or any(room.over_cap(host) for host in hosts):
            continue
        # Nothing fitted before, so only nodes that gain from this stop need a look.
        gain = {*hosts, *(other for host in hosts for cap in host.caps for other in room.members[cap])}
        with room.without([old]):
            if preemption:
                eviction = preemption.find(latest.profiles)
            else:
                found = next(places(room, latest.profiles, spread, failed, gain if single else None), None)
                eviction = found and Eviction([], *found)
        if eviction:
            return old, eviction
    return None
