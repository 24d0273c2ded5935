"""A gateway's part in budgets, with the test in the place of the server, on a calendar that it can move."""

import asyncio
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmgw.gateway.body import parse_body
from llmgw.gateway.budgets import Budgets, Hold
from llmgw.gateway.estimate import held_tokens, most_tokens
from llmgw.gateway.ledger_file import LedgerFile
from llmgw.gateway.ledger_sync import LedgerSync
from llmgw.gateway.shared import Counters, Shared
from llmgw.gateway.table import Key
from llmgw.proto.budgets import ClusterCount, KeyBudget
from llmgw.relay.errors import ApiError
from tests.gateway.seats import Seats, body, chat, key

DAY, MONTH = "2040-02-28", "2040-02"
SHORT = parse_body(body("Hi", max_tokens=1))


@pytest.fixture(autouse=True)
def calendar(monkeypatch):
    calendar = SimpleNamespace(
        now=datetime(2040, 2, 28, 23, tzinfo=UTC).timestamp(), monotonic=time.monotonic
    )
    calendar.time = lambda: calendar.now
    for module in ("budgets", "ledger"):
        monkeypatch.setattr(f"llmgw.gateway.{module}.time", calendar)
    return calendar


def budget(tokens, period="day", payer="lab"):
    return KeyBudget(payer=payer, title=f"group {payer!r}", tokens=tokens, period=period)


def with_budgets(*budgets):
    return Key(key(budgets=budgets))


def gateway(gateways=1, connected=True):
    budgets = Budgets(SimpleNamespace(keys={}), Shared(), 60)
    budgets.ledger.gateways, budgets.ledger.connected = gateways, connected
    return budgets


def begin(budgets, key, request=SHORT):
    hold = budgets.check(key)
    hold.take(request, True)
    return hold


def refusal(budgets, key):
    with pytest.raises(ApiError) as caught:
        budgets.check(key)
    return caught.value


def drain(budgets, key, each=10):
    """The tokens that the key gets until it is refused."""
    for tokens in range(0, 100_000, each):
        try:
            begin(budgets, key).close(each)
        except ApiError:
            return tokens
    raise AssertionError("nothing stops it")


def test_all_of_a_keys_budgets_hold_and_the_refusal_names_the_one_that_renews_last():
    budgets, key = (
        gateway(),
        with_budgets(budget(30), budget(1000, "month", "all"), budget(30, "month", "ana")),
    )
    hold = begin(budgets, key)
    hold.close(10)
    assert begin(budgets, key).headers.split()[1::2] == [b"30", b"20", b"3601s"]
    budgets.ledger.hear(ClusterCount(DAY, "lab", own=0, others=20, others_held=0))
    assert str(refusal(budgets, key)).endswith(
        "'lab' (30 tokens a day) is spent; it renews at 2040-02-29 00:00 UTC"
    )
    budgets.ledger.hear(ClusterCount(MONTH, "ana", own=0, others=20, others_held=0))
    error = refusal(budgets, key)
    assert str(error).endswith("'ana' (30 tokens a month) is spent; it renews at 2040-03-01 00:00 UTC")
    assert dict(error.headers) == {b"x-should-retry": b"false", b"retry-after": b"90000"}


def test_a_paused_key_is_promised_no_renewal():
    budgets = gateway()
    budgets.ledger.hear(ClusterCount(MONTH, "ana", own=0, others=30, others_held=0))
    error = refusal(budgets, with_budgets(budget(0), budget(30, "month", "ana")))
    assert str(error).endswith("'lab' is 0 tokens, so this key is paused until that is raised")


def test_a_budget_that_is_set_lowered_or_raised_counts_the_use_so_far():
    budgets = gateway()
    budgets.ledger.hear(ClusterCount(DAY, "lab", own=30, others=40, others_held=0))
    assert [drain(budgets, with_budgets(budget(tokens))) for tokens in (100, 50, 150)] == [30, 0, 50]


