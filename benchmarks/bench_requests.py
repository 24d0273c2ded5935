"""A request log of ten million rows from 5,000 accounts: how fast a real server finds, takes and deletes rows.

`LLMGW_BENCH_ROWS` sets another size, and `LLMGW_BENCH_POSTGRES=1` uses PostgreSQL.
"""

import itertools
import os
import random
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
from sqlalchemy import insert

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api, log_batch
from llmgw.proto.log_batch import Entry, LogBatch
from llmgw.security.credentials import Credentials
from llmgw.security.tokens import digest
from llmgw.store.database import Store
from llmgw.store.request_log import rows, trimming
from llmgw.store.request_log.rows import Sender
from llmgw.store.tables.access import accounts
from llmgw.store.tables.traffic import api_keys
from tests.support.places import cache_folder
from tests.support.postgres import Postgres

ROWS = int(os.environ.get("LLMGW_BENCH_ROWS", "10000000"))
ACCOUNTS = 5000
PERIOD = 28 * 86400
FILLED_AT_ONCE = 200_000
ENDS = {
    (200, ""): 960,
    (499, "client_left"): 15,
    (429, "rate_limit_exceeded"): 15,
    (400, "invalid_request"): 8,
}
ENDS |= {(502, "backend_failed"): 2}
PEOPLE = [(f"user{n}", name) for n in range(ACCOUNTS) for name in ("default", f"laptop{n}")]
SENDERS = {digest(f"{login} {name}"): Sender(f"{login}~1", name) for login, name in PEOPLE}
SERVICE, *_, RARE = SENDERS


class Traffic:
    """Entries in the order of time. Keys are busy by Zipf's law, and each uses three of twenty models.

    A quarter of all is one service's, which alone uses `embed` and never fails. So there are common values that never
    occur together.
    """

    def __init__(self):
        self.random = random.Random(0)
        self.uses, weights = [], []
        for rank, key in enumerate(list(SENDERS)[1:-1], 1):
            for model in ("chat", *(f"model{n}" for n in self.random.sample(range(19), 2))):
                for end, share in ENDS.items():
                    self.uses.append((key, model, f"{model}-4f2a9c", *end))
                    weights.append(share / rank)
        self.uses.append((SERVICE, "embed", "embed-77d0be", 200, ""))
        self.weights = list(itertools.accumulate([*weights, sum(weights) / 3]))

    def entries(self, count, start, step):
        bits, start, step = self.random.getrandbits, int(start * 1e9), int(step * 1e9)
        found = []
        for n, use in enumerate(self.random.choices(self.uses, cum_weights=self.weights, k=count)):
            key, model, replica, status, error = use
            id, took = b"%024x" % ((start + n * step) << 32 | bits(32)), bits(12) / 400
            tokens = bits(13), bits(10), bits(12)
            found.append(
                Entry(
                    key,
                    model,
                    id,
                    b"/chat/completions",
                    status,
                    error,
                    replica,
                    "",
                    0,
                    False,
                    *tokens,
                    0,
                    took / 9,
                    took,
                )
            )
        return found


def add_accounts(db):
    person = {"name": "", "email": "", "role": "user", "ssh_keys": [], "created_at": 0}
    db.execute(insert(accounts), [person | {"login": f"user{n}", "uid": 20000 + n} for n in range(ACCOUNTS)])
    key = {"origin": "owner", "prefix": "", "created_at": 0}
    owned = [{"sha256": digest(f"{login} {name}"), "account": login, "name": name} for login, name in PEOPLE]
    db.execute(insert(api_keys), [key | each for each in owned])


def fill(store, traffic, start):
    """Gives the id of the oldest request, whose account, key, model and status are each the only one."""
    step, oldest = PERIOD / ROWS, None
    for done in range(0, ROWS, FILLED_AT_ONCE):
        entries = traffic.entries(min(FILLED_AT_ONCE, ROWS - done), start + done * step, step)
        if not done:
            oldest = entries[0].id
            entries[0] = Entry(RARE, "retired", oldest, status=415, error="unsupported_encoding")
        with store.request_log.writing() as db:
            if not store.shared:
                db.exec_driver_sql("PRAGMA cache_size = -1000000")
            rows.add(db, entries, SENDERS)
    return oldest.decode()


