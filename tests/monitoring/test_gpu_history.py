import asyncio
import time

from sqlalchemy import delete

from llmgw.proto.slurm_auto import GpuSample
from llmgw.server.gpu_sampler import take_sample
from llmgw.server.upkeep import Upkeep
from llmgw.store import gpu_history, slurm, slurm_queue
from llmgw.store.tables.traffic import demand
from tests.monitoring.test_metrics import read


def kept(state):
    with state.store.reading() as db:
        return gpu_history.between(db, 0, time.time() + 3600)


async def test_a_minute_is_sampled_and_counted_once_however_many_servers_look(filled):
    now = time.time()
    await take_sample(filled, now - 60)
    with filled.store.writing() as db:
        slurm.save(db, slurm.member(db, "gpu-lent"), phase="reclaiming")
    await asyncio.gather(*(take_sample(filled, now) for _ in range(3)))
    # The lost node's two GPUs and the one that fell off the bus are nobody's. One model needs 1 GPU, and one 8.
    sample = GpuSample(at=now, total=7, serving=1, lent=2, needed=9, wanted=13)
    assert kept(filled) == [sample.model_copy(update={"at": now - 60, "lent": 0}), sample]
    with filled.store.writing() as db:
        gpu_history.add(db, sample)
    assert read(filled)["slurm_lent_gpu_seconds_total"] == {"": 120}


async def test_a_silent_gateway_and_an_unread_queue_are_unknown(filled):
    with filled.store.writing() as db:
        db.execute(delete(demand))
        slurm_queue.forget(db, "gpu-serving")
    await take_sample(filled, time.time())
    assert [(each.needed, each.wanted) for each in kept(filled)] == [(None, None)]
    assert "slurm_pending_jobs" not in read(filled)


async def test_nothing_is_sampled_while_slurm_is_off(state):
    await take_sample(state, time.time())
    assert kept(state) == []


async def test_old_samples_are_forgotten_and_stay_counted(state):
    for days, lent in ((32, 8), (30, 1)):
        sample = GpuSample(at=time.time() - days * 86400, total=8, serving=0, lent=lent, needed=0, wanted=0)
        await state.store.write(gpu_history.add, sample)
    await state.store.write(await state.store.read(Upkeep(state)._prepare_tidy, False))
    assert [each.lent for each in kept(state)] == [1]
    assert read(state)["slurm_lent_gpu_seconds_total"] == {"": 540}
