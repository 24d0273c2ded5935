"""`llmgw gateway run` with two worker processes, behind a real server."""

import json
import os
import select
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psutil
import pytest

from llmgw.gateway.shared import Shared
from llmgw.gateway.spool import SPOOL_FILE
from llmgw.proto.address import Address
from llmgw.proto.traffic import Batch
from llmgw.security import tokens
from tests.support.cluster import Cluster, alive, free_port
from tests.support.fake_engine import recorded, serving_on_loopback
from tests.support.waiting import until

real = pytest.mark.real


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    folder, agent_api = tmp_path_factory.mktemp("workers"), f"127.0.0.1:{free_port()}"
    # Its first server is never there.
    gateway = {"workers": 2, "queue_size": 4, "servers": [f"127.0.0.1:{free_port()}", agent_api]}
    with (
        Cluster(folder, shared_cache, agent_listen=agent_api, gateway=gateway) as cluster,
        serving_on_loopback(folder / "engine") as first,
        serving_on_loopback(folder / "engine") as second,
    ):
        cluster.start(nodes=())
        cluster.engine = first.folder
        urls = [f"http://127.0.0.1:{server.server_port}/v1" for server in (first, second)]
        models = [{"name": "chat", "endpoints": urls}, {"name": "narrow", "endpoints": urls[:1], "slots": 1}]
        cluster.admin.post("/apply", {"models": models})
        yield cluster


def workers_of(cluster):
    def both():
        found = [
            each for each in psutil.Process(cluster.processes["gateway"].pid).children() if alive(each.pid)
        ]
        return len(found) == 2 and found

    return until(both, "two workers")


class Line(HTTPConnection):
    """A connection to one worker, made while the other is paused."""

    def __init__(self, cluster, worker):
        super().__init__(*Address.parse(cluster.settings["listen"]), timeout=60)
        (other,) = [each for each in workers_of(cluster) if each != worker]
        other.suspend()
        try:
            until(lambda: other.status() == psutil.STATUS_STOPPED)
            until(lambda: self.get("/health") == 200)
        finally:
            other.resume()
        self.auto_open = False
        self.worker = worker

    def get(self, path, key=""):
        self.request("GET", path, headers={"x-api-key": key})
        return self.answer().status

    def begin(self, key, model="chat", texts=("hi",), stream=False, **fake):
        messages = [{"role": "user", "content": text} for text in texts]
        body = json.dumps({"model": model, "messages": messages, "stream": stream, "fake": fake})
        self.request("POST", "/v1/chat/completions", body, {"x-api-key": key})
        return self

    def answer(self):
        response = self.getresponse()
        response.text = response.read().decode()
        return response

    def ask(self, key, **request):
        return self.begin(key, **request).answer()


@pytest.fixture
def lines(cluster):
    """`lines(0, 1)` gives a connection to the first worker and one to the second."""
    with ExitStack() as stack:
        yield lambda *numbers: [
            stack.enter_context(closing(Line(cluster, workers_of(cluster)[number]))) for number in numbers
        ]


def new_key(cluster, known_to, name, **limits):
    key = cluster.admin.post("/keys", {"name": name, **limits})["key"]
    until(lambda: all(line.get("/v1/models/narrow", key) == 200 for line in known_to), "the key")
    return key


def at_engine(cluster, gate):
    return sum(f'"{gate}"' in request["body"] for request in recorded(cluster.engine))


def answered(connections):
    return select.select([line.sock for line in connections], [], [], 0)[0]


def usage_of(cluster, name):
    rows = [row for row in cluster.get("/usage") if row["key"] == name]
    return [(row["requests"], row["prompt_tokens"], row["completion_tokens"]) for row in rows]


def test_a_process_killed_with_the_lock_leaves_it_free_and_it_excluded_others_before():
    shared = Shared(2)
    inside, told = os.pipe()
    if (pid := os.fork()) == 0:
        with shared.lock:
            os.write(told, b"!")
            signal.pause()
        os._exit(0)
    os.read(inside, 1)
    with ThreadPoolExecutor() as pool:
        try:
            entering = pool.submit(shared.lock.__enter__)
            assert not wait([entering], timeout=0.1).done
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        entering.result(30)


@real
@pytest.mark.parametrize(("limit", "passed"), [({"rpm": 5}, 5), ({"tpm": 10}, 3)])
def test_limits_a_minute_hold_across_workers(cluster, lines, limit, passed):
    both = lines(0, 1)
    key = new_key(cluster, both, *limit, **limit)
    answers = [both[number % 2].ask(key) for number in range(passed + 2)]
    assert [answer.status for answer in answers] == [200] * passed + [429] * 2
    assert 1 <= int(answers[-1].headers["retry-after"]) <= 60


