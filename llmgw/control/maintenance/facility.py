"""Holds on racks, feeds and other domains."""

import time
from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import because, terms
from llmgw.control.jobs import jobs_in_the_way, with_jobs_in_the_way
from llmgw.control.maintenance.claims import attributed
from llmgw.proto.facility import clashes, domains_of
from llmgw.proto.fleet import Keeps
from llmgw.proto.maintenance import (
    FACILITY,
    HOLD,
    DrainEnd,
    HoldEnd,
    HoldRequest,
    HoldStatus,
    HoldView,
    Moving,
    Released,
    drain_ref,
    hold_ref,
)
from llmgw.proto.names import LOCATION_PREFIX
from llmgw.store import (
    bookings,
    claims,
    events,
    holds,
    intent_times,
    labels,
    nodes,
    operations,
    replicas,
    signals,
    turns,
)
from llmgw.store.claims import Claim
from llmgw.store.holds import Hold
from llmgw.util.errors import BadInput, NotFound, Refused, did_you_mean
from llmgw.util.readable import count, few


def members(db: Connection, domain: str) -> list[str]:
    return _members(labels.in_force(db), domain)


def _members(in_force: Mapping[str, Mapping[str, str]], domain: str) -> list[str]:
    """Refuses a domain with no nodes: a misspelt rack must not read as an empty one."""
    domains = {node: domains_of(each) for node, each in in_force.items()}
    if found := [node for node, lies_in in domains.items() if domain in lies_in]:
        return found
    near = did_you_mean(domain, {each for lies_in in domains.values() for each in lies_in})
    kind, _, name = domain.partition(":")
    raise NotFound(
        f"no node is in {domain}{near}; `llmgw ctl facility` lists the domains, and "
        f"`llmgw ctl label NODE {LOCATION_PREFIX}{kind}={name}` puts a node there"
    )


def why_held(db: Connection, node: str) -> str | None:
    owners = (claim.owner for claim in claims.on_node(db, node) if claim.owner.startswith(HOLD))
    return next((f"{owner.removeprefix(HOLD)} is held" for owner in owners), None)


def keeps(config: ServerConfig, grace: float | None, earlier: Keeps | None) -> Keeps:
    """Only a grace that an operator wrote, in the command or in server.yaml, stops a healthy replica."""
    if grace is not None:
        return "keep_serving"
    return earlier or ("keep_serving" if "drain_grace" in config.model_fields_set else "all")


def hold(
    db: Connection, config: ServerConfig, author: str, request: HoldRequest, now: float | None = None
) -> Moving:
    """Holding again never weakens a hold, and keeps its times but for those that are given."""
    now, earlier = now or time.time(), holds.get(db, request.domain)
    in_force = labels.in_force(db)
    inside, drains = _members(in_force, request.domain), request.drain or bool(earlier and earlier.drain)
    if not drains and (request.grace, request.deadline) != (None, None):
        raise BadInput("--grace and --deadline are for a hold that empties the domain; add --drain")
    for clash in clashes(in_force) if drains and not (earlier and earlier.drain) else ():
        if clash.domain == request.domain:
            raise Refused(f"{clash.what}; {clash.advice}, or drain the nodes one by one")
    deadline, deadline_after = (earlier.deadline, earlier.deadline_after) if earlier else (None, None)
    if request.deadline is not None:
        deadline, deadline_after = now + request.deadline, request.deadline
    by, why = attributed(author, request.reason, earlier)
    new = Hold(
        domain=request.domain,
        drain=drains,
        reason=why,
        author=by,
        since=earlier.since if earlier else now,
        grace=(earlier.grace if earlier else config.drain_grace) if request.grace is None else request.grace,
        keeps=keeps(config, request.grace, earlier.keeps if earlier else None),
        deadline=deadline,
        deadline_after=deadline_after,
        relabelled=earlier.relabelled if earlier else None,
    )
    holds.put(db, new)
    placed = _claim(
        db, new, inside, new_grace=request.grace is not None, new_deadline=request.deadline is not None
    )
    what = f"held {new.domain} and drains it" if drains else f"held {new.domain}"
    what += terms(grace=request.grace, deadline=request.deadline)
    events.record(db, author, what + because(request.reason), nodes=inside)
    _signal(db, "hold", author, new.domain, request.reason, now, drain=drains)
    grace_ends = max((claim.grace_ends for claim in placed if claim.grace_ends), default=None)
    return Moving(
        operation=hold_ref(new.domain).id,
        nodes=inside,
        grace_ends=grace_ends,
        deadline=max((claim.deadline for claim in placed if claim.deadline), default=None),
        moves=[],
    )


