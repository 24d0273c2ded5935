"""Drains, holds and updates on `up --nodes 3`, under load. The tests build on each other."""

import json
import os
import signal
import time

import openai
import psutil
import pytest

from llmgw.clients.temporal import connect
from llmgw.security.credentials import Credentials
from tests.support.cluster import Cluster, alive, chat_model, tokens_in
from tests.support.load import steady_load
from tests.support.waiting import eventually, until

with_and_without_a_kill = pytest.mark.parametrize(
    "killed", [pytest.param(False, marks=pytest.mark.long), True], ids=["undisturbed", "server killed"]
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(
        tmp_path_factory.mktemp("moves"), shared_cache, timings={"engine_backoff": "0.1s"}
    ) as cluster:
        cluster.up("--nodes", 3, "--no-model")
        for number, pdu in ((1, "p1"), (2, "p1,p2"), (3, "p2")):
            cluster.run("ctl", "label", f"local-{number}", f"llmgw.io/rack=r{number}", f"llmgw.io/pdu={pdu}")
        cluster.apply(chat_model(replicas=2))
        yield cluster


def kill_server(cluster):
    server = cluster.child_of_up("server", "run")
    server.kill()
    until(lambda: not alive(server.pid) and cluster.get("/nodes"), "`up` to start the server again")


def nodes_of(cluster):
    return sorted(replica["shards"][0]["node"] for replica in cluster.replicas(state="serving"))


def rack_of(node):
    return f"rack:r{node[-1]}"


def owners(cluster):
    return {node["id"]: sorted(claim["owner"] for claim in node["claims"]) for node in cluster.get("/nodes")}


@with_and_without_a_kill
def test_a_rack_drain_loses_no_request(cluster, killed):
    old = cluster.replicas()[0]
    node = old["shards"][0]["node"]
    assert old["id"] in cluster.run("ctl", "facility", "hold", rack_of(node), "--drain", "--dry-run").stdout
    assert cluster.node(node)["claims"] == []
    with steady_load(cluster):
        cluster.admin.post("/facility/hold", {"domain": rack_of(node), "drain": True, "reason": "new PDU"})
        if killed:
            until(lambda: len(cluster.replicas()) == 3, "the replacement")
            kill_server(cluster)
        assert "safe to power off" in cluster.run("ctl", "facility", "hold", rack_of(node), "--drain").stderr
        assert not alive(old["shards"][0]["pid"])
    assert cluster.node(node)["state"] == "drained"
    assert len(set(nodes_of(cluster)) - {node}) == 2
    hold = next(domain["hold"] for domain in cluster.ctl("facility") if domain["domain"] == rack_of(node))
    assert (hold["reason"], hold["author"], hold["state"]) == ("new PDU", "admin", "empty")
    cluster.run("ctl", "facility", "release", rack_of(node))


@with_and_without_a_kill
def test_a_rolling_update_loses_no_request(cluster, killed):
    before = cluster.replicas()
    with steady_load(cluster):
        cluster.apply(chat_model(replicas=2, context=512 + killed), flags=["--no-wait"])
        if killed:
            until(lambda: {r["version"] for r in cluster.replicas()} != {before[0]["version"]}, "the update")
            kill_server(cluster)
        cluster.run("ctl", "operations", "model/chat")
    assert [replica["version"] for replica in cluster.replicas()] == [before[0]["version"] + 1] * 2
    assert not any(alive(replica["shards"][0]["pid"]) for replica in before)


def test_a_version_that_does_not_serve_leaves_the_old_one_serving_until_the_rollback(cluster):
    before = cluster.replicas()
    with steady_load(cluster):
        said = cluster.apply(
            chat_model(replicas=2, profiles=[{"args": ["--cache-type-k", "no-such-type"]}]), status=1
        ).stderr
        assert "2 of the previous version still serve" in said
        assert "llmgw ctl rollback chat" in said
        cluster.run("ctl", "rollback", "chat")
    assert cluster.replicas() == before


async def test_overlapping_holds_and_a_cordon_survive_each_others_release_and_a_restart(cluster):
    temporal = await connect(lambda: cluster.agent_api, Credentials(cluster.folder / "pki"), "test")
    facility = temporal.get_workflow_handle("facility")
    await facility.signal("hold", args=["nonsense", 1])
    await facility.signal("hold", {"domain": "pdu:p1", "reason": "by signal", "drain": False})
    await eventually(lambda: owners(cluster)["local-1"])
    assert "refused the signal hold" in cluster.run("ctl", "operations", "facility").stderr
    cluster.run("ctl", "facility", "hold", "pdu:p2")
    cluster.run("ctl", "cordon", "local-2")
    kill_server(cluster)
    assert owners(cluster) == {
        "local-1": ["hold:pdu:p1"],
        "local-2": ["hold:pdu:p1", "hold:pdu:p2", "operator"],
        "local-3": ["hold:pdu:p2"],
    }
    await facility.signal("release", {"domain": "pdu:p1"})
    await eventually(lambda: not owners(cluster)["local-1"], timeout=90)
    assert owners(cluster)["local-2"] == ["hold:pdu:p2", "operator"]
    assert "local-2 stays out of service" in cluster.run("ctl", "facility", "release", "pdu:p2").stderr
    assert owners(cluster) == {"local-1": [], "local-2": ["operator"], "local-3": []}
    assert "is not held" in cluster.run("ctl", "facility", "release", "pdu:p2", status=1).stderr
    cluster.run("ctl", "uncordon", "local-2")


def test_the_export_plans_as_the_cluster_does(cluster, tmp_path):
    (tmp_path / "fleet.yaml").write_text(cluster.run("ctl", "export").stdout)
    planned = json.loads(cluster.run("plan", tmp_path / "fleet.yaml", "--json").stdout)
    assert sorted(each["shards"][0]["node"] for each in planned["placed"]) == nodes_of(cluster)
    assert len(cluster.ctl("explain-placement", "chat")["placed"]) == 2
    assert cluster.ctl("headroom")[0]["more"] > 0
    assert [node["id"] for node in cluster.ctl("nodes", "--domain", "pdu:p2")] == ["local-2", "local-3"]


def test_a_silent_nodes_replica_is_kept_while_it_answers_and_replaced_once_it_does_not(cluster):
    old = cluster.replicas()[0]
    node, engine = old["shards"][0]["node"], psutil.Process(old["shards"][0]["pid"])
    agent = cluster.child_of_up("agent", "run", "--config", str(cluster.node_dir(node)))
    frozen = [agent]
    try:
        agent.suspend()
        until(lambda: cluster.node(node)["state"] == "unreachable")
        with steady_load(cluster):
            assert old in cluster.replicas(state="serving")
        assert len(cluster.replicas()) == 2
        frozen.append(engine.parent())
        frozen[-1].suspend()
        until(lambda: len([r for r in cluster.replicas(state="serving") if r["id"] != old["id"]]) == 2)
        assert old["id"] in cluster.node(node)["replicas"], "silence must not free a reservation"
        cluster.run("ctl", "operations", "model/chat")
    finally:
        for process in frozen:
            process.resume()
    until(lambda: len(cluster.replicas()) == 2, "the surplus to stop")
    assert cluster.node(node)["state"] == "ready"


def test_a_replica_with_nowhere_to_go_is_stopped_when_the_grace_ends_also_across_a_restart(cluster):
    node = nodes_of(cluster)[0]
    for other in {"local-1", "local-2", "local-3"} - {node}:
        cluster.run("ctl", "cordon", other)
    assert (
        "has nowhere to go, and is stopped at"
        in cluster.run("ctl", "drain", node, "--grace", "12s", "--no-wait").stderr
    )
    (claim,) = cluster.node(node)["claims"]
    kill_server(cluster)
    assert cluster.node(node)["claims"] == [claim]
    cluster.run("ctl", "drain", node)
    assert time.time() >= claim["grace_ends"]
    assert cluster.node(node)["state"] == "drained"


def test_a_deadline_ends_even_a_request_that_would_never_finish(cluster):
    (replica,) = cluster.replicas()
    node, pid = replica["shards"][0]["node"], replica["shards"][0]["pid"]
    stream = cluster.stream(500)
    next(stream)
    os.kill(pid, signal.SIGSTOP)
    cluster.run("ctl", "drain", node, "--grace", "0s", "--deadline", "3s")
    assert not alive(pid)
    with pytest.raises(openai.APIError):
        tokens_in(stream)
