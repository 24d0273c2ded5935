"""A control plane with 500 simulated nodes and 1,000 replicas. LLMGW_BENCH_NODES sets another size."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.figures import report
from benchmarks.scale.fleet import model, simulated_fleet

NODES = int(os.environ.get("LLMGW_BENCH_NODES", "500"))
STEP = 50
RACK = 20
MODELS = 10
PER_NODE = 2
IDLE = 60
"""A poll and the server's tidying each come round once a minute."""
CALM = 15
"""Temporal goes on working for some seconds after the last replica has started."""


def grow(fleet, size, at_rest):
    """CPU milliseconds for each node that joins and is given its replicas, above what the others cost at rest."""
    added, before, began = size - len(fleet.nodes), sum(fleet.cpu().values()), time.monotonic()
    fleet.grow(size)
    fleet.apply([model(number, size * PER_NODE // MODELS) for number in range(MODELS)])
    anyway = sum(at_rest[0].values()) / 100 * (time.monotonic() - began)
    return (sum(fleet.cpu().values()) - before - anyway) / added * 1000


def idle(fleet, seconds):
    """Percent of a core and megabytes, by part."""
    time.sleep(CALM)
    before, began = fleet.cpu(), time.monotonic()
    time.sleep(seconds)
    took = time.monotonic() - began
    return {part: (now - before[part]) / took * 100 for part, now in fleet.cpu().items()}, fleet.memory()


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
    before, began = sum(fleet.cpu().values()), time.monotonic()
    fleet.drain_rack(rack)
    what = f"draining a rack with {held[rack].total()} replicas of {len(held[rack])} models"
    report(what, [time.monotonic() - began], "s", 60)
    report("  the control plane's CPU for it", [sum(fleet.cpu().values()) - before], "s")
    assert sum(each["serving"] for each in fleet.admin.get("/models")) == NODES * PER_NODE


def compare(what, unit, small, large):
    print(f"  {what}: {small:.3g} {unit} at {STEP} nodes, {large:.3g} {unit} at {NODES}")
    if min(small, large) > 0:
        report("  ratio", [large / small], "times", 1)
    else:
        print("    no ratio: the cost is lost in the noise, so run it again on a quiet machine")


def main():
    with simulated_fleet(RACK) as fleet:
        # The first replica pays for imports and for preparing the weights, which no later node does.
        fleet.grow(1)
        fleet.apply([model(0, PER_NODE)])
        one = idle(fleet, 15)
        joining_small = grow(fleet, STEP, one)
        small = idle(fleet, 30)
        # Only the first and the last nodes start their replicas step by step, which would take minutes for all.
        fleet.grow(NODES - STEP)
        fleet.seed([f"m{number}" for number in range(MODELS)], (NODES - STEP) * PER_NODE // MODELS)
        joining_large = grow(fleet, NODES, idle(fleet, 30))
        cpu, memory = large = idle(fleet, IDLE)
        report(f"idle with {NODES} nodes and {fleet.engines()} replicas, CPU", [sum(cpu.values())], "%", 30)
        report("idle, resident memory", [sum(memory.values())], "MB", 1500)
        for part in cpu:
            print(f"    {part}: {cpu[part]:.1f}% of a core, {memory[part]:.0f} MB")
        for index, (what, unit) in enumerate((("idle CPU", "%"), ("memory", "MB"))):
            least, less, most = (sum(each[index].values()) for each in (one, small, large))
            compare(
                f"{what} for each added node", unit, (less - least) / (STEP - 1), (most - least) / (NODES - 1)
            )
        compare("CPU for a node to join and start its replicas", "ms", joining_small, joining_large)
        report("ctl nodes", [list_nodes(fleet) for _ in range(7)], "s", 1)
        drain(fleet)
        troubles = fleet.troubles()
        report("nodes taken for silent, failed replicas and broken streams", [len(troubles)], "in all", 0)
        for trouble in troubles[:5]:
            print(f"    {trouble}")
