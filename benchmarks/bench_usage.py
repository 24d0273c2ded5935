"""Reports from a real server that holds a year of usage by 5,000 accounts, on SQLite and on PostgreSQL."""

import random
import tempfile
import time
from contextlib import closing
from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
from sqlalchemy import delete, func, literal, select, text

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from llmgw.config import yamlfile
from llmgw.proto.chargeback import IDLE, SLURM, UNUSED, Holding, Payer
from llmgw.store import gpu_time, usage, usage_spans
from llmgw.store.database import Store
from llmgw.store.tables.traffic import usage as table
from llmgw.store.usage_spans import COUNTS, DAY, HOUR, KEPT, MINUTE, QUARTER, SUMS, Piece
from tests.support.places import cache_folder
from tests.support.postgres import Postgres

ACCOUNTS, GROUPS, DAYS = 5000, 120, 366
ON_A_WORKING_DAY, AT_THE_WEEKEND = 1500, 200
MODELS = [f"model-{n}" for n in range(8)]
RUNS = 3
ZONE = ZoneInfo("Asia/Kolkata")
AN_HOUR = (30, 60_000, 15_000, 30_000, 150_000, 90_000, 0)
"""One key's counts for one model. Each divides by 15, for three quarters of five minutes each."""


def people(dice):
    """For each account, what it uses: one or two keys, for two or three models."""
    return [
        [
            Payer(f"person{n:04}", dice.choice(("laptop", "notebook")), model, f"department-{n % GROUPS}")
            for model in dice.sample(MODELS, dice.randint(2, 3))
        ]
        for n in range(ACCOUNTS)
    ]


def hours_of(day, everyone, dice):
    weekend = time.gmtime(day).tm_wday >= 5
    rows = []
    for payers in dice.sample(everyone, AT_THE_WEEKEND if weekend else ON_A_WORKING_DAY):
        first = dice.randint(7, 17)
        for hour in range(first, first + dice.randint(2, 6)):
            rows += [(HOUR, day + hour * HOUR, *payer, *AN_HOUR) for payer in payers]
    others = [Payer.nobody(IDLE), *(Payer.nobody(UNUSED, model) for model in MODELS)]
    others += [payers[0]._replace(key=SLURM, model="") for payers in dice.sample(everyone, 40)]
    rows += [
        (HOUR, day + hour * HOUR, *payer, 0, 0, 0, 0, *AN_HOUR[4:]) for hour in range(24) for payer in others
    ]
    return sorted(rows)


