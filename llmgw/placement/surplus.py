"""What is stopped whatever the room: replicas that are replaced, too many, or past their deadline."""

from collections.abc import Iterable
from itertools import chain, islice

from llmgw.placement.draft import Draft
from llmgw.placement.roster import Drain, Roster
from llmgw.placement.scorers.spread import most_crowded
from llmgw.proto.fleet import Node, Replica


def _drain_of(node: Node) -> Drain | None:
    claims = tuple(claim for claim in node.claims if claim.effect == "drain")
    return Drain(claims, node.id) if claims else None


def settle(draft: Draft) -> None:
    """Fills the rosters with the replicas that stay for now."""
    drains = {node.id: drain for node in draft.fleet.nodes if node.claims and (drain := _drain_of(node))}
    for replica in sorted(draft.fleet.replicas, key=lambda replica: (replica.created_at, replica.id)):
        if replica.phase in ("stopping", "failed"):
            draft.wind_down(replica)
        elif (roster := draft.rosters.get(replica.model)) is None:
            draft.stop(replica, "its model is deleted")
        elif len(draft.room.hosts_of(replica.shards)) < len(replica.shards):
            draft.stop(replica, "its node is gone")
        else:
            if found := drains and [drains[shard.node] for shard in replica.shards if shard.node in drains]:
                claims = tuple(claim for drain in found for claim in drain.claims)
                roster.drains[replica.id] = Drain(claims, found[0].node)
            _enrol(draft, roster, replica)
    for roster in draft.rosters.values():
        _trim_serving(draft, roster)
        _trim_loading(draft, roster)
        _trim_lost(draft, roster)


def lost_stops_at(draft: Draft, drain: Drain) -> float:
    """A replica on a silent node may only be cut off, and the node could not confirm a stop anyway."""
    return drain.deadline if drain.node in draft.silent else drain.due


def _enrol(draft: Draft, roster: Roster, replica: Replica) -> None:
    drain = roster.drains.get(replica.id)
    if drain and replica.phase != "serving":
        draft.stop(replica, f"{drain.node} is draining, and it does not serve yet", "drain")
    elif drain and drain.deadline <= draft.now:
        draft.stop(replica, f"the deadline for draining {drain.node} has passed", "drain")
    elif drain and not replica.answers and lost_stops_at(draft, drain) <= draft.now:
        draft.stop(replica, f"{drain.node} is draining, and it does not answer", "drain")
    elif not replica.answers:
        roster.lost.append(replica)
    else:
        (roster.serving if replica.phase == "serving" else roster.loading).append(replica)


def _trim_serving(draft: Draft, roster: Roster) -> None:
    extra = len(roster.serving) - roster.model.replicas
    if extra <= 0:
        return
    old, current = roster.outdated, roster.staying(roster.model.version)
    serving = [replica for replica in current if replica.phase == "serving"]
    room = draft.room
    order = chain(roster.draining, most_crowded(room, old, current), most_crowded(room, serving, ()))
    victims = _victims(roster, order, extra) if roster.model.replicas else list(roster.serving)
    # Of a scale-down's victims, none has a replacement.
    replaced = extra == 1 and roster.model.replicas
    for replica in victims:
        if replaced and (drain := roster.drains.get(replica.id)):
            draft.stop(replica, f"moved off {drain.node}, which is draining", "replaced")
        elif replaced and serving and replica.version != roster.model.version:
            draft.stop(replica, f"replaced by version {roster.model.version}", "replaced")
        else:
            draft.stop(replica, "scaled down")


def _victims(roster: Roster, order: Iterable[Replica], extra: int) -> list[Replica]:
    """Those that restart go first. If a healthy one is to make way for such a replica, both stay for now."""
    if roster.healthy == len(roster.serving):
        return list(islice(order, extra))
    ranked = sorted(order, key=lambda each: not each.restarting)
    leaving = roster.draining + roster.outdated
    successors = [each for each in ranked if each.restarting and each not in leaving]
    if successors and not all(each.restarting for each in leaving):
        ranked.remove(successors[0])
        extra -= 1
    return ranked[:extra]


def _trim_loading(draft: Draft, roster: Roster) -> None:
    if not roster.loading:
        return
    version = roster.model.version
    wanted = version, roster.proven.version
    for replica in [each for each in roster.loading if each.version not in wanted]:
        draft.stop(replica, f"version {version} supersedes it")
    moving = bool(roster.draining) or (
        bool(roster.outdated or roster.on_trial) and any(each.version == version for each in roster.loading)
    )
    extra = len(roster.serving) + len(roster.loading) - roster.model.replicas - moving
    if extra > 0:
        old = [each for each in roster.loading if each.version != version]
        new = [each for each in roster.loading if each.version == version]
        room, staying = draft.room, [each for each in roster.staying(version) if each.phase == "serving"]
        order = chain(most_crowded(room, old, roster.serving), most_crowded(room, new, staying))
        for replica in list(islice(order, extra)):
            draft.stop(replica, "no longer needed")


def _trim_lost(draft: Draft, roster: Roster) -> None:
    """One that does not answer may only be cut off, so it stays until another serves in its place."""
    if not roster.lost:
        return
    version = roster.model.version
    best = sorted(
        roster.lost, key=lambda r: (r.id in roster.drains, r.phase != "serving", r.version != version)
    )
    for replica in best[max(0, roster.model.replicas - len(roster.serving)) :]:
        draft.stop(replica, "its node is silent", "replaced")
