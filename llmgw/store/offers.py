"""The sets of files that each node has whole, and which of those sets are a model's weights."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, get_args

from sqlalchemy import Connection, delete, insert, select

from llmgw.proto.peers import Origin, set_id
from llmgw.proto.weights import ServedWeights, Weights
from llmgw.store import counters, operations
from llmgw.store.database import upsert
from llmgw.store.tables.peers import offers, weight_sets

_RECEIVED = "received/"
_MOST_RECEIVED = 2**62


class Offered(NamedTuple):
    """What one node has, and where it serves that, if it does."""

    address: str | None
    sets: list[str]


def every(db: Connection) -> dict[str, Offered]:
    return {node: Offered(address, sets.split()) for node, address, sets in db.execute(select(offers)).all()}


def save(db: Connection, node: str, offered: Offered) -> None:
    upsert(db, offers, {"node": node}, address=offered.address, sets=" ".join(offered.sets))


def forget(db: Connection, node: str) -> None:
    db.execute(delete(offers).filter_by(node=node))


def _key_of(weights: Weights) -> str:
    loaded = weights.model_dump_json(include={"source", "files", "converted_to", "projector", "adapters"})
    return hashlib.sha256(loaded.encode()).hexdigest()[:32]


def grant_weights(
    db: Connection, operation: str, nodes: list[str], weights: Weights, served: ServedWeights
) -> None:
    """Lets the nodes fetch the files, and notes whose they are. Each engine may load another set of them."""
    digests = {blob.sha256 for blob in served.all_blobs}
    operations.grant(db, operation, nodes, digests)
    if digests:
        row = {"weights": _key_of(weights), "files": set_id(digests)}
        if db.execute(select(weight_sets).filter_by(**row)).first() is None:
            db.execute(insert(weight_sets).values(row))


class Holders:
    """Answers which nodes have a model's weights."""

    def __init__(self, db: Connection) -> None:
        self._sets = defaultdict[str, list[str]](list)
        for weights, files in db.execute(select(weight_sets)).all():
            self._sets[weights].append(files)
        self._nodes = defaultdict[str, list[str]](list)
        for node, offered in every(db).items():
            for files in offered.sets:
                self._nodes[files].append(node)

    def of(self, weights: Weights) -> frozenset[str]:
        return frozenset(node for files in self._sets[_key_of(weights)] for node in self._nodes[files])


def received(db: Connection) -> dict[str, int]:
    """The bytes that nodes have ever fetched, by where from."""
    return {origin: counters.get(db, _RECEIVED + origin) for origin in get_args(Origin)}


def add_received(db: Connection, more: Mapping[Origin, int]) -> None:
    earlier = received(db)
    for origin, count in more.items():
        counters.put(db, _RECEIVED + origin, (earlier[origin] + count) % _MOST_RECEIVED)
