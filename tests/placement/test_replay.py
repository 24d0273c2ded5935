"""The scaler, the planner and the lending policy together, over a recorded load."""

import random

import pytest

from llmgw.config.fleet_file import FleetFile
from llmgw.placement.files import to_fleet
from llmgw.placement.replay import replay
from llmgw.proto.slurm_auto import AutoSettings, RecordedLoad
from llmgw.util.errors import BadInput

FILE = FleetFile.model_validate(
    {
        "nodes": [{"id": f"n{n}", "gpus": {"count": 4}} for n in range(6)],
        "models": [{"name": "m", "replicas": {"max": 99, "target": 10}, "profiles": [{"gpus": 2}]}],
    }
)


def run(rows, **settings):
    load = RecordedLoad(times=[1e9 + 60 * minute for minute in rows], models={"m": list(rows.values())})
    return replay(to_fleet(FILE), {"m": FILE.models[0]}, load, AutoSettings(**settings), 180)


def test_a_flat_load_keeps_its_nodes_and_a_spare_and_slurm_gets_the_rest():
    result = run({0: 40, 130: 40})
    assert [(loan.recalled_at, loan.lent_at < 600) for loan in result.loans] == [(None, True)] * 3
    assert (result.job_hours, result.possible_job_hours, result.short_gpu_hours) == (6, 8, 0)


def test_a_step_is_short_for_the_notice_and_the_load_time_and_no_longer():
    result = run({0: 20, 100: 20, 101: 120, 120: 120})
    assert result.requeues == len(result.loans) == 4
    assert all(6000 < loan.recalled_at <= 6080 for loan in result.loans)
    assert result.longest_shortage in (300, 360)


def test_it_does_not_look_ahead():
    past = {0: 20, 30: 70, 60: 20, 100: 20}
    calm, stormy = (run(past | {101: later, 130: later}).loans for later in (20, 120))
    assert [(each.node, each.lent_at) for each in calm] == [(each.node, each.lent_at) for each in stormy]


def test_a_load_that_wavers_does_not_make_nodes_flap():
    waver = random.Random(1)
    result = run({minute: 45 + waver.uniform(-14, 14) for minute in range(0, 600, 2)})
    assert result.loans
    assert result.requeues <= 2


def test_only_the_nodes_that_are_named_are_lent():
    assert [loan.node for loan in run({0: 10, 30: 10}, nodes=["n5"]).loans] == ["n5"]
    with pytest.raises(BadInput, match="no node 'n9'"):
        run({0: 10, 30: 10}, nodes=["n9"])
