"""Cordons, drains, labels and holds."""

from collections import defaultdict

from sqlalchemy import Connection

from llmgw.control.actions import slurm_impact
from llmgw.control.actions.invocation import Invocation, decides, implements, writes
from llmgw.control.maintenance import bookings, claims, drains, facility, turns
from llmgw.control.nodes import labels, membership
from llmgw.control.planning import insight
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.maintenance import (
    CORDON,
    DRAIN,
    HOLD,
    LABEL,
    RELEASE,
    UNCORDON,
    CordonNodes,
    DrainNodes,
    LabelNodes,
    SomeNodes,
)
from llmgw.proto.insight import Move
from llmgw.proto.maintenance import HoldRequest, Labelled, Moving, Released, ReleaseRequest
from llmgw.proto.views import NodeView
from llmgw.store import bookings as stored_bookings
from llmgw.store import claims as stored_claims
from llmgw.store import holds
from llmgw.store.decisions import Change
from llmgw.util.readable import count, few, format_moment


async def _write_and_describe(
    call: Invocation, ids: list[str], change: Change[Answer[list[NodeView]]]
) -> Answer[list[NodeView]]:
    """Adds the state that each node is left in, which others' claims may decide. That is read after the write."""

    def described(db: Connection, answer: Answer[list[NodeView]]) -> Answer[list[NodeView]]:
        views = {node.id: node for node in membership.views(db, call.config)}
        nodes, alike = [views[id] for id in ids if id in views], defaultdict(list)
        for node in nodes:
            owners = ", ".join(claim.owner for claim in node.claims)
            alike[f"{node.state}, for {owners}" if owners else node.state].append(node.id)
        sentences = [f"{few(some, 12)} {call.be(len(some))} {state}." for state, some in alike.items()]
        return answer.model_copy(update={"result": nodes, "summary": " ".join(sentences)})

    if call.dry:
        return await call.write(lambda db: described(db, change(db)), with_moves=True)
    return await call.cluster.store.read(described, await call.write(change))


@implements(CORDON)
async def cordon(call: Invocation, request: CordonNodes) -> Answer[list[NodeView]]:
    def change(db: Connection) -> Answer[list[NodeView]]:
        claims.cordon_all(db, call.author, request.nodes, request.reason)
        return Answer(result=[], summary="")

    return await _write_and_describe(call, request.nodes, change)


@implements(UNCORDON)
async def uncordon(call: Invocation, request: SomeNodes) -> Answer[list[NodeView]]:
    def change(db: Connection) -> Answer[list[NodeView]]:
        back = claims.uncordon_all(db, call.author, request.nodes)
        back |= turns.let_all_back(db, call.author, request.nodes)
        untouched = [id for id in request.nodes if id not in back]
        warnings = [f"No operator had cordoned {few(untouched, 12)}."] if untouched else []
        return Answer(result=[], summary="", warnings=warnings, changes=untouched != request.nodes)

    return await _write_and_describe(call, request.nodes, change)


@decides(LABEL)
def label(db: Connection, call: Invocation, request: LabelNodes) -> Change[Answer[list[Labelled]]]:
    label_all = labels.prepare(db, call.author, request.nodes, request)

    def owners(db: Connection) -> set[tuple[str, str]]:
        return {
            (id, claim.owner)
            for id, own in stored_claims.on_nodes(db, request.nodes).items()
            for claim in own
        }

    def change(db: Connection) -> Answer[list[Labelled]]:
        before, labelled, after = owners(db), label_all(db), owners(db)
        crossings = [f"{id} comes under {owner}." for id, owner in sorted(after - before)]
        crossings += [f"{id} leaves {owner}." for id, owner in sorted(before - after)]
        return Answer(
            result=labelled,
            summary=f"{few(request.nodes, 12)} {call.be(len(labelled))} labelled.",
            details=[
                f"{each.node}: {' '.join(map('='.join, each.labels.items())) or 'no labels'}"
                for each in labelled
            ],
            warnings=crossings + [note for each in labelled for note in each.notes],
            scope=" ".join(["holds:", *crossings]),
        )

    return change


async def _warnings(call: Invocation, started: list[Moving]) -> list[str]:
    deadlines = sorted({format_moment(each.deadline) for each in started if each.deadline})
    stops = [f"Whatever is left at {deadline} is stopped." for deadline in deadlines]
    return stops + await call.cluster.store.read(slurm_impact.warnings, started)


def _with_moves(call: Invocation, started: Moving, moves: list[Move]) -> Moving:
    return started.model_copy(update={"moves": moves, "operation": None if call.dry else started.operation})


