"""How well GPUs follow demand: `llmgw plan --replay` over generated weeks, scored here from its loans alone."""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from itertools import groupby
from pathlib import Path

import numpy

from benchmarks.figures import report

WEEKS = 3
WEEK, DAY, STEP = 7 * 1440, 1440, 10
"""In minutes, as are all times here."""
NOTICE, LOAD_TIME = 2, 3
TARGET, NODE_GPUS = 32, 8
MODELS = {"large": (8, 400), "mid": (4, 400), "small": (1, 800)}
"""A replica's GPUs, and the requests in flight at the height of a working day."""


def week(rng, height, spikes):
    """Nights have a third of the day's load and weekends 70%. The noise of one row lasts into the next."""
    busiest, noise, rows = rng.uniform(13, 17) * 60, 0.0, []
    for minute in range(0, WEEK + 1, STEP):
        daily = (2 + math.cos(2 * math.pi * (minute - busiest) / DAY)) / 3
        noise = 0.8 * noise + rng.gauss(0, 0.05)
        rows.append(height * daily * (0.7 if minute >= 5 * DAY else 1) * math.exp(noise))
    for _ in range(spikes):
        # It is there in full by the next row, and fades over 20 to 90 minutes.
        first, rise, length = rng.randrange(len(rows)), rng.uniform(0.3, 1), rng.randint(2, 9)
        for row in range(first, min(first + length, len(rows))):
            rows[row] *= 1 + rise * (1 - (row - first) / length)
    return [round(each) for each in rows]


def need_of(load):
    """GPUs, by the minute."""
    minutes, rows = numpy.arange(WEEK), numpy.arange(0, WEEK + 1, STEP)
    return sum(
        numpy.ceil(numpy.interp(minutes, rows, load[name]) / TARGET) * MODELS[name][0] for name in load
    )


def replayed(load, nodes, folder):
    fleet = {
        "nodes": [
            {"id": f"gpu{n:02}", "labels": {"llmgw.io/rack": f"r{n // 6}"}, "gpus": {"count": NODE_GPUS}}
            for n in range(nodes)
        ],
        "models": [
            {
                "name": name,
                "replicas": {"min": 1, "max": 500, "target": TARGET},
                "profiles": [{"engine": "vllm", "gpus": gpus}],
            }
            for name, (gpus, _) in MODELS.items()
        ],
    }
    monday, lines = datetime(2026, 1, 5, tzinfo=UTC), [",".join(["time", *load])]
    for row, values in enumerate(zip(*load.values(), strict=True)):
        lines.append(",".join([(monday + timedelta(minutes=row * STEP)).isoformat(), *map(str, values)]))
    (folder / "fleet.yaml").write_text(json.dumps(fleet))
    (folder / "load.csv").write_text("\n".join(lines))
    command = [sys.executable, "-m", "llmgw", "plan", folder / "fleet.yaml", "--replay", folder / "load.csv"]
    flags = ["--notice", f"{NOTICE}m", "--load-time", f"{LOAD_TIME}m", "--json"]
    began = time.monotonic()
    printed = subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed)["loans"], time.monotonic() - began


def score(loans, need, nodes):
    """The yield and the shortfall, in percent."""
    minutes, away, hours = numpy.arange(len(need)), {}, 0
    for loan in loans:
        start = loan["lent_at"] / 60
        end = len(need) if loan["recalled_at"] is None else loan["recalled_at"] / 60
        hours += (end - start) // 60
        during = (start <= minutes) & (minutes < end + NOTICE + LOAD_TIME)
        away[loan["node"]] = away.get(loan["node"], False) | during
    short = numpy.maximum(0, need - (nodes - sum(away.values())) * NODE_GPUS)
    # At best, the n-th node is lent whenever the need fits on those before it.
    possible = sum(
        len(list(run)) // 60 for n in range(nodes) for free, run in groupby(need <= n * NODE_GPUS) if free
    )
    return 100 * hours / possible, 100 * short.sum() / need.sum()


def measure(what, spikes, folder):
    results = []
    for seed in range(WEEKS):
        rng = random.Random(seed)
        load = {name: week(rng, height, spikes) for name, (_, height) in MODELS.items()}
        need = need_of(load)
        nodes = math.ceil(need.max() / NODE_GPUS)
        loans, seconds = replayed(load, nodes, folder)
        results.append((*score(loans, need, nodes), len(loans), seconds, nodes))
    yields, shortfalls, loans, seconds, nodes = zip(*results, strict=True)
    print(f"  {what}, on the {min(nodes)} to {max(nodes)} nodes that each week's peak needs")
    report("  yield", yields, "% of the whole hours that unneeded nodes had", 80, at_least=True)
    report("  shortfall", shortfalls, "% of inference's need", 0.1)
    report("  loans", loans, "a week")
    report("  replaying a week", seconds, "s", 60)


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure("daily and weekly cycles with noise", 0, Path(folder))
        measure("the same, and a spike a day for each model", 7, Path(folder))
