"""The sums behind reports give what the requests themselves would, on both databases."""

import random
import time
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import func, select, text

from llmgw.proto.chargeback import UNOBSERVED, Payer
from llmgw.store import schema, usage, usage_spans
from llmgw.store.database import Store
from llmgw.store.tables.traffic import usage as rows
from tests.support.charges import add_gpu_node, add_member, gpu_seconds, meter, place, use

DAY = 86400
NOW = int(time.time())
ANA = Payer("ana", "app", "m", "bio")


def add(db, times, payer=ANA):
    usage_spans.enter(db, [(at, payer, {"requests": 1}) for at in times])


def tidy(db, now=NOW):
    while usage.tidy(db, now):
        pass


def requests(db, since=None, until=None):
    return sum(row.requests for row in usage.totals(db, since, until))


def test_any_period_has_its_own_requests_as_finely_as_its_age_allows(db):
    dice = random.Random(1)
    times = [NOW - dice.randrange(age) for age in (600, DAY, 90 * DAY, 900 * DAY) for _ in range(200)]
    add(db, times[::2])
    tidy(db)
    add(db, times[1::2])
    tidy(db)

    def edge():
        age, span = dice.choice(((600, 1), (DAY, 60), (90 * DAY, 900), (900 * DAY, 3600)))
        at = NOW - dice.randrange(age)
        return at - at % span

    for _ in range(60):
        since, until = sorted((edge(), edge()))
        assert requests(db, since, until) == sum(since <= at < until for at in times)
        odd = dice.randint(since, until)
        assert requests(db, None, odd) + requests(db, odd) == len(times)
    assert sum(point.requests for point in usage.series(db, NOW - 900 * DAY, NOW + 1, 24)) == len(times)


@pytest.mark.parametrize("zone", ["Asia/Kathmandu", "Pacific/Chatham", "Pacific/Marquesas"])
def test_a_month_stays_exact_for_ever_in_a_zone_that_is_off_the_hour(db, zone):
    first, after = (int(datetime(2024, month, 1, tzinfo=ZoneInfo(zone)).timestamp()) for month in (2, 3))
    add(db, [first - 1, first, first + 1, first + 9 * DAY, after - 1, after, after + 1, after + 2])
    tidy(db)
    assert (requests(db, None, first), requests(db, first, after), requests(db, after)) == (1, 4, 3)
    assert db.scalar(select(func.count()).where(rows.c.span.in_((60, 900)))) == 4


def test_sums_from_a_clock_that_was_ahead_get_their_true_dates(db):
    jump = 30 * DAY
    add(db, [NOW - 5000, NOW + jump - 4000, NOW + jump - 10])
    add(db, [NOW + 9 * DAY], Payer.nobody(UNOBSERVED))
    tidy(db, NOW + jump)
    usage.redate(db, NOW + 60, -jump)
    assert [requests(db, *period) for period in ((), (NOW - 4200, NOW + 1), (NOW + 1,))] == [3, 2, 0]


def test_gpu_time_is_shared_out_and_its_working_rows_are_forgotten(db):
    start = NOW // 60 * 60 - 600
    add_gpu_node(db, "a", [100, 100])
    place(db, "m", {"a": [0]})
    use(db, add_member(db, "ana", "bio"), start + 5, 10)
    meter(db, start, start + 90)
    usage.rename_account(db, "ana", "ana~1")
    tidy(db, NOW + 5 * DAY)
    assert gpu_seconds(db, by="account") == {"ana~1": 60, "(idle)": 90, "(unused model)": 30}
    assert db.scalar(text("SELECT count(*) FROM gpu_shares")) == 0


def test_usage_of_the_first_release_shows_in_every_period(store_url, tmp_path, request):
    old = request.getfixturevalue("postgres").database() if store_url else tmp_path / "old.db"
    hour = NOW // 3600 * 3600
    stored = [(1, hour - 7), (60, hour - 7260), (900, hour - 5 * DAY - 900)]
    stored += [(3600, hour - days * DAY) for days in (120, 121, 700)]
    with closing(Store(old, migrate=False)) as store:
        with store.writing() as db:
            schema.migrator("0002")(db)
            insert = text("INSERT INTO usage VALUES (:span, :at, 'ana', 'app', 'm', :requests, 7, 3)")
            db.execute(insert, [{"span": s, "at": at, "requests": 2**n} for n, (s, at) in enumerate(stored)])
        store.migrate()
        with store.writing() as db:
            for _ in range(2):
                assert [requests(db, at, at + span) for span, at in stored[1:]] == [2, 4, 8, 16, 32]
                assert usage.sums(db, ["group"]) == [("", 63, 42, 18, 0, 0, 0, 0)]
                assert requests(db, hour - 400 * DAY, hour - DAY) == 28
                tidy(db, NOW + 1000)
