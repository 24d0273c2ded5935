"""Asks the engines of busy models how full their KV caches are. The answers go to a server with the traffic."""

import asyncio
import random
import re

from llmgw.gateway.admission import Admission
from llmgw.gateway.backends import Backend
from llmgw.proto.runner import METRICS_PATH
from llmgw.relay.errors import UpstreamError

TIMEOUT = 2.0
MOST_OF_A_MODEL = 4
"""Replicas that are asked each time, chosen at random."""
MOST_BYTES = 4 * 2**20


def fullness(metrics: bytes, gauge: str) -> float | None:
    """From Prometheus' text format. An engine with several caches has a line for each, and the fullest counts."""
    # With the line's start as a plain byte, the search skips quickly through vLLM's hundreds of other lines.
    line = rb"\n%b(?:\{.*\})? ([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)" % re.escape(gauge.encode())
    values = re.findall(line, b"\n" + metrics)
    return min(max(map(float, values)), 1.0) if values else None


async def _sample(admission: Admission, model: str, backend: Backend, gauge: str) -> None:
    try:
        async with asyncio.timeout(TIMEOUT):
            with await backend.pool.request(b"GET", METRICS_PATH.encode()) as response:
                metrics = await response.read_up_to(MOST_BYTES)
    except (UpstreamError, TimeoutError):
        # Whether it can serve is for requests and probes to find out.
        return
    if (share := fullness(metrics, gauge)) is not None:
        admission.meter.models[model].cache_samples.append(share)


async def keep_sampling(admission: Admission, every: float) -> None:
    """Runs for ever. `every` is for a gateway's workers together."""
    table = admission.table
    while True:
        await asyncio.sleep(every * admission.shared.workers)
        samples = []
        for name in admission.busy_models():
            backends = table.models[name].backends if name in table.models else []
            for backend in random.sample(backends, min(len(backends), MOST_OF_A_MODEL)):
                if (
                    backend.is_replica
                    and not backend.down
                    and (gauge := table.dialect(backend.engine).cache_gauge)
                ):
                    samples.append(_sample(admission, name, backend, gauge))
        await asyncio.gather(*samples)
