"""The last restore. The nodes' reports are held until an operator confirms it."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.proto.base import Message
from llmgw.proto.reports import NodeReport
from llmgw.store import bulk, revocations
from llmgw.store import nodes as node_rows
from llmgw.store.database import find, find_one, upsert
from llmgw.store.tables import certified_keys
from llmgw.store.tables.restore import restore_nodes, restores


class Restore(Message):
    """Records the last restore from a backup, and how far it has got."""

    restored_at: float
    taken_at: float
    paused: bool
    """No workflow runs."""
    cleared: bool
    """Temporal holds no workflow from before it."""
    confirmed: bool

    @property
    def unconfirmed(self) -> bool:
        """One that release 0.1.0 let go on by itself needs no confirmation."""
        return self.paused and not self.confirmed

    @property
    def began(self) -> float:
        """What was made before this came out of the backup, even if this machine's clock is behind."""
        return max(self.restored_at, self.taken_at)


class HeldReport(Message):
    """Keeps a node's report out of the store until the restore is confirmed."""

    node: str
    report: NodeReport | None
    """All that it has said. None until it is heard from."""
    key: str | None
    confirmed: bool


class Held(NamedTuple):
    """Says which nodes get no tasks, because a restore waits."""

    everything: bool = False
    nodes: frozenset[str] = frozenset()

    def covers(self, node: str) -> bool:
        return self.everything or node in self.nodes


def get(db: Connection) -> Restore | None:
    return find_one(db, Restore, select(restores))


def begin(db: Connection, taken_at: float, nodes: Iterable[str]) -> None:
    db.execute(delete(restores))
    db.execute(delete(restore_nodes))
    revocations.keep_mark_of_backup(db)
    flags = {"paused": True, "cleared": False, "confirmed": False}
    db.execute(insert(restores).values(restored_at=time.time(), taken_at=taken_at, **flags))
    if rows := [{"node": node, "confirmed": False} for node in nodes]:
        db.execute(insert(restore_nodes), rows)


def change(db: Connection, **flags: bool) -> None:
    db.execute(update(restores).values(**flags))


def held(db: Connection) -> Held:
    if (restore := get(db)) is None:
        return Held()
    return Held(restore.paused, frozenset(db.scalars(select(restore_nodes.c.node))))


def held_reports(db: Connection, node: str | None = None) -> list[HeldReport]:
    query = select(restore_nodes).order_by(restore_nodes.c.node)
    return find(db, HeldReport, query.filter_by(node=node) if node else query)


def hold_report(db: Connection, node: str, report: NodeReport, key: str, *, confirmed: bool) -> None:
    stored = report.model_dump(mode="json", exclude_none=True)
    upsert(db, restore_nodes, {"node": node}, report=stored, key=key, confirmed=confirmed)


def backdate(db: Connection, key: str, restore: Restore) -> None:
    """For a key that the lost store certified: it is newer than the backup's, and older than any issued since."""
    db.execute(update(certified_keys).filter_by(fingerprint=key).values(created_at=restore.restored_at))


def keys_issued_since(db: Connection) -> set[str]:
    since = select(restores.c.restored_at).scalar_subquery()
    return set(db.scalars(select(certified_keys.c.fingerprint).where(certified_keys.c.created_at > since)))


def note_mark(db: Connection, node: str, mark: int) -> None:
    """The revocation mark that the node had from the lost server."""
    db.execute(update(restore_nodes).filter_by(node=node).values(revocation_mark=mark))


def nothing_revoked_since(db: Connection) -> bool:
    """Whether half of the nodes have the backup's revocation mark, and none has another.

    One alone would not do: it may have been off at the time.
    """
    column, own = restore_nodes.c.revocation_mark, revocations.mark_of_backup(db)
    marks = db.scalars(select(column).where(column.is_not(None))).all()
    return set(marks) == {own} and 2 * len(marks) >= node_rows.count(db)


def heard(db: Connection) -> list[str]:
    return list(db.scalars(select(restore_nodes.c.node).where(restore_nodes.c.key.is_not(None))))


def confirm(db: Connection, nodes: list[str]) -> None:
    bulk.run(
        db, update(restore_nodes).where(restore_nodes.c.node.in_(bulk.SOME)).values(confirmed=True), nodes
    )
    change(db, confirmed=True)


def forget_node(db: Connection, node: str) -> None:
    db.execute(delete(restore_nodes).filter_by(node=node))
