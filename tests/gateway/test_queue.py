import asyncio
import random

import pytest

from llmgw.proto.traffic import Demand
from tests.gateway.seats import Clock, Seats, chat, key, settle

FLOOD, QUIET, THIRD = key("flood"), key("quiet"), key("third")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return Clock(monkeypatch)


async def drain(holder, waiting):
    """Ends one request after another, and returns the order in which the waiting ones were served."""
    order = []
    while len(order) < len(waiting):
        holder.close("ok", 1, 1)
        await settle()
        [task] = [task for task in waiting if task.done() and task not in order]
        order.append(task)
        holder = task.ticket
    return order


def leave(task):
    task.cancel()
    task.ticket.close("aborted", 0, 0)


def refusal(task):
    error = task.exception()
    return error.status, str(error)


@pytest.mark.parametrize("workers", [1, 3])
async def test_keys_take_turns_however_many_requests_and_workers_one_of_them_has(workers):
    seats = Seats(chat("x", slots=1), FLOOD, QUIET, THIRD, workers=workers)
    holder, _ = seats.hold()
    flood = [await seats.queue(key=FLOOD, worker=number % workers) for number in range(8)]
    quiet = [await seats.queue(key=QUIET, worker=workers - 1) for _ in range(2)]
    third = await seats.queue(key=THIRD)
    order = await drain(holder, [*flood, *quiet, third])
    assert order == [flood[0], quiet[0], third, flood[1], quiet[1], *flood[2:]]


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_full_queue_refuses_the_key_with_the_most_in_it(workers):
    seats = Seats(chat("x", slots=1), FLOOD, QUIET, workers=workers, queue_size=3)
    seats.hold()
    flood = [await seats.queue(key=FLOOD) for _ in range(4)]
    assert [task.done() for task in flood] == [False, False, False, True]
    assert refusal(flood[3]) == (429, "model 'chat' is busy, and its queue of 3 is full; try again shortly")
    assert b"retry-after" in dict(flood[3].exception().headers)
    quiet = await seats.queue(key=QUIET, worker=workers - 1)
    assert (quiet.done(), flood[1].done(), refusal(flood[2])[0]) == (False, False, 429)


async def test_with_no_queue_a_request_is_refused_only_when_every_slot_is_taken():
    seats = Seats(chat("x", slots=1), queue_size=0)
    assert (await seats.admit().wait()).name == "x"
    assert refusal(await seats.queue())[0] == 429


async def test_a_full_model_holds_up_no_other():
    seats = Seats(chat("x", slots=1))
    seats.publish(chat("x", slots=1), chat("y", model="other"))
    seats.hold()
    await seats.queue()
    assert seats.ask(model="other") == "y"


async def test_a_client_that_leaves_frees_its_place_even_as_its_slot_arrives():
    seats = Seats(chat("x", slots=1))
    holder, _ = seats.hold()
    early, late, last = [await seats.queue() for _ in range(3)]
    leave(early)
    holder.close("ok", 1, 1)
    leave(late)
    await settle()
    assert last.result().name == "x"
    assert seats.workers[0].demand()["chat"] == Demand(in_flight=1, queued=0, peak=4)


async def test_a_retry_goes_ahead_of_its_key_and_blocks_nobody_from_the_backend_that_it_avoids():
    seats = Seats(chat("x", "y", slots=1))
    (failed, _), (holder, _) = seats.hold(), seats.hold()
    first, second = await seats.queue(), await seats.queue()
    failed.free_slot()
    retry = asyncio.create_task(failed.wait({seats.backend("x")}))
    await settle()
    first.ticket.close("ok", 1, 1)
    third = await seats.queue()
    holder.close("ok", 1, 1)
    await settle()
    assert (second.result().name, retry.result().name, third.done()) == ("x", "y", False)


