"""What the end of a grace may stop, and what only a deadline may."""

from dataclasses import replace

import pytest

from llmgw.placement.dry_run import moves
from llmgw.placement.files import to_file, to_fleet
from llmgw.placement.planner import plan
from llmgw.proto.fleet import Claim, Failure
from tests.placement.fleets import World, draining, fleet, model, node, replica, stopped
from tests.placement.test_moves import on


def drained(*claims, gpus=3):
    return node("a", gpus, claims=claims)


def grace(keeps, ends=100, owner="operator"):
    return Claim(owner, "drain", ends, keeps=keeps)


@pytest.mark.parametrize("keeps", ["all", "last", "keep_serving", "none"])
def test_no_grace_stops_a_replica_whose_replacement_fails(keeps):
    nodes = [drained(grace(keeps)), node("b", 3), node("c", 3)]
    world = World(fleet(nodes, [model(replicas=3)], on("a", 3)), fails=lambda replica: True)
    last = world.run(until=3000)
    assert len(world.starts) > 10
    assert world.stops == []
    assert [(each.blocked, each.stops_at, each.why) for each in last.leaving] == [
        (True, None, "its replacement has failed")
    ] * 3
    world.fails = lambda replica: False
    assert world.run(until=4000).leaving == ()
    assert [stop.cause for _, stop, _ in world.stops] == ["replaced"] * 3


def test_the_deadline_stops_a_replica_whose_replacement_fails():
    nodes = [draining("a", deadline=500), node("b")]
    world = World(fleet(nodes, [model()], on("a", 1)), fails=lambda replica: True)
    assert [each.stops_at for each in world.run(until=400).leaving] == [500]
    world.run(until=600)
    assert [(old.id, now) for old, _, now in world.stops] == [("m0", 500)]


def test_a_failure_that_takes_its_node_with_it_is_not_mistaken_for_nowhere_to_go():
    nodes = [draining("a"), node("b", claims=(Claim("health"),))]
    failed = model(replicas=2, failures=(Failure(("b",), retry_at=50),))
    result = plan(fleet(nodes, [failed], on("a", 2)), 5000)
    assert (stopped(result), [each.blocked for each in result.leaving]) == ([], [True, True])


def test_nor_is_a_replacement_whose_node_has_gone_silent():
    running = [*on("a", 1), replica("new", "b", phase="starting", answers=False, created_at=1)]
    result = plan(fleet([draining("a"), node("b", silent=True)], [model()], running), 5000)
    assert "m0" not in stopped(result)


def test_a_failure_that_a_later_replacement_made_good_holds_nothing_up():
    recovered = model(replicas=2, failures=(Failure(("b",), retry_at=50),))
    running = [*on("a", 1), replica("new", "b", created_at=51)]
    assert stopped(plan(fleet([draining("a"), node("b", 1)], [recovered], running), 100)) == ["m0"]


@pytest.mark.parametrize(
    ("keeps", "keep_serving", "left", "why"),
    [
        ("all", 0, 3, "no --grace"),
        ("last", 0, 1, "the last replica"),
        ("last", 2, 2, "keep_serving 2"),
        ("keep_serving", 2, 2, "keep_serving 2"),
        ("keep_serving", 5, 3, "keep_serving 5"),
        ("keep_serving", 0, 0, ""),
        ("none", 2, 0, ""),
    ],
)
def test_a_grace_stops_only_what_its_claim_allows_and_the_dry_run_says_the_same(
    keeps, keep_serving, left, why
):
    full = fleet([drained(grace(keeps))], [model(replicas=3, keep_serving=keep_serving)], on("a", 3))
    world = World(to_fleet(to_file(full)))
    last = world.run()
    assert [each.blocked and why in each.why for each in last.leaving] == [True] * left
    gone = sorted(old.id for old, _, _ in world.stops)
    assert len(gone) == 3 - left
    assert [each.replica for each in plan(full, 0).leaving if each.stops_at] == gone
    assert sorted(move.replica for move in moves(full, 0) if move.action == "stop") == gone


def test_each_claim_has_its_own_time_and_its_own_floor():
    claims = grace("last", 100, "slurm"), grace("keep_serving", 200), grace("all", 10, "hold:rack:r1")
    world = World(fleet([drained(*claims)], [model(replicas=2)], on("a", 2)))
    world.run()
    assert [now for _, _, now in world.stops] == [100, 200]


