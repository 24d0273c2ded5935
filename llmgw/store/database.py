"""Transactions. Queries are plain functions of a connection, and do no network call."""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from pydantic import BaseModel
from sqlalchemy import Connection, Select, Table, Update, bindparam, insert, inspect, update
from sqlalchemy.exc import DBAPIError, IntegrityError, OperationalError

from llmgw.store import schema
from llmgw.store.parsed import ANSWERS
from llmgw.store.sqlite import Sqlite
from llmgw.util.errors import Refused, Unavailable

if TYPE_CHECKING:
    from llmgw.store.postgres import Postgres

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)
REQUEST_LOG_FILE = "requests.db"


@cache
def _update_of(table: Table, key: tuple[str, ...]) -> Update:
    """Kept, since building a statement costs several times what running it does."""
    return update(table).where(*(table.c[name] == bindparam(f"key_{name}") for name in key))


def upsert(db: Connection, table: Table, key: dict[str, Any], /, **values: Any) -> None:
    """Writers take turns, so nothing can come between the two statements."""
    which = {f"key_{name}": value for name, value in key.items()}
    if not db.execute(_update_of(table, tuple(key)), which | values).rowcount:
        db.execute(insert(table), key | values)


def find(db: Connection, model: type[M], query: Select[Any], **values: object) -> list[M]:
    """The query's rows, each as a `model`."""
    return [model.model_validate(dict(row)) for row in db.execute(query, values).mappings()]


def find_one(db: Connection, model: type[M], query: Select[Any]) -> M | None:
    return next(iter(find(db, model, query)), None)


def _database(place: Path | str, one_file: bool, aside: bool) -> "Sqlite | Postgres":
    if isinstance(place, Path):
        return Sqlite(place, one_file=one_file)
    from llmgw.store.postgres import Postgres  # Here, so that a server on SQLite never loads the driver.

    return Postgres(place, aside=aside)


class Store:
    """Runs read and write transactions on SQLite or PostgreSQL, and tells watchers of each write."""

    def __init__(
        self, place: Path | str, *, migrate: bool = True, one_file: bool = False, aside: bool = False
    ) -> None:
        """`place` is an SQLite file, or PostgreSQL's URL.

        `one_file` is for a copy that will be moved. Otherwise a commit goes to SQLite's log beside the file, and
        a full disk can leave it there with no error. `aside` is for `request_log`.
        """
        self._database = _database(place, one_file, aside)
        self._request_log: Store | None = None
        self._log_place = place.with_name(REQUEST_LOG_FILE) if isinstance(place, Path) else place
        self.place = self._database.place
        """With no password."""
        self.shared = not isinstance(place, Path)
        """Other servers may use it too."""
        # SQLite's own wait for a writer sleeps and polls. This lock hands over at once.
        self._turn = threading.Lock()
        # Writers that waited in the loop's own pool would leave no thread there for the readers.
        self._writer = ThreadPoolExecutor(1, "store")
        self._watchers: list[tuple[asyncio.AbstractEventLoop, asyncio.Event, bool]] = []
        self.before_write: Callable[[Connection], None] = lambda _: None
        """Runs first in every write transaction."""
        self.written_at = self.write_failed_at = -math.inf
        """By `time.monotonic`."""
        if migrate:
            self.migrate()

    @property
    def request_log(self) -> "Store":
        """Its writers take turns only with each other. On SQLite it is a file of its own, beside the store."""
        if self._request_log is None:
            self._request_log = Store(self._log_place, migrate=False, aside=True)
        return self._request_log

    def migrate(self) -> None:
        """Keeps no copy; `snapshot.migrate_safely` does."""
        with self.reading() as db:
            if schema.format_of(db) == schema.HEAD:
                return
        upgrade = schema.migrator()
        with self.writing() as db:
            # Again, since another server may have had its turn first.
            if (found := schema.format_of(db)) == schema.HEAD:
                return
            if found is None and (tables := inspect(db).get_table_names()):
                raise Refused(
                    f"{self.place} holds another program's tables, such as {min(tables)}; "
                    "give llmgw a database of its own"
                )
            upgrade(db)

    def close(self) -> None:
        if self._request_log is not None:
            self._request_log.close()
        self._writer.shutdown(wait=False)
        self._database.close()

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator[Connection]:
        try:
            with self._database.begin(writing=writing) as db:
                yield db
                db.commit()
        except IntegrityError:
            raise
        except DBAPIError as error:
            if writing and isinstance(error, OperationalError):
                self.write_failed_at = time.monotonic()
            cause = self._database.explain(error.orig)
            raise Unavailable(f"cannot use the store at {self.place}: {cause}") from error

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._transaction(writing=False) as db:
            yield db.execution_options(**{ANSWERS: {}})

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._turn, self._transaction(writing=True) as db:
            self.before_write(db)
            yield db
        self.written_at = time.monotonic()
        self._wake(own=True)

    def _wake(self, *, own: bool = False) -> None:
        for loop, changed, only_own in self._watchers:
            if own or not only_own:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(changed.set)

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run() -> T:
            with self.reading() as db:
                return query(db, *args, **kwargs)

        return await asyncio.to_thread(run)

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run() -> T:
            with self.writing() as db:
                return change(db, *args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(
            self._writer, contextvars.copy_context().run, run
        )

    def watch(self, *, only_own: bool = False) -> asyncio.Event:
        """Set after each write of any server, or only of this one. Watchers also poll, since word can be lost."""
        changed, first = asyncio.Event(), not self._watchers
        self._watchers.append((asyncio.get_running_loop(), changed, only_own))
        if first:
            self._database.listen(self._wake)
        return changed
