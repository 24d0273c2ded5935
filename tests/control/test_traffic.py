"""What the server makes of gateways' reports."""

import csv
import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from llmgw.control.access import keys
from llmgw.control.usage.traffic import take, tidy
from llmgw.control.usage.usage_csv import as_csv
from llmgw.proto.keys import KeyRequest
from llmgw.proto.traffic import MOST, Batch, Demand, KeyUse, ModelTraffic, Spread, TrafficReport, UsageView
from llmgw.security.tokens import digest
from llmgw.server.state import open_state
from llmgw.store import demand, traffic, usage, usage_spans
from llmgw.store.tables.traffic import model_traffic
from llmgw.store.tables.traffic import usage as usage_rows
from tests.support.stored import add_model

DAY = 86400


def new_key(db, name="app"):
    return digest(keys.create(db, "admin", KeyRequest(name=name), admin=True).key)


def batch(key, number, at=None, sender="w1", model="m", tokens=7):
    counts = {"prompt_tokens": tokens, "completion_tokens": 3}
    took = Spread(counts=[0, 0, 0, 1] + [0] * 11, total=0.07)
    return Batch(
        sender=sender,
        number=number,
        at=at or time.time(),
        usage=[KeyUse(key=key, model=model, requests=1, **counts)],
        models={model: ModelTraffic(requests={"ok": 1}, first_token=took, **counts)},
    )


def send(db, *batches):
    take(db, "g", TrafficReport(sender="w1", batches=batches), time.time())


def requests(db, *period):
    return sum(row.requests for row in usage.totals(db, *period))


def test_a_batch_that_is_sent_again_counts_once(db):
    add_model(db)
    key = new_key(db)
    send(db, batch(key, 1), batch(key, 2), batch(key, 2))
    send(db, batch(key, 2), batch(key, 3), batch(key, 1, sender="from the spool"))
    send(db, batch(key, 1))
    send(db, batch(key, 3))
    assert [dict(row) for row in usage.totals(db)] == [
        {
            "key": "app",
            "account": None,
            "model": "m",
            "requests": 4,
            "prompt_tokens": 28,
            "completion_tokens": 12,
            "cached_tokens": 0,
        }
    ]
    total = traffic.totals(db)["m"]
    assert (total.requests, total.prompt_tokens, total.first_token.counts[3]) == ({"ok": 4}, 28, 4)
    assert total.first_token.quantile(0.5) == pytest.approx(0.075)


def test_two_servers_that_get_the_same_batches_count_them_once(state):
    with state.store.writing() as db:
        key = new_key(db)

    def hand_in(store):
        for number in range(1, 11):
            with store.writing() as db:
                send(db, batch(key, number))

    other = open_state(state.config).store
    with ThreadPoolExecutor() as pool:
        list(pool.map(hand_in, (state.store, other)))
    with other.reading() as db:
        assert requests(db) == 10
    other.close()


def test_usage_outlives_its_key_and_is_kept_for_one_that_the_store_never_had(db):
    key = new_key(db)
    keys.revoke(db, "admin", "app", admin=True)
    send(db, batch(key, 1), batch("0" * 64, 2), batch(new_key(db), 3))
    assert [(row.key, row.requests) for row in usage.totals(db)] == [("(unknown)", 1), ("app", 2)]


def test_periods_that_meet_count_each_request_once_and_a_clock_that_is_ahead_hides_none(db):
    key, now = new_key(db), time.time()
    send(db, batch(key, 1, now - 100), batch(key, 2, now - 50), batch(key, 3, now + DAY))
    assert (requests(db, None, now - 50), requests(db, now - 50, time.time() + 1)) == (1, 2)


