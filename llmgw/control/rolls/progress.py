"""Whose turn is next in a roll, and the records of the turns that begin and end."""

import time

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.maintenance import facility, rebalance, turns
from llmgw.control.planning import fleet
from llmgw.control.rolls import drafts
from llmgw.placement.planner import plan
from llmgw.proto.calls import Outcome
from llmgw.proto.fleet import Claim, Fleet
from llmgw.proto.rolls import OWNER, ROLL, Roll, RollStatus, Stop
from llmgw.proto.turns import Work, turn_ref
from llmgw.store import claims, nodes, operations, rolls
from llmgw.store import turns as stored_turns
from llmgw.store.operations import SYSTEM, Operation
from llmgw.util.readable import count, few

MOST_TRIED = 4
"""Of the nodes that could go beside those in hand. Each costs a plan."""


def status(db: Connection, config: ServerConfig, generation: int) -> RollStatus:
    if (roll := rolls.under_way(db)) is None:
        return RollStatus(generation=generation, words="no roll is under way", ended=True)
    running = [stop.node for stop in roll.at("running")]
    if not running and (roll.stopping or not roll.at("waiting")):
        failed = bool(roll.at("failed", "waiting"))
        cancelled = failed and not roll.at("failed")
        return RollStatus(
            generation=generation, words=_outcome(roll), ended=True, failed=failed, cancelled=cancelled
        )
    node, waits = _next(db, config, roll)
    return RollStatus(
        generation=generation,
        words=_doing(roll, waits),
        to_collect=any(_ended_turn(db, id) for id in running),
        running=running,
        next=node,
        held_back=bool(waits),
        facts={"Reason": roll.reason, "To end it": "`llmgw node roll --cancel`"},
    )


def _tally(roll: Roll) -> str:
    return f"{len(roll.at('done'))} of {count(len(roll.stops) - len(roll.at('skipped')), 'node')} done"


def _doing(roll: Roll, waits: str) -> str:
    running = roll.at("running")
    first = (running or roll.at("waiting"))[0]
    parts = [few([stop.node for stop in running], 8)] if running else []
    words = f"{f'rack {first.rack}' if first.rack else 'no rack'}: {'; '.join(filter(None, [*parts, waits]))}"
    words = f"{words} ({_tally(roll)})"
    return f"stopping, once this has ended: {words}" if roll.stopping else words


def _outcome(roll: Roll) -> str:
    again = "the same command goes on from there"
    if failed := roll.at("failed"):
        causes = "; ".join(stop.detail for stop in failed[:3])
        return f"stopped with {_tally(roll)}: {causes}\nOnce that is mended, {again}."
    if roll.at("waiting"):
        return f"cancelled by {roll.cancelled_by} with {_tally(roll)}; {again}"
    skipped = [stop.node for stop in roll.at("skipped")]
    return _tally(roll) + (f", and {few(skipped)} left out" if skipped else "")


def _candidates(roll: Roll) -> list[Stop]:
    """Those whose turn it may be by the roll's order: one rack at a time, and a node with duties alone."""
    running, waiting = roll.at("running"), roll.at("waiting")
    if roll.stopping or not waiting or len(running) >= roll.max_unavailable:
        return []
    first = (running or waiting)[0]
    if first.duties:
        return [] if running else [first]
    return [stop for stop in waiting if stop.rack == first.rack and not stop.duties]


def _next(db: Connection, config: ServerConfig, roll: Roll) -> tuple[str | None, str]:
    """The node whose turn may begin, or else what the first of those that are due waits for."""
    candidates, running = _candidates(roll), roll.at("running")
    # A node that has stopped a roll shows alone whether the cause is mended.
    if any((turn := stored_turns.under_way(db, stop.node)) and turn.again for stop in running):
        return None, ""
    seen, waits = fleet.snapshot(db, config) if running and candidates else None, []
    for stop in candidates[:MOST_TRIED]:
        node = nodes.get(db, stop.node)
        why = turns.obstacle(db, node) if node else None
        # The first node does not wait here: its drain says what is missing, and a grace may end that.
        if not why and seen and (replica := blocked_by(seen, config, roll.work, stop.node)):
            why = f"it would be held up by {replica}"
        if not why:
            return stop.node, ""
        waits.append(f"{stop.node} waits, since {why}")
    return None, waits[0] if waits else ""


