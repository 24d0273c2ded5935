"""Every process may be killed at any moment."""

import os
import shutil
import signal

import psutil
import pytest

from llmgw.cli.config import load_config
from llmgw.control.models import changes
from llmgw.server.state import open_state
from llmgw.store import operations
from tests.support.caches import copy_finished
from tests.support.cluster import QUICK_CHAT, Cluster, alive, chat_model, gguf_of, tokens_in
from tests.support.hub import StandInHub
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(tmp_path_factory.mktemp("crashes"), shared_cache) as cluster:
        cluster.start().apply(chat_model())
        yield cluster


def _heard_from_again(cluster):
    before = until(lambda: cluster.node("n1"))["seen_at"]
    until(lambda: cluster.node("n1")["seen_at"] > before + 2, "two more reports")


@pytest.mark.parametrize("victim", ["server", "n1"])
def test_a_stream_and_its_engine_outlive_a_kill_of(cluster, victim):
    pid, stream = cluster.engine_pid(), cluster.stream(60)
    next(stream)
    # Frozen, the engine cannot finish the answer before the kill has happened.
    os.kill(pid, signal.SIGSTOP)
    cluster.kill(victim)
    os.kill(pid, signal.SIGCONT)
    assert tokens_in(stream) == 60
    assert cluster.answers()
    cluster.start_server() if victim == "server" else cluster.start_agent(victim)
    _heard_from_again(cluster)
    assert cluster.engine_pid() == pid


def test_a_killed_runner_is_started_again_and_leaves_no_second_engine(cluster):
    pid = cluster.engine_pid()
    psutil.Process(pid).parent().kill()
    until(lambda: [r for r in cluster.replicas(state="serving") if r["shards"][0]["pid"] != pid])
    assert not alive(pid)
    assert cluster.answers()


def test_an_intent_that_was_stored_and_never_signalled_is_carried_out(cluster):
    cluster.kill("server")
    store = open_state(load_config(cluster.config)).store
    with store.writing() as db:
        # The kill may have come before a replica's workflow read its latest signal.
        before = {operation.id for operation in operations.unseen(db)}
        changes.scale(db, "test", "chat", 2)
        assert {operation.id for operation in operations.unseen(db)} == before | {"reconcile"}
    store.close()
    cluster.start_server()
    until(lambda: len(cluster.replicas(state="serving")) == 2)


def test_with_temporals_database_gone_replicas_keep_serving_and_can_be_stopped(cluster):
    pids = {replica["shards"][0]["pid"] for replica in cluster.replicas()}
    cluster.kill("server", signal.SIGTERM)
    shutil.rmtree(cluster.folder / "temporal")
    cluster.start_server()
    cluster.run("ctl", "scale", "chat", 1)
    assert [cluster.engine_pid()] == [pid for pid in pids if alive(pid)]


def test_a_killed_temporal_is_started_again(cluster):
    family = psutil.Process(cluster.processes["server"].pid).children(recursive=True)
    next(child for child in family if child.name() == "temporal").kill()
    cluster.run("ctl", "scale", "chat", 0)
    assert cluster.replicas() == []


@pytest.mark.long
def test_a_download_resumes_after_the_server_is_killed(new_cluster, shared_cache, tmp_path):
    model = gguf_of(shared_cache, QUICK_CHAT)
    (tmp_path / "repo").mkdir()
    shutil.copy(model, tmp_path / "repo" / "tiny-F16.gguf")
    cache = tmp_path / "cache"
    copy_finished(shared_cache, cache, but=[model.name])
    half = model.stat().st_size // 2
    with StandInHub() as hub:
        hub.add("org/tiny", tmp_path / "repo")
        cluster = new_cluster(cache, env=hub.env).start()
        stall = hub.stall("tiny-F16.gguf", after=half)
        cluster.apply(chat_model(source="hf:org/tiny"), flags=["--no-wait"])

        def downloaded():
            parts = cluster.admin.get("/operations/model/chat")["parts"]
            return max(
                (p["transfer"]["done"] for p in parts if p["transfer"] and p["kind"] == "Replica"), default=0
            )

        reached = until(lambda: (done := downloaded()) > half * 0.9 and done, "half of the download")
        cluster.kill("server")
        stall.release(cut=True)
        cluster.start_server()
        cluster.run("ctl", "operations", "model/chat")
        assert reached <= hub.starts("tiny-F16.gguf")[-1] <= half
    assert cluster.answers()
    cluster.close()
    shutil.rmtree(cache)


@pytest.mark.long
def test_a_silent_node_is_marked_and_its_replica_replaced_and_stopped_on_its_return(new_cluster):
    cluster = new_cluster(timings={"unreachable_after": "4s", "lost_after": "6s"}).start(["n1", "n2"])
    cluster.apply(chat_model())
    (old,) = cluster.replicas()
    node, pid = old["shards"][0]["node"], old["shards"][0]["pid"]
    cluster.kill(node)
    psutil.Process(pid).parent().kill()
    until(lambda: cluster.node(node)["state"] == "lost")
    until(lambda: [r for r in cluster.replicas(state="serving") if r["id"] != old["id"]])
    assert old["id"] in cluster.node(node)["replicas"], "silence must not free a reservation"
    cluster.start_agent(node)
    until(lambda: cluster.node(node)["replicas"] == [])
    assert cluster.node(node)["state"] == "ready"
    assert not alive(pid)