def test_old_rows_are_merged_in_bounded_parts_and_no_sum_changes(db, monkeypatch):
    monkeypatch.setattr(usage_spans, "ROWS_AT_ONCE", 7)
    add_model(db)
    key, now = new_key(db), time.time()
    starts = [(now - age) // 3600 * 3600 for age in (200 * DAY, 10 * DAY, DAY)]
    times = [start + second for start in starts for second in range(0, 3600, 180)]
    send(db, *(batch(key, number, at) for number, at in enumerate([*times, now], 1)))
    before = usage.totals(db), traffic.totals(db)
    assert tidy(db, now)
    while tidy(db, now):
        assert usage.totals(db) == before[0]
    spans = dict(db.execute(select(usage_rows.c.span, func.count()).group_by(usage_rows.c.span)).all())
    assert [spans[span] for span in (3600, 60, 1)] == [3, 20, 1]
    assert [requests(db, start, start + 3600) for start in starts] == [20, 20, 20]
    tidy(db, now + 40 * DAY)
    assert (usage.totals(db), traffic.totals(db)) == before
    assert db.scalar(select(func.count()).select_from(model_traffic)) == 1


@pytest.mark.parametrize("period", [300, 3600, DAY, 30 * DAY])
def test_a_chart_has_even_steps_with_no_gaps_and_adds_up(db, period):
    key, now = new_key(db), time.time()
    send(db, batch(key, 1, now - period), batch(key, 2, now - 1), batch(key, 3, now - 1, model="other"))
    tidy(db, now)
    used, of_m = usage.series(db, now - period, model="m"), traffic.series(db, "m", now - period)
    for points in (used, of_m):
        assert 24 <= len(points) <= 122
        assert [point.at for point in points] == [
            points[0].at + n * points[0].step for n in range(len(points))
        ]
        assert (points[0].prompt_tokens, sum(point.prompt_tokens for point in points)) == (7, 14)
    assert sum(point.prompt_tokens for point in traffic.series(db, None, now - period)) == 21


def test_an_absurd_count_from_an_endpoint_does_not_stop_the_counting(db):
    add_model(db)
    key, now = new_key(db), time.time()
    for number in (1, 2, 3):
        send(db, batch(key, number, now, tokens=MOST))
    assert (requests(db), traffic.totals(db)["m"].requests) == (3, {"ok": 3})


def test_totals_name_only_models_that_exist(db):
    add_model(db)
    send(db, *(batch("k", n, model=name) for n, name in enumerate(("m", "gone", ""), 1)))
    assert traffic.totals(db).keys() == {"m", ""}


def test_demand_is_the_sum_of_workers_and_unknown_while_any_gateway_is_silent(db):
    assert not demand.present(db, 0).known
    demand.put(db, "g1", "w1", {"m": Demand(in_flight=2)}, 0)
    demand.put(db, "g2", "w2", {"m": Demand(in_flight=1, queued=4)}, 0)
    both = demand.present(db, 1)
    assert (both.known, both.models) == (True, {"m": Demand(in_flight=3, queued=4)})
    demand.put(db, "g1", "w1 restarted", {}, 20)
    assert not demand.present(db, 20).known
    demand.put(db, "g2", "w2", {}, 21)
    back = demand.present(db, 21)
    assert (back.known, back.known_since, back.models) == (True, 21, {})
    assert not demand.present(db, 5000).known
    demand.put(db, "g1", "w1 restarted", {}, 5000)
    assert demand.present(db, 5000).known


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("\uff1d1", "'\uff1d1"),
        ("a;=1", "a;'=1"),
        ('a; "=1', "a;' \"=1"),
        ('a,=1 "b"', 'a,=1 "b"'),
        ("org/café-2", "org/café-2"),
    ],
)
def test_no_name_becomes_a_formula_in_a_spreadsheet(name, cell):
    used = UsageView(key=name, account=None, model=name, requests=1, prompt_tokens=7, completion_tokens=3)
    rows = list(csv.reader(io.StringIO(as_csv([dict(used)]))))
    assert rows[1:] == [[cell, "", cell, "1", "7", "3", "0"]]
