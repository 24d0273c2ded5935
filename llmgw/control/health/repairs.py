"""Beginning the repair of a node whose GPU has a fault. `MaintainNode` carries it out."""

from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.health import limits
from llmgw.control.maintenance import turns
from llmgw.control.planning import fleet
from llmgw.control.restore import waiting
from llmgw.control.rolls.drafts import duties_of
from llmgw.placement.planner import plan
from llmgw.proto.fleet import Claim, Fleet
from llmgw.proto.gpu_faults import NEEDS, Remedy
from llmgw.proto.slurm import OWNER as SLURM
from llmgw.proto.turns import Order, Owner, Work
from llmgw.store import claims, fault_history, nodes, operations, slurm
from llmgw.store import turns as stored_turns
from llmgw.store.fault_history import History
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import Refused

OWNER: Owner = "repair"


def begin(
    db: Connection,
    config: ServerConfig,
    author: str,
    id: str,
    now: float,
    grace: float | None = None,
    deadline: float | None = None,
) -> str:
    """Heeds no limit. Gives the operation's id."""
    gpus = nodes.require(db, id).machine.gpus
    faults = [f"GPU {gpu.index} {NEEDS[gpu.fault.remedy]} ({gpu.fault.cause})" for gpu in gpus if gpu.fault]
    if not faults and claims.get(db, id, OWNER) is None:
        raise Refused(f"no GPU of {id} has a fault")
    for gpu in gpus:
        if gpu.fault and gpu.fault.remedy not in limits.MENDED:
            raise Refused(
                f"GPU {gpu.index} of {id} {NEEDS[gpu.fault.remedy]}, which no reset or reboot mends; once a "
                f"healthy card is in its place, run `llmgw ctl accept-gpus {id}`"
            )
    reason = "; ".join(faults)[:500] or "its last repair failed"
    ref = turns.begin(db, config, author, id, OWNER, reason, Work(reset=True, grace=grace, deadline=deadline))
    if grace is None and (claim := claims.get(db, id, OWNER)):
        # `drain_grace` in server.yaml is for drains. A repair stops no healthy replica unless it is told to.
        claims.put(db, claim.model_copy(update={"keeps": "all"}))
    fault_history.note_repair(db, id, now)
    return ref.id


@dataclass(frozen=True)
class Decision:
    """What `health.repair` does next."""

    repair: str | None = None
    unrepaired: dict[str, str] = field(default_factory=dict)
    """Why each other sick node is left alone, where that is not what the store says already."""


def decide(db: Connection, config: ServerConfig, now: float) -> Decision | None:
    """On a snapshot. The node that has been sick the longest goes first. None if there is nothing to write."""
    histories = fault_history.every(db)
    sick = sorted((id for id in histories if histories[id].sick), key=lambda id: histories[id].onsets[-1])
    if not sick or waiting.view(db).waiting:
        return None
    chosen, unrepaired, seen, out = None, {}, None, _out_for_repair(db)
    for id in sick:
        if id in out:
            why: str | None = ""
        elif (why := _objection(db, config, id, histories, out, now)) is None:
            if chosen:
                continue
            seen = seen or fleet.snapshot(db, config)
            if (why := _cannot_be_emptied(seen, id, now)) is None:
                chosen = id
        if why is not None and why != histories[id].unrepaired:
            unrepaired[id] = why
    return Decision(chosen, unrepaired) if chosen or unrepaired else None


def carry_out(db: Connection, config: ServerConfig, decision: Decision, now: float) -> None:
    for node, why in decision.unrepaired.items():
        fault_history.note_unrepaired(db, node, why)
    if (id := decision.repair) and fault_history.get(db, id).sick:
        # Another server or an operator may have acted since the snapshot.
        out = _out_for_repair(db)
        if id not in out and _objection(db, config, id, fault_history.every(db), out, now) is None:
            begin(db, config, SYSTEM, id, now)


def reconsider(db: Connection, config: ServerConfig, id: str, order: Order) -> None:
    """Calls off a repair that nobody asked for, if it may no longer go on. A drain can take days.

    It is asked at the end of the drain, and before the node is permitted a reset or a reboot.
    """
    if order.step not in ("drain", "reset", "reboot"):
        return
    turn, node = turns.due(db, id, order), nodes.get(db, id)
    # With a boot id, the reboot has been permitted already.
    if turn is None or node is None or turn.owner != OWNER or turn.boot_id:
        return
    if (operation := operations.get(db, turn.ref.id)) is None or operation.author != SYSTEM:
        return
    why = (
        (None if config.health.repair else "`health.repair` is off")
        or limits.futility(id, _remedies(node), fault_history.every(db), config.health)
        or _needed_as(db, node)
        or _in_other_hands(db, id)
    )
    if why:
        turns.cancel(db, SYSTEM, id, f"its repair was called off ({why})")


def _remedies(node: nodes.Node) -> list[Remedy]:
    return [gpu.fault.remedy for gpu in node.machine.gpus if gpu.fault]


def _out_for_repair(db: Connection) -> set[str]:
    under_way = (turn.node for turn in stored_turns.all_under_way(db) if turn.owner == OWNER)
    return {*claims.nodes_of(db, OWNER), *under_way}


def _objection(
    db: Connection, config: ServerConfig, id: str, histories: dict[str, History], out: set[str], now: float
) -> str | None:
    node = nodes.require(db, id)
    limit = limits.objection(id, _remedies(node), histories, out, config.health, now)
    return limit or _needed_as(db, node) or _in_other_hands(db, id) or turns.obstacle(db, node)


def _needed_as(db: Connection, node: nodes.Node) -> str | None:
    """A reboot of these would stop more than the node's own work."""
    duties = duties_of(node, slurm.settings(db))
    return f"it is {' and '.join(duties)}" if duties else None


def _in_other_hands(db: Connection, id: str) -> str | None:
    """Somebody may be working on a node that they have taken out of service."""
    harmless = (claims.HEALTH, SLURM, OWNER)
    others = [claim.owner for claim in claims.on_node(db, id) if claim.owner not in harmless]
    return f"it is out of service for `{others[0]}`" if others else None


def _cannot_be_emptied(seen: Fleet, id: str, now: float) -> str | None:
    """A drain that cannot end would only take the node's healthy GPUs out of use, and hold up other repairs.

    Nor may it preempt: that would cost another model its replica, with nobody's consent.
    """
    own = {each.id: each.model for each in seen.replicas if any(shard.node == id for shard in each.shards)}
    if not own:
        return None
    drained = fleet.with_claim(seen, id, Claim(OWNER, "drain", keeps="all"))
    # A plan shows only the preemptions of each model's first move. Among equals, a later one is blocked instead.
    equals = replace(drained, models=tuple(replace(model, priority=0) for model in seen.models))
    real = plan(drained, now)
    for rehearsal, how in (real, "to another node"), (plan(equals, now), "without preempting another model"):
        for leaving in rehearsal.leaving:
            if leaving.blocked and leaving.replica in own:
                return f"its replica of {own[leaving.replica]} cannot move {how}"
    if any(stop.cause == "preempted" for stop in real.stop):
        return "its replicas cannot move without preempting another model"
    return None
