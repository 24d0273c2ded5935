"""One replica is replaced, while its node stays in service."""

from llmgw.placement.planner import plan
from llmgw.proto.fleet import MustLeave
from tests.placement.fleets import World, draining, fleet, model, node, replica, started, stopped

ASKED = MustLeave("ada restarts it")
FAULT = MustLeave("its GPU has a fault", keeps="last")


def test_each_is_replaced_before_it_stops_and_its_neighbour_stays():
    running = [replica(f"r{n}", "a", (n,), must_leave=ASKED if n else None) for n in range(3)]
    world = World(fleet([node("a", 4)], [model(replicas=3)], running))

    def check(before, result):
        assert len(world.serving("m")) >= 3

    assert world.run(check=check).leaving == ()
    assert [(stop.replica, stop.reason) for _, stop, _ in world.stops] == [
        ("r1", "replaced, because ada restarts it"),
        ("r2", "replaced, because ada restarts it"),
    ]


def test_with_nowhere_to_go_it_serves_on_and_says_so():
    running = [replica("r0", "a", must_leave=ASKED), replica("r1", "a", (1,))]
    result = plan(fleet([node("a")], [model(replicas=2)], running), 1e9)
    (waits,) = result.leaving
    assert (result.stop, waits.blocked, waits.stops_at) == ((), True, None)
    assert "nowhere to go" in waits.why and "grace" not in waits.why


def test_keeping_only_the_last_stops_the_others_at_once():
    running = [replica(f"r{n}", "a", (n,), must_leave=FAULT) for n in range(2)]
    world = World(fleet([node("a", 0)], [model(replicas=2)], running))
    (last,) = world.run().leaving
    assert [stop.reason.split(",")[0] for _, stop, _ in world.stops] == ["its GPU has a fault"]
    assert last.blocked and "last replica" in last.why


def test_one_that_is_still_loading_is_started_afresh():
    loading = replica("r", "a", phase="starting", must_leave=FAULT)
    result = plan(fleet([node("a", 0), node("b")], [model()], [loading]), 0)
    assert (stopped(result), started(result)) == (["r"], ["b"])


def test_the_deadline_of_a_drain_still_holds():
    both = fleet(
        [draining("a", deadline=200)], [model(keep_serving=1)], [replica("r", "a", must_leave=ASKED)]
    )
    assert (stopped(plan(both, 199)), stopped(plan(both, 200))) == ([], ["r"])
