"""Asking for a roll, calling it off, and seeing how it stands."""

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import because, terms
from llmgw.control.jobs import count_jobs, observed_state
from llmgw.control.maintenance import turns
from llmgw.control.planning import fleet
from llmgw.control.rolls import drafts, progress
from llmgw.proto.actions.action import Answer
from llmgw.proto.rolls import OWNER, ROLL, NodeOutput, NodeRoll, Roll, RollRequest, RollView
from llmgw.proto.turns import Work, turn_ref
from llmgw.store import events, nodes, operations, rolls, scripts, upgrades
from llmgw.store import turns as stored_turns
from llmgw.store.decisions import Change
from llmgw.util.errors import NotFound, Refused
from llmgw.util.readable import count, few

MOST_REHEARSED = 32
"""Each costs a plan."""


def _refuse_beside_others(db: Connection, request: RollRequest) -> Roll | None:
    """Gives the roll that is under way, if the request only repeats it."""
    if (upgrade := upgrades.under_way(db)) and upgrade.cancelled_by is None:
        raise Refused(
            "an upgrade is under way, and a reboot would undo it; wait for `llmgw ctl operations upgrade`"
        )
    if (running := rolls.under_way(db)) is None:
        return None
    same_nodes = {node.id for node in drafts.chosen(db, request)} == {stop.node for stop in running.stops}
    same_nodes &= not any(stop.node in request.exclude for stop in running.at("waiting", "running"))
    if running.stopping or not same_nodes or running.work.change != request.work().change:
        raise Refused(
            f"another roll is under way; follow it with `llmgw ctl operations {ROLL.id}`, "
            "or end it with `llmgw node roll --cancel`"
        )
    return running


def preview(db: Connection, config: ServerConfig, author: str, request: RollRequest) -> Answer[RollView]:
    running = _refuse_beside_others(db, request)
    roll, warnings = (_with_terms(running, request), []) if running else drafts.draft(db, request)
    seen = fleet.snapshot(db, config)
    hosts = {shard.node for replica in seen.replicas for shard in replica.shards}
    waiting = [stop.node for stop in roll.at("waiting")]
    busy = [id for id in waiting if id in hosts]
    for id in busy[:MOST_REHEARSED]:
        if why := progress.blocked_by(seen, config, roll.work, id):
            warnings.append(f"The roll would wait at {id} for {why}.")
    if unchecked := busy[MOST_REHEARSED:]:
        warnings.append(f"Whether replicas can leave was not worked out for {few(unchecked)}.")
    for id in waiting:
        if jobs := observed_state(db, id).jobs:
            warnings.append(f"{id} has {count_jobs(jobs)} of Slurm's, which its turn would wait for.")
    summary = f"Would roll {_what(roll)}."
    return Answer(result=_view(db, roll, author, summary), summary=summary, warnings=warnings)


def prepare(
    db: Connection, config: ServerConfig, author: str, request: RollRequest
) -> Change[Answer[RollView]]:
    drafted = None if _refuse_beside_others(db, request) else drafts.draft(db, request)

    def change(db: Connection) -> Answer[RollView]:
        for file in filter(None, (request.run, request.check)):
            scripts.keep(db, file.named().sha256, file.text)
        if drafted:
            roll, verb = drafted.roll, "began"
        else:
            roll, verb = _change_terms(db, config, author, request), "repeated"
        operations.request(db, ROLL, author, roll)
        _audit(db, author, verb, roll, request)
        return Answer(
            result=last(db),
            summary=f"Rolling {_what(roll)}.",
            warnings=drafted.warnings if drafted else [],
            operations=[ROLL.id],
        )

    return change


def _with_terms(roll: Roll, request: RollRequest) -> Roll:
    return roll.model_copy(update={"work": request.work(), "max_unavailable": request.max_unavailable})


def _change_terms(db: Connection, config: ServerConfig, author: str, request: RollRequest) -> Roll:
    """Such as a grace, for a drain that cannot end. A node that is past its drain keeps the earlier terms."""
    if (roll := rolls.under_way(db)) is None:
        raise Refused("the roll has just ended; see `llmgw node roll --status`")
    for stop in roll.at("running"):
        turn = stored_turns.under_way(db, stop.node)
        if turn and turn.owner == OWNER and turn.step == "drain" and turn.work != request.work():
            stored_turns.save(db, changed := turn.model_copy(update={"work": request.work()}))
            turns.drain(db, config, author, changed)
    return _with_terms(roll, request)


def _what(roll: Roll) -> str:
    left = count(len(roll.at("waiting", "running")), "node")
    return f"{drafts.in_words(roll.work)} over {left}, {roll.max_unavailable} at a time"


def _audit(db: Connection, author: str, verb: str, roll: Roll, request: RollRequest) -> None:
    """The digests say exactly what ran as root, and give away nothing that a script holds."""
    ids, work = [stop.node for stop in roll.at("waiting", "running")], roll.work
    what = f"{verb} rolling {drafts.in_words(work)} over {few(ids, 10)}"
    what += terms(grace=work.grace, deadline=work.deadline) + because(request.reason)
    events.record(db, author, what + _digests(work), nodes=ids)


def _digests(work: Work) -> str:
    named = (("the script", work.script), ("the check", work.check))
    return "".join(f"; {role} {each.name} has sha256 {each.sha256}" for role, each in named if each)


def cancel(db: Connection, author: str) -> RollView:
    """A node that may have been changed ends its turn first, so that none is left half done."""
    if (roll := rolls.under_way(db)) is None:
        raise Refused("no roll is under way")
    if roll.cancelled_by is None:
        operations.request(db, ROLL, author, roll.model_copy(update={"cancelled_by": author}))
        events.record(db, author, "cancelled the roll")
        progress.collect(db)
    return last(db)


def abandon(db: Connection, why: str) -> None:
    """A restored store does not know which nodes have run the script since."""
    if roll := rolls.under_way(db):
        rolls.save(db, roll.model_copy(update={"cancelled_by": why}))


def last(db: Connection) -> RollView:
    operation, roll = operations.get(db, ROLL.id), rolls.last(db)
    if operation is None or roll is None:
        raise NotFound("no roll has run in the last 7 days")
    view = _view(db, roll, operation.author, operation.step)
    return view.model_copy(update={"state": operation.state, "cancelled": bool(operation.cancelled)})


def _view(db: Connection, roll: Roll, author: str, step: str) -> RollView:
    machines, rows = {node.id: node.machine for node in nodes.every(db)}, []
    for stop in roll.stops:
        fields = dict(stop)
        if machine := machines.get(stop.node):
            fields |= {"kernel": machine.kernel, "driver_version": machine.driver_version}
        if stop.state == "running" and (turn := operations.get(db, turn_ref(stop.node, OWNER).id)):
            fields["detail"] = turn.step
        rows.append(NodeRoll(**fields))
    return RollView(
        state=None,
        step=step,
        author=author,
        reason=roll.reason,
        work=roll.work,
        max_unavailable=roll.max_unavailable,
        nodes=rows,
    )


def output(db: Connection, node: str) -> NodeOutput:
    return NodeOutput(node=nodes.require(db, node).id, outputs=scripts.outputs(db, node))
