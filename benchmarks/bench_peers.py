"""A 1 GB model to one node, and another to 16, with `apply --stage`. It needs root.

The server and each agent have a network namespace of their own, joined by a switch with no route out. `tc` limits
every link to the same rate in each direction.
"""

import itertools
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from llmgw.artifacts.cache import Cache
from llmgw.server.embedded import process as temporal
from llmgw.util.readable import count
from tests.artifacts.models import save_gguf
from tests.support.namespaces import Network
from tests.support.waiting import until

SIZE = 10**9
RATE = "32mbit"
"""Low enough that two cores can drive all 17 links."""
NODES = [f"n{number:02}" for number in range(1, 17)]
RACKS = 4
SERVER = "10.99.0.1"


def plug_in(switch, number):
    machine, port = Network(), f"port{number}"
    switch.ip(
        f"link add name {port} mtu 9000 type veth peer name eth0 mtu 9000 netns {machine.path}",
        f"link set {port} master switch up",
    )
    machine.ip(f"address add 10.99.0.{number}/24 dev eth0", "link set eth0 up")
    for network, device in ((switch, port), (machine, "eth0")):
        with network.inside():
            limit = f"tc qdisc add dev {device} root tbf rate {RATE} burst 128k latency 50ms"
            subprocess.run(limit.split(), check=True)
    return machine


def sent_by(process):
    """What has left its machine, with the packets' headers and all other traffic."""
    lines = Path(f"/proc/{process.pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")


def cpu_of(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main():
    shared = Path.home() / ".cache" / "llmgw-tests"
    temporal.fetch(Cache(shared), lambda _: None)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as held:
        root = Path(scratch)
        shutil.copytree(shared, root / "cache", symlinks=True, copy_function=os.link)
        # No replica is started, so the engine only has to name its version.
        (engine := root / "llama-server").write_text("#!/bin/sh\necho 'version: 9222 (0)'\n")
        engine.chmod(0o755)
        switch = held.enter_context(closing(Network()))
        switch.ip("link add name switch type bridge", "link set switch up")
        held.enter_context(held.enter_context(closing(plug_in(switch, 1))).inside())
        cluster = held.enter_context(quiet_cluster(root / "cluster", root / "cache", host=SERVER))
        cluster.start_server()
        for number, name in enumerate(NODES, 2):
            labels = {"name": name, "llmgw.io/rack": f"r{number % RACKS}"}
            cluster.issue(name, own_cache=True, llamacpp_bin=str(engine), labels=labels)
            with held.enter_context(closing(plug_in(switch, number))).inside():
                cluster.start_agent(name)
        until(lambda: len(cluster.get("/nodes")) == len(NODES), "the nodes", 300)
        alone = stage(cluster, root / "one.gguf", NODES[:1], {"name": NODES[0]})
        together = stage(cluster, root / "all.gguf", NODES, {})
        report(f"{len(NODES)} nodes against one", [together / alone], "times as long", 2)


def stage(cluster, path, nodes, selector):
    def operation():
        return next(each for each in cluster.get("/operations") if each["id"] == f"stage/{path.stem}")

    with save_gguf(path).open("ab") as file:
        while file.tell() < SIZE:
            file.write(os.urandom(min(2**24, SIZE - file.tell())))
    server, agents = cluster.processes["server"], [psutil.Process(cluster.processes[n].pid) for n in nodes]
    sent, memory = sent_by(server), [agent.memory_info().rss for agent in agents]
    model = {"name": path.stem, "source": f"file:{path}", "replicas": 0}
    profile = {"memory": "1GiB", "selector": selector}
    cluster.apply(model | {"profiles": [profile]}, flags=["--stage", "--no-wait"])
    while "copying" not in (view := operation())["step"]:
        assert view["state"] == "running", view
        time.sleep(0.05)
    began, growth, heard = time.monotonic(), 0, {name: set() for name in nodes}
    cpu = cpu_of(agents)
    while (view := operation())["state"] == "running":
        for node in cluster.get("/nodes"):
            heard.get(node["id"], set()).add(node["seen_at"])
        growth = max(growth, *(a.memory_info().rss - was for a, was in zip(agents, memory, strict=True)))
        time.sleep(1)
    seconds = time.monotonic() - began
    assert view["step"] == f"the weights are on {count(len(nodes), 'node')}", view
    gaps = [b - a for times in heard.values() for a, b in itertools.pairwise(sorted(times))]
    print(f"  to {len(nodes)} of the nodes, at {RATE}")
    report("  time", [seconds], "s")
    report("  sent by the server", [(sent_by(server) - sent) / SIZE], "copies", 2)
    report("  CPU of the agents together", [(cpu_of(agents) - cpu) / seconds], "cores")
    report("  most growth of an agent's memory", [growth / 1e6], "MB")
    report("  longest time between two reports", [max(gaps)], "s", 2.5)
    return seconds
