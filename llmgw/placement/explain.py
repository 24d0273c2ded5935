"""Why a model's replicas are where they are, and why others have no place."""

from collections.abc import Iterable

from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Host
from llmgw.placement.planner import decide, unplaced_in
from llmgw.placement.rejections import as_reasons, in_words, numbered, tally, verdicts
from llmgw.placement.room import Room
from llmgw.placement.roster import Roster
from llmgw.placement.scorers.spread import Spread
from llmgw.proto.fleet import Fleet, Replica, Shard
from llmgw.proto.insight import Explanation, NotPlaced, Place, Placed
from llmgw.proto.models import Profile
from llmgw.util.errors import NotFound, did_you_mean

__all__ = ["as_places", "explain", "in_words"]


def as_places(shards: Iterable[Shard]) -> list[Place]:
    return [Place(node=shard.node, gpus=list(shard.gpus)) for shard in shards]


def explain(fleet: Fleet, model: str, now: float) -> Explanation:
    """Each placed replica is judged as if it were placed again, with all the others where they are."""
    draft = decide(fleet, now)
    if (roster := draft.rosters.get(model)) is None:
        raise NotFound(f"no model named {model!r} is placed here{did_you_mean(model, draft.rosters)}")
    room, planned = draft.room, {replica.id for replica in draft.booked}
    waiting = {replica.id for replica in roster.waiting}
    replicas = [each for each in roster.serving + roster.loading + roster.lost if each.id not in waiting]
    spread = Spread(room, replicas)
    known: dict[str, dict[Host, Objection | None]] = {}
    placed = []
    for replica in replicas:
        profiles = roster.model.profiles if replica.version == roster.model.version else ()
        number = profiles.index(replica.profile) + 1 if replica.profile in profiles else None
        tried: tuple[Profile, ...] = profiles[:number] if number else (replica.profile,)
        for profile in tried:
            if repr(profile) not in known:
                known[repr(profile)] = verdicts(room, profile, room.hosts.values())
        hosts = room.hosts_of(replica.shards)
        touched = {*hosts, *(other for host in hosts for cap in host.caps for other in room.members[cap])}
        with room.without([replica]):
            found = [tally(room, p, known[repr(p)] | verdicts(room, p, touched)) for p in tried]
        placed.append(
            Placed(
                replica=None if replica.id in planned else replica.id,
                shards=as_places(replica.shards),
                profile=number,
                candidates=len(room.hosts) - sum(rejection.count for rejection in found[-1]),
                why=_why(room, roster, replica, spread),
                rejections=as_reasons(numbered(found)),
            )
        )
    unplaced = [
        NotPlaced(model=model, rejections=as_reasons(each.rejections), waits=each.waits)
        for each in unplaced_in(draft)
        if each.model == model
    ]
    return Explanation(model=model, wanted=roster.model.replicas, placed=placed, unplaced=unplaced)


def _why(room: Room, roster: Roster, replica: Replica, spread: Spread) -> str:
    if not replica.answers:
        return "it does not answer, and stays until another serves in its place"
    if drain := roster.drains.get(replica.id):
        return f"it has to leave {drain.node}, which is draining"
    if replica.version != roster.model.version:
        return f"it runs version {replica.version} until version {roster.model.version} takes its place"
    host = room.hosts[replica.shards[0].node]
    counts = {host.rack: spread.racks[host.rack]} | {feed: spread.feeds.get(feed, 0) for feed in host.feeds}
    parts = [f"{count} in {domain}" for domain, count in counts.items() if domain and count]
    why = f"of the model's replicas, {', '.join([*parts, f'{spread.nodes[host.id]} on {host.id}'])}"
    return why + (f"; {host.free} of the node's {len(host.limits)} GPUs stay free" if host.limits else "")
