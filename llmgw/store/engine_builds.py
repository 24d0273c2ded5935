"""The build of an engine that the operator chose for a node. Where there is no row, it is `auto`."""

import time

from sqlalchemy import Connection, delete, select

from llmgw.proto.base import Message
from llmgw.store import wakeups
from llmgw.store.database import upsert
from llmgw.store.tables import engine_builds
from llmgw.store.wakeups import Changed


class Choice(Message):
    """Records which build of an engine an operator chose for a node."""

    build: str
    author: str
    since: float


def every(db: Connection, node: str | None = None) -> dict[tuple[str, str], Choice]:
    """By node and engine."""
    query = select(engine_builds) if node is None else select(engine_builds).filter_by(node=node)
    return {(row["node"], row["engine"]): Choice(**row) for row in db.execute(query).mappings()}


def put(db: Connection, node: str, engine: str, build: str, author: str) -> None:
    if build == "auto":
        db.execute(delete(engine_builds).filter_by(node=node, engine=engine))
    else:
        key = {"node": node, "engine": engine}
        upsert(db, engine_builds, key, build=build, author=author, since=time.time())
    wakeups.notify(db, Changed.BUILD_CHOICE, node)


def forget(db: Connection, node: str) -> None:
    db.execute(delete(engine_builds).filter_by(node=node))
    wakeups.notify(db, Changed.BUILD_CHOICE, node)
