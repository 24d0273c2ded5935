"""Which sick nodes `health.repair` takes in hand."""

import time
from dataclasses import replace

import pytest

from llmgw.activities.control.turns import Turns
from llmgw.config.health import HealthSettings
from llmgw.control.health import limits, repairs
from llmgw.control.maintenance import claims as commands
from llmgw.control.maintenance import turns
from llmgw.control.slurm import cluster as slurm
from llmgw.proto.reports import FEATURES
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.turns import Order, StepEnd
from llmgw.store import claims, fault_history, replicas
from llmgw.store import turns as stored
from llmgw.store.fault_history import History
from llmgw.util.errors import Refused
from tests.control.test_attention import listed
from tests.control.test_gpu_faults import ONE_GPU, cards, change_gpu, sicken
from tests.support.stored import add_model, add_node, reconcile, serve_all

HOUR = 3600


@pytest.fixture
def state(state):
    settings = {"health": HealthSettings(repair=True), "drain_grace": 1}
    return replace(state, config=state.config.model_copy(update=settings))


def add(db, *names, **machine):
    for name in names:
        add_node(db, name, **{"gpus": cards(2), "features": FEATURES, "own_unit": True} | machine)


def look(db, state, after=HOUR):
    """Gives the nodes that are being repaired afterwards."""
    now = time.time() + after
    for _ in range(2):
        if decision := repairs.decide(db, state.config, now):
            repairs.carry_out(db, state.config, decision, now)
    return [turn.node for turn in stored.all_under_way(db)]


def end_repair(db, node, error=""):
    while turn := stored.under_way(db, node):
        order = Order(owner="repair", attempt=turn.attempt, step=turn.step)
        turns.end_step(db, StepEnd(node=node, order=order, error=error))


def mend(db, state, node):
    change_gpu(db, state, node, 0, fault=None, unusable=None)
    end_repair(db, node)


def test_nodes_are_repaired_after_the_delay_one_at_a_time_and_a_failure_keeps_its_place(db, state):
    add(db, "n1", "n2")
    sicken(db, state, "n2")
    sicken(db, state, "n1", remedy="reboot", cause="Xid 79")
    assert look(db, state, after=0) == []
    assert look(db, state) == ["n2"]
    assert claims.get(db, "n2", "repair").keeps == "all"
    end_repair(db, "n2", error="its check failed")
    assert look(db, state) == []
    assert "the repair of n2" in fault_history.get(db, "n1").unrepaired
    repairs.begin(db, state.config, "ann", "n2", time.time())
    mend(db, state, "n2")
    assert look(db, state) == ["n1"]


def test_two_servers_that_decide_together_begin_one_repair(db, state):
    add(db, "n1", "n2")
    for node in ("n1", "n2"):
        sicken(db, state, node)
    for node in ("n1", "n1", "n2"):
        repairs.carry_out(db, state.config, repairs.Decision(node), time.time() + HOUR)
    assert [turn.node for turn in stored.all_under_way(db)] == ["n1"]


def test_a_fault_that_keeps_coming_back_is_left_for_a_day(db, state):
    add(db, "n1")
    for _ in range(2):
        sicken(db, state, "n1")
        assert look(db, state) == ["n1"]
        mend(db, state, "n1")
    sicken(db, state, "n1")
    assert look(db, state) == []
    assert "not being repaired: it has had 2 repairs" in listed(db, state)["gpu_fault"].detail
    assert look(db, state, after=26 * HOUR) == ["n1"]


def test_a_fault_of_many_nodes_is_only_reported_even_when_some_have_recovered(db, state):
    add(db, "n1", "n2", "n3")
    for node in ("n1", "n2", "n3"):
        sicken(db, state, node)
    change_gpu(db, state, "n3", 0, fault=None, unusable=None)
    assert look(db, state) == []
    problem = listed(db, state)["gpu_fault"]
    assert problem.names == ["n1", "n2"] and "began on 3 nodes" in problem.detail


@pytest.mark.parametrize(
    ("others", "together"), [([], 1), ([-500, 500], 2), ([-500, -100, 601], 3), ([1, 600], 3)]
)
def test_faults_are_together_if_one_period_holds_them_all(others, together):
    histories = {f"n{at}": History(onsets=[at]) for at in (0, *others)}
    assert limits.fell_sick_with("n0", histories) == together