def insert_hours(db, rows):
    if db.dialect.name == "sqlite":
        db.exec_driver_sql(f"INSERT INTO usage VALUES ({', '.join('?' * len(table.c))})", rows)
    else:
        with db.connection.cursor().copy("COPY usage FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)


def divide(db, whole, span, parts):
    names = table.c[Payer._fields]
    for part in range(parts):
        counts = (table.c[name] // parts for name in COUNTS)
        rows = select(literal(span), table.c.at + part * span, *names, *counts).where(whole.rows)
        db.execute(table.insert().from_select(table.c.keys(), rows))


def fill(store, everyone, dice, today):
    """Writes the rows that a year of roll-ups would have left, which is far quicker. Gives the requests in them."""
    requests = 0
    for day in range(today - DAYS * DAY, today, DAY):
        rows = hours_of(day, everyone, dice)
        requests += sum(row[6] for row in rows)
        with store.writing() as db:
            insert_hours(db, rows)
            usage_spans.add_to(db, DAY, Piece(HOUR, day, day + DAY).rows)
            for span in SUMS[SUMS.index(DAY) + 1 :]:
                usage_spans.add_to(db, span, Piece(DAY, day, day + DAY).rows)
            turn_of_month = 1 in (time.gmtime(day).tm_mday, time.gmtime(day + DAY).tm_mday)
            if day >= today - KEPT[QUARTER] or turn_of_month:
                divide(db, Piece(HOUR, day, day + DAY), QUARTER, 3)
            if day >= today - KEPT[MINUTE]:
                divide(db, Piece(QUARTER, day, day + DAY), MINUTE, 5)
    return requests


def timed(store, change, *arguments):
    began = time.perf_counter()
    with store.writing() as db:
        more = change(db, *arguments)
    return more, 1000 * (time.perf_counter() - began)


def measure_writes(name, store, everyone, dice):
    """Twenty minutes at the peak, in which 500 keys are busy in each. It leaves the newest rows for the reports."""
    held = {Payer.nobody(UNUSED, model): Holding(16, 8000) for model in MODELS}
    start, meters, roll_ups = int(time.time()) - 1200, [], []

    def meter(db, now):
        return gpu_time.record(db, held, now) | gpu_time.share_out(db)

    for now in range(start, start + 1200, 10):
        if (now - start) % 60 == 0:
            busy = [dice.choice(payers) for payers in dice.sample(everyone, 500)]
        ended = [(now - dice.randrange(10), payer) for payer in dice.sample(busy, 150)]
        with store.writing() as db:
            usage_spans.enter(db, [(at, payer, {"prompt_tokens": 2000}) for at, payer in ended])
            gpu_time.note_work(db, [gpu_time.Work(payer, 2000, at, 15) for at, payer in ended], now)
        meters.append(timed(store, meter, now)[1])
    while True:
        more, took = timed(store, usage.tidy, time.time())
        roll_ups.append(took)
        if not more:
            break
    report(f"{name}, the write that shares out GPU time, every 10 s", meters, "ms")
    report(f"{name}, the longest write of the tidying", [max(roll_ups)], "ms")
    renaming = timed(store, usage.rename_account, "person0002", "person0002~1")[1]
    report(f"{name}, the write that passes a login on", [renaming], "ms")


def periods(today):
    last = datetime.now(ZONE).date().replace(day=1)
    month = [datetime(day.year, day.month, 1, tzinfo=ZONE) for day in (last - timedelta(days=1), last)]
    tuesday = next(day for day in range(today - 3 * DAY, 0, -DAY) if time.gmtime(day).tm_wday == 1)
    # It starts just after one of the widest sums that it could use, and ends at yesterday's peak.
    awkward = (today - 300 * DAY) // SUMS[-2] * SUMS[-2] + 7 * HOUR + 61
    return {
        "a day": (tuesday - 19800, tuesday + DAY - 19800),
        "a month": (month[0].timestamp(), month[1].timestamp()),
        "a year": (today - 365 * DAY, today),
        "odd ends": (awkward, today - DAY + 14 * HOUR + 61),
    }


def measure(what, http, path, **query):
    waits = []
    for _ in range(RUNS):
        began = time.perf_counter()
        answer = http.get(path, params=query).raise_for_status()
        waits.append(1000 * (time.perf_counter() - began))
    report(what, waits, "ms", 1000)
    return answer


def measure_reports(name, cluster, today, requests):
    token = (cluster.folder / "admin.token").read_text().strip()
    options = {"base_url": cluster.admin_url, "trust_env": False, "timeout": 60}
    with httpx.Client(headers={"Authorization": f"Bearer {token}"}, **options) as api:
        for period, (since, until) in periods(today).items():
            for by in ("group", "account", "key"):
                measure(
                    f"{name}, {period} by {by}", api, "/api/v1/usage/report", by=by, since=since, until=until
                )
        rows = measure(f"{name}, all time with no --by", api, "/api/v1/usage").json()
        assert sum(row["requests"] for row in rows) == requests
        measure(f"{name}, one account's year", api, "/api/v1/usage/report", account="person0001")
    with httpx.Client(**options) as browser:
        browser.get(cluster.run("ctl", "dashboard").stdout.strip())
        year = {"first": date.today() - timedelta(days=365), "last": date.today()}
        for period, query in (("24h", {}), ("30d", {"period": "30d"}), ("a year", year)):
            for by in ("group", "key"):
                measure(f"{name}, the Usage page, {period} by {by}", browser, "/admin/usage", by=by, **query)


def run(name, url=None):
    dice, today = random.Random(1), int(time.time()) // DAY * DAY
    everyone = people(dice)
    with tempfile.TemporaryDirectory() as folder, quiet_cluster(Path(folder), cache_folder()) as cluster:
        if url:
            cluster.config.write_text(yamlfile.dump(cluster.settings | {"store": url}))
        cluster.start_server()
        cluster.kill("server", 15)
        file = cluster.folder / "store" / "llmgw.db"
        with closing(Store(url or file)) as store:
            requests = fill(store, everyone, dice, today)
            with store.writing() as db:
                db.execute(delete(gpu_time.gpu_time_recorded))
                if url:
                    db.execute(text("ANALYZE usage"))  # As autovacuum would have, long ago.
            measure_writes(name, store, everyone, dice)
            with store.reading() as db:
                rows = db.scalar(select(func.count()).select_from(table))
                size = (
                    db.scalar(text("SELECT pg_total_relation_size('usage')")) if url else file.stat().st_size
                )
        report(f"{name}, {rows:,} rows for {requests:,} requests", [size / 2**20], "MiB")
        cluster.start_server()
        measure_reports(name, cluster, today, requests)


def main():
    run("SQLite")
    with Postgres() as postgres:
        run("PostgreSQL", postgres.database())
