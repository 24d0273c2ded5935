"""Starting a rebalancing. `planning/rebalancing.py` chooses its moves."""

import time

from sqlalchemy import Connection

from llmgw.proto.replacing import REBALANCE, Replacing
from llmgw.store import operations


def start(db: Connection, author: str) -> None:
    operations.request(db, REBALANCE, author, Replacing(since=time.time()))
