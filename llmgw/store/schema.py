"""Brings a store's schema up to date."""

from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from llmgw.util.errors import Refused

MIGRATIONS = Path(__file__).parent / "migrations"
HEAD = max(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))


def format_of(db: Connection) -> str | None:
    """None for a database that holds no store."""
    return refuse_newer(db) if inspect(db).has_table("alembic_version") else None


def refuse_newer(db: Connection) -> str | None:
    found: str | None = db.scalar(text("SELECT version_num FROM alembic_version"))
    if found is not None and not (found.isdigit() and len(found) == len(HEAD)):
        raise Refused("the database belongs to another program; give llmgw one of its own")
    if found is not None and found > HEAD:
        raise Refused(
            f"the store has format {found}, from a newer llmgw; this one reads up to {HEAD}. "
            "Install the newer release here"
        )
    return found


def migrator(to: str = "head") -> Callable[[Connection], None]:
    """Loading Alembic is slow, so it is done only when needed, and before the writers' turn is taken."""
    from alembic import command
    from alembic.config import Config

    def migrate(db: Connection) -> None:
        config = Config(attributes={"connection": db})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, to)

    return migrate
