"""Notes once a minute who has the GPUs."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.control.slurm import gpu_use
from llmgw.proto.slurm_auto import GpuSample
from llmgw.server.repeating import repeat
from llmgw.store import gpu_history, slurm

LOOK_EVERY = 15.0
"""Several times a minute, so that a slow read or write costs no minute its sample."""


async def take_sample(cluster: Cluster, now: float) -> None:
    """Does nothing while Slurm is off, or once any server has sampled this minute."""

    def if_due(db: Connection) -> GpuSample | None:
        if slurm.settings(db).controller is None or gpu_history.has(db, now):
            return None
        return gpu_use.sample(db, cluster.config, now)

    if sample := await cluster.store.read(if_due):
        await cluster.store.write(gpu_history.add, sample)


async def sample_gpus(cluster: Cluster) -> None:
    # Not at once, since the nodes have yet to report.
    await asyncio.sleep(LOOK_EVERY)
    await repeat("noting who has the GPUs", lambda: take_sample(cluster, time.time()), LOOK_EVERY)