def blocked_by(seen: Fleet, config: ServerConfig, work: Work, id: str) -> str | None:
    """A replica that could not leave if this node were drained too, and why."""
    now = time.time()
    grace = config.drain_grace if work.grace is None else work.grace
    claim = Claim(OWNER, "drain", now + grace, None, facility.keeps(config, work.grace, None))
    in_roll = {id, *(node.id for node in seen.nodes if any(each.owner == OWNER for each in node.claims))}
    there = {
        replica.id for replica in seen.replicas if any(shard.node in in_roll for shard in replica.shards)
    }
    for leaving in plan(fleet.with_claim(seen, id, claim), now).leaving:
        if leaving.blocked and leaving.replica in there:
            return f"{leaving.replica}: {leaving.why}"
    return None


def begin_turn(db: Connection, config: ServerConfig, id: str) -> bool:
    """Whether the node now has its turn. A command may have come since the workflow chose it."""
    roll, operation = rolls.under_way(db), operations.get(db, ROLL.id)
    if roll is None or operation is None:
        return False
    if id not in [stop.node for stop in _candidates(roll)]:
        return id in [stop.node for stop in roll.at("running")]
    if (node := nodes.get(db, id)) is None:
        rolls.save(db, _with(roll, id, state="skipped", detail="it was removed"))
        return False
    # The first failure stops the roll, also one that has come just now.
    if turns.obstacle(db, node) or any(_ended_turn(db, stop.node) for stop in roll.at("running")):
        return False
    if not roll.by_name and claims.get(db, id, OWNER) is None and (fault := drafts.gpu_fault(node)):
        rolls.save(db, _with(roll, id, state="skipped", detail=fault))
        return False
    turns.begin(db, config, operation.author, id, OWNER, roll.reason, roll.work, roll.series_of(id))
    rolls.save(db, _with(roll, id, state="running", detail=""))
    return True


def _with(roll: Roll, id: str, **changes: object) -> Roll:
    stops = [stop.model_copy(update=changes) if stop.node == id else stop for stop in roll.stops]
    return roll.model_copy(update={"stops": stops})


def _ended_turn(db: Connection, id: str) -> Operation | None:
    found = operations.get(db, turn_ref(id, OWNER).id)
    return found if found and found.state != "running" else None


def collect(db: Connection) -> None:
    """Records the turns that have ended. If that stops the roll, the nodes that are still untouched go back."""
    if (roll := rolls.under_way(db)) is None:
        return
    roll = _with_ended_turns(db, roll)
    for stop in roll.at("running") if roll.stopping else ():
        if (turn := stored_turns.under_way(db, stop.node)) and not turn.touched:
            turns.cancel(db, roll.cancelled_by or SYSTEM, stop.node, "the roll has stopped")
    rolls.save(db, _with_ended_turns(db, roll))


def _with_ended_turns(db: Connection, roll: Roll) -> Roll:
    for id in [stop.node for stop in roll.at("running")]:
        if (turn := _ended_turn(db, id)) is None:
            continue
        if turn.state == "done":
            seconds = round(turn.updated_at - turn.started_at, 1)
            roll = _with(roll, id, state="done", detail="; ".join(turn.notes), seconds=seconds)
        elif turn.cancelled and roll.stopping and claims.get(db, id, OWNER) is None:
            roll = _with(roll, id, state="waiting")
        else:
            roll = _with(roll, id, state="failed", detail=turn.step)
    return roll


def finish(db: Connection, outcome: Outcome) -> bool:
    """The drains have left the replicas crowded on the first nodes. A roll that was stopped moves nothing more."""
    is_running = rolls.under_way(db) is not None
    ended = operations.finish(db, outcome)
    if is_running and ended and not outcome.failed:
        rebalance.start(db, SYSTEM)
    return ended
