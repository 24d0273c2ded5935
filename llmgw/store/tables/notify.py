"""The troubles that operators are told of, and the messages that wait for their receivers."""

from sqlalchemy import BigInteger, Column, Double, Integer, Table, Text

from llmgw.store.tables.base import Json, metadata

troubles = Table(
    "troubles",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("troubles", Json, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("receiver", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("name", Text, nullable=False),
    Column("notification", Json, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("due", Double, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("error", Text, nullable=False),
)
