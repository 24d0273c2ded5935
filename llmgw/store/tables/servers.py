"""What servers on one store know of each other."""

from sqlalchemy import Column, Double, Integer, Table, Text

from llmgw.store.tables.base import Json, metadata

servers = Table(
    "servers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("address", Text, nullable=False),
    Column("release", Text, nullable=False),
    Column("temporal", Text, nullable=False),
    Column("settings", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
)

authority = Table(
    "authority",
    metadata,
    Column("fingerprint", Text, primary_key=True),
)

report_streams = Table(
    "report_streams",
    metadata,
    Column("node", Text, primary_key=True),
    Column("stream", Text, nullable=False),
)

cache_notes = Table(
    "cache_notes",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("note", Text, nullable=False),
)

clock = Table(
    "clock",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("timeline", Json, nullable=False),
)
