"""Which server hears which node."""

from sqlalchemy import Column, Double, Table, Text

from llmgw.store.tables.base import metadata

listeners = Table(
    "listeners",
    metadata,
    # One run of one server.
    Column("id", Text, primary_key=True),
    Column("written_at", Double, nullable=False),
    # Each of its nodes has reported at this time or later.
    Column("heard_at", Double, nullable=False),
)

punctual_nodes = Table(
    "punctual_nodes",
    metadata,
    Column("node", Text, primary_key=True),
    Column("listener", Text, nullable=False, index=True),
)
