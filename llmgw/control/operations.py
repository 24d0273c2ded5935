"""Operations as the operator sees them."""

import time
from collections.abc import Iterable

from sqlalchemy import Connection

from llmgw.control.maintenance import facility
from llmgw.control.models.model_status import (
    OPERATION_PREFIX,
    model_state,
    operation_id,
    replica_state,
    replica_view,
)
from llmgw.control.slurm import status as slurm
from llmgw.proto.calls import RECONCILE, install_ref, replica_ref
from llmgw.proto.maintenance import FACILITY, drain_ref
from llmgw.proto.names import ENGINES
from llmgw.proto.rolls import OWNER as ROLL_OWNER
from llmgw.proto.slurm import OWNER as SLURM_OWNER
from llmgw.proto.turns import Turn, turn_ref
from llmgw.proto.views import OperationState, OperationView
from llmgw.store import holds, machines, models, operations, replicas, rolls
from llmgw.store.operations import Operation
from llmgw.util.errors import NotFound, did_you_mean

LISTED_FOR = 86400.0
MOST_PARTS = 20
LOG_LINES = 12
_LONG_LIVED = (RECONCILE.kind, FACILITY.kind, "SlurmSchedule", "SlurmAuto", "BookedHold")


def _view(operation: Operation) -> OperationView:
    return OperationView.model_validate(operation.model_dump() | {"cancelled": bool(operation.cancelled)})


def _running(found: Iterable[Operation | None]) -> list[OperationView]:
    return [_view(each) for each in found if each and each.state == "running"]


def listing(db: Connection, but: tuple[str, ...] = ()) -> list[OperationView]:
    return [_view(operation) for operation in operations.recent(db, time.time() - LISTED_FOR, but)]


def one(db: Connection, id: str, *, logs: bool = True) -> OperationView:
    """With `logs`, a failed model's step ends with its engine's last lines."""
    if id.startswith(OPERATION_PREFIX) and (model := models.get(db, id.removeprefix(OPERATION_PREFIX))):
        return _of_model(db, model, logs)
    operation = operations.get(db, id)
    if operation is None:
        known = [each.id for each in listing(db)] + [operation_id(model.name) for model in models.every(db)]
        raise NotFound(
            f"there is no operation {id!r}{did_you_mean(id, known)}; `llmgw ctl operations` lists them"
        )
    view = _view(operation)
    if operation.kind == "OnboardNode" and (machine := machines.get(db, operation.subject)) and machine.node:
        installs = [operations.get(db, install_ref(machine.node, engine).id) for engine in ENGINES]
        return view.model_copy(update={"node": machine.node, "parts": _running(installs)})
    if operation.kind == "HoldDomain" and (held := holds.get(db, operation.subject)):
        return _of_hold(db, view, held)
    if operation.kind == "MaintainNode" and operation.state == "running":
        return _of_turn(db, operation)
    if operation.kind == "RollNodes" and (roll := rolls.under_way(db)):
        turns = operations.among(db, [turn_ref(stop.node, ROLL_OWNER).id for stop in roll.at("running")])
        return view.model_copy(update={"parts": [_of_turn(db, turn) for turn in turns[:MOST_PARTS]]})
    if operation.kind in ("SlurmCluster", "SlurmHandover"):
        state, step = slurm.of_handover(db, operation.subject) if operation.subject else slurm.of_cluster(db)
        drain = operations.get(db, drain_ref(operation.subject, SLURM_OWNER).id)
        return view.model_copy(update={"state": state, "step": step, "parts": _running([drain])})
    # These workflows last as long as their subject does. Whoever follows them waits only until they are idle.
    replica = replicas.get(db, operation.subject) if operation.kind == "Replica" else None
    lasts = operation.kind in _LONG_LIVED or (replica is not None and replica_state(replica) == "serving")
    if lasts and operation.state == "running" and operation.seen == operation.generation:
        return view.model_copy(update={"state": "done"})
    return view


def _of_turn(db: Connection, operation: Operation) -> OperationView:
    """The drain also runs while the node reboots, but then says nothing of use."""
    turn = Turn.model_validate(operation.intent)
    drain = operations.get(db, drain_ref(turn.node, turn.owner).id) if turn.step == "drain" else None
    return _view(operation).model_copy(update={"parts": _running([drain])})


def _of_hold(db: Connection, view: OperationView, held: holds.Hold) -> OperationView:
    """The workflow waits for the release. Whoever follows it waits only for the domain to be empty."""
    hold, words = facility.describe(db, held)
    drains = facility.drains_of(db, held).values() if hold.state == "draining" else ()
    parts = _running(drains)
    state = "running" if hold.state == "draining" else "done"
    if hold.drain and hold.state == "relabelled":
        state = "failed"
    return view.model_copy(update={"state": state, "step": words, "parts": parts[:MOST_PARTS]})


def _of_model(db: Connection, model: models.Model, logs: bool) -> OperationView:
    """A change to a model has no workflow of its own: it is done when its replicas are."""
    own = replicas.of_model(db, model.name)
    condition, step, settled = model_state(model, own)
    state: OperationState = (
        "running" if not settled else "failed" if condition in ("failed", "unplaced") else "done"
    )
    if condition == "unplaced":
        step += (
            "\nThe model is stored, and starts when there is room; `llmgw ctl explain-placement` says more."
        )
    elif condition == "failed" and logs:
        tail = replica_view([replica for replica in own if replica.phase == "failed"][-1]).log_tail
        step = "\n".join([step, *tail.splitlines()[-LOG_LINES:]])
    busy = [replica for replica in own if replica.reserved and replica_state(replica) != "serving"]
    refs = [install_ref(node, r.profile.engine) for r in busy if r.phase != "stopping" for node in r.nodes]
    ids = list(dict.fromkeys(ref.id for ref in [*refs, *(replica_ref(replica.id) for replica in busy)]))
    parts = _running(operations.get(db, id) for id in ids)
    # Of those that need one download, it is the first to ask that has its progress.
    shown = {part.id for part in sorted(parts, key=lambda part: part.updated_at)[:MOST_PARTS]}
    return OperationView(
        id=operation_id(model.name),
        kind="Model",
        state=state,
        step=step,
        parts=[part for part in parts if part.id in shown],
        author=model.author,
        started_at=model.updated_at,
        updated_at=max([model.updated_at, *(part.updated_at for part in parts)]),
    )
