"""Who had the GPUs, minute by minute, and for how long in all they have been lent."""

from sqlalchemy import Connection, delete, insert, select

from llmgw.proto.slurm_auto import GpuSample
from llmgw.store import buckets, clock, counters
from llmgw.store.tables.lending import gpu_history

STEP = 60
KEPT = 31 * 86400.0
_LENT = "lent_gpu_seconds"


def has(db: Connection, now: float) -> bool:
    return db.scalar(select(gpu_history.c.at).filter_by(at=buckets.floor(now, STEP))) is not None


def add(db: Connection, sample: GpuSample) -> None:
    """Only a minute's first sample counts, whichever server took it."""
    if not has(db, sample.at):
        db.execute(insert(gpu_history).values(at=buckets.floor(sample.at, STEP), sample=sample.model_dump()))
        counters.add(db, _LENT, round(sample.lent * STEP))


def lent_gpu_seconds(db: Connection) -> int:
    """Over all samples, also the forgotten ones."""
    return counters.get(db, _LENT)


def between(db: Connection, since: float, until: float, every: int = STEP) -> list[GpuSample]:
    """In order. `every`, a multiple of a minute, leaves out the samples in between."""
    at = gpu_history.c.at
    query = select(gpu_history.c.sample).where(at.between(int(since), int(until)), at % every == 0)
    return [GpuSample.model_validate(sample) for sample in db.scalars(query.order_by(at))]


def forget(db: Connection, now: float) -> None:
    db.execute(delete(gpu_history).where(gpu_history.c.at < int(clock.before(db, KEPT, now))))