async def test_the_first_request_asks_at_once_for_a_sleeping_model_and_gets_its_first_replica(clock):
    seats = Seats(chat(wakes=True))
    waiting = await seats.queue()
    assert seats.workers[0].urgent.is_set()
    assert seats.workers[0].demand() == {"chat": Demand(queued=1, peak=1)}
    clock.now += 299
    await seats.review()
    seats.publish(chat("x", wakes=True))
    assert (await waiting).name == "x"
    waiting.ticket.close("ok", 1, 1)
    assert [seats.workers[0].demand() for _ in range(2)] == [{"chat": Demand(peak=1)}, {}]


@pytest.mark.parametrize(
    ("route", "patience", "why"),
    [
        (chat("x", slots=1), 120, "its replicas stayed full for 120 s"),
        (chat(wakes=True, why_empty="loading"), 300, "it did not start within 300 s (loading)"),
        (chat(why_empty="no GPU fits"), 5, "no GPU fits"),
        (chat("down"), 5, "down: it refused"),
    ],
)
async def test_each_wait_has_its_own_limit_and_says_why_it_ended(clock, route, patience, why):
    seats = Seats(route)
    for backend in seats.workers[0].table.backends:
        seats.hold() if backend.slots else backend.failed("it refused")
    waiting = await seats.queue()
    clock.now += patience - 1
    await seats.review()
    assert not waiting.done()
    clock.now += 1
    await asyncio.wait([waiting], timeout=30)
    assert refusal(waiting) == (503, f"model 'chat' cannot answer now: {why}")


async def test_a_backend_that_answers_again_gets_those_that_wait():
    seats = Seats(chat("x"))
    seats.backend("x").failed("it refused")
    waiting = await seats.queue()
    seats.backend("x").answered()
    assert (await asyncio.wait_for(waiting, 30)).name == "x"


async def test_a_revoked_key_and_a_deleted_model_end_the_wait():
    seats = Seats(chat(wakes=True), FLOOD, QUIET)
    revoked, deleted = await seats.queue(key=FLOOD), await seats.queue(key=QUIET)
    seats.publish(chat(wakes=True), keys=[QUIET])
    await settle()
    assert (refusal(revoked)[0], deleted.done()) == (401, False)
    seats.publish()
    await settle()
    assert refusal(deleted)[0] == 404


async def test_a_worker_that_stops_looking_at_its_queue_holds_up_no_other(clock):
    seats = Seats(chat("x", slots=1), workers=2)
    holder, _ = seats.hold()
    await seats.queue(worker=1)
    asyncio.get_running_loop().remove_reader(seats.shared.wakeups[1][0])
    seats.workers[1]._timer.cancel()
    waiting = await seats.queue()
    holder.close("ok", 1, 1)
    await seats.review()
    assert not waiting.done()
    clock.now += 2
    await seats.review()
    assert waiting.result().name == "x"


@pytest.mark.parametrize("seed", range(4))
async def test_whatever_happens_no_slot_is_overfilled_left_idle_or_leaked(seed):
    chance, keys = random.Random(seed), [key(str(number), concurrent=50) for number in range(4)]
    seats = Seats(chat("x", "y", slots=2), *keys, workers=3, queue_size=6)
    open_requests = []

    async def request(ticket, end):
        try:
            ticket.take() or await ticket.wait()
            end.served = True
            await end.wait()
        finally:
            ticket.close("ok", 0, 0)

    for _ in range(300):
        for _ in range(chance.randrange(3)):
            end = asyncio.Event()
            end.served = False
            ticket = seats.admit(chance.choice(keys), worker=chance.randrange(3))
            open_requests.append((asyncio.create_task(request(ticket, end)), end))
        await asyncio.sleep(0)
        for task, end in chance.sample(open_requests, min(len(open_requests), chance.randrange(3))):
            end.set() if end.served else task.cancel()
        await settle()
        for task, _ in open_requests:
            assert not task.done() or task.cancelled() or not task.exception() or refusal(task)[0] == 429
        open_requests = [(task, end) for task, end in open_requests if not task.done()]
        assert sum(end.served for _, end in open_requests) == min(4, len(open_requests))
        assert len(open_requests) <= 4 + 6
    for task, _ in open_requests:
        task.cancel()
    await settle()
    assert sorted(seats.hold()[1] for _ in range(4)) == ["x", "x", "y", "y"]
