"""Failed replicas: how long each waits before another try, and for how long it is shown."""

import time

from sqlalchemy import Connection, select, update

from llmgw.proto.calls import replica_ref
from llmgw.proto.runner import FailureKind, RunnerStatus
from llmgw.store import events, failures, models, operations
from llmgw.store.events import Incident
from llmgw.store.operations import SYSTEM
from llmgw.store.replicas import ACTIVE, Replica, change, failed_of, forget, get, of_model
from llmgw.store.tables import model_versions, replicas

LONGEST_RETRY = 1800.0
FAILURES_SHOWN = 3


def fail(db: Connection, id: str, detail: str, first_retry: float, kind: FailureKind = "transient") -> None:
    replica = get(db, id)
    if replica is None or replica.phase not in ACTIVE:
        return
    model = models.get(db, replica.model)
    in_a_row = model.failures if model else 0
    if model and model.version == replica.version:
        models.set_failures(db, model.name, in_a_row + 1)
    longest = max(LONGEST_RETRY, first_retry)
    wait = min(first_retry * 2 ** min(in_a_row, 20), longest)
    if len(replica.shards) > 1 and replica.phase == "serving":
        # No runner restarts a rank, so this is the first restart. `in_a_row` is of no use: serving cleared it.
        incidents = events.incidents(db, replica.model, since=time.time() - 2 * longest)
        lately = sum(each.kind == "replica_failed" for each in incidents)
        wait = min(first_retry * 2 ** min(lately - 1, 20), longest) if lately else 0
    if kind == "model" and not _has_served(db, replica):
        # Only a change can help. Applying retries at once, so this try is for a new version of the engine.
        wait = longest
    change(db, id, phase="failed", detail=detail, retry_at=time.time() + wait)
    operations.request(db, replica_ref(id))
    failures.add(db, replica_ref(id).kind)
    what, incident = f"replica {id} failed: {detail}", Incident("replica_failed", id)
    events.record(db, SYSTEM, what, nodes=replica.nodes, model=replica.model, incident=incident)


def _has_served(db: Connection, replica: Replica) -> bool:
    """Whether any replica of its version has, which shows that some node can run it."""
    query = select(model_versions.c.served).filter_by(model=replica.model, version=replica.version)
    return bool(db.scalar(query))


def correct_cause(db: Connection, replica: Replica, status: RunnerStatus) -> None:
    """Lets a rank that fails later give the cause, where the earlier ones knew less. `replica` lacks `status`."""
    most_so_far = max(shard.status.blame if shard.status else 0 for shard in replica.shards)
    if 0 < most_so_far < status.blame:
        db.execute(update(replicas).filter_by(id=replica.id).values(detail=status.detail))
        text = f"the cause of replica {replica.id}'s failure was on {status.detail}"
        events.record(db, SYSTEM, text, nodes=replica.nodes, model=replica.model)


def dismiss_failures(db: Connection, model: str) -> None:
    """After the operator's change, earlier failures are neither shown nor waited out."""
    failed = failed_of(db, model)
    if not failed:
        return
    forget(db, [replica.id for replica in failed if not replica.reserved])
    db.execute(
        update(replicas).filter_by(model=model, phase="failed").values(phase="stopping", retry_at=None)
    )


def forget_old_failures(db: Connection, now: float) -> None:
    """A failure is shown until its model is whole again, or until later ones have pushed it out."""
    for name in set(db.scalars(select(replicas.c.model).filter_by(phase="failed"))):
        model, all_of_it = models.get(db, name), of_model(db, name)
        # One that is waiting to leave a draining node still needs the replacement that failed.
        staying = [replica for replica in all_of_it if replica.phase == "serving" and replica.leaving is None]
        serving = (
            sum(replica.version == model.version and replica.answers for replica in staying) if model else 0
        )
        ended = [replica for replica in all_of_it if not replica.reserved]
        if model and serving < model.wanted:
            ended = [replica for replica in ended[:-FAILURES_SHOWN] if (replica.retry_at or 0) <= now]
        forget(db, [replica.id for replica in ended])