def size_of(store):
    with store.request_log.reading() as db:
        if not store.shared:
            return db.exec_driver_sql(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).scalar()
        tables = "FROM pg_class WHERE relkind = 'r' AND starts_with(relname, 'request_log')"
        return db.exec_driver_sql(f"SELECT sum(pg_total_relation_size(oid)) {tables}").scalar()


def timed(admin, **query):
    began = time.perf_counter()
    found = admin.get("/requests", **query)
    return 1000 * (time.perf_counter() - began), found


def look_up(admin, start, oldest):
    ids = [oldest] + [
        admin.get("/requests", until=start + PERIOD * n / 20, limit=1)[0]["id"] for n in range(1, 21)
    ]
    looks = [timed(admin, id=id) for id in ids]
    assert all(len(found) == 1 for _, found in looks)
    report("a look-up by id", [took for took, _ in looks], "ms", 1000)
    choices = {
        "account": [None, "user0", "user1", f"user{ACCOUNTS - 1}"],
        "key": [None, "default", f"laptop{ACCOUNTS - 1}"],
        "model": [None, "chat", "embed", "retired"],
        "end": [{}, {"status": 200}, {"status": 415}, {"failed": "true"}],
        "period": [
            {},
            {"since": start + PERIOD / 2, "until": start + PERIOD / 2 + 300},
            {"until": start + PERIOD / 9},
        ],
    }
    times = []
    for account, key, model, end, period in itertools.product(*choices.values()):
        query = {"account": account, "key": key, "model": model, **end, **period}
        took, found = timed(admin, **query)
        assert all(query[name] in (None, row[name]) for row in found for name in ("account", "key", "model"))
        times.append((took, {name: value for name, value in query.items() if value}))
    report("each combination of filters, common and rare", [took for took, _ in times], "ms")
    slowest = max(times, key=lambda each: each[0])
    report(f"the slowest of them, by {' and '.join(slowest[1])}", slowest[:1], "ms", 1000)
    report("its largest page", [timed(admin, **slowest[1], limit=1000)[0]], "ms", 1000)


def write(cluster, traffic):
    """Into the full log, as a gateway sends them."""
    batches = [traffic.entries(log_batch.MOST_ENTRIES, time.time() + n, 1e-4) for n in range(25)]
    server, count = psutil.Process(cluster.processes["server"].pid), sum(map(len, batches))
    with dial_blocking(cluster.agent_api, Credentials(cluster.folder / "gateway" / "pki")) as channel:
        send = channel.unary_unary(agent_api.REQUEST_LOG)
        send(log_batch.encode(LogBatch([], [])))
        began, cpu, own = time.perf_counter(), sum(server.cpu_times()[:2]), time.process_time()
        for entries in batches:
            send(log_batch.encode(LogBatch(entries, [])))
        report("the sender's CPU to encode and send a row", [1e6 * (time.process_time() - own) / count], "µs")
    report("written", [count / (time.perf_counter() - began)], "rows a second")
    report("the server's CPU for a row", [1e6 * (sum(server.cpu_times()[:2]) - cpu) / count], "µs")
    assert cluster.admin.get("/requests", id=batches[-1][-1].id.decode())


def trim(store):
    log, began = store.request_log, time.perf_counter()
    with log.reading() as db:
        due = trimming.due(db, trimming.Bounds(0, 2**33, 0, 0))
    with log.writing() as db:
        removed = trimming.remove(db, due)
    report("deleted", [removed / (time.perf_counter() - began)], "rows a second")


def main():
    with ExitStack() as stack:
        folder, settings = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        if os.environ.get("LLMGW_BENCH_POSTGRES"):
            settings["store"] = stack.enter_context(Postgres(durable=True)).database()
        cluster = stack.enter_context(quiet_cluster(folder, cache_folder(), **settings))
        cluster.start_server()
        place = settings.get("store") or cluster.folder / "store" / "llmgw.db"
        traffic, start = Traffic(), time.time() - PERIOD
        with closing(Store(place)) as store:
            with store.writing() as db:
                add_accounts(db)
            oldest = fill(store, traffic, start)
            report(f"{ROWS:,} rows, with their indexes", [size_of(store) / ROWS], "bytes a row")
            look_up(cluster.admin, start, oldest)
            write(cluster, traffic)
            trim(store)
