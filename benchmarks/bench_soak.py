"""An hour of steady churn on a small simulated fleet. LLMGW_SOAK_MINUTES sets another length.

Each minute is the same round, and ends with a sample. The first third is warm-up. A figure *grows* if its median
over the last third is above that over the middle third by more than its allowance.
"""

import asyncio
import os
import threading
import time
from collections import Counter
from contextlib import contextmanager
from statistics import median

import httpx

from benchmarks.figures import report
from benchmarks.scale.fleet import model, simulated_fleet
from llmgw.clients.temporal import connect
from llmgw.security.credentials import Credentials
from tests.support.cluster import PLAIN_HTTP

MINUTES = int(os.environ.get("LLMGW_SOAK_MINUTES", "60"))
NODES, RACK, MODELS, REPLICAS = 24, 4, 6, 3
REQUESTS_A_SECOND = 4
MEMORY_ALLOWED = 0.03
DESCRIPTORS_ALLOWED = 3
LONGEST_HISTORY = 600
"""A workflow continues as new once it has 500 events, at its next rest."""


@contextmanager
def requests(fleet):
    outcomes, stop = Counter(), threading.Event()
    headers = {"authorization": f"Bearer {fleet.cluster.key}"}

    def ask():
        with httpx.Client(base_url=fleet.cluster.url, headers=headers, timeout=60, **PLAIN_HTTP) as http:
            while not stop.wait(1 / REQUESTS_A_SECOND):
                # Never the same prompt, so that whatever remembers prompts has to forget them too.
                body = {"model": f"m{outcomes.total() % MODELS}", "prompt": os.urandom(600).hex()}
                try:
                    outcomes[http.post("/completions", json=body).status_code] += 1
                except httpx.TransportError as error:
                    outcomes[repr(error)] += 1

    (client := threading.Thread(target=ask)).start()
    try:
        yield outcomes
    finally:
        stop.set()
        client.join()


def churn(fleet, number):
    rack = number % (NODES // RACK)
    fleet.drain_rack(rack)
    fleet.admin.post("/facility/release", {"domain": f"rack:r{rack}"})
    busy = [node for node in fleet.nodes if node.shards]
    node = busy[number % len(busy)]
    path = f"/operations/{fleet.admin.post(f'/nodes/{node.name}/drain')['operation']}"
    fleet.until(lambda: fleet.admin.get(path)["state"] == "done", "the drain", 1)
    fleet.admin.post(f"/nodes/{node.name}/uncordon")
    for replicas in (REPLICAS + 1, REPLICAS):
        fleet.admin.post("/scale", {"model": f"m{number % MODELS}", "replicas": replicas})
        fleet.settle()


async def histories(client):
    """The number of events of each running workflow."""
    ids = [each.id async for each in client.list_workflows("ExecutionStatus = 'Running'")]
    return [(await client.get_workflow_handle(id).describe()).history_length for id in ids]


def sample(fleet, lengths):
    folder = fleet.cluster.folder
    return {
        "memory": fleet.memory(),
        "descriptors": {part: sum(p.num_fds() for p in each) for part, each in fleet.parts().items()},
        "workflows": len(lengths),
        "longest": max(lengths),
        "disk": sum(file.stat().st_size for file in folder.rglob("*.db")) / 1e6,
    }


def thirds(samples, read):
    third = len(samples) // 3
    return median(map(read, samples[-2 * third : -third])), median(map(read, samples[-third:]))


def judge(samples):
    for part in samples[0]["memory"]:
        middle, last = thirds(samples, lambda each, part=part: each["memory"][part])
        what = f"{part}: memory from {middle:.0f} to {last:.0f} MB, growth"
        report(what, [(last / middle - 1) * 100], "%", MEMORY_ALLOWED * 100)
        middle, last = thirds(samples, lambda each, part=part: each["descriptors"][part])
        report(
            f"{part}: descriptors from {middle:g} to {last:g}", [last - middle], "more", DESCRIPTORS_ALLOWED
        )
    middle, last = thirds(samples, lambda each: each["workflows"])
    report(f"running workflows from {middle:g} to {last:g}", [last - middle], "more", 0)
    report("longest history", [max(each["longest"] for each in samples)], "events", LONGEST_HISTORY)
    middle, last = thirds(samples, lambda each: each["disk"])
    report(
        "databases, which keep what has ended for a time", [(last - middle) * 3 * 60 / MINUTES], "MB an hour"
    )


def main():
    with simulated_fleet(RACK) as fleet, asyncio.Runner() as runner:
        fleet.grow(NODES)
        fleet.apply([model(number, REPLICAS) for number in range(MODELS)])
        credentials = Credentials(fleet.cluster.folder / "pki")
        temporal = runner.run(connect(lambda: fleet.cluster.agent_api, credentials, "soak"))
        samples, began, before = [], time.monotonic(), sum(fleet.cpu().values())
        with requests(fleet) as outcomes:
            # On a busy machine the rounds are fewer, and the hour no longer.
            while (started := time.monotonic()) < began + 60 * MINUTES or len(samples) < 3:
                churn(fleet, len(samples))
                time.sleep(max(started + 60 - time.monotonic(), 3))
                samples.append(last := sample(fleet, runner.run(histories(temporal))))
                parts = [f"{p} {mb:.0f} MB {last['descriptors'][p]} fds" for p, mb in last["memory"].items()]
                parts += [f"{last['workflows']} workflows, the longest {last['longest']} events"]
                print(f"    round {len(samples)}: {', '.join(parts)}", flush=True)
        took = time.monotonic() - began
        report(f"{len(samples)} rounds", [took / 60], "min")
        report("the control plane's CPU", [(sum(fleet.cpu().values()) - before) / took * 100], "% of a core")
        failed = outcomes.total() - outcomes[200]
        report(f"of {outcomes.total():,} requests {dict(outcomes)}", [failed], "failed", 0)
        troubles = fleet.troubles()
        report(f"silent nodes, failures and broken streams {troubles[:3]}", [len(troubles)], "in all", 0)
        judge(samples)
