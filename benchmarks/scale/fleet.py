"""A real server, Temporal and gateway, with simulated nodes that run on a thread of this process."""

import asyncio
import re
import resource
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import uvloop

from benchmarks.bench_up import quiet_cluster
from benchmarks.scale.node import Node
from benchmarks.scale.runners import Runners
from llmgw.cli.config import load_config
from llmgw.control.models import changes
from llmgw.control.planning import reconcile
from llmgw.proto.views import IssuedNode
from llmgw.security import keys
from llmgw.security.credentials import Credentials
from llmgw.store import operations, replicas
from llmgw.store.database import Store
from tests.support.cluster import QUICK_CHAT
from tests.support.places import cache_folder

WAVE = 50


def model(number, replicas):
    profile = {"gpus": 2, "gpu_class": "h100"}
    return {"name": f"m{number}", "source": QUICK_CHAT, "replicas": replicas, "profiles": [profile]}


class Fleet:
    def __init__(self, cluster, rack_size):
        self._rack_size = rack_size
        self.cluster = cluster
        self.admin = cluster.admin
        self.nodes = []
        self._running = []
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runners = Runners()
        self._port = self._start(self._runners.listen()).result()

    def _start(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def close(self):
        async def stop():
            self._runners.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._start(stop()).result()

    def until(self, condition, what, every=0.25, timeout=1800):
        began = time.monotonic()
        while not condition():
            self.check()
            assert time.monotonic() - began < timeout, f"gave up waiting for {what}"
            time.sleep(every)

    def check(self):
        for name, process in self.cluster.processes.items():
            assert process.poll() is None, self.cluster.output(name)
        for running in self._running:
            if running.done():
                running.result()

    def _issue(self, number):
        name, key, rack = f"n{number:03}", keys.new_key(), number // self._rack_size
        issued = self.admin.post("/nodes/issue", {"node": name, "csr": keys.signing_request(key, name)})
        credentials = Credentials(self.cluster.folder / "simulated" / name)
        credentials.save(IssuedNode.model_validate(issued).certificates, key)
        labels = {"llmgw.io/rack": f"r{rack}", "llmgw.io/pdu": f"p{rack}"}
        return Node(name, labels, credentials, self.cluster.agent_api, self._port)

    def grow(self, size):
        """In waves, since this one process makes every node's handshakes, and must keep the others reporting."""
        while (have := len(self.nodes)) < size:
            with ThreadPoolExecutor(4) as pool:
                new = list(pool.map(self._issue, range(have, min(have + WAVE, size))))
            for node in new:
                self.nodes.append(node)
                self._runners.add(node)
                self._running.append(self._start(node.run()))
            self.until(lambda new=new: all(node.reported for node in new), "the nodes' reports", 0.05)
        self.until(lambda: [n["state"] for n in self.admin.get("/nodes")] == ["ready"] * size, "the nodes", 1)

    def apply(self, specs):
        self.admin.post("/apply", {"models": specs})
        self.until(lambda: self.engines() >= sum(spec["replicas"] for spec in specs), "the engines")
        self.settle()

    def _store(self):
        state = load_config(self.cluster.config).state_dir
        return closing(Store(state / "store" / "llmgw.db", migrate=False))

    def kill(self, node):
        """Cuts its power just after a report, which is the worst moment.

        Gives the seconds until the store has a new reservation for each of its replicas, and returns once they serve.
        """
        lost, engines = len(node.shards), self.engines()
        with self._store() as store:

            def reserved():
                with store.reading() as db:
                    return replicas.reserved_ids(db)

            before, died_at = reserved(), self._start(node.die()).result()
            self.until(lambda: len(reserved() - before) >= lost, "the replacements", 0.05, 120)
            took = time.monotonic() - died_at
        self.until(lambda: self.engines() == engines, "the replacements' engines")
        return took

    def seed(self, names, count):
        """Scales models as if their new replicas had already started. Each workflow then begins at `serving`."""
        config = load_config(self.cluster.config)
        by_name = {node.name: node for node in self.nodes}

        async def show(new):
            for replica in new:
                (shard,) = replica.shards
                by_name[shard.node].show(replica.id, replica.model, shard.gpus, "ready")

        with self._store() as store:
            for name in names:
                with store.writing() as db:
                    changes.scale(db, "benchmark", name, count)
                    assert reconcile.commit(db, reconcile.propose(db, config, time.time()))
                    new = [each for each in replicas.of_model(db, name) if each.phase == "pending"]
                    self._start(show(new)).result()
                    for replica in new:
                        node = by_name[replica.shards[0].node]
                        replicas.set_status(db, replica.id, node.name, node.shards[replica.id].status)
                        replicas.route(db, replica.id)

                def caught_up():
                    with store.reading() as db:
                        return not operations.unseen(db)

                self.until(caught_up, "the workflows", 0.5)

    def settle(self):
        """Waits until every model has its replicas, and the nodes run those and no others."""

        def settled():
            listed = self.admin.get("/models")
            whole = all(each["serving"] == each["replicas"] for each in listed)
            return whole and self.engines() == sum(each["replicas"] for each in listed)

        self.until(settled, "the replicas", 1 + len(self.nodes) / 250)

    def engines(self):
        return sum(len(node.shards) for node in self.nodes)

    def drain_rack(self, rack):
        """Returns once the operator is told that it is safe to power off."""
        held = self.admin.post("/facility/hold", {"domain": f"rack:r{rack}", "drain": True})
        path = f"/operations/{held['operation']}"
        self.until(lambda: "safe to power off" in self.admin.get(path)["step"], "the rack's drain", 0.5)
        assert not any(node.shards for node in self.rack(rack)), "an engine is left in the drained rack"

    def rack(self, number):
        return self.nodes[number * self._rack_size : (number + 1) * self._rack_size]

    def troubles(self):
        """What the nodes or the server took for a fault. Nothing that a benchmark does should be one."""
        recorded, older = [], {}
        while page := self.admin.get("/events", kind="system", limit=1000, **older):
            recorded += [event["what"] for event in page]
            older = {"before": page[0]["id"]}
        faults = [what for what in recorded if re.search(r" is (unreachable|lost)$| failed: ", what)]
        dead = tuple(f"node {node.name} " for node in self.nodes if node.dead)
        faults = [what for what in faults if not what.startswith(dead)]
        return faults + [why for node in self.nodes for why in node.broken]

    def parts(self):
        """The control plane's processes. Temporal's include the relay out of its network namespace."""
        server, gateway = (psutil.Process(self.cluster.processes[name].pid) for name in ("server", "gateway"))
        return {
            "server": [server],
            "Temporal": server.children(recursive=True),
            "gateway": [gateway, *gateway.children(recursive=True)],
        }

    def cpu(self):
        """Seconds so far, by part."""
        return {name: sum(sum(p.cpu_times()[:2]) for p in each) for name, each in self.parts().items()}

    def written(self):
        """The bytes that the server has written to files so far: the store, its log and its checkpoints."""
        return self.parts()["server"][0].io_counters().write_chars

    def memory(self):
        """Resident megabytes, by part."""
        return {name: sum(p.memory_info().rss for p in each) / 1e6 for name, each in self.parts().items()}


@contextmanager
def simulated_fleet(rack_size):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with (
        tempfile.TemporaryDirectory() as scratch,
        quiet_cluster(scratch, cache_folder()) as cluster,
    ):
        # The daemons get the usual limit, so that one which needs more must raise it itself.
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        cluster.start_server()
        cluster.start_gateway()
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        fleet = Fleet(cluster, rack_size)
        try:
            yield fleet
        finally:
            fleet.close()