def test_with_no_server_each_period_gives_a_gateway_its_share(calendar):
    budgets, key = gateway(2, connected=False), with_budgets(budget(100), budget(280, "month"))
    assert drain(budgets, key) == 50
    assert "reaches no server" in str(refusal(budgets, key))
    calendar.now += 3600
    late = begin(budgets, key)
    calendar.now += 86400
    late.close(20)
    assert drain(budgets, key) == 30
    calendar.now += 86400
    assert drain(budgets, key) == 50
    calendar.now += 86400
    assert drain(budgets, key) == 40


@settings(max_examples=60)
@given(st.integers(0, 400), st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40)), max_size=60))
def test_whenever_the_server_goes_the_gateways_spend_all_and_at_most_a_request_more_each(tokens, steps):
    """A step of no tokens is a moment at which the server has heard, and told, everything."""
    three, key, spent = [gateway(3) for _ in range(3)], with_budgets(budget(tokens)), [0, 0, 0]
    for at, used in steps:
        if not used:
            for number, each in enumerate(three):
                each.ledger.hear(ClusterCount(DAY, "lab", spent[number], sum(spent) - spent[number], 0))
            continue
        try:
            found = three[at].check(key)
        except ApiError:
            assert sum(spent) >= tokens
            continue
        if isinstance(found, Hold):
            found.close(used)
            spent[at] += used
    for each in three:
        each.ledger.connected = False
    assert tokens <= sum(spent) + sum(drain(each, key, 7) for each in three) <= tokens + 3 * 40


def test_open_requests_here_and_at_other_gateways_leave_no_room_until_they_end():
    budgets, key = gateway(2), with_budgets(budget(20_000))
    long = parse_body(body("Hi", max_tokens=6000))
    first, second = begin(budgets, key, long), begin(budgets, key, long)
    assert not isinstance(budgets.check(key), Hold)
    first.close(100)
    second.close(100)
    assert isinstance(budgets.check(key), Hold)
    budgets.ledger.hear(ClusterCount(DAY, "lab", own=200, others=0, others_held=19_800))
    assert not isinstance(budgets.check(key), Hold)


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({}, 4096),
        ({"max_tokens": 5}, 5),
        ({"max_tokens": 9000, "n": 3}, 27_000),
        ({"max_tokens": 10**8}, 32_768),
    ],
)
def test_a_request_holds_its_prompt_and_the_answers_that_it_may_get(fields, answers):
    request = parse_body(body("Hi", **fields))
    assert most_tokens(request, True) - most_tokens(request, False) == answers
    assert most_tokens(request, False) == held_tokens(request)[0]
    assert most_tokens(request, True) <= most_tokens(request, True, to_spare=10**9) < 40_000


async def test_a_wait_ends_with_room_with_a_higher_budget_or_in_time():
    seats = Seats(chat("e1"), key(budgets=[budget(10)]), workers=2)
    one, other = (worker.budgets for worker in seats.workers)
    one.ledger.gateways = other.ledger.gateways = 1
    poor = Key(seats.keys[0])

    async def waiting():
        task = asyncio.create_task(one.wait(poor, one.check(poor), time.monotonic()))
        for _ in range(5):
            await asyncio.sleep(0)
        assert not task.done()
        return task

    begin(other, poor).close(4)
    begin(other, poor)
    with pytest.raises(ApiError, match="open requests hold what is left") as caught:
        await one.wait(poor, one.check(poor), time.monotonic() - 119.98)
    assert caught.value.code == "rate_limit_exceeded"

    task = await waiting()
    seats.shared.forget(1)
    await task
    assert b"remaining-tokens: 6\r" in begin(one, poor).headers, "a dead worker frees only what it held"

    task = await waiting()
    seats.publish(chat("e1"), keys=[key(budgets=[budget(1000)])])
    await task


