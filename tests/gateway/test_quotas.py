import random

import pytest

from llmgw.gateway.meter import AT_ONCE
from llmgw.gateway.shared import Counters
from llmgw.proto.traffic import NO_MODEL
from llmgw.relay.errors import ApiError
from tests.gateway.seats import Clock, Seats, body, chat, key


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return Clock(monkeypatch)


def retry_after(seats, limit="", **request):
    with pytest.raises(ApiError, match=limit or None) as refusal:
        seats.admit(**request)
    assert refusal.value.status == 429
    return int(dict(refusal.value.headers)[b"retry-after"])


async def test_requests_a_minute_are_counted_over_all_workers_and_for_one_key_only(clock):
    seats = Seats(chat("x"), key(rpm=3), key("b", rpm=3), workers=2)
    for worker in (0, 1, 0):
        seats.ask(worker=worker)
        clock.now += 10
    assert retry_after(seats, "key 'a' is at its limit of 3 requests a minute", worker=1) == 30
    seats.ask(key=seats.keys[1])
    clock.now += 29
    assert retry_after(seats) == 1
    clock.now += 1
    seats.ask()
    assert retry_after(seats) == 10


@pytest.mark.parametrize("seed", range(5))
async def test_no_minute_is_over_its_limits_and_retry_after_is_neither_early_nor_late(clock, seed):
    chance, seats, passed = random.Random(seed), Seats(chat("x"), key(rpm=7, tpm=900), workers=3), []
    refusals = 0
    for _ in range(300):
        clock.now += chance.choice([0, 0, 0, 0.3, 1, 7, 7, 130])
        try:
            ticket = seats.admit(worker=chance.randrange(3))
        except ApiError as error:
            refusals += 1
            clock.now += int(dict(error.headers)[b"retry-after"]) - 1
            assert retry_after(seats) == 1
            clock.now += 1
            ticket = seats.admit()
        minute = [tokens for second, tokens in passed if second > int(clock.now) - 60]
        assert len(minute) < 7
        assert sum(minute) < 900
        passed.append((int(clock.now), chance.randrange(300)))
        ticket.close("ok", passed[-1][1], 0)
    assert refusals > 10


async def test_open_requests_hold_an_estimate_of_their_tokens_until_the_true_count_replaces_it(clock):
    seats = Seats(chat("x"), key(tpm=1000), workers=2)
    first, second = seats.admit(body=body("x" * 2400)), seats.admit(body=body("x" * 2400), worker=1)
    assert retry_after(seats, "1000 tokens a minute") == 60
    clock.now += 5
    first.close("ok", 10, 10)
    second.close("aborted", 10, 969)
    seats.admit().close("ok", 1, 0)
    assert retry_after(seats) == 60


async def test_a_request_longer_than_a_minute_is_charged_when_it_ends(clock):
    seats = Seats(chat("x"), key(tpm=100))
    long = seats.admit(body=body("x" * 2000))
    clock.now += 120
    long.close("ok", 50, 50)
    assert retry_after(seats) == 60


async def test_a_batch_says_how_long_its_tokens_took(clock):
    seats = Seats(chat("x"), key())
    long = seats.admit()
    clock.now += 120
    long.close("ok", 200, 100)
    seats.admit().close("ok", 100, 0)
    (use,) = seats.workers[0].meter.batch().usage
    assert use.seconds == pytest.approx(90, abs=0.01)


async def test_concurrent_requests_are_counted_over_all_workers_and_a_refusal_costs_no_request():
    seats = Seats(chat("x"), key(concurrent=2, rpm=3), workers=2)
    first, _ = seats.admit(), seats.admit(worker=1)
    for worker in (0, 1):
        assert retry_after(seats, "2 concurrent requests", worker=worker) == 1
    first.close("failed", 0, 0)
    seats.admit(worker=1)
    assert retry_after(seats, "3 requests a minute") == 60


async def test_a_new_table_resets_no_limit():
    seats = Seats(chat("x"), key(rpm=1))
    seats.ask()
    seats.publish(chat("x", "y"))
    assert retry_after(seats) == 60


def test_a_row_goes_to_another_only_when_it_says_nothing(clock):
    counters = Counters(2, workers=1, extra=1)
    busy, recent = counters.find(1), counters.find(3)
    counters.words[busy] = 1
    counters.words[recent - 1], counters.words[recent + 1] = int(clock.now), 5
    with pytest.raises(ApiError, match="too many keys"):
        counters.find(5)
    clock.now += 60
    assert (counters.find(5), counters.words[recent + 1], counters.find(1)) == (recent, 0, busy)


def test_a_borrowed_row_goes_to_no_other_for_a_minute_though_it_counts_nothing(clock):
    counters = Counters(1, workers=1)
    counters.borrow(1, clock.now)
    clock.now += 58
    with pytest.raises(ApiError, match="too many keys"):
        counters.find(2)


async def test_each_request_is_metered_once_however_many_end_between_two_batches():
    seats, count = Seats(chat("x")), 2 * AT_ONCE + 1
    for _ in range(count):
        seats.ask()
    (use,) = seats.workers[0].meter.batch().usage
    assert (use.requests, use.prompt_tokens, seats.workers[0].meter.batch()) == (count, count, None)


async def test_a_key_may_name_a_model_or_any_of_its_aliases():
    table = Seats(chat("x", aliases=["gpt"])).workers[0].table
    allowed = [table.allows(key(models=names), table.models["gpt"]) for names in (None, ["gpt"], ["chat"])]
    refused = [table.allows(key(models=names), table.models["chat"]) for names in ([], ["other"])]
    assert (allowed, refused) == ([True] * 3, [False] * 2)


async def test_a_batch_holds_each_key_and_outcome_under_the_models_own_name(clock):
    seats = Seats(chat("x", aliases=["gpt"]), key(rpm=3), key("b"))
    meter = seats.workers[0].meter
    whole, _ = seats.hold(model="gpt")
    clock.now += 0.25
    whole.first_token()
    clock.now += 2
    whole.first_token()
    whole.entry.retries, whole.entry.continued = 2, True
    whole.close("ok", 5, 7)
    seats.hold()[0].close("aborted", 3, 1)
    seats.hold()[0].close("rejected", 0, 0)
    seats.hold(key=seats.keys[1])[0].close("ok", -4, 10**30)
    seats.workers[0].count_refusal("chat", "limited")
    seats.workers[0].count_refusal(NO_MODEL, "rejected")
    batch = meter.batch()
    usage = [
        (use.key, use.model, use.requests, use.prompt_tokens, use.completion_tokens) for use in batch.usage
    ]
    assert usage == [("digest-a", "chat", 2, 8, 8), ("digest-b", "chat", 1, 0, 2**31)]
    traffic = batch.models["chat"]
    assert traffic.requests == {"ok": 2, "aborted": 1, "rejected": 1, "limited": 1}
    assert (traffic.retries, traffic.continued, traffic.prompt_tokens) == (2, 1, 8)
    assert (traffic.first_token.total, traffic.first_token.counts[4], traffic.duration.total) == (
        0.25,
        1,
        2.25,
    )
    assert batch.models[NO_MODEL].requests == {"rejected": 1}
    assert meter.batch() is None
    seats.ask(key=seats.keys[1])
    assert (batch.number, meter.batch().number) == (1, 2)