def test_a_move_within_a_full_feed_keeps_keep_serving():
    nodes = [draining("a", pdu="p"), node("b", pdu="p")]
    world = World(fleet(nodes, [model(replicas=2, keep_serving=2)], on("a", 2), caps={"pdu:p": 1400}))
    world.run()
    assert world.stops == []


@pytest.mark.parametrize(("keeps", "keep_serving"), [("keep_serving", 1), ("last", 0)])
def test_a_drain_does_not_get_round_a_floor_by_preemption(keeps, keep_serving):
    models = [model(priority=2), model("low", keep_serving=keep_serving)]
    running = [*on("a", 1), replica("low", "b", model="low")]
    world = World(fleet([drained(grace(keeps)), node("b", 1)], models, running))
    (waits,) = world.run().leaving
    assert (world.stops, "preempting low" in waits.why) == ([], True)


@pytest.mark.parametrize(("priority", "victims"), [(0, ["spare"]), (1, [])])
def test_a_drain_preempts_a_model_that_can_spare_it_unless_that_would_preempt_in_turn(priority, victims):
    models = [model(priority=2), model("kept", keep_serving=1), model("spare", priority=priority)]
    running = [*on("a", 1), replica("kept", "b", model="kept"), replica("spare", "c", model="spare")]
    assert stopped(plan(fleet([draining("a"), node("b", 1), node("c", 1)], models, running), 0)) == victims


def test_a_replica_that_may_only_be_cut_off_outlives_the_grace():
    cut_off = replace(on("a", 1)[0], answers=False)
    assert stopped(plan(fleet([draining("a", silent=True)], [model()], [cut_off]), 5000)) == []


def test_an_update_on_a_full_fleet_goes_below_keep_serving_only_with_consent():
    world = World(fleet([node("a")], [model(replicas=2, keep_serving=2)], on("a", 2)))
    world.update("m")
    assert ([each.needs_consent for each in world.run().unplaced], world.stops) == ([True], [])
    world.change("m", may_interrupt=True)
    world.run()
    assert [each.version for each in world.serving("m")] == [2, 2]


def restarting(id, where, **more):
    return replica(id, where, restarting=True, **more)


@pytest.mark.parametrize("move", ["drain", "update"])
def test_a_move_waits_while_an_earlier_replacement_restarts(move):
    first, version = (draining("a"), 1) if move == "drain" else (node("a"), 2)
    nodes, models = [first, node("b"), node("c")], [model(replicas=2, version=version)]
    old, crashed = replica("old", "a"), restarting("crashed", "b", version=version)
    new = replica("new", "c", version=version)
    waits = plan(to_fleet(to_file(fleet(nodes, models, [old, crashed, new]))), 5000)
    assert (waits.start, waits.stop) == ((), ())
    assert [each.why for each in waits.leaving] == ["it waits for crashed to restart"] * (move == "drain")
    assert stopped(plan(fleet(nodes, models, [old, replace(crashed, restarting=False), new]), 0)) == ["old"]


@pytest.mark.parametrize("age", [-1, 1])
def test_a_scale_down_stops_the_replica_that_restarts(age):
    running = [replica("well", "a"), restarting("crashed", "b", created_at=age)]
    assert stopped(plan(fleet([node("a"), node("b")], [model()], running), 0)) == ["crashed"]


@pytest.mark.parametrize("cause", ["grace", "update", "preemption"])
def test_a_replica_that_restarts_does_not_count_towards_keep_serving(cause):
    models, nodes = [model(replicas=2, keep_serving=1)], [node("a", 1), node("b", 1)]
    running = [replica("well", "a", created_at=1), restarting("crashed", "b")]
    if cause == "grace":
        nodes[0] = draining("a", 1)
    elif cause == "update":
        models = [replace(models[0], version=2)]
    else:
        nodes = [nodes[0], node("b", 1, claims=(Claim("operator"),)), draining("c", 1)]
        models.append(model("high", priority=1))
        running.append(replica("high", "c", model="high"))
    assert stopped(plan(fleet(nodes, models, running), 5000)) == []
    running[1] = replace(running[1], restarting=False)
    assert len(plan(fleet(nodes, models, running), 5000).stop) == 1
