"""The store on PostgreSQL, made to behave as it does on SQLite: writers take turns, and a read is one snapshot."""

import logging
import re
import secrets
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.abc import RV, Buffer, PQGen
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import LockNotAvailable
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Connection, create_engine, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateColumn
from sqlalchemy.sql.compiler import DDLCompiler

from llmgw.config.services import passwords_in, without_secrets
from llmgw.util.errors import BadInput, LlmgwError, Refused, Unavailable

log = logging.getLogger(__name__)

TURN = 0x6C6C6D67
"""The advisory lock that a writer holds until its transaction ends."""
STALLED_AFTER = 5.0
"""A writer that says nothing for this long, while another waits, is taken to be frozen and loses its turn."""
TIMEOUT = 30.0
"""For the turn, and for the answer to one statement."""
_CHANNEL = "llmgw"
_DEFAULTS = {
    "application_name": "llmgw",
    "connect_timeout": 5,
    # Of several hosts, the primary.
    "target_session_attrs": "read-write",
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
# The snapshot of a server that froze or lost power would otherwise hold up vacuum and migrations for hours.
_SESSION = """
    SET idle_in_transaction_session_timeout = '5min'; SET tcp_keepalives_idle = 30; SET tcp_user_timeout = '5min'
"""
# With the defaults, a report spends a second on compiling its query, and scans all usage rather than use the index.
_PLANNING = "SET jit = off; SET random_page_cost = 1.1"
_EVICT = text("""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND classid = 0 AND objid = :turn AND granted AND datname = current_database()
    AND wait_event_type = 'Client' AND extract(epoch FROM clock_timestamp() - state_change) > :stalled
""")


@compiles(CreateColumn, "postgresql")
def _sorted_by_bytes(element: CreateColumn, compiler: DDLCompiler, **options: Any) -> str:
    """Or the order of names, which breaks the planner's ties, would depend on the database's locale."""
    column: str = compiler.visit_create_column(element, **options)  # type: ignore[no-untyped-call]
    return re.sub(r"^(\S+ TEXT)\b", r'\1 COLLATE "C"', column)


class _Text(StrDumperUnknown):
    """Writes strings in a form that PostgreSQL can hold."""

    def dump(self, obj: str) -> Buffer | None:
        # PostgreSQL cannot hold a NUL, and one in an engine's last words must not fail a write for ever.
        return super().dump(obj.replace("\0", "\ufffd"))


class _Number(Loader):
    """Reads PostgreSQL's `numeric` as an int or a float, as SQLite gives it."""

    def load(self, data: Buffer) -> int | float:
        # A sum of big integers would be a `Decimal`.
        digits = bytes(data)
        return int(digits) if digits.lstrip(b"-").isdigit() else float(digits)


class _TimedConnection(psycopg.Connection[Any]):
    """A connection that gives up on a statement which gets no answer.

    A frozen PostgreSQL's kernel still answers keepalives, so only a clock can tell.
    """

    def wait(self, gen: PQGen[RV], *args: Any, **kwargs: Any) -> RV:
        return super().wait(self._timed(gen), *args, **kwargs)

    def _timed(self, gen: PQGen[RV]) -> PQGen[RV]:
        heard_at = time.monotonic()
        try:
            wanted = next(gen)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > TIMEOUT:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"it has not answered for {TIMEOUT:g} s")
                wanted = gen.send(ready)
        except StopIteration as end:
            result: RV = end.value
            return result


def _with_system_authorities(settings: dict[str, Any]) -> dict[str, Any]:
    """For `sslrootcert=system`, psycopg's own OpenSSL would look in a folder of the machine that built it."""
    if settings.get("sslrootcert") != "system":
        return settings
    if settings.get("sslmode", "verify-full") != "verify-full":
        raise BadInput(
            "`store` in server.yaml has sslrootcert=system, with which anyone can get a certificate for some "
            "name; set sslmode=verify-full, which checks the name too"
        )
    if not (trusted := ssl.get_default_verify_paths().cafile):
        raise BadInput(
            "`store` in server.yaml has sslrootcert=system, but this machine has no file of authorities; "
            "install ca-certificates, or give sslrootcert the path of your authority's certificate"
        )
    return settings | {"sslmode": "verify-full", "sslrootcert": trusted}


