import psutil
import pytest

from llmgw.agent.installs import Installs
from llmgw.engines.llamacpp import builds as llamacpp
from tests.support.cluster import chat_model
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.waiting import until


def owners(node):
    return {claim["owner"] for claim in node["claims"]}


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
