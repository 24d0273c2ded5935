"""A control plane with 2,000 simulated nodes and 4,000 replicas. LLMGW_BENCH_NODES sets another size."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.figures import report
from benchmarks.scale.fleet import model, simulated_fleet

NODES = int(os.environ.get("LLMGW_BENCH_NODES", "2000"))
RACK = 20
MODELS = 10
PER_NODE = 2
IDLE = 60
"""A poll and the server's tidying each come round once a minute."""
CALM = 15
"""Temporal goes on working for some seconds after the last replica has started."""
DEATHS = 3


def build(fleet):
    """One replica of each model starts step by step. The others are seeded."""
    began = time.monotonic()
    fleet.grow(MODELS)
    fleet.apply([model(number, 1) for number in range(MODELS)])
    fleet.grow(NODES)
    report(f"{NODES} nodes have joined after", [time.monotonic() - began], "s")
    fleet.seed([f"m{number}" for number in range(MODELS)], NODES * PER_NODE // MODELS)
    report(f"{fleet.engines()} replicas serve after", [time.monotonic() - began], "s")


def idle(fleet):
    time.sleep(CALM)
    before, written, began = fleet.cpu(), fleet.written(), time.monotonic()
    time.sleep(IDLE)
    took, memory = time.monotonic() - began, fleet.memory()
    cpu = {part: (now - before[part]) / took * 100 for part, now in fleet.cpu().items()}
    report("idle, CPU", [sum(cpu.values())], "% of a core", 50)
    report("idle, resident memory", [sum(memory.values())], "MB", 3000)
    for part in cpu:
        print(f"    {part}: {cpu[part]:.1f}% of a core, {memory[part]:.0f} MB")
    report("idle, written by the server", [(fleet.written() - written) / took / 1000], "kB/s")


def list_nodes(fleet):
    began = time.monotonic()
    command = [Path(sys.executable).with_name("llmgw"), "ctl", "nodes"]
    done = subprocess.run(command, env=fleet.cluster.env, check=True, capture_output=True, text=True)
    took = time.monotonic() - began
    assert done.stdout.count(" ready ") == len(fleet.nodes)
    return took


def drain(fleet):
    held = {
        number: Counter(shard.model for node in fleet.rack(number) for shard in node.shards.values())
        for number in range(NODES // RACK)
    }
    full = [number for number, models in held.items() if models.total() >= RACK * PER_NODE]
    rack = min(full, key=lambda number: (-len(held[number]), held[number].total()))
    began = time.monotonic()
    fleet.drain_rack(rack)
    what = f"draining a rack with {held[rack].total()} replicas of {len(held[rack])} models"
    report(what, [time.monotonic() - began], "s", 60)
    assert sum(each["serving"] for each in fleet.admin.get("/models")) == NODES * PER_NODE


def lose_a_node(fleet):
    time.sleep(CALM / 3)
    return fleet.kill(max(fleet.nodes, key=lambda node: len(node.shards)))


def main():
    with simulated_fleet(RACK) as fleet:
        build(fleet)
        idle(fleet)
        report("ctl nodes", [list_nodes(fleet) for _ in range(7)], "s", 1)
        drain(fleet)
        times = [lose_a_node(fleet) for _ in range(DEATHS)]
        report("from a node's death until its replicas' replacements are placed", times, "s", 12)
        troubles = fleet.troubles()
        report("live nodes taken for silent, failed replicas, broken streams", [len(troubles)], "in all", 0)
        for trouble in troubles[:5]:
            print(f"    {trouble}")
