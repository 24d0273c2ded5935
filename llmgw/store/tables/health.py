"""What the limits on repairs go by."""

from sqlalchemy import Column, Table, Text

from llmgw.store.tables.base import Json, metadata

fault_history = Table(
    "fault_history",
    metadata,
    Column("node", Text, primary_key=True),
    Column("history", Json, nullable=False),
)