class Postgres:
    """Begins the store's transactions on PostgreSQL, and hears of other servers' writes."""

    def __init__(self, url: str, *, aside: bool = False) -> None:
        """With `aside`, writers have a turn of their own, and wake no other server."""
        self._turn = TURN + 1 if aside else TURN
        self.place = without_secrets(url)
        self._secrets = passwords_in(url)
        try:
            self._settings: dict[str, Any] = _DEFAULTS | _with_system_authorities(conninfo_to_dict(url))
        except psycopg.Error as error:
            raise BadInput(f"`store` in server.yaml cannot be read: {self.explain(error)}") from None
        self._self = secrets.token_hex(8)
        self._notify = "" if aside else f"; NOTIFY {_CHANNEL}, '{self._self}'"
        self._closed = threading.Event()
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            use_native_hstore=False,
            pool_size=8,
            max_overflow=-1,
            hide_parameters=True,
        )

    def _connect(self) -> psycopg.Connection[Any]:
        # With autocommit the driver sends no BEGIN, which leaves that to `begin`.
        connection = _TimedConnection.connect(**self._settings, autocommit=True, client_encoding="UTF8")
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise Refused(f"{self.place} has the encoding {encoding}; create it with `ENCODING 'UTF8'`")
        connection.adapters.register_dumper(str, _Text)
        connection.adapters.register_loader("numeric", _Number)
        connection.execute(f"{_SESSION}; {_PLANNING}")
        return connection

    def begin(self, *, writing: bool) -> Connection:
        # A writer's statements each take a snapshot of their own, so they see what the one before it committed.
        statement = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1s'; "
            f"SELECT pg_advisory_xact_lock({self._turn}); SET LOCAL lock_timeout = 0{self._notify}"
            if writing
            else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        )
        deadline, reconnected = time.monotonic() + TIMEOUT, False
        while time.monotonic() < deadline:
            db = self.engine.connect()
            try:
                db.exec_driver_sql(statement)
            except DBAPIError as error:
                with db:
                    if isinstance(error.orig, LockNotAvailable):
                        db.rollback()
                        self._evict_the_stalled(db)
                    elif error.connection_invalidated and not reconnected:
                        # The pool's connections date from before a restart. The next is a new one.
                        reconnected = True
                    else:
                        raise
            else:
                return db
        raise Unavailable(
            f"cannot use the store at {self.place}: it has been busy or silent for {TIMEOUT:g} s"
        )

    def _evict_the_stalled(self, db: Connection) -> None:
        if db.scalar(_EVICT, {"turn": self._turn, "stalled": STALLED_AFTER}):
            log.warning("another server stalled in the middle of a write, which is rolled back")

    def explain(self, error: BaseException | None) -> str:
        # The later lines are hints, or the values of a row.
        words = " ".join(str(error).partition("\n")[0].split())
        for secret in self._secrets:
            words = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", words)
        return words

    def listen(self, on_write: Callable[[], None]) -> None:
        threading.Thread(target=self._listen, args=(on_write,), daemon=True).start()

    def _listen(self, on_write: Callable[[], None]) -> None:
        while not self._closed.is_set():
            # Whoever reads or writes says what is wrong.
            with suppress(psycopg.Error, LlmgwError), self._connect() as connection:
                connection.execute(f"LISTEN {_CHANNEL}")
                on_write()
                while not self._closed.is_set():
                    for notice in connection.notifies(timeout=1):
                        if notice.payload != self._self:
                            on_write()
            self._closed.wait(1)

    def close(self) -> None:
        self._closed.set()
        self.engine.dispose()
