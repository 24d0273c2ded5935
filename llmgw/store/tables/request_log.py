"""The request log. These tables are no part of the store's schema, so no migration, backup or dry run reads them.

A request refers to its result and to its source, and has an index by each. Any filter is first answered from those two
small tables. The newest requests of each match then lie together in an index, however rare the combination is.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    SmallInteger,
    Table,
    Text,
)

metadata = MetaData()

results = Table(
    "request_log_results",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("model", Text, nullable=False),
    Column("api", Text, nullable=False),
    Column("status", Integer, nullable=False),
    Column("error", Text, nullable=False),
    Column("stranger", Boolean, nullable=False),
    Index("request_log_results_by_value", "model", "api", "status", "error", "stranger", unique=True),
)

sources = Table(
    "request_log_sources",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("holder", Text, nullable=False),
    Column("key", Text, nullable=False),
    Column("result", Integer, nullable=False),
    Index("request_log_sources_by_value", "holder", "key", "result", unique=True),
)
"""Each result that a key has had."""

requests = Table(
    "request_log",
    metadata,
    # Together, these two are its id. Times are in nanoseconds here, and in microseconds below.
    Column("at", BigInteger, primary_key=True),
    Column("nonce", BigInteger, primary_key=True),
    Column("queue", BigInteger, nullable=False),
    Column("first_token", BigInteger),
    Column("total", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("source", Integer, nullable=False),
    Column("result", Integer, nullable=False),
    Column("retries", SmallInteger, nullable=False),
    Column("continued", Boolean, nullable=False),
    Column("replica", Text, nullable=False),
    Column("failure", Text, nullable=False),
    Index("request_log_by_source", "source", "at", "nonce"),
    Index("request_log_by_result", "result", "at", "nonce"),
    sqlite_with_rowid=False,
)

gaps = Table(
    "request_log_gaps",
    metadata,
    Column("cause", Text, primary_key=True),
    Column("until", Double, primary_key=True),
    Column("since", Double, primary_key=True),
    Column("requests", BigInteger, nullable=False),
)

size = Table("request_log_size", metadata, Column("requests", BigInteger, nullable=False))
"""One row. To count the requests would take seconds."""
