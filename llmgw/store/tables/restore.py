"""The last restore from a backup, and the nodes that it has yet to take back."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Table, Text

from llmgw.store.tables.base import Json, metadata

restores = Table(
    "restores",
    metadata,
    Column("restored_at", Double, primary_key=True),
    Column("taken_at", Double, nullable=False),
    Column("paused", Boolean, nullable=False),
    Column("cleared", Boolean, nullable=False),
    Column("confirmed", Boolean, nullable=False),
)

restore_nodes = Table(
    "restore_nodes",
    metadata,
    Column("node", Text, primary_key=True),
    Column("report", Json),
    Column("key", Text),
    Column("revocation_mark", BigInteger),
    Column("confirmed", Boolean, nullable=False),
)
