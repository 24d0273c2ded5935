import psutil
import pytest

from llmgw.agent.installs import Installs
from llmgw.engines.llamacpp import builds as llamacpp
from tests.support.cluster import chat_model
from tests.support.load import steady_load
from tests.support.nvidia import NvidiaSmi, gpus, xid
from tests.support.sick_gpus import SickRoom
from tests.support.waiting import until


def owners(node):
    return {claim["owner"] for claim in node["claims"]}


@pytest.mark.long
def test_a_failing_nvidia_smi_claims_the_node_and_its_recovery_leaves_the_operators_cordon(
    new_cluster, tmp_path
):
    smi = NvidiaSmi(tmp_path / "nvidia-smi", gpus(2))
    cluster = new_cluster().start(nvidia_smi=str(smi.path))
    (healthy,) = cluster.ctl("nodes")
    assert (healthy["state"], [gpu["gpu_class"] for gpu in healthy["gpus"]]) == ("ready", ["h100", "h100"])

    smi.fail()
    until(lambda: owners(cluster.node("n1")), "the claim")
    (node,) = cluster.ctl("nodes")
    assert (node["state"], owners(node), node["gpus"]) == ("cordoned", {"health"}, healthy["gpus"])
    assert "couldn't communicate" in node["claims"][0]["reason"]

    cluster.run("ctl", "cordon", "n1")
    cluster.kill("n1")
    seen_at = cluster.node("n1")["seen_at"]
    cluster.start_agent("n1")
    until(lambda: cluster.output("n1").count("reporting to") > 1, "the new agent")
    node = until(lambda: (now := cluster.node("n1"))["seen_at"] > seen_at and now, "its report")
    assert (owners(node), node["gpus"]) == ({"health", "operator"}, healthy["gpus"])

    smi.recover()
    until(lambda: "health" not in owners(cluster.node("n1")), "the recovery")
    (node,) = cluster.ctl("nodes")
    assert (node["state"], owners(node)) == ("cordoned", {"operator"})


@pytest.mark.long
def test_a_supplied_llamacpp_serves_and_none_is_installed_beside_it(new_cluster):
    cluster = new_cluster().start()
    installs = Installs(cluster.node_dir("n1"))
    install = until(lambda: installs.current().get("llamacpp"), "a llama.cpp to supply", 300)
    cluster.run("ctl", "cordon", "n1")
    program = installs.prefix("llamacpp", install.prefix) / llamacpp.PROGRAM
    cluster.issue("n2", llamacpp_bin=str(program))
    cluster.start_agent("n2")
    until(lambda: cluster.node("n2"), "the node")
    cluster.apply(chat_model())
    until(cluster.answers, "an answer")
    assert psutil.Process(cluster.engine_pid()).cmdline()[0] == str(program)
    assert cluster.node("n2")["engines"]["llamacpp"]["state"] == "ready"
    assert Installs(cluster.node_dir("n2")).current() == {}


def test_each_class_of_gpu_fault_gets_its_response_and_no_request_is_lost(new_cluster):
    cluster = new_cluster()
    room = SickRoom(cluster)
    before = room.settled()
    (sick, _), (spare,) = sorted(before), {0, 1, 2} - before.keys()

    def told(words):
        return any(words in event["what"] for event in cluster.admin.get("/events", limit=1000))

    room.log.write(xid(room.cards[sick], 79), facility=1)
    room.log.write(xid(room.cards[sick], 31))
    until(lambda: told("stays in use after Xid 31"), "the application's fault")
    assert (room.remedies(), room.settled()) == ([None] * 3, before)

    with steady_load(cluster, clients=1):
        room.log.write(xid(room.cards[sick], 119))
        after = room.settled(but=sick)
    assert after.keys() - before.keys() == {spare} and len(set(after.values()) & set(before.values())) == 1
    assert (room.remedies()[sick], cluster.node("n1")["status"]) == ("reset", "ready")

    room.log.write(xid(room.cards[sick], 79, "GPU has fallen off the bus."))
    until(lambda: cluster.node("n1")["status"] == "unhealthy", "the whole node's claim")
    assert (room.remedies()[sick], room.settled()) == ("reboot", after)

    room.cards[sick].remap_failure = True
    room.smi.show(room.cards)
    assert "must be replaced" in str(cluster.run("ctl", "accept-gpus", "n1", status=1))
    until(lambda: told(f"serial {room.cards[sick].serial}, {room.cards[sick].uuid}) must be"), "the evidence")

    room.cards[sick] = gpus(3, machine=9)[sick]
    room.smi.show(room.cards)
    cluster.admin.post("/nodes/accept-gpus", {"nodes": ["n1"]})
    until(lambda: room.remedies() == [None] * 3 and cluster.node("n1")["status"] == "ready", "the new card")
    assert room.settled() == after
