import random

import pytest

from llmgw.proto.reports import Load
from llmgw.server.agent_api.loads import AT_ONCE, Loads


def flush(loads, stored):
    due = loads.due(loads.latest.keys())
    stored |= due
    loads.written(due)
    return due


def fleet(size):
    loads, stored = Loads(), {str(node): Load(power=1000) for node in range(size)}
    for node, load in stored.items():
        loads.take(node, load)
    loads.written(stored)
    return loads, stored


def test_nothing_is_written_twice_and_a_step_or_a_change_of_memory_goes_before_noise():
    loads, stored = fleet(500)
    assert flush(loads, stored) == {}
    for node in stored:
        loads.take(node, Load(power=1010))
    loads.take("7", Load(power=5000))
    loads.take("8", Load(power=1000, foreign_memory=2**30))
    first = flush(loads, stored)
    assert len(first) == AT_ONCE and {"7", "8"} <= first.keys()
    assert sum(len(flush(loads, stored)) for _ in range(500 // AT_ONCE + 2)) == 500 - AT_ONCE
    assert stored == loads.latest


def test_a_reading_that_comes_during_a_write_is_not_lost():
    loads, stored = fleet(1)
    loads.take("0", Load(power=2000))
    due = loads.due({"0"})
    loads.take("0", Load(power=1000))
    loads.written(due)
    assert flush(loads, stored) == {"0": Load(power=1000)}


@pytest.mark.parametrize("busy", [0.1, 0.5, 0.9])
def test_samples_of_what_is_stored_add_up_to_the_energy_that_was_drawn(busy):
    (loads, stored), chance = fleet(400), random.Random(0)
    levels = [[Load(power=base + noise) for noise in range(-100, 101, 20)] for base in (1000, 5000)]
    drawn = sampled = 0
    for second in range(900):
        for node in range(second % 5, 400, 5):
            loads.take(str(node), chance.choice(levels[chance.random() < busy]))
        flush(loads, stored)
        if second > 100 and second % 10 == 0:
            drawn += sum(load.power for load in loads.latest.values())
            sampled += sum(load.power for load in stored.values())
    assert sampled == pytest.approx(drawn, rel=0.03)
