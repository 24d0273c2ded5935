"""What lending by demand goes by, and what it remembers."""

from sqlalchemy import BigInteger, Column, Integer, Table, Text

from llmgw.store.tables.base import Json, metadata

slurm_queue = Table(
    "slurm_queue",
    metadata,
    Column("node", Text, primary_key=True),
    Column("queue", Json, nullable=False),
)

slurm_requeues = Table(
    "slurm_requeues",
    metadata,
    Column("node", Text, primary_key=True),
    Column("reported", BigInteger, nullable=False),
    Column("total", BigInteger, nullable=False),
)

slurm_auto = Table(
    "slurm_auto",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("state", Json, nullable=False),
)

load_history = Table(
    "load_history",
    metadata,
    Column("at", BigInteger, primary_key=True),
    Column("peaks", Json, nullable=False),
)

gpu_history = Table(
    "gpu_history",
    metadata,
    Column("at", BigInteger, primary_key=True),
    Column("sample", Json, nullable=False),
)
