"""The store when PostgreSQL, or another server on it, misbehaves."""

import asyncio
import signal
import ssl
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import text

from llmgw.security.authority import Authority
from llmgw.store import postgres as driver
from llmgw.store import routes, schema
from llmgw.store.database import Store
from llmgw.util.errors import BadInput, Refused, Unavailable
from tests.support.cluster import free_port

pytestmark = pytest.mark.real


@pytest.fixture
def pair(postgres):
    with postgres.blank_store() as url, closing(Store(url)) as one, closing(Store(url)) as other:
        yield one, other


async def test_a_write_wakes_the_watchers_of_other_servers_also_after_a_restart(pair, postgres):
    one, other = pair
    changed, own = other.watch(), other.watch(only_own=True)
    for expected in (1, 2):
        # It wakes once when it starts to listen, for what it may have missed.
        await asyncio.wait_for(changed.wait(), 60)
        changed.clear()
        await one.write(routes.changed)
        await asyncio.wait_for(changed.wait(), 60)
        assert await other.read(routes.revision) == expected
        assert not own.is_set()
        changed.clear()
        if expected == 1:
            postgres.kill()
            postgres.start()


def test_a_server_that_freezes_in_a_write_loses_it_and_holds_up_no_other(pair, monkeypatch):
    frozen, other = pair
    monkeypatch.setattr(driver, "STALLED_AFTER", 0.5)
    with pytest.raises(Unavailable, match="cannot use the store"), frozen.writing() as stale:
        routes.changed(stale)
        routes.changed(stale)
        with other.writing() as db:
            routes.changed(db)
    with frozen.reading() as db:
        assert routes.revision(db) == 1


def test_a_write_that_is_only_slow_keeps_its_turn(pair, monkeypatch):
    slow, other = pair
    monkeypatch.setattr(driver, "STALLED_AFTER", 1.5)

    def after():
        with other.writing() as db:
            return routes.revision(db)

    with ThreadPoolExecutor(1) as pool:
        with slow.writing() as db:
            routes.changed(db)
            waiting = pool.submit(after)
            db.exec_driver_sql("SELECT pg_sleep(2.5)")
        assert waiting.result() == 1


def test_a_frozen_postgresql_is_an_error_and_no_wait_for_ever(pair, postgres, monkeypatch):
    store, _ = pair
    postgres.signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="cannot use the store"):
            patch.setattr(driver, "TIMEOUT", 0.3)
            with store.writing():
                pass
    finally:
        postgres.signal(signal.SIGCONT)
    with store.writing() as db:
        routes.changed(db)


def test_servers_that_start_together_migrate_one_at_a_time(postgres):
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(Store, [postgres.database()] * 3))
    for store in stores:
        with closing(store), store.reading() as db:
            assert schema.format_of(db) == schema.HEAD


def test_a_database_that_is_another_programs_or_not_unicode_is_refused(postgres):
    url = postgres.database()
    postgres.sql("CREATE TABLE invoices (id int)", url.rpartition("/")[2])
    with pytest.raises(Refused, match="another program's tables, such as invoices"):
        Store(url)
    with pytest.raises(Refused, match="has the encoding LATIN1"):
        Store(postgres.database("ENCODING 'LATIN1' TEMPLATE template0"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://llmgw:sesame@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://llmgw@127.0.0.1:{port}/postgres?password=sesame", "password authentication failed"),
        ("postgresql://llmgw:sesame@127.0.0.1:{closed}/postgres", "Connection refused"),
        ("postgresql://llmgw:sesame@127.0.0.1:{port}/postgres?sslmod=require", "sslmod"),
    ],
)
def test_an_error_names_its_cause_and_never_the_password(postgres, url, cause):
    with pytest.raises((Unavailable, BadInput), match=cause) as caught:
        Store(url.format(port=postgres.port, closed=free_port()))
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_sslrootcert_system_trusts_this_machines_authorities_and_checks_the_name(
    postgres, tmp_path, monkeypatch
):
    ours, other = Authority(tmp_path / "ours"), Authority(tmp_path / "other")
    url, trusted = postgres.database() + "?sslrootcert=system", tmp_path / "trusted.pem"
    # Only Python is told. Through SSL_CERT_FILE, psycopg's own OpenSSL would find the file too.
    paths = ssl.get_default_verify_paths()._replace(cafile=str(trusted))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    trusted.write_text(ours.certificate)
    with postgres.serving_tls(ours, "127.0.0.1"):
        with closing(Store(url, migrate=False)) as store, store.reading() as db:
            assert db.scalar(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))
        with pytest.raises(Unavailable, match="does not match host name"):
            Store(url + "&host=db.example&hostaddr=127.0.0.1")
        trusted.write_text(other.certificate)
        with pytest.raises(Unavailable, match="certificate verify failed"):
            Store(url)
    with pytest.raises(BadInput, match="set sslmode=verify-full"):
        Store(url + "&sslmode=require")
