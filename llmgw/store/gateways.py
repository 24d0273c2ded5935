"""Whether each gateway has the present routes and keys."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, select

from llmgw.proto.traffic import OutdatedGateway, TableStatus
from llmgw.store import routes
from llmgw.store.database import upsert
from llmgw.store.demand import SILENT_AFTER
from llmgw.store.tables import certified_keys
from llmgw.store.tables.traffic import gateway_workers

_SILENT = "it is silent, and keys have changed since it was last heard"


def heard(db: Connection, gateway: str, sender: str, status: TableStatus, now: float) -> None:
    """`gateway` is its key's fingerprint, and `sender` is one of its workers."""
    worker = gateway_workers.c
    replaced = ~worker.heard_at.between(now - SILENT_AFTER, now + SILENT_AFTER)
    db.execute(delete(gateway_workers).where(worker.gateway == gateway, replaced))
    if status.stopped:
        db.execute(delete(gateway_workers).filter_by(sender=sender))
        return
    values = {"heard_at": now, "keys_revision": routes.revisions(db).keys, "trouble": status.trouble}
    upsert(db, gateway_workers, {"sender": sender}, gateway=gateway, table_revision=status.revision, **values)


def any_behind(db: Connection, revision: int, now: float) -> bool:
    """Whether a worker that still reports has an earlier table."""
    worker = gateway_workers.c
    behind = select(worker.sender).where(
        worker.heard_at > now - SILENT_AFTER, worker.table_revision < revision
    )
    return db.scalar(behind.limit(1)) is not None


def forget_all(db: Connection) -> None:
    db.execute(delete(gateway_workers))


def outdated(db: Connection, now: float) -> list[OutdatedGateway]:
    """A silent gateway may still be serving. It counts until it is heard or revoked, or its certificate ends."""
    key, revision = certified_keys.c, routes.revisions(db).keys
    query = select(gateway_workers, key.name, key.created_at, key.expires_at).outerjoin(
        certified_keys, key.fingerprint == gateway_workers.c.gateway
    )
    rows = db.execute(query.where(key.revoked_at.is_(None))).all()
    workers: dict[str, list[Row[Any]]] = defaultdict(list)
    for row in rows:
        workers[row.gateway].append(row)
    found = []
    for fingerprint, own in workers.items():
        last = max(own, key=lambda row: row.heard_at)
        if live := [row for row in own if abs(now - row.heard_at) <= SILENT_AFTER]:
            why = next((row.trouble for row in live if row.trouble), None)
        elif last.name is None or last.expires_at < now or _has_successor(last, rows):
            why = None
        else:
            why = _SILENT if last.keys_revision != revision else last.trouble
        if why:
            found.append(OutdatedGateway(name=last.name or fingerprint[:12], why=why))
    return sorted(found, key=lambda each: each.name)


def _has_successor(silent: Row[Any], rows: Sequence[Row[Any]]) -> bool:
    """Its machine was given a new certificate under the same name, so revoking the name would cut off both."""
    others = (row for row in rows if row.name == silent.name and row.gateway != silent.gateway)
    return any(row.created_at > silent.heard_at for row in others)
