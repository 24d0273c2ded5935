"""Notes once a minute who has the GPUs."""

import asyncio
import logging
import time

from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.control.slurm import gpu_use
from llmgw.proto.slurm_auto import GpuSample
from llmgw.store import gpu_history, slurm
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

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
    while True:
        await asyncio.sleep(LOOK_EVERY)
        try:
            await take_sample(cluster, time.time())
        except Unavailable as error:
            log.warning("cannot note who has the GPUs: %s", error)
        except Exception:
            # A gap in a chart is no reason to end the server.
            log.exception("cannot note who has the GPUs")
