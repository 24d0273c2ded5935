"""From `llmgw up` to the first token, and what the cluster costs once it is idle."""

import io
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from benchmarks.figures import report
from tests.support.cluster import Cluster

RUNS = 5
IDLE = 60


@contextmanager
def quiet_cluster(folder, cache, **settings):
    cluster = Cluster(folder, cache, **settings)
    try:
        yield cluster
    finally:
        with redirect_stdout(io.StringIO()):
            cluster.close()


def to_first_token(cluster):
    began = time.monotonic()
    line = cluster.up()
    with subprocess.Popen(f"{line} -s", shell=True, stdout=subprocess.PIPE, text=True) as curl:
        next(event for event in curl.stdout if '"content":"' in event)
        took = time.monotonic() - began
        curl.stdout.read()
    return took


def main():
    with tempfile.TemporaryDirectory() as scratch:
        root, fresh, again = Path(scratch), [], []
        with quiet_cluster(root / "cold", root / "cache") as cluster:
            report("up to first token, empty cache, downloads included", [to_first_token(cluster)], "s", 30)
        for run in range(RUNS):
            with quiet_cluster(root / f"warm{run}", root / "cache") as cluster:
                fresh.append(to_first_token(cluster))
                cluster.kill("up", signal.SIGINT)
                again.append(to_first_token(cluster))
        report("up to first token, warm cache, new directory", fresh, "s", 8)
        report("up to first token, warm cache, kept state", again, "s", 8)
        with quiet_cluster(root / "idle", root / "cache") as cluster:
            cluster.up()
            idle(cluster)


def idle(cluster):
    times = []
    for _ in range(20):
        began = time.monotonic()
        command = [Path(sys.executable).with_name("llmgw"), "ctl", "nodes"]
        subprocess.run(command, env=cluster.env, check=True, capture_output=True)
        times.append(time.monotonic() - began)
    report("ctl nodes", times, "s", 0.4)
    agent = cluster.child_of_up("agent", "run")
    before = sum(agent.cpu_times()[:4])
    time.sleep(IDLE)
    report(
        "idle agent with one replica, CPU",
        [(sum(agent.cpu_times()[:4]) - before) / IDLE * 100],
        "% of a core",
        1,
    )
    report("idle agent with one replica, resident memory", [agent.memory_info().rss / 1e6], "MB", 120)
