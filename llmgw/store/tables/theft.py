"""What is needed to recover from the theft of the admin token."""

from sqlalchemy import Column, Double, Index, Table, Text

from llmgw.store.tables.base import metadata

access_grants = Table(
    "access_grants",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("author", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("account", Text),
    Column("detail", Text, nullable=False),
    Index("ix_access_grants_author_at", "author", "at"),
)

replaced_tokens = Table(
    "replaced_tokens",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("salt", Text, nullable=False),
    Column("at", Double, nullable=False),
)
