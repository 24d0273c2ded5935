"""The servers on this store, the authority that they share, and which of them each node reports to."""

import time

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.proto.base import Message
from llmgw.store.database import find, upsert
from llmgw.store.tables import grants
from llmgw.store.tables.servers import authority, report_streams, servers

BEAT_EVERY = 2.0
DOWN_AFTER = 10.0
"""By two servers' clocks, so nothing that stops an engine rests on it."""
SHARED_SETTINGS = ("drain_grace", "engines", "facility", "health", "sso", "timings")
SETTINGS_DIFFER = (
    f"the servers' server.yaml differ in one of {', '.join(SHARED_SETTINGS)}; "
    "each acts on its own, so make them the same"
)


class Server(Message):
    """Records one server that uses this store, and its last heartbeat."""

    id: str
    name: str
    address: str
    release: str
    temporal: str
    """Its namespace, or nothing for the embedded Temporal."""
    settings: str
    """A digest of those that should be the same on all."""
    started_at: float
    seen_at: float

    @property
    def up(self) -> bool:
        return time.time() - self.seen_at < DOWN_AFTER


def every(db: Connection) -> list[Server]:
    return find(db, Server, select(servers).order_by(servers.c.started_at, servers.c.id))


def up(db: Connection) -> list[Server]:
    """The one that has run longest comes first."""
    return [server for server in every(db) if server.up]


def leads(db: Connection, id: str) -> bool:
    """For work that one server does better than several. For a moment, two may both think that they lead."""
    return next((server.id for server in up(db)), id) == id


def beat(db: Connection, server: Server) -> None:
    upsert(db, servers, {"id": server.id}, **server.model_dump(exclude={"id"}) | {"seen_at": time.time()})


def leave(db: Connection, id: str) -> None:
    """Counts as down from now on."""
    db.execute(update(servers).filter_by(id=id).values(seen_at=time.time() - DOWN_AFTER))


def forget(db: Connection, last_seen_before: float) -> None:
    db.execute(delete(servers).where(servers.c.seen_at < last_seen_before))


def addresses(db: Connection) -> list[str]:
    """Those that nodes and gateways are told of. A cluster with the embedded Temporal has only the one server."""
    return sorted({server.address for server in every(db) if server.temporal})


def files_in_use(db: Connection) -> set[str]:
    return set(db.scalars(select(grants.c.sha256).distinct()))


def authority_of(db: Connection) -> str | None:
    found: str | None = db.scalar(select(authority.c.fingerprint))
    return found


def set_authority(db: Connection, fingerprint: str) -> None:
    db.execute(delete(authority))
    db.execute(insert(authority).values(fingerprint=fingerprint))


def open_stream(db: Connection, node: str, stream: str) -> None:
    upsert(db, report_streams, {"node": node}, stream=stream)


def is_latest_stream(db: Connection, node: str, stream: str) -> bool:
    return db.execute(select(report_streams).filter_by(node=node, stream=stream)).first() is not None
