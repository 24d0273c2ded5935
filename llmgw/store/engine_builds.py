"""The build of an engine that the operator chose for a node. Where there is no row, it is `auto`."""

import time
from collections.abc import Collection

from sqlalchemy import Connection, delete, select

from llmgw.proto.base import Message
from llmgw.store import bulk, wakeups
from llmgw.store.tables import engine_builds
from llmgw.store.wakeups import Changed

_SOME_NODES = engine_builds.c.node.in_(bulk.SOME)
_OF_NODES = select(engine_builds).where(_SOME_NODES)


class Choice(Message):
    """Records which build of an engine an operator chose for a node."""

    build: str
    author: str
    since: float


def every(db: Connection, nodes: Collection[str] | None = None) -> dict[tuple[str, str], Choice]:
    """By node and engine."""
    rows = db.execute(select(engine_builds)).all() if nodes is None else bulk.rows(db, _OF_NODES, nodes)
    return {(row.node, row.engine): Choice(**row._asdict()) for row in rows}


def put(db: Connection, nodes: Collection[str], engine: str, build: str, author: str) -> None:
    if build == "auto":
        bulk.run(db, delete(engine_builds).where(_SOME_NODES).filter_by(engine=engine), nodes)
    else:
        choice = {"engine": engine, "build": build, "author": author, "since": time.time()}
        bulk.put(db, engine_builds, [{"node": node, **choice} for node in nodes])
    wakeups.notify_all(db, Changed.BUILD_CHOICE, nodes)


def forget(db: Connection, node: str) -> None:
    db.execute(delete(engine_builds).filter_by(node=node))
    wakeups.notify(db, Changed.BUILD_CHOICE, node)
