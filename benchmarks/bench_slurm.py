"""How quickly a node changes hands. It needs what the test hosts need."""

import io
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from benchmarks.figures import report
from llmgw.placement.lending.policy import SHORTEST_CALM
from tests.support import slurm_demand as demand
from tests.support.slurm_room import end, processes_named, set_up_slurm, slurm_room, submit
from tests.support.waiting import until

RUNS = 5
RUNS_BY_DEMAND = 3
NOTICE = 10
STUBBORN_JOB = "trap '' TERM; echo started; sleep 1000"


def round_trip(room):
    (replica,) = until(lambda: room.replicas(state="serving"))
    node = replica["shards"][0]["node"]
    (engine,), job = processes_named(room.hosts[node], "llama-server"), submit(room, node, "--gres=gpu:1")
    room.admin.post("/slurm/lend", {"nodes": [node]})
    until(lambda: not engine.is_running())
    stopped = time.monotonic()
    script = until(lambda: processes_named(room.hosts[node], "slurm_script"))[0]
    to_job = time.monotonic() - stopped
    room.admin.post("/slurm/reclaim", {"nodes": [node]})
    until(lambda: "DRAIN" in room.hosts["head"].run(f"scontrol show node {node}").stdout)
    end(room, job)
    until(lambda: not script.is_running())
    ended = time.monotonic()
    until(lambda: room.node(node)["state"] == "ready")
    return to_job, time.monotonic() - ended


def by_demand(room):
    """The job uses up its whole notice, and the model grows after the default `up_after`."""
    demand.wait_for_one_idle_node(room)
    # The policy lends nothing for a while after a take-back, which is no part of either figure.
    recalls = [each["at"] for each in room.get("/slurm")["auto"]["decisions"]]
    until(lambda: time.time() > max(recalls, default=0) + SHORTEST_CALM)
    submitted = time.monotonic()
    job = demand.submit(room, STUBBORN_JOB)
    until(lambda: demand.said(room, job))
    spiked = time.monotonic()
    with demand.spike(room):
        until(lambda: len(room.replicas()) == 2, timeout=120)
        placed = time.monotonic()
        until(lambda: demand.serving(room) == 2)
        served = time.monotonic()
        room.hosts["head"].run(f"scancel {job}")
    return spiked - submitted, served - spiked, placed - spiked - NOTICE


@contextmanager
def quiet_room(**options):
    cache = Path.home() / ".cache" / "llmgw-tests"
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(io.StringIO()),
        slurm_room(Path(scratch), cache, **options) as room,
    ):
        yield room


def time_commands():
    with quiet_room() as room:
        set_up_slurm(room)
        lending, reclaiming = zip(*(round_trip(room) for _ in range(RUNS)), strict=True)
    report("last engine stopped to queued job running", lending, "s", 5)
    report("last job ended to node ready", reclaiming, "s", 5)


def time_demand():
    with quiet_room(on_gpus=True) as room:
        room.apply(demand.growing_model())
        demand.use_own_slurm(room)
        demand.follow_demand(room, NOTICE)
        starting, growing, beyond = zip(*(by_demand(room) for _ in range(RUNS_BY_DEMAND)), strict=True)
    report("by demand: sbatch to running, with a node idle", starting, "s", 30)
    report(f"by demand: spike to a serving replica, with {NOTICE} s of notice", growing, "s")
    report("by demand: of that, beyond the notice and the load time", beyond, "s", 15)


def main():
    time_commands()
    time_demand()
