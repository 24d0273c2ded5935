"""What is particular to a request log in a file."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from llmgw.control.usage import request_log, request_views
from llmgw.proto.log_batch import Gap
from llmgw.proto.request_log import RequestQuery
from llmgw.store import move
from llmgw.store.database import REQUEST_LOG_FILE, Store
from llmgw.store.request_log import search, trimming
from tests.store.test_request_log import ids
from tests.support.logged import add_key, entry, id_of, keeper, log


async def test_the_log_stops_growing_on_a_disk_that_is_nearly_full(state, monkeypatch):
    monkeypatch.setattr(request_log, "LEAVES_FREE", 2**62)
    monkeypatch.setattr(request_log, "LEAST_ROWS", 1)
    tidier = keeper(state)
    for _ in range(3):
        await log(state, *(last := [entry("") for _ in range(5)]))
        await tidier.tidy()
    assert await ids(state) == [id_of(each) for each in reversed(last)]


async def test_a_search_reads_little_of_the_log_even_for_common_values_that_never_meet(state):
    ana, bo = add_key(state, "k", "ana"), add_key(state, "k", "bo")
    await log(state, *(entry(key, model) for _ in range(2000) for key, model in ((ana, "a"), (bo, "b"))))
    for holder, query in (
        (None, {}),
        ("ana~1", {"model": "b"}),
        (None, {"key": "k"}),
        (None, {"failed": True}),
    ):
        steps = []
        with state.store.request_log.reading() as db:
            db.connection.driver_connection.set_progress_handler(lambda steps=steps: steps.append(1), 10)
            search.newest(db, RequestQuery(limit=5, **query), holder)
        assert 0 < len(steps) * 10 < 2000, query


@pytest.mark.real
async def test_the_log_follows_a_move_to_postgresql(state, postgres):
    key = add_key(state, "k", "ana")
    fields = {"continued": True, "first_token": 0.1, "cached_tokens": 3, "failure": "x", "replica": "r"}
    await log(state, *(entry(key, **fields) for _ in range(1001)), gaps=[Gap("backlog", 1, 2, 3)])
    query, file = RequestQuery(account="ana", limit=1000), state.config.state_dir / "store" / REQUEST_LOG_FILE
    before = await request_views.listing(state, query)
    with closing(Store(postgres.database(), migrate=False)) as new:
        move.move(state.store, new)
        moved = SimpleNamespace(store=new)
        await keeper(moved).take_over(file)
        assert await request_views.listing(moved, query) == before
        assert await new.request_log.read(trimming.count) == 1001
        assert len(await new.request_log.read(search.gaps_within, 0, 9)) == 1
    assert not file.exists()
