"""The operator's labels. They need no node to exist, and win over those in `agent.yaml`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from llmgw.store import bulk, nodes, wakeups
from llmgw.store.database import upsert
from llmgw.store.parsed import once_a_reading
from llmgw.store.tables import labels
from llmgw.store.wakeups import Changed

Overrides = dict[str, str | None]
"""None hides the label that the node gives itself."""


_OF_NODES = select(labels).where(labels.c.node.in_(bulk.SOME))


def _by_node(rows: Iterable[Sequence[Any]]) -> defaultdict[str, Overrides]:
    found: defaultdict[str, Overrides] = defaultdict(dict)
    for node, key, value in rows:
        found[node][key] = value
    return found


def by_node(db: Connection) -> defaultdict[str, Overrides]:
    return _by_node(db.execute(select(labels)))


def of_nodes(db: Connection, ids: Collection[str]) -> defaultdict[str, Overrides]:
    return _by_node(bulk.rows(db, _OF_NODES, ids))


def of_node(db: Connection, node: str) -> Overrides:
    return of_nodes(db, [node])[node]


def merged(own: Mapping[str, str], overrides: Overrides) -> dict[str, str]:
    return {key: value for key, value in sorted({**own, **overrides}.items()) if value is not None}


def given_by_nodes(db: Connection) -> dict[str, dict[str, str]]:
    """Those in the `agent.yaml` of each node that has reported."""
    return {id: dict(machine.labels) for id, machine in nodes.machines(db).items()}


@once_a_reading
def in_force(db: Connection) -> dict[str, dict[str, str]]:
    """For each node that has reported."""
    overrides = by_node(db)
    return {id: merged(own, overrides[id]) for id, own in given_by_nodes(db).items()}


def replace(db: Connection, wanted: Mapping[str, Overrides]) -> None:
    """All labels of each of these nodes."""
    bulk.run(db, delete(labels).where(labels.c.node.in_(bulk.SOME)), wanted)
    rows = [{"node": node, "key": k, "value": v} for node, each in wanted.items() for k, v in each.items()]
    if rows:
        db.execute(insert(labels), rows)
    wakeups.notify_all(db, Changed.LABELS, wanted)


def put(db: Connection, node: str, key: str, value: str | None) -> None:
    upsert(db, labels, {"node": node, "key": key}, value=value)
    wakeups.notify(db, Changed.LABELS, node)


def forget(db: Connection, node: str) -> None:
    db.execute(delete(labels).filter_by(node=node))
    wakeups.notify(db, Changed.LABELS, node)