@implements(DRAIN)
async def drain(call: Invocation, request: DrainNodes) -> Answer[list[Moving]]:
    def change(db: Connection) -> Answer[list[Moving]]:
        started = drains.drain_all(db, call.config, call.author, request.nodes, request)
        return Answer(
            result=started,
            summary=f"{'Would drain' if call.dry else 'Draining'} {few(request.nodes, 12)}.",
            operations=[each.operation for each in started if each.operation],
        )

    answer = await call.write(change, with_moves=True)
    # Each move is listed once: with the node that it leaves, or else with the first.
    by_node, drained = defaultdict(list), set(request.nodes)
    for move in answer.moves or ():
        left = [place.node for place in move.leaves if place.node in drained]
        by_node[(left or request.nodes)[0]].append(move)
    result = [_with_moves(call, each, by_node[each.nodes[0]]) for each in answer.result]
    return answer.model_copy(update={"result": result, "warnings": await _warnings(call, result)})


def _nodes_of(held: Moving) -> str:
    return f"{count(len(held.nodes), 'node')}: {few(held.nodes, 12)}"


@implements(HOLD)
async def hold(call: Invocation, request: HoldRequest) -> Answer[Moving]:
    if request.at is not None or request.until is not None:
        return await _book(call, request)

    def change(db: Connection) -> Answer[Moving]:
        booking = stored_bookings.get(db, request.domain)
        ends = booking.until if booking and booking.phase == "held" else None
        held = bookings.hold(db, call.config, call.author, request)
        return Answer(
            result=held,
            details=[f"It is no longer released at {format_moment(ends)}; --until sets an end."]
            if ends
            else [],
            summary=f"{request.domain} {call.be()} held, with {_nodes_of(held)}.",
            operations=[held.operation] if held.operation else [],
            scope=" ".join(held.nodes),
        )

    answer = await call.write(change, with_moves=True)
    result = _with_moves(call, answer.result, answer.moves or [])
    return answer.model_copy(update={"result": result, "warnings": await _warnings(call, [result])})


async def _book(call: Invocation, request: HoldRequest) -> Answer[Moving]:
    """The moves are those that the hold would make if it began now."""

    def change(db: Connection) -> Answer[Moving]:
        earlier = stored_bookings.get(db, request.domain)
        held = bookings.hold(db, call.config, call.author, request)
        booking = stored_bookings.get(db, request.domain)
        assert booking is not None
        warnings = []
        if earlier and earlier.phase in ("booked", "held"):
            warnings.append(f"This replaces the booking by {earlier.author}{bookings.times(earlier)}.")
        if request.at and (manual := holds.get(db, request.domain)) and manual.since < booking.booked_at:
            warnings.append(
                f"{manual.author} holds it already. If that lasts, the booking does not release it."
            )
        return Answer(
            result=held,
            summary=f"{request.domain} {call.be()} booked{bookings.times(booking)}, with {_nodes_of(held)}.",
            warnings=warnings,
            operations=[held.operation] if held.operation else [],
            scope=" ".join(held.nodes),
        )

    def at_once(db: Connection) -> Moving:
        return facility.hold(db, call.config, call.author, request)

    _, moves = await insight.with_moves(call.cluster, at_once, dry=True)
    answer = await call.write(change)
    result = _with_moves(call, answer.result, moves)
    stranded = {
        m.model: m.reason for m in moves if m.replica and (m.action == "unplaced" or m.at is not None)
    }
    warnings = [f"As things are, {model} would not fit elsewhere: {why}" for model, why in stranded.items()]
    warnings += answer.warnings + await _warnings(call, [result])
    return answer.model_copy(
        update={"result": result, "moves": moves if call.dry else None, "warnings": warnings}
    )


@writes(RELEASE, moves_replicas=True)
def release(db: Connection, call: Invocation, request: ReleaseRequest) -> Answer[Released]:
    if holds.get(db, request.domain) is None and bookings.cancel(db, call.author, request.domain):
        summary = f"The booked hold of {request.domain} {call.be()} cancelled."
        return Answer(result=Released(domain=request.domain, still_out={}), summary=summary)
    released = facility.release(db, call.author, request.domain, request.reason)
    stays = "would stay" if call.dry else "stays"
    return Answer(
        result=released,
        summary=f"{released.domain} {call.be()} released.",
        warnings=[
            f"{node} {stays} out of service, for {', '.join(owners)}."
            for node, owners in released.still_out.items()
        ],
    )