@pytest.mark.parametrize(
    ("machine", "prepare", "why"),
    [
        ({}, lambda db, state: sicken(db, state, "n1", 1, "replace"), "must be replaced"),
        ({}, lambda db, _: commands.cordon_all(db, "ann", ["n1"], "fan"), "out of service"),
        (
            {},
            lambda db, _: slurm.enable(db, "ann", EnableRequest(controller="n1", nodes=["n1"])),
            "controller",
        ),
        ({"services": ["server"]}, None, "llmgw's head"),
        ({"own_unit": False}, None, "does not run as root"),
    ],
)
def test_some_nodes_are_never_repaired_unasked(db, state, machine, prepare, why):
    add(db, "n1", **machine)
    sicken(db, state, "n1")
    if prepare:
        prepare(db, state)
    assert look(db, state) == []
    assert why in fault_history.get(db, "n1").unrepaired


def test_a_node_is_repaired_only_once_its_replicas_have_somewhere_to_go(db, state):
    add(db, "n1")
    add_model(db, profiles=ONE_GPU)
    reconcile(db, state)
    serve_all(db)
    sicken(db, state, "n1", 1)
    assert look(db, state) == []
    assert "replica of m cannot move" in fault_history.get(db, "n1").unrepaired
    add(db, "n2")
    assert look(db, state) == ["n1"]


def test_an_admin_cannot_repair_a_healthy_node_or_a_worn_card(db, state):
    add(db, "n1")
    with pytest.raises(Refused, match="no GPU of n1 has a fault"):
        repairs.begin(db, state.config, "ann", "n1", 0)
    sicken(db, state, "n1", remedy="replace")
    with pytest.raises(Refused, match="accept-gpus n1"):
        repairs.begin(db, state.config, "ann", "n1", 0)


def due(db, node):
    turn = stored.under_way(db, node)
    return Order(owner="repair", attempt=turn.attempt, step=turn.step)


def switch_off(db, state):
    return replace(state, config=state.config.model_copy(update={"health": HealthSettings()}))


def spread(db, state):
    for node in ("n2", "n3"):
        sicken(db, state, node)


def cordon(db, _):
    commands.cordon_all(db, "ann", ["n1"], "fan")


def hold(db, _):
    claims.put(
        db, claims.Claim(node="n1", owner="hold:rack:r1", effect="cordon", reason="", author="ann", since=0)
    )


@pytest.mark.parametrize("step", ["drain", "reset", "reboot"])
@pytest.mark.parametrize("change", [switch_off, spread, cordon, hold, None])
def test_a_repair_that_nobody_asked_for_is_called_off_when_a_limit_is_reached_later(db, state, step, change):
    add(db, "n1", "n2", "n3")
    sicken(db, state, "n1")
    assert look(db, state) == ["n1"]
    while (order := due(db, "n1")).step != step:
        turns.end_step(db, StepEnd(node="n1", order=order, needs_reboot=True))
    state = (change and change(db, state)) or state
    if step == "drain":
        Turns(state)._end_step(db, StepEnd(node="n1", order=order))
    else:
        repairs.reconsider(db, state.config, "n1", order)
    assert bool(stored.under_way(db, "n1")) == (change is None)
    assert bool(claims.get(db, "n1", "repair")) == (change is None or step != "drain")


def test_an_admins_repair_is_not_called_off(db, state):
    add(db, "n1")
    sicken(db, state, "n1")
    look(db, state)
    end_repair(db, "n1", error="its check failed")
    repairs.begin(db, state.config, "ann", "n1", time.time())
    cordon(db, state)
    repairs.reconsider(db, switch_off(db, state).config, "n1", due(db, "n1"))
    assert stored.under_way(db, "n1")


@pytest.mark.parametrize("moves", [1, 2])
def test_no_repair_begins_whose_drain_would_preempt_another_model(db, state, moves):
    add(db, "n1", gpus=cards(moves + 1))
    add_model(db, profiles=ONE_GPU, priority=10, replicas=moves)
    reconcile(db, state)
    serve_all(db)
    used = {replica.shards[0].gpus[0] for replica in replicas.every(db)}
    sicken(db, state, "n1", min(set(range(moves + 1)) - used))
    add(db, "n2", gpus=cards(moves))
    add_model(db, "lesser", profiles=ONE_GPU)
    reconcile(db, state)
    serve_all(db)
    assert look(db, state) == []
    assert "without preempting" in fault_history.get(db, "n1").unrepaired
    add(db, "n3")
    assert look(db, state) == ["n1"]
