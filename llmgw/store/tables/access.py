"""Who may use the admin listener."""

from sqlalchemy import Column, Double, Integer, Table, Text

from llmgw.store.tables.base import Json, metadata

accounts = Table(
    "accounts",
    metadata,
    Column("login", Text, primary_key=True),
    Column("uid", Integer, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("email", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("ssh_keys", Json, nullable=False),
    Column("password_hash", Text),
    Column("created_at", Double, nullable=False),
    Column("removed_at", Double),
    Column("former_holders", Integer, nullable=False, server_default="0"),
    Column("budget", Text),
)

sign_ins = Table(
    "sign_ins",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("login", Text, nullable=False),
    Column("token", Text),
    Column("used_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
)

personal_tokens = Table(
    "personal_tokens",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("login", Text, nullable=False, index=True),
    Column("name", Text, nullable=False),
    Column("prefix", Text, nullable=False),
    Column("created_by", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("used_at", Double),
)

password_attempts = Table(
    "password_attempts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("login_sha256", Text, index=True),
    Column("address", Text, index=True),
    Column("at", Double, nullable=False, index=True),
)
