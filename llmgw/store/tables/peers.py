"""Which nodes have which sets of files."""

from sqlalchemy import Column, Table, Text

from llmgw.store.tables.base import metadata

offers = Table(
    "offers",
    metadata,
    Column("node", Text, primary_key=True),
    Column("address", Text),
    # Their ids, with spaces between them.
    Column("sets", Text, nullable=False),
)

weight_sets = Table(
    "weight_sets",
    metadata,
    Column("weights", Text, primary_key=True),
    Column("files", Text, primary_key=True),
)