def test_a_server_that_is_restored_from_a_backup_is_told_what_it_lacks():
    budgets, key = gateway(), with_budgets(budget(100))
    ledger = budgets.ledger
    begin(budgets, key).close(60)
    for period, payer, own in ((DAY, "lab", 60), (DAY, "newer", 5), (DAY, "idle", 9), ("2040-01", "lab", 7)):
        ledger.hear(ClusterCount(period, payer, own, 0, 0))
    ledger.untold.clear()
    ledger.settle(
        {ledger.hear(ClusterCount(DAY, payer, own, 0, 0)) for payer, own in (("lab", 20), ("idle", 9))}
    )
    assert {(each.payer, ledger.counts(each)[0]) for each in ledger.untold} == {("lab", 60), ("newer", 5)}
    assert drain(budgets, key) == 40


def test_late_news_of_yesterday_is_not_charged_to_the_payer_that_has_its_memory_now(calendar):
    shared = Shared()
    shared.spending = Counters(1, workers=1, extra=1)
    budgets = Budgets(SimpleNamespace(keys={}), shared, 60)
    budgets.ledger.gateways = 1
    calendar.monotonic = lambda: time.monotonic() - 7200
    begin(budgets, with_budgets(budget(100))).close(90)
    calendar.now += 7200
    key = with_budgets(budget(100, payer="other"))
    begin(budgets, key).close(10)
    budgets.ledger.hear(ClusterCount(DAY, "lab", own=90, others=5, others_held=0))
    assert drain(budgets, key) == 90


def started(folder):
    budgets, file = gateway(connected=False), LedgerFile(folder, "service")
    sync = LedgerSync(budgets.ledger, file, [], None, first=True)
    sync.load()
    return budgets, sync, file.source


async def test_a_gateway_that_is_killed_has_saved_what_it_spent_and_what_the_others_have(tmp_path):
    (budgets, sync, source), key = started(tmp_path), with_budgets(budget(300))
    budgets.ledger.gateways = 2
    budgets.ledger.hear(ClusterCount(DAY, "lab", own=40, others=60, others_held=0))
    saving = asyncio.create_task(sync.keep_saved())
    begin(budgets, key).close(70)
    assert budgets.ledger.save_soon.is_set(), "so much of its share is not left for the next second"
    while budgets.ledger.unsaved:
        await asyncio.sleep(0.005)
    await sync._saving
    saving.cancel()

    successor, next_sync, same_source = started(tmp_path)
    assert (drain(successor, key), same_source) == (30, source)
    await next_sync.finish()
    # The gateway that was replaced ends last, with an older count.
    budgets.ledger.unsaved.update(budgets.balances_at(key, budgets.ledger.today))
    await sync.finish()
    last, last_sync, _ = started(tmp_path)
    assert drain(last, key) == 0
    await last_sync.finish()


async def test_counts_that_are_lost_are_not_taken_for_zero(tmp_path):
    (tmp_path / "service.spending").write_bytes(b"not a database" * 100)
    budgets, sync, _ = started(tmp_path)
    error = refusal(budgets, with_budgets(budget(100)))
    assert (error.status, error.code) == (503, "gateway_starting")
    budgets.ledger.gateways = 1
    await sync.finish()
    budgets, sync, _ = started(tmp_path)
    assert drain(budgets, with_budgets(budget(100))) == 100
    await sync.finish()


def test_a_worker_that_meets_the_damage_later_keeps_the_file_that_another_has_begun(tmp_path):
    first, second = LedgerFile(tmp_path, "service"), LedgerFile(tmp_path, "service")
    file, page = tmp_path / "service.spending", 4096
    file.write_bytes(file.read_bytes()[:-page] + b"\xff" * page)
    second._db.open()
    assert first.read() == (0, [])
    assert first.save([], 2)
    assert second.read() == (0, [])
    assert second.read() == (2, [])
    first.close()
    second.close()
