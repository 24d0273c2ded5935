from dataclasses import replace

import pytest

from llmgw.placement.dry_run import moves
from llmgw.placement.planner import plan
from llmgw.proto.fleet import Claim, Plan
from llmgw.proto.models import Profile
from tests.placement.fleets import World, draining, fleet, model, node, replica, started, stopped


def on(where, count, name="m"):
    return [replica(f"{name}{index}", where, (index,), name) for index in range(count)]


def never_below(world, count):
    def check(before, result):
        assert len(world.serving("m")) >= count

    return check


def test_a_drain_moves_one_replica_of_each_model_at_a_time():
    running = [*on("a", 2), replica("other", "a", (2,), "other")]
    result = plan(fleet([draining("a", 4), node("b", 4)], [model(replicas=2), model("other")], running), 0)
    assert ([start.model for start in result.start], result.stop) == (["m", "other"], ())
    assert [(each.stops_at, "turn" in each.why) for each in result.leaving] == [
        (None, False),
        (None, True),
        (None, False),
    ]


def test_the_grace_stops_only_the_replica_that_has_nowhere_to_go():
    crowded = fleet([draining("a", 3), node("b")], [model(replicas=3)], on("a", 3))
    early = plan(crowded, 0)
    assert ([each.stops_at for each in early.leaving], early.wake_at) == ([None, None, 100], 100)
    assert stopped(plan(crowded, 100)) == ["m2"]
    assert [(move.action, move.at) for move in moves(crowded, 0)] == [
        ("move", None),
        ("move", None),
        ("stop", 100),
    ]


def test_the_earliest_deadline_does_not_wait_for_a_loading_replacement():
    claims = Claim("operator", "drain", 10, 500), Claim("hold:rack:r1", "drain", 100, 200)
    running = [replica("old", "a"), replica("new", "b", phase="starting")]
    moving = fleet([node("a", claims=claims), node("b")], [model()], running)
    assert (stopped(plan(moving, 199)), stopped(plan(moving, 200))) == ([], ["old"])


def test_a_loading_replica_leaves_a_draining_node_at_once():
    result = plan(fleet([draining("a"), node("b")], [model()], [replica("r", "a", phase="starting")]), 0)
    assert (stopped(result), started(result)) == (["r"], ["b"])


def test_ending_a_drain_stops_the_replacement_that_still_loads():
    running = [replica("old", "a"), replica("new", "b", phase="starting")]
    assert stopped(plan(fleet([node("a"), node("b")], [model()], running), 0)) == ["new"]


def test_a_move_within_a_full_feed_waits_for_the_grace_and_then_goes_one_by_one():
    nodes = [draining("a", pdu="p"), node("b", pdu="p")]
    world = World(fleet(nodes, [model(replicas=2)], on("a", 2), caps={"pdu:p": 1400}))
    assert plan(world.fleet, 0).start == ()
    world.run(check=never_below(world, 1))
    assert [r.shards[0].node for r in world.serving("m")] == ["b", "b"]


def test_an_update_with_room_never_serves_fewer_and_keeps_the_spread():
    world = World(fleet([node("a", rack="r1"), node("b", rack="r2")], [model(replicas=2)]))
    world.run()
    world.update("m")
    world.run(check=never_below(world, 2))
    assert sorted((r.version, r.shards[0].node) for r in world.serving("m")) == [(2, "a"), (2, "b")]


@pytest.mark.parametrize("hints", [True, False])
def test_an_update_on_a_full_fleet_keeps_its_room_from_a_model_that_waits(hints):
    world = World(fleet([node("a", 3)], [model("a-rival"), model(replicas=3)], on("a", 3)), hints=hints)
    world.update("m")
    world.run(check=never_below(world, 2))
    assert [r.version for r in world.serving("m")] == [2, 2, 2]


def test_a_bad_update_on_a_full_fleet_gives_the_slot_back_and_takes_no_other():
    world = World(fleet([node("a")], [model(replicas=2)], on("a", 2)), fails=lambda r: r.version == 2)
    world.update("m")
    last = world.run(check=never_below(world, 1))
    assert ([r.version for r in world.serving("m")], len(world.stops), len(last.unplaced)) == ([1, 1], 1, 1)


def test_nothing_is_stopped_for_a_version_that_would_not_fit_and_the_old_one_scales_up():
    world = World(fleet([node("a")], [model()], on("a", 1)))
    world.update("m", Profile(gpus=4), replicas=2, may_interrupt=True)
    last = world.run()
    assert ([r.version for r in world.serving("m")], world.stops, len(last.unplaced)) == ([1, 1], [], 1)


def test_the_only_replica_makes_way_for_an_update_only_with_consent():
    world = World(fleet([node("a", 1)], [model()], on("a", 1)))
    world.update("m")
    assert [each.needs_consent for each in world.run().unplaced] == [True]
    assert [move.action for move in moves(world.fleet, 0)] == ["blocked"]
    world.change("m", may_interrupt=True)
    assert [move.action for move in moves(world.fleet, 0)] == ["move"]
    world.run()
    assert [r.version for r in world.serving("m")] == [2]


def test_preempted_room_is_kept_from_the_victims_replacements():
    models = [model(replicas=2), model("urgent", profile=Profile(gpus=2), priority=1)]
    world = World(fleet([node("a")], models, on("a", 2)))
    assert [each.waits for each in plan(world.fleet, 0).unplaced if each.model == "urgent"] == [True]
    world.run()
    assert [r.model for r in world.starts] == ["urgent"]


def test_of_equally_few_victims_the_lowest_priority_goes():
    models = [model("low"), model("mid", priority=1), model("urgent", priority=2)]
    running = [replica("mid", "a", model="mid"), replica("low", "b", model="low")]
    assert stopped(plan(fleet([node("a", 1), node("b", 1)], models, running), 0)) == ["low"]


def test_a_replica_that_does_not_answer_stays_until_its_replacement_serves():
    nodes, lost = [node("a", silent=True), node("b")], replica("lost", "a", answers=False)

    def after(*replicas, nodes=nodes):
        return plan(fleet(nodes, [model()], replicas), 0)

    assert after(replace(lost, answers=True)) == Plan()
    assert (started(after(lost)), stopped(after(lost))) == (["b"], [])
    assert stopped(after(lost, replica("new", "b"))) == ["lost"]
    back = after(replica("lost", "a"), replica("new", "b", phase="starting"), nodes=[node("a"), node("b")])
    assert stopped(back) == ["new"]


@pytest.mark.parametrize(("silent", "victims"), [("a", ["low"]), ("ab", [])])
def test_nothing_is_preempted_when_much_of_the_fleet_goes_silent(silent, victims):
    nodes = [node("a", 1, silent=True), node("b", 0, silent="b" in silent), node("c", 1)]
    running = [replica("r", "a", answers=False), replica("low", "c", model="low")]
    assert stopped(plan(fleet(nodes, [model(priority=1), model("low")], running), 0)) == victims
