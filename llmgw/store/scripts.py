"""The scripts that nodes run as root, and the output of each node's last ones. Only admins may read either."""

import time

from sqlalchemy import Connection, delete, select

from llmgw.store.database import upsert
from llmgw.store.tables import operations
from llmgw.store.tables.scripts import script_outputs, scripts


def keep(db: Connection, sha256: str, text: str) -> None:
    upsert(db, scripts, {"sha256": sha256}, text=text, kept_at=time.time())


def text_of(db: Connection, sha256: str) -> str | None:
    text: str | None = db.scalar(select(scripts.c.text).filter_by(sha256=sha256))
    return text


def keep_output(db: Connection, node: str, step: str, text: str) -> None:
    # PostgreSQL's text cannot hold a NUL.
    text = text.replace("\0", "\ufffd")
    upsert(db, script_outputs, {"node": node, "step": step}, text=text, kept_at=time.time())


def outputs(db: Connection, node: str) -> dict[str, str]:
    """By step, the oldest first."""
    query = select(script_outputs).filter_by(node=node).order_by(script_outputs.c.kept_at)
    return {row.step: row.text for row in db.execute(query)}


def forget_outputs(db: Connection, node: str, but: tuple[str, ...] = ()) -> None:
    db.execute(delete(script_outputs).filter_by(node=node).where(script_outputs.c.step.not_in(but)))


def forget_old(db: Connection, before: float) -> None:
    """A roll can take weeks, so no script goes while any maintenance is under way."""
    db.execute(delete(script_outputs).where(script_outputs.c.kept_at < before))
    users = select(operations.c.id).where(operations.c.kind.in_(("RollNodes", "MaintainNode")))
    if db.execute(users.filter_by(state="running").limit(1)).first() is None:
        db.execute(delete(scripts).where(scripts.c.kept_at < before))
