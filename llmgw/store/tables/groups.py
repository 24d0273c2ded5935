"""Groups, and who belongs to them."""

from sqlalchemy import BigInteger, Column, Table, Text

from llmgw.store.tables.base import Json, metadata

groups = Table(
    "groups",
    metadata,
    Column("name", Text, primary_key=True),
    Column("models", Json),
    Column("budget", Text),
    Column("revision", BigInteger, nullable=False),
)

memberships = Table(
    "memberships",
    metadata,
    Column("login", Text, primary_key=True),
    Column("group", Text, primary_key=True, index=True),
)
