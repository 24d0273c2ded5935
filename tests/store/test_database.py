"""What the rest of the code takes for granted, on either database."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import func, insert, select

from llmgw.proto.calls import RECONCILE, Progress
from llmgw.server.state import sqlite_file
from llmgw.store import operations, routes, tables
from llmgw.store.database import Store


@pytest.fixture
def other(state):
    with closing(Store(state.config.store or sqlite_file(state.config))) as store:
        yield store


def revision(store):
    with store.reading() as db:
        return routes.revision(db)


def test_writers_of_different_servers_take_turns(state, other):
    def count(store):
        for _ in range(25):
            with store.writing() as db:
                routes.changed(db)

    before = revision(other)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, [state.store, other] * 2))
    assert revision(other) == before + 100


def test_a_read_is_one_snapshot_and_holds_up_no_writer(state, other):
    with state.store.reading() as reader:
        before = routes.revision(reader)
        with other.writing() as db:
            routes.changed(db)
        assert routes.revision(reader) == before
    assert revision(state.store) == before + 1


def test_a_write_that_fails_changes_nothing_and_gives_up_its_turn(state, other):
    before = revision(other)
    with pytest.raises(ZeroDivisionError), state.store.writing() as db:
        routes.changed(db)
        raise ZeroDivisionError
    with other.writing() as db:
        assert routes.revision(db) == before


async def test_writers_that_wait_for_their_turn_hold_up_no_reader(state):
    release = threading.Event()
    writers = [asyncio.create_task(state.store.write(lambda _: release.wait())) for _ in range(40)]
    await asyncio.sleep(0)
    try:
        assert await asyncio.wait_for(state.store.read(routes.revision), 60) == 0
    finally:
        release.set()
        await asyncio.gather(*writers)


def test_names_sort_by_their_bytes_and_sums_are_integers(db):
    names = ["B", "a", "a-2", "a1", "a_0", "é"]
    db.execute(insert(tables.counters), [{"name": name, "value": 2**60 + 1} for name in reversed(names)])
    assert db.scalars(select(tables.counters.c.name).order_by("name")).all() == names
    total = db.scalar(select(func.sum(tables.counters.c.value)))
    assert (total, type(total)) == (6 * 2**60 + 6, int)


def test_a_nul_in_a_nodes_words_fails_no_write(db):
    operations.replan(db)
    operations.note_progress(db, Progress(id=RECONCILE.id, step="it said \0 and died", notes=["\0"]))
    assert operations.get(db, RECONCILE.id).step.endswith(" and died")
