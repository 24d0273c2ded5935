"""Accounts' subjects at an OpenID Connect issuer, and the tokens with which it is asked about them."""

from sqlalchemy import Boolean, Column, Double, Index, Table, Text

from llmgw.store.tables.base import metadata

identities = Table(
    "identities",
    metadata,
    Column("login", Text, primary_key=True),
    Column("issuer", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("state", Text, nullable=False, index=True),
    Column("why", Text, nullable=False),
    Column("vouched_at", Double, nullable=False),
    Column("refused_at", Double),
    Column("ends_at", Double),
    Column("linked", Boolean, nullable=False),
    Column("linux_user", Boolean, nullable=False),
    Column("reminded", Boolean, nullable=False),
    Column("remind_at", Double, nullable=False),
    Index("ix_identities_subject", "issuer", "subject", unique=True),
)

refresh_tokens = Table(
    "refresh_tokens",
    metadata,
    Column("login", Text, primary_key=True),
    Column("sealed", Text, nullable=False),
    Column("expires_at", Double),
    Column("check_at", Double, nullable=False, index=True),
)
