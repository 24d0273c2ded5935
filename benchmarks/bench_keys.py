"""What one more API key costs a real server and gateway, among few keys and among many."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import psutil

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from llmgw.store.database import Store
from tests.support.places import cache_folder
from tests.support.tables import add_keys
from tests.support.waiting import until

ROUNDS = 200


def cpu(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def measure(cluster, http, count):
    def status(key):
        return http.get("/models", headers={"x-api-key": key}).status_code

    with closing(Store(cluster.folder / "store" / "llmgw.db")) as store, store.writing() as db:
        last = add_keys(db, count)[-1]
    until(lambda: status(last) == 200)
    file = cluster.folder / "gateway" / "routes.json"
    until(lambda: file.stat().st_size > 150 * count)
    time.sleep(3)
    processes, waits = {name: cluster.processes[name] for name in ("server", "gateway")}, []
    before = {name: cpu(process) for name, process in processes.items()}
    for number in range(ROUNDS):
        began = time.perf_counter()
        key = cluster.admin.post("/keys", {"name": f"one-more-{count}-{number}"})["key"]
        assert status(key) == 200
        waits.append(1000 * (time.perf_counter() - began))
    for name, process in processes.items():
        report(
            f"{count:,} keys, the {name}'s CPU for one more",
            [1000 * (cpu(process) - before[name]) / ROUNDS],
            "ms",
        )
    report(f"{count:,} keys, from asking for a key to its first answer", waits, "ms")


def main():
    for count in (1000, 50_000):
        with tempfile.TemporaryDirectory() as folder, quiet_cluster(Path(folder), cache_folder()) as cluster:
            cluster.start_server()
            cluster.start_gateway()
            with httpx.Client(base_url=cluster.url, trust_env=False, timeout=60) as http:
                measure(cluster, http, count)
