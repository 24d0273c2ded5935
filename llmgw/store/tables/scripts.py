"""The scripts that nodes run as root, and what they have printed."""

from sqlalchemy import Column, Double, Table, Text

from llmgw.store.tables.base import metadata

scripts = Table(
    "scripts",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("text", Text, nullable=False),
    Column("kept_at", Double, nullable=False),
)

script_outputs = Table(
    "script_outputs",
    metadata,
    Column("node", Text, primary_key=True),
    Column("step", Text, primary_key=True),
    Column("text", Text, nullable=False),
    Column("kept_at", Double, nullable=False),
)
