"""A 5 GB file from the server's cache to a node, through the agent API."""

import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from tests.support.cluster import EMBED, gguf_of

SIZE = 5 * 10**9


def large_model(cache, path):
    """A real header, so that it is taken for a model, and then noise."""
    shutil.copy(gguf_of(cache, EMBED), path)
    with path.open("ab") as file:
        noise = os.urandom(2**24)
        while file.tell() < SIZE:
            file.write(noise)


def main():
    shared = Path.home() / ".cache" / "llmgw-tests"
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        large_model(shared, root / "large.gguf")
        os.sync()
        shutil.copytree(shared, root / "cache", symlinks=True, copy_function=os.link)
        with quiet_cluster(root / "cluster", root / "cache") as cluster:
            cluster.start(own_cache=True)
            model = {"name": "large", "source": f"file:{root}/large.gguf", "replicas": 0}
            cluster.apply(model | {"profiles": [{"memory": "1GiB"}]}, flags=["--stage", "--no-wait"])
            measure(cluster, (root / "large.gguf").stat().st_size)


def measure(cluster, size):
    def step():
        return next(each for each in cluster.get("/operations") if each["id"] == "stage/large")

    while "copying" not in step()["step"]:
        time.sleep(0.05)
    processes = {name: psutil.Process(cluster.processes[name].pid) for name in ("server", "n1")}
    before = {name: process.memory_info().rss for name, process in processes.items()}
    began, peak, heard = time.monotonic(), dict(before), set()
    while step()["state"] == "running":
        heard.add(cluster.node("n1")["seen_at"])
        peak = {name: max(peak[name], process.memory_info().rss) for name, process in processes.items()}
        time.sleep(0.25)
    assert step()["state"] == "done", step()
    report(
        "to the node's disk, digest checked",
        [size / (time.monotonic() - began) / 1e6],
        "MB/s",
        300,
        at_least=True,
    )
    report("growth of the server's memory", [(peak["server"] - before["server"]) / 1e6], "MB")
    report("growth of the agent's memory", [(peak["n1"] - before["n1"]) / 1e6], "MB")
    gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(heard))]
    report("longest time between two reports", [max(gaps)], "s", 2.5)