def release(db: Connection, author: str, domain: str, reason: str = "", now: float | None = None) -> Released:
    held = holds.get(db, domain)
    if held is None:
        near = did_you_mean(domain, (each.domain for each in holds.every(db)))
        raise Refused(f"{domain} is not held{near}; `llmgw ctl facility` lists what is")
    inside = claims.nodes_of(db, held.owner)
    end = HoldEnd(
        cut_short=held.drain
        and (replicas.any_on(db, inside) or _state(db, held)[0] in ("draining", "relabelled"))
    )
    operations.request(db, hold_ref(domain), author, end)
    holds.remove(db, domain)
    if (booking := bookings.get(db, domain)) and booking.phase == "held":
        bookings.put(db, booking.model_copy(update={"phase": "released", "released_at": time.time()}))
    claims.lift_all(db, inside, held.owner)
    events.record(db, author, f"released {domain}{because(reason)}", nodes=inside)
    _signal(db, "release", author, domain, reason, now or time.time())
    others = claims.on_nodes(db, inside)
    return Released(
        domain=domain, still_out={n: [claim.owner for claim in others[n]] for n in inside if others[n]}
    )


def cut_short(db: Connection, domain: str) -> bool:
    """Whether the domain was still draining when it was last released."""
    operation = operations.get(db, hold_ref(domain).id)
    return HoldEnd.model_validate((operation and operation.intent) or {}).cut_short


def _signal(
    db: Connection, name: str, author: str, domain: str, reason: str, now: float, **more: object
) -> None:
    intent_times.stamp(db, hold_ref(domain).id, now)
    operations.request(db, hold_ref(domain), author)
    operations.request(db, FACILITY)
    for workflow in (hold_ref(domain), FACILITY):
        signals.send(db, workflow, name, author, reason, domain=domain, **more)


def _claim(
    db: Connection, held: Hold, ids: list[str], *, new_grace: bool = False, new_deadline: bool = False
) -> list[Claim]:
    now, earlier = time.time(), claims.of_owner(db, ids, held.owner)
    wanted = [_claim_on(id, held, earlier.get(id), now, new_grace, new_deadline) for id in ids]
    claims.put(db, *(claim for claim in wanted if claim != earlier.get(claim.node)))
    return wanted


def _claim_on(
    node: str, held: Hold, earlier: Claim | None, now: float, new_grace: bool, new_deadline: bool
) -> Claim:
    """A node keeps the times that it has, and one that comes later gets both in full."""
    grace_ends = earlier.grace_ends if earlier and earlier.grace_ends and not new_grace else now + held.grace
    if new_deadline:
        deadline = held.deadline
    elif earlier:
        deadline = earlier.deadline
    else:
        deadline = None if held.deadline_after is None else now + held.deadline_after
    return Claim(
        node=node,
        owner=held.owner,
        effect="drain" if held.drain else "cordon",
        reason=held.reason,
        author=held.author,
        since=earlier.since if earlier else now,
        grace_ends=grace_ends if held.drain else None,
        deadline=deadline,
        keeps=held.keeps,
    )


def follow_labels(db: Connection, node: str, in_force: Mapping[str, str]) -> None:
    """Gives a node the claims of the holds that it now lies in, and no others. Call it when its labels may differ."""
    follow_all_labels(db, {node: in_force})


def follow_all_labels(db: Connection, by_node: Mapping[str, Mapping[str, str]]) -> None:
    for held in holds.every(db):
        inside = [id for id, in_force in by_node.items() if held.domain in domains_of(in_force)]
        _claim(db, held, inside)
        left = claims.lift_all(db, by_node.keys() - inside, held.owner)
        relabelled = set(held.relabelled or ()).difference(inside) | left
        if relabelled != set(held.relabelled or ()):
            holds.put(db, held.model_copy(update={"relabelled": sorted(relabelled)}))


