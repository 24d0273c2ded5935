"""The tokens that count against budgets."""

from sqlalchemy import BigInteger, Column, Double, Table, Text

from llmgw.store.tables.base import metadata

spending = Table(
    "spending",
    metadata,
    Column("period", Text, primary_key=True),
    Column("payer", Text, primary_key=True),
    Column("source", Text, primary_key=True),
    Column("summed", BigInteger, nullable=False),
    Column("told", BigInteger, nullable=False),
    Column("held", BigInteger, nullable=False),
    Column("told_at", Double, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
)

spending_sources = Table(
    "spending_sources",
    metadata,
    Column("source", Text, primary_key=True),
    Column("heard_at", Double, nullable=False),
)
