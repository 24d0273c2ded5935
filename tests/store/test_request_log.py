"""The request log on both databases: what it finds, what it keeps, and whom it shows to whom."""

import itertools
import random
import time

import msgspec
import pytest
from sqlalchemy import func, select

from llmgw.control.access import accounts
from llmgw.control.usage import request_log, request_views
from llmgw.proto import log_batch
from llmgw.proto.accounts import NewAccount
from llmgw.proto.log_batch import Gap, LogBatch
from llmgw.proto.request_log import RequestQuery
from llmgw.store.request_log import trimming
from llmgw.store.snapshot import snapshot
from llmgw.store.tables.request_log import results, sources
from tests.support.admin import Listener
from tests.support.logged import add_key, entry, id_of, keeper, log

DAY = 86400


async def ids(state, **query):
    return [each.id for each in await request_views.listing(state, RequestQuery(**query))]


async def test_each_combination_of_filters_finds_the_newest_that_match_and_a_resent_batch_counts_once(state):
    chance, start = random.Random(1), int(time.time()) - 100
    owners = {add_key(state, key, who): (who, key) for who in ("ana", "bo", None) for key in ("a", "b")}
    entries = [
        entry(
            chance.choice(list(owners)),
            chance.choice(["chat", "code"]),
            start + chance.randrange(50),
            status=chance.choice([200, 200, 429, 502]),
        )
        for _ in range(300)
    ]
    await log(state, *entries[:200])
    await log(state, *entries[100:], entries[-1])
    assert await state.store.request_log.read(trimming.count) == 300
    entries.sort(key=id_of, reverse=True)
    ends = [{}, {"status": 429}, {"failed": True}]
    periods = [
        {},
        {"since": start + 48},
        {"until": start + 30, "since": start + 20},
        {"before": id_of(entries[99])},
    ]
    for account, key, model, end, period in itertools.product(
        [None, "bo"], [None, "a"], [None, "code"], ends, periods
    ):
        wanted = [
            id_of(each)
            for each in entries
            if account in (None, owners[each.key][0])
            and key in (None, owners[each.key][1])
            and model in (None, each.model)
            and end.get("status", each.status) == each.status
            and (each.status >= 400 or "failed" not in end)
            and period.get("since", 0) <= round(log_batch.arrival_of(each.id)) < period.get("until", 2**40)
            and id_of(each) < period.get("before", "z")
        ]
        found = await ids(state, account=account, key=key, model=model, limit=7, **end, **period)
        assert found == wanted[:7], (account, key, model, end, period)


async def test_a_user_sees_only_their_own_also_by_id_and_nothing_of_their_logins_former_holder(state):
    listener = Listener(state).with_accounts()
    with state.store.writing() as db:
        accounts.add(db, "test", NewAccount(login="ana"))
    old, own = add_key(state, "k", "ana"), add_key(state, "k", "uma")
    fields = {"status": 502, "error": "backend_failed", "replica": "chat-2", "failure": "chat-1: it hung up"}
    mine = entry(own, retries=1, prompt_tokens=2**31, queue=0.25, first_token=0.5, total=1.5, **fields)
    earlier, stranger = entry(old), entry("0" * 64, "", status=401, stranger=True)
    await log(state, mine, earlier, stranger, gaps=[Gap("strangers", 1, 2, 5), Gap("backlog", 1, 2, 7)])

    async def seen(login, **query):
        return [each["id"] for each in (await listener.api(login).get("/requests", params=query)).json()]

    assert await seen("vera") == [id_of(stranger), id_of(earlier), id_of(mine)]
    assert (
        await seen("uma")
        == await seen("uma", key="k")
        == await seen("uma", id=mine.id.decode().upper())
        == [id_of(mine)]
    )
    assert await seen("uma", id=id_of(earlier)) == await seen("uma", id=id_of(stranger)) == []
    assert await seen("vera", id="req_" + "f" * 24) == []
    user = listener.api("uma")
    assert (await user.get("/requests?account=ana")).status_code == 403
    assert "x-request-id" in (await user.get("/requests?id=chatcmpl-1")).text
    assert [gap["requests"] for gap in (await user.get("/requests/coverage")).json()["gaps"]] == [7]
    [shown] = (await user.get("/requests")).json()
    assert (
        shown.items()
        >= {"account": "uma", "key": "k", "queue_ms": 250, "first_token_ms": 500, "total_ms": 1500}.items()
    )
    assert shown["detail"] == "the engine gave no whole answer; chat-1: it hung up; it was sent 2 times"

    with state.store.writing() as db:
        accounts.remove(db, "test", "ana")
        accounts.add(db, "test", NewAccount(login="ana"))
    late, new = entry(old), entry(add_key(state, "k", "ana"))
    await log(state, late, new)
    assert await ids(state, account="ana") == [id_of(new)]
    assert await ids(state, account="ana", id=id_of(earlier)) == []
    assert await ids(state, account="ana~1") == [id_of(late), id_of(earlier)]
    everyone = await request_views.listing(state, RequestQuery(limit=2))
    assert [each.account for each in everyone] == ["ana", "ana~1"]


async def test_the_log_keeps_its_bounds_and_strangers_push_out_only_each_other(state, monkeypatch):
    monkeypatch.setattr(trimming, "AT_ONCE", 7)
    key, now = add_key(state, "k", None), time.time()
    users = [entry(key, at=now - 500 + n) for n in range(30)]
    strangers = [entry("", "", now - 200 + n, status=401, stranger=True) for n in range(130)]
    await log(state, entry(key, "gone", now - 31 * DAY), entry(key, at=now + 9 * DAY), *users, *strangers)
    await keeper(state, max_rows=30).tidy()
    assert await ids(state, limit=1000) == [id_of(each) for each in users + strangers[30:]][::-1]
    await keeper(state, max_rows=10).tidy()
    assert await ids(state, status=200) == [id_of(each) for each in users[20:]][::-1]
    coverage = await request_views.coverage(state, RequestQuery(id=id_of(users[0])), with_strangers=True)
    assert coverage.notes[0].startswith("The log begins at")

    monkeypatch.setattr(request_log, "FORGET_EVERY", -1)
    await keeper(state, max_rows=10).tidy()
    with state.store.request_log.reading() as db:
        assert set(db.scalars(select(results.c.model))) == {"chat", ""}
    assert len(await ids(state, limit=1000)) == 110
    off = keeper(state, max_rows=0)
    await off.tidy()
    await off.take(LogBatch(users, []))
    with state.store.request_log.reading() as db:
        assert (trimming.count(db), db.scalar(select(func.count()).select_from(sources))) == (0, 0)


async def test_the_log_is_written_while_the_store_is_and_no_backup_holds_it(state, tmp_path):
    key = add_key(state, "k", None)
    with state.store.writing():
        await log(state, entry(key, replica="only-in-the-log"))
    assert len(await ids(state)) == 1
    snapshot(state.store, tmp_path / "copy.db")
    assert b"only-in-the-log" not in (tmp_path / "copy.db").read_bytes()


@pytest.mark.parametrize("wrong", [{"id": b"req_1"}, {"model": "a\0"}, {"api": b"\xff"}, {"total": -1}])
def test_a_batch_that_no_database_could_store_is_refused(wrong):
    log_batch.checked(log_batch.encode(LogBatch([good := entry("")], [])))
    with pytest.raises((ValueError, msgspec.DecodeError)):
        log_batch.checked(log_batch.encode(LogBatch([msgspec.structs.replace(good, **wrong)], [])))
