"""What it takes to record GPU time once, and to share it out again when more tokens are reported."""

from sqlalchemy import BigInteger, Column, Integer, Table, Text

from llmgw.store.tables.base import metadata

gpu_time_recorded = Table(
    "gpu_time_recorded",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("until", BigInteger, nullable=False),
    Column("gpus", Integer, nullable=False),
)

gpu_shares = Table(
    "gpu_shares",
    metadata,
    Column("minute", BigInteger, primary_key=True),
    Column("account", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("group", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False, server_default="0"),
    Column("gpu_ms", BigInteger, nullable=False, server_default="0"),
    Column("joules", BigInteger, nullable=False, server_default="0"),
    Column("estimated_joules", BigInteger, nullable=False, server_default="0"),
    sqlite_with_rowid=False,
)

unshared_minutes = Table(
    "unshared_minutes",
    metadata,
    Column("minute", BigInteger, primary_key=True, autoincrement=False),
)
