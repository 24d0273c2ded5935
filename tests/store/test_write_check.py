import asyncio
from contextlib import closing, contextmanager

import pytest

from llmgw.store import write_check
from llmgw.store.database import Store
from llmgw.store.write_check import WriteCheck


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name, value in (("FRESH_FOR", 0), ("TIMEOUT", 0.3), ("FAILURE_COUNTS_FOR", 0.1)):
        monkeypatch.setattr(write_check, name, value)


async def becomes(check, verdict):
    async with asyncio.timeout(25):
        while await check.passes() != verdict:
            await asyncio.sleep(0.05)


@contextmanager
def read_only(state):
    statement = "SET TRANSACTION READ ONLY" if state.store.shared else "PRAGMA query_only = 1"
    state.store.before_write = lambda db: db.exec_driver_sql(statement)
    yield
    state.store.before_write = lambda db: state.store.shared or db.exec_driver_sql("PRAGMA query_only = 0")
    state.store._database.engine.dispose()


@contextmanager
def locked(state):
    with (
        closing(Store(state.config.store or state.config.state_dir / "store" / "llmgw.db")) as other,
        other.writing(),
    ):
        yield


@pytest.mark.parametrize("fault", [read_only, locked])
async def test_it_fails_while_the_store_takes_no_write_and_passes_afterwards(state, fault):
    check = WriteCheck(state.store)
    await becomes(check, True)
    with fault(state):
        await becomes(check, False)
    await becomes(check, True)


async def test_many_probes_share_one_write(state, monkeypatch):
    monkeypatch.setattr(write_check, "FRESH_FOR", 3600)
    monkeypatch.setattr(write_check, "TIMEOUT", 3600)
    check, writes = WriteCheck(state.store), []
    state.store.before_write = writes.append
    assert all(await asyncio.gather(*(check.passes() for _ in range(20)))) and await check.passes()
    assert len(writes) == 1
