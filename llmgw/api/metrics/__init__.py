"""What `/metrics` says. All of it is read from the store in one transaction, so every server says the same.

Labels are models, domains, GPU classes and fixed words. The route is open, so none names a node, a key or a person.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from llmgw.api.metrics import control, fleet, traffic
from llmgw.control.cluster import Cluster


@dataclass(eq=False)
class _Measured(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(cluster: Cluster) -> bytes:
    with cluster.store.reading() as db:
        families = measure(db, cluster, time.time())
    return generate_latest(_Measured(families))


def measure(db: Connection, cluster: Cluster, now: float) -> list[Metric]:
    return [*traffic.measure(db, now), *fleet.measure(db, cluster.config), *control.measure(db, cluster, now)]
