"""A real cluster whose server has a wrong clock for a while, or a store that takes no writes."""

import resource
import signal

import httpx
import pytest

from tests.support.clocks import DAY, WrongClock
from tests.support.cluster import LLMGW, PLAIN_HTTP, answers, chat_model
from tests.support.waiting import until


def start_server(cluster, wrong):
    cluster.spawn("server", "server", "run", program=wrong.program(LLMGW))
    until(lambda: answers(cluster.admin_url), "the server")


def start_gateway(cluster, wrong):
    cluster.spawn("gateway", "gateway", "run", program=wrong.program(LLMGW))
    until(lambda: answers(cluster.url.removesuffix("/v1")), "the gateway")


def events(cluster):
    return [event["what"] for event in cluster.get("/events?limit=1000")]


def revocation_arrives(cluster, name):
    headers = {"authorization": "Bearer " + cluster.admin.post("/keys", {"name": name})["key"]}

    def status():
        return httpx.get(f"{cluster.url}/models", headers=headers, **PLAIN_HTTP).status_code

    until(lambda: status() == 200, f"the key {name}")
    cluster.admin.delete(f"/keys/{name}")
    until(lambda: status() == 401, f"the revocation of {name}")


@pytest.mark.parametrize(
    ("days", "restarts", "gateway_too"),
    [
        (730, True, False),
        pytest.param(20, True, False, marks=pytest.mark.long),
        pytest.param(730, False, True, marks=pytest.mark.long),
        pytest.param(-730, False, True, marks=pytest.mark.long),
    ],
)
def test_the_cluster_serves_through_it_and_loses_nothing(new_cluster, tmp_path, days, restarts, gateway_too):
    cluster, wrong = new_cluster(), WrongClock(tmp_path / "clock")
    start_server(cluster, wrong)
    cluster.issue("n1")
    cluster.start_agent("n1")
    start_gateway(cluster, wrong if gateway_too else WrongClock(tmp_path / "right"))
    until(lambda: cluster.node("n1"), "the node")
    cluster.apply(chat_model())
    cluster.run("ctl", "drain", "n1", "--deadline", "1h", "--no-wait")
    pid, before = cluster.engine_pid(), events(cluster)

    for number, seconds in enumerate((days * DAY, 0), 1):
        if restarts:
            cluster.kill("server", signal.SIGTERM)
        wrong.set(seconds)
        if restarts:
            start_server(cluster, wrong)
        until(
            lambda n=number: sum("clock moved" in what for what in events(cluster)) == n, "the jump's event"
        )
        revocation_arrives(cluster, f"key{number}")
        seen_at = cluster.node("n1")["seen_at"]
        until(lambda at=seen_at: cluster.node("n1")["seen_at"] != at, "the node's next report")
        assert cluster.answers() and cluster.engine_pid() == pid

    assert events(cluster)[: len(before)] == before
    assert not [what for what in events(cluster) if "is lost" in what]
    # It takes a workflow, and the node's worker.
    cluster.run("ctl", "scale", "chat", 0)
    until(lambda: cluster.node("n1")["replicas"] == [])


@pytest.mark.long
@pytest.mark.parametrize("days", [730, -730])
def test_a_cluster_that_was_made_with_a_wrong_clock_works_once_it_is_right(new_cluster, tmp_path, days):
    cluster, wrong = new_cluster(), WrongClock(tmp_path / "clock", days * DAY)
    start_server(cluster, wrong)
    cluster.issue("n1")
    before = events(cluster)
    cluster.kill("server", signal.SIGTERM)
    cluster.start_server()
    cluster.start_agent("n1")
    cluster.start_gateway()
    until(lambda: cluster.node("n1"), "the node")
    cluster.apply(chat_model())
    assert cluster.answers()
    revocation_arrives(cluster, "key")
    assert events(cluster)[: len(before)] == before


def test_health_is_503_while_the_store_cannot_be_written(new_cluster):
    cluster = new_cluster()
    cluster.start_server()

    def health():
        answer = httpx.get(f"{cluster.admin_url}/health", timeout=30, **PLAIN_HTTP)
        return answer.status_code, answer.json()["status"]

    # To SQLite, a limit on the size of files is a full disk.
    pid = cluster.processes["server"].pid
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    until(lambda: health() == (503, "store_not_writable"))
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    until(lambda: health() == (200, "ok"))
