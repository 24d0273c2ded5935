"""A real cluster whose one node runs a real engine. Only its nvidia-smi is a stand-in."""

import socket
from contextlib import contextmanager, nullcontext

import psutil
import pytest

from llmgw.engines.registry import ENGINES
from llmgw.util.files import locked
from tests.support.cluster import Cluster
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.places import cache_folder
from tests.support.real_engines import cpu
from tests.support.waiting import until

SETTING = {"vllm": "vllm_bin", "sglang": "sglang_python"}


@contextmanager
def cluster_with(engine, folder):
    """Prints the end of each engine's log before it stops."""
    smi = NvidiaSmi(folder / "nvidia-smi", gpus(4))
    others = [name for name in ("llamacpp", *SETTING) if name != engine]
    node = {SETTING[engine]: str(cpu.program(engine)), "disable_engines": others, "nvidia_smi": str(smi.path)}
    # A node keeps its own replicas' blocks of ports apart, but two nodes on one machine would choose the same.
    turn = locked(cache_folder() / "ports.lock") if ENGINES[engine].command.NEEDS_PORTS else nullcontext()
    with turn, Cluster(folder / "cluster", cache_folder(), timings={"engine_backoff": "0.1s"}) as cluster:
        try:
            yield cluster.start(["n1"], **node)
        finally:
            for log in cluster.node_dir("n1").glob("replicas/*/engine.log"):
                print(f"--- {log.parent.name}\n{log.read_text(errors='replace')[-8000:]}")


def serve(cluster, *models):
    """Applies the models, and returns when all of their replicas serve."""
    cluster.apply(*models, flags=["--no-wait"])

    def settled(model):
        replicas = cluster.replicas(model["name"])
        assert not [each for each in replicas if each["state"] == "failed" or each["restarts"]], replicas
        return sum(each["state"] == "serving" for each in replicas) == model.get("replicas", 1)

    until(lambda: all(map(settled, models)), "the replicas", 1800)


def processes_of(replica):
    leader = psutil.Process(replica["shards"][0]["pid"])
    return [leader, *leader.children(recursive=True)]


def assert_closed(replica):
    """The engine listens on TCP ports, and this process can connect to none of them."""
    sockets = [each for process in processes_of(replica) for each in process.net_connections("tcp")]
    listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    print(replica["id"], "listens on", sorted(map(tuple, listening)))
    assert listening
    for address, port in listening:
        for host in {"0.0.0.0": ["127.0.0.1"], "::": ["127.0.0.1", "::1"]}.get(address, [address]):
            with pytest.raises(TimeoutError):
                socket.create_connection((host, port), 0.2)
