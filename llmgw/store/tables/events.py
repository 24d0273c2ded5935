"""The audit trail, and the system's own events."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Table, Text

from llmgw.store.tables.base import metadata

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False, index=True),
    Column("author", Text, nullable=False),
    Column("what", Text, nullable=False),
    Column("model", Text, index=True),
    Column("incident", Text),
    Column("replica", Text),
    Index("ix_events_author_id", "author", "id"),
)

event_nodes = Table(
    "event_nodes",
    metadata,
    Column("node", Text, primary_key=True),
    Column("event", BigInteger, primary_key=True, index=True),
)
