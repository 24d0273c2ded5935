"""Which replicas a rebalancing moves."""

from collections import Counter

from llmgw.placement import rebalance
from llmgw.proto.fleet import Failure, Model
from llmgw.proto.models import Profile
from tests.placement.fleets import ONE_GPU, draining, fleet, model, node, replica


def piled_on_a(count, nodes, models=None):
    replicas = [replica(f"r{n}", "a", (n,)) for n in range(count)]
    return fleet(nodes, models or [model(replicas=count)], replicas)


def destinations(seen):
    return Counter(move.goes_to[0].node for move in rebalance.moves(seen, 10))


def test_it_spreads_over_racks_with_the_fewest_moves():
    nodes = [node(id, 8, rack=f"r{id}") for id in "abc"]
    assert destinations(piled_on_a(6, nodes)) == {"b": 2, "c": 2}
    assert destinations(piled_on_a(1, nodes)) == {}


def test_it_spreads_over_feeds_and_then_over_nodes():
    feeds = [node("a", rack="r", pdu="p1"), node("b", rack="r", pdu="p1"), node("c", rack="r", pdu="p2")]
    assert destinations(piled_on_a(2, feeds)) == {"c": 1}
    assert destinations(piled_on_a(2, [node("a"), node("b")])) == {"b": 1}


def test_a_model_that_is_as_even_as_it_can_be_stays():
    seen = fleet(
        [node("a", 4), node("b", 4)], [model(replicas=3)], [*piled_on_a(2, []).replicas, replica("x", "b")]
    )
    assert destinations(seen) == {}


def test_nothing_moves_to_a_lesser_profile_or_to_a_node_that_is_out_of_service():
    on_gpu_or_cpu = Model("m", 2, (ONE_GPU, Profile(gpus=0)))
    assert destinations(piled_on_a(2, [node("a"), node("cpu", 0)], [on_gpu_or_cpu])) == {}
    assert destinations(piled_on_a(2, [node("a"), draining("b")])) == {}


def test_a_model_whose_last_replica_failed_is_left_alone():
    failing = model(replicas=2, failures=(Failure(("b",), 5),))
    assert destinations(piled_on_a(2, [node("a"), node("b")], [failing])) == {}


def test_two_models_do_not_count_on_the_same_gpu():
    others = [replica(f"o{n}", "a", (n + 2,), model="other") for n in range(2)]
    models = [model(replicas=2), model("other", 2)]
    seen = fleet([node("a", 4), node("b", 1)], models, [*piled_on_a(2, []).replicas, *others])
    assert len(rebalance.next_to_move(seen, 10, 10)) == 1
