"""A real PostgreSQL on loopback, which a test can kill, freeze and start again."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg

from llmgw.security import keys
from llmgw.security.listeners import as_names
from llmgw.store.database import Store
from llmgw.store.schema import HEAD
from llmgw.store.tables import metadata, request_log
from llmgw.util.files import write_atomic
from tests.support import debian
from tests.support.cluster import free_port
from tests.support.waiting import until

PASSWORD = "hunter/2@x"
# It refuses to run as root.
_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def programs():
    def found():
        return max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)

    debian.install("postgresql", unless=found)
    return found().parent


class Postgres:
    def __init__(self, *, durable=False):
        """Without `durable` it never flushes, which only a power cut would show."""
        self.programs, self._durable, self._numbers = programs(), durable, itertools.count()
        self.port, self.process, self._blank = free_port(), None, None
        # Not under pytest's folder, which only its own user may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="llmgw-postgres-"))
        (self.folder / "password").write_text(PASSWORD)
        if _USER:
            for path in (self.folder, self.folder / "password"):
                os.chown(path, _USER["user"], _USER["group"])
        flags = ["--username=postgres", "--pwfile=password", "--auth=md5", "--no-sync", "--encoding=UTF8"]
        # A locale in which names sort otherwise than by their bytes, as they do in most installations.
        flags += ["--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        subprocess.run(
            [self.programs / "initdb", *flags, "data"],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **_USER,
        )
        self.start()
        # The servers' role is no superuser, so that nothing comes to rely on one.
        self.sql(f"CREATE ROLE llmgw LOGIN PASSWORD '{PASSWORD}'")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def url(self, database, user="llmgw"):
        return f"postgresql://{user}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, database="postgres"):
        with psycopg.connect(self.url(database, "postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def database(self, options=""):
        """The URL of a new and empty one."""
        name = f"store{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER llmgw {options}")
        return self.url(name)

    @contextmanager
    def blank_store(self):
        """The URL of a store with tables and no rows. Emptying one costs a tenth of making one."""
        if self._blank is None:
            self._blank = self.database()
            Store(self._blank).close()
        try:
            yield self._blank
        finally:
            name = self._blank.rpartition("/")[2]
            self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
            emptying = [f'DELETE FROM "{table}"' for table in metadata.tables]
            emptying += [f"DROP TABLE IF EXISTS {table}" for table in request_log.metadata.tables]
            emptying += ["SELECT setval(oid, 1, false) FROM pg_class WHERE relkind = 'S'"]
            emptying += [f"UPDATE alembic_version SET version_num = '{HEAD}'"]
            self.sql(";".join(emptying), name)

    @contextmanager
    def serving_tls(self, authority, host):
        key, file = keys.new_key(), self.folder / "data" / "server.pem"
        certificate = authority.issue_for_listener(as_names([host]), keys.load_key(key).public_key(), 3600)
        write_atomic(file, key + certificate.encode())
        if _USER:
            os.chown(file, _USER["user"], _USER["group"])
        self._configure(ssl_cert_file=file.name, ssl_key_file=file.name, ssl="on")
        try:
            yield
        finally:
            self._configure(ssl="off")

    def _configure(self, **settings):
        for name, value in settings.items():
            self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        until(lambda: all(self.sql(f"SHOW {name}") == [(value,)] for name, value in settings.items()))

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", f"port={self.port}"]
        settings += ["shared_buffers=32MB", f"fsync={'on' if self._durable else 'off'}"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [self.programs / "postgres", "-D", "data", *(f"--{each}" for each in settings)],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **_USER,
            )
        until(self._answers, "PostgreSQL")

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")

    def signal(self, number):
        """Reaches each of its processes: SIGSTOP freezes it, and SIGCONT thaws it."""
        main = psutil.Process(self.process.pid)
        # Stopped first, so that it starts no child that the list would miss.
        main.suspend()
        family = [*main.children(recursive=True), main]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def kill(self):
        family = self.signal(signal.SIGKILL)
        self.process.wait()
        until(lambda: not any(map(_running, family)), "PostgreSQL's end")

    def stop(self):
        self.signal(signal.SIGCONT)
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def close(self):
        if self.process.poll() is None:
            self.stop()
        shutil.rmtree(self.folder)


def _running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
