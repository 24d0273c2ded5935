"""What `/metrics` says. All of it is read from the store in one transaction, so every server says the same.

Labels are models, domains, GPU classes and fixed words. The route is open, so none names a node, a key or a person.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from llmgw.api.metrics import control, fleet, traffic
from llmgw.control.attention import snapshot
from llmgw.control.cluster import Cluster


@dataclass(eq=False)
class _Measured(Collector):
    """Hands figures that have been read already to the library that formats them."""

    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def exposition(cluster: Cluster) -> bytes:
    with cluster.store.reading() as db:
        families = measure(db, cluster)
    return generate_latest(_Measured(families))


def measure(db: Connection, cluster: Cluster) -> list[Metric]:
    seen = snapshot.read(db, cluster)
    return [
        *traffic.measure(db, seen),
        *fleet.measure(db, seen),
        *control.measure(db, seen),
    ]
