"""`ctl restart`, and what it shares with a rebalancing."""

import time

from sqlalchemy import Connection

from llmgw.control.models.model_status import model_state
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import Status
from llmgw.proto.replacing import Mark, Replacing, restart_ref
from llmgw.store import events, models, operations, replacements, replicas
from llmgw.store.replicas import Replica
from llmgw.util.errors import NotFound, Refused, did_you_mean
from llmgw.util.readable import count, few

LOOK_EVERY = 3.0


def named(db: Connection, name: str) -> list[Replica]:
    """The replica with this id, or those of the model with this name."""
    if (model := models.get(db, name)) and not model.deleted:
        if model.spec.endpoints:
            raise Refused(f"{name} is served by `endpoints` that llmgw does not run")
        found = replicas.of_model(db, name)
    elif replica := replicas.get(db, name):
        found = [replica]
    else:
        known = [*models.names(db), *replicas.reserved_ids(db)]
        raise NotFound(f"there is no model or replica {name!r}{did_you_mean(name, known)}")
    if not (active := [replica for replica in found if replica.phase in replicas.ACTIVE]):
        raise Refused(f"nothing of {name} runs; `llmgw ctl replicas` shows why")
    return active


def start(db: Connection, author: str, chosen: list[Replica], *, may_interrupt: bool) -> Ref:
    ref, ids = restart_ref(chosen[0].model), [replica.id for replica in chosen]
    keeps = "none" if may_interrupt else "all"
    replacements.mark(db, ids, Mark(operation=ref.id, reason=f"{author} has restarted it", keeps=keeps))
    operations.request(db, ref, author, Replacing(since=time.time()))
    events.record(db, author, f"restarting {few(ids)}", model=ref.subject)
    return ref


def intent(db: Connection, ref: Ref) -> Replacing:
    operation = operations.get(db, ref.id)
    return (
        Replacing.model_validate(operation.intent) if operation and operation.intent else Replacing(since=0)
    )


def cancel(db: Connection, author: str, ref: Ref) -> None:
    replacements.mark(db, replacements.marked(db, ref.id), None)
    operations.request(db, ref, author, intent(db, ref).model_copy(update={"cancelled": True}))
    events.record(db, author, f"cancelled {ref.id}")


def left(db: Connection, ref: Ref) -> list[Replica]:
    """Not one that only waits for a silent node to confirm its stop."""
    found = filter(None, (replicas.get(db, id) for id in replacements.marked(db, ref.id)))
    return [each for each in found if each.reserved and (each.answers or each.phase in replicas.ACTIVE)]


def in_words(left: list[Replica]) -> str:
    def waits_for(replica: Replica) -> str:
        if replica.phase not in replicas.ACTIVE:
            return "finishing its requests"
        return replica.leaving or "to be replaced"

    lines = [f"{replica.id}: {waits_for(replica)}" for replica in left[:8]]
    return "\n".join([f"{count(len(left), 'replica')} left to replace", *lines])


def cancelled(generation: int) -> Status:
    return Status(generation=generation, words="cancelled", ended=True, failed=True, cancelled=True)


def status(db: Connection, ref: Ref, generation: int) -> Status:
    if intent(db, ref).cancelled:
        return cancelled(generation)
    if remaining := left(db, ref):
        stuck = any(replica.blocked for replica in remaining)
        way_out = f"\nthe restart waits; `llmgw ctl cancel {ref.id}` ends it" if stuck else ""
        return Status(generation=generation, words=in_words(remaining) + way_out)
    if (model := models.get(db, ref.subject)) is None:
        return Status(generation=generation, words=f"{ref.subject} is deleted", ended=True)
    # One that was stopped first has a successor that may still be loading.
    state, words, settled = model_state(model, replicas.of_model(db, model.name))
    if settled:
        return Status(generation=generation, words=words, ended=True, failed=state == "failed")
    now = time.time()
    return Status(generation=generation, words=words, read_at=now, due=now + LOOK_EVERY)