@real
def test_a_killed_worker_is_replaced_and_frees_its_requests_and_its_slots_but_not_the_minute(cluster, lines):
    first, second, third = lines(0, 1, 1)
    key = new_key(cluster, [first, second], "one", concurrent=1, rpm=2)
    other = new_key(cluster, [first, second], "other")
    first.begin(key, "narrow", gate="never")
    until(lambda: at_engine(cluster, "never"))
    refused = second.ask(key)
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    third.begin(other, "narrow")
    first.worker.kill()
    assert third.answer().status == 200
    until(lambda: second.ask(key).status == 200)
    assert first.worker not in workers_of(cluster)
    assert ["2 requests a minute" in line.ask(key).text for line in lines(0, 1)] == [True, True]


@real
def test_a_flood_in_one_worker_neither_starves_nor_shuts_out_a_key_in_another(cluster, lines):
    holder, *flooding, quiet = lines(0, *[0] * 6, 1)
    flood, key = new_key(cluster, [holder], "flood"), new_key(cluster, [quiet], "quiet")
    holder.begin(flood, "narrow", gate="held")
    until(lambda: at_engine(cluster, "held"))
    for line in flooding:
        line.begin(flood, "narrow", gate="flooded")
    until(lambda: len(answered(flooding)) == 2, "the queue to overflow")
    quiet.begin(key, "narrow", gate="flooded", texts=["quiet"])
    until(lambda: len(answered(flooding)) == 3, "the flood to make room")
    for gate in ("flooded", "held"):
        (cluster.engine / gate).touch()
    assert quiet.answer().status == 200
    assert sorted(line.answer().status for line in flooding) == [200] * 3 + [429] * 3
    order = ["quiet" in request["body"] for request in recorded(cluster.engine)[-4:]]
    assert order == [False, True, False, False]


@real
def test_conversations_keep_their_backends_across_workers(cluster, lines):
    both = lines(0, 1)
    key = new_key(cluster, both, "talks")
    homes = []
    for topic in ("power ", "racks "):
        answers = [both[turn % 2].ask(key, texts=[topic * 50] * (turn + 1)) for turn in range(5)]
        homes.append({answer.headers["x-llmgw-replica"] for answer in answers})
    assert [len(home) for home in homes] == [1, 1]


@real
def test_a_revoked_key_is_refused_by_every_worker(cluster, lines):
    both = lines(0, 1)
    key = new_key(cluster, both, "leaked")
    cluster.admin.delete("/keys/leaked")
    until(lambda: [line.ask(key).status for line in both] == [401, 401])


def spooled(cluster):
    with closing(sqlite3.connect(cluster.folder / "gateway" / SPOOL_FILE)) as db:
        return db.execute("SELECT worker, body FROM batches ORDER BY id").fetchall()


@real
def test_sigterm_finishes_streams_and_usage_outlasts_every_process_and_counts_once(cluster, lines):
    both = lines(0, 1)
    key = new_key(cluster, both, "kept")
    cluster.kill("server")
    assert [line.ask(key).status for line in both] == [200, 200]

    def requests():
        batches = [Batch.model_validate_json(body) for _, body in spooled(cluster)]
        return sum(use.requests for batch in batches for use in batch.usage if use.key == tokens.digest(key))

    until(lambda: requests() == 2, "both workers to write their usage")
    both[0].worker.kill()
    until(lambda: not alive(both[0].worker.pid))
    streams = [line.begin(key, stream=True, gate="go").getresponse() for line in lines(0, 1)]
    workers, gateway = workers_of(cluster), cluster.processes["gateway"]
    gateway.terminate()
    until(lambda: closed(cluster), "the port to close")
    (cluster.engine / "go").touch()
    assert [stream.read().endswith(b"data: [DONE]\n\n") for stream in streams] == [True, True]
    assert gateway.wait(60) == 0
    assert not any(alive(worker.pid) for worker in workers)
    assert requests() == 4

    unsent = spooled(cluster)
    cluster.start_gateway()
    cluster.start_server()
    until(lambda: not spooled(cluster), "the spool to empty")
    [counted] = usage_of(cluster, "kept")
    assert (counted[0], counted[2]) == (4, 12)
    # As if the server's answers had been lost.
    with closing(sqlite3.connect(cluster.folder / "gateway" / SPOOL_FILE)) as db, db:
        db.executemany("INSERT INTO batches (worker, body) VALUES (?, ?)", unsent)
    until(lambda: not spooled(cluster), "the spool to empty again")
    assert usage_of(cluster, "kept") == [counted]


def closed(cluster):
    with socket.socket() as sock:
        return sock.connect_ex(Address.parse(cluster.settings["listen"])) != 0


@real
def test_workers_stop_when_their_supervisor_is_killed(cluster):
    workers = workers_of(cluster)
    cluster.kill("gateway")
    until(lambda: not any(alive(worker.pid) for worker in workers))
    cluster.start_gateway()
