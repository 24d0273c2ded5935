"""API keys, and what gateways report."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Table, Text

from llmgw.store.tables.base import Json, metadata

api_keys = Table(
    "api_keys",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("prefix", Text, nullable=False, index=True),
    Column("account", Text, index=True),
    Column("origin", Text, nullable=False),
    Column("models", Json),
    Column("rpm", BigInteger),
    Column("tpm", BigInteger),
    Column("concurrent", BigInteger),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    Column("revision", BigInteger, index=True),
    Column("group", Text, index=True),
    Column("budget", Text),
    Column("used_at", Double),
    Index("ix_api_keys_name_account", "name", "account"),
)

key_allowances = Table(
    "key_allowances",
    metadata,
    Column("account", Text, primary_key=True),
    Column("allowance", Json, nullable=False),
)

senders = Table(
    "senders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("counted", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
)

demand = Table(
    "demand",
    metadata,
    Column("sender", Text, primary_key=True),
    Column("gateway", Text, nullable=False),
    Column("models", Json, nullable=False),
    Column("endpoints_down", Json),
    Column("heard_since", Double, nullable=False),
    Column("heard_at", Double, nullable=False),
)

gateway_workers = Table(
    "gateway_workers",
    metadata,
    Column("sender", Text, primary_key=True),
    Column("gateway", Text, nullable=False),
    Column("heard_at", Double, nullable=False),
    Column("keys_revision", BigInteger, nullable=False),
    Column("trouble", Text),
    Column("table_revision", BigInteger),
)

usage = Table(
    "usage",
    metadata,
    Column("span", Integer, primary_key=True),
    Column("at", BigInteger, primary_key=True),
    Column("account", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("group", Text, primary_key=True, server_default=""),
    Column("requests", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False, server_default="0"),
    Column("gpu_ms", BigInteger, nullable=False, server_default="0"),
    Column("joules", BigInteger, nullable=False, server_default="0"),
    Column("estimated_joules", BigInteger, nullable=False, server_default="0"),
    # SQLite then keeps the rows in the order in which reports read them, and needs no index beside them.
    sqlite_with_rowid=False,
)

model_traffic = Table(
    "model_traffic",
    metadata,
    Column("span", Integer, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("at", BigInteger, primary_key=True),
    Column("traffic", Json, nullable=False),
)

scaling = Table(
    "scaling",
    metadata,
    Column("model", Text, primary_key=True),
    Column("replicas", Integer, nullable=False),
    Column("trend", Json),
    Column("peaks", Json),
)