def _in_use(db: Connection, node: str) -> bool:
    return bool(replicas.on_node(db, node) or jobs_in_the_way(db, node) or turns.at_work(db, [node]))


def drains_of(db: Connection, held: Hold) -> dict[str, operations.Operation]:
    """By node. One that ended long ago is no longer among them."""
    ids = [drain_ref(node, held.owner).id for node in claims.nodes_of(db, held.owner)] if held.drain else []
    return {drain.subject.partition("/")[0]: drain for drain in operations.among(db, ids)}


def status(db: Connection, domain: str, generation: int) -> HoldStatus:
    if (held := holds.get(db, domain)) is None:
        if cut_short(db, domain):
            # Whoever waits for the domain to be empty may cut its power as soon as this ends well.
            words = f"{domain} is released, and was not yet empty: do not power it off"
            return HoldStatus(generation=generation, words=words, ended=True, failed=True, cancelled=True)
        return HoldStatus(generation=generation, words=f"{domain} is released", ended=True)
    return HoldStatus(
        generation=generation,
        words=_state(db, held)[1],
        to_drain=[node for node, drain in drains_of(db, held).items() if drain.step == operations.QUEUED],
        facts={
            "Asked by": held.author,
            "Reason": held.reason,
            "Nodes": few(claims.nodes_of(db, held.owner), 64),
            "To release it": f"`llmgw ctl facility release {domain}`, or the signal `release`",
        },
    )


def describe(db: Connection, held: Hold) -> tuple[HoldView, str]:
    state, words = _state(db, held)
    return HoldView.model_validate(held.model_dump() | {"state": state}), words


def _state(db: Connection, held: Hold) -> tuple[str, str]:
    inside = claims.nodes_of(db, held.owner)
    left = replicas.on_nodes(db, inside)
    with_jobs = with_jobs_in_the_way(db, inside)
    left = {node: [] for node in with_jobs} | left
    running = count(len({replica.id for found in left.values() for replica in found}), "replica")
    if with_jobs:
        running += " and Slurm's jobs"
    if left and held.drain:
        words = f"draining {held.domain}: {running} left on {count(len(left), 'node')}"
        if blocked := [each for found in left.values() for each in found if each.blocked]:
            words += f"; it waits for {blocked[0].id}: {blocked[0].leaving}"
        return "draining", words
    if left:
        return "held", f"{held.domain} is held, with {running} still running there; add --drain to empty it"
    if at_work := turns.at_work(db, inside):
        words = f"a roll or a repair is at work on {few(at_work)}"
        if held.drain:
            return "draining", f"draining {held.domain}: {words}"
        return "held", f"{held.domain} is held, but do not power it off: {words}"
    # A label can be changed while the machine stays where it is.
    relabelled = [node for node in held.relabelled or () if nodes.get(db, node)]
    if doubtful := [node for node in relabelled if not inside or _in_use(db, node)]:
        return "relabelled", (
            f"do not power {held.domain} off: {few(doubtful)} left it by a change of labels, and may be "
            "serving there. Restore the labels, or if they are right, release the hold and hold again"
        )
    if not inside:
        return "held", f"{held.domain} is held, but no node is labelled as being there any more"
    drains = drains_of(db, held)
    if unfinished := [node for node, drain in drains.items() if drain.state == "running"]:
        return "draining", f"draining {held.domain}: {few(unfinished)} must yet confirm that nothing is left"
    words = (
        f"{held.domain} is safe to power off: no engine or job is left on its {count(len(inside), 'node')}"
    )
    if relabelled:
        words += f"; the hold does not cover {few(relabelled)}, whose labels have changed"
    if not held.drain:
        return "empty", f"{words}; only --drain has the nodes confirm that"
    if unconfirmed := [f"{node} ({why})" for node in inside if (why := _unconfirmed(drains.get(node)))]:
        words += f"; not confirmed by {few(unconfirmed, 12)}"
    return "empty", words


def _unconfirmed(drain: operations.Operation | None) -> str:
    if drain is None or drain.intent is None:
        return "no answer is on record"
    return DrainEnd.model_validate(drain.intent).unconfirmed
