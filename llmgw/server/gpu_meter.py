"""Records who has the GPUs and what they draw, every few seconds, and shares the models' part out by tokens."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.control.usage import holdings
from llmgw.proto.chargeback import Holding, Payer
from llmgw.server.repeating import repeat
from llmgw.store import gpu_time

EVERY = 10.0


async def record_gpu_time(cluster: Cluster) -> None:
    def if_due(db: Connection) -> dict[Payer, Holding] | None:
        if 0 <= time.time() - (gpu_time.recorded_until(db) or 0) < EVERY / 2:
            return None  # Another server has just done it.
        return holdings.present(db, cluster.config.facility.estimates)

    def record(db: Connection, held: dict[Payer, Holding]) -> bool:
        # In one transaction, so that no report shows a busy model as unused.
        more = gpu_time.record(db, held, time.time())
        return gpu_time.share_out(db) or more

    held = await cluster.store.read(if_due)
    while held is not None and await cluster.store.write(record, held):
        await asyncio.sleep(0.1)


async def meter_gpus(cluster: Cluster) -> None:
    await repeat("recording GPU time", lambda: record_gpu_time(cluster), EVERY)
