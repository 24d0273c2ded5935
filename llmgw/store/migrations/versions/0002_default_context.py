"""Writes down the context of each model that named none, and adds the table of failed replicas' logs.

Until this format the default was 4,096 tokens. It is now as much as fits, and with that a stored model could need
more memory than its fleet has left.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_EARLIER_DEFAULT = 4096
_LEAST = 16

_models = sa.table("models", sa.column("name"), sa.column("version"), sa.column("spec", sa.JSON))
_versions = sa.table(
    "model_versions",
    sa.column("model"),
    sa.column("version"),
    sa.column("spec", sa.JSON),
    sa.column("weights", sa.JSON),
)


def _with_context(spec: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    limit = (weights.get("shape") or {}).get("max_context", _EARLIER_DEFAULT)
    return {"context": max(min(_EARLIER_DEFAULT, limit), _LEAST)} | spec


def upgrade() -> None:
    op.create_table(
        "replica_logs",
        sa.Column("replica", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("kept_at", sa.Double(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("replica", "node"),
    )
    db = op.get_bind()
    current = {(row.name, row.version): row.spec for row in db.execute(sa.select(_models))}
    for model, version, spec, weights in db.execute(sa.select(_versions)).all():
        if weights is None:
            continue
        this_version = sa.update(_versions).filter_by(model=model, version=version)
        db.execute(this_version.values(spec=_with_context(spec, weights)))
        if (model, version) in current:
            this_model = sa.update(_models).filter_by(name=model)
            db.execute(this_model.values(spec=_with_context(current[model, version], weights)))
