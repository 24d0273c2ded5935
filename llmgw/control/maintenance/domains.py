"""`ctl facility`: each domain with its power, its hold and its booking."""

from collections.abc import Sequence

from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import facility
from llmgw.control.planning import fleet
from llmgw.placement import power
from llmgw.proto.maintenance import DomainView
from llmgw.proto.views import NodeView
from llmgw.store import bookings, holds


def listing(db: Connection, cluster: Cluster, views: Sequence[NodeView] = ()) -> list[DomainView]:
    held = {hold.domain: facility.describe(db, hold)[0] for hold in holds.every(db)}
    draws = power.draws(fleet.snapshot(db, cluster.config, views))
    booked = {each.domain: each for each in bookings.every(db) if each.phase in ("booked", "held")}
    return [DomainView(**dict(d), hold=held.get(d.domain), booking=booked.get(d.domain)) for d in draws]
