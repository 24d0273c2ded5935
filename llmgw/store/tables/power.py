"""The domains' power budgets."""

from sqlalchemy import Column, Double, Table, Text

from llmgw.store.tables.base import metadata

power_budgets = Table(
    "power_budgets",
    metadata,
    Column("domain", Text, primary_key=True),
    Column("watts", Double),
    Column("from_file", Double),
)
