"""The admin tokens that have been replaced, by digest."""

import time

from sqlalchemy import Connection, func, insert, select

from llmgw.security import tokens
from llmgw.store.tables.theft import replaced_tokens


def add(db: Connection, token: str) -> None:
    row = {"sha256": tokens.digest(token), "salt": tokens.new_token(), "at": time.time()}
    db.execute(insert(replaced_tokens).values(row))


def salt_of_next(db: Connection, token: str) -> str | None:
    """None for a token that has not been replaced."""
    found: str | None = db.scalar(select(replaced_tokens.c.salt).filter_by(sha256=tokens.digest(token)))
    return found


def last_replaced_at(db: Connection) -> float:
    return db.scalar(select(func.max(replaced_tokens.c.at))) or 0.0
