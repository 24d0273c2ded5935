"""Two servers on a real PostgreSQL, and on a separate Temporal that asks for a certificate and a key."""

import hashlib
import shutil
import signal

import pytest

from tests.support.cluster import QUICK_CHAT, chat_model, gguf_of
from tests.support.load import steady_load
from tests.support.postgres import PASSWORD
from tests.support.servers import Servers
from tests.support.temporal import API_KEY, Front, Temporal
from tests.support.waiting import until


@pytest.fixture
def servers(tmp_path, shared_cache, postgres):
    with (
        Temporal(tmp_path / "temporal", shared_cache) as temporal,
        Front(tmp_path / "front", temporal) as front,
        Servers(tmp_path, shared_cache, postgres.database(), front.settings, own_caches=True) as made,
    ):
        yield made


def reports_to(server, carrier, node):
    last = [line for line in carrier.output(node).splitlines() if "reporting to" in line][-1:]
    return any(server.agent_api in line for line in last)


def test_nodes_operations_and_files_carry_on_when_a_server_freezes_and_when_one_dies(servers):
    a, b = servers.each
    # n1 and the gateway are told of the first server alone, and learn of the other.
    a.start(["n1"])
    b.start_server()
    a.run("node", "issue", "n2", "--out", a.node_dir("n2"), "--server", f"{b.agent_api},{a.agent_api}")
    until(lambda: a.get("/operations/install/n1/llamacpp")["state"] == "done", "n1's engine", 400)
    with (a.node_dir("n2") / "agent.yaml").open("a") as file:
        file.write(f"llamacpp_bin: {next(a.node_dir('n1').glob('engines/**/bin/llama-server'))}\n")
    a.admin.post("/nodes/n1/cordon", {})
    a.start_agent("n2")
    until(lambda: b.node("n2"), "n2")
    assert servers.states() == {a.agent_api: "up", b.agent_api: "up"}

    # Only the first server has the model, and n2, whose cache is empty, talks to the second.
    weights = gguf_of(a.cache, QUICK_CHAT)
    a.apply(chat_model())
    assert reports_to(b, a, "n2")
    with (b.cache / "blobs" / weights.name).open("rb") as copy:
        assert hashlib.file_digest(copy, "sha256").hexdigest() == weights.name
    b.admin.post("/nodes/n1/uncordon", {})
    until(a.answers, "the first answer")

    with steady_load(a, clients=1):
        b.processes["server"].send_signal(signal.SIGSTOP)
        until(lambda: reports_to(a, a, "n2"), "n2 to leave the frozen server")
        # The drain ends only once n2 has taken a task, and it was polling the frozen server.
        a.run("ctl", "drain", "n2")
        b.processes["server"].send_signal(signal.SIGCONT)
        until(lambda: servers.states()[b.agent_api] == "up", "the thawed server")

        shutil.rmtree(a.node_dir("n2") / "cache" / "blobs")
        a.admin.post("/nodes/n2/uncordon", {})
        a.run("ctl", "drain", "n1", "--no-wait")
        a.kill("server")
        until(lambda: b.node("n1").get("state") == "drained", "the drain that the dead server took", 300)
    assert [replica["shards"][0]["node"] for replica in b.replicas(state="serving")] == ["n2"]
    assert reports_to(b, a, "n1")
    assert not [event for event in b.ctl("events") if event["what"].endswith(" is lost")]
    # The second server has converted nothing: it went on with the copy that it took from the first.
    assert not (b.cache / "notes" / "served").exists()
    b.kill("server", signal.SIGTERM)
    assert servers.states()[b.agent_api] == "down"
    logs = a.output("server") + b.output("server")
    assert not [secret for secret in (PASSWORD, "hunter", API_KEY) if secret in logs]
