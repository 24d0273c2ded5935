"""Among equals, the planner takes a node that has the weights."""

import random

import pytest

from llmgw.placement.planner import plan
from llmgw.proto.files import Blob
from llmgw.proto.models import Profile
from llmgw.proto.peers import set_id
from llmgw.proto.weights import ServedWeights
from llmgw.store import offers
from tests.placement.fleets import fleet, model, node, replica, started
from tests.support import stored


def placed(nodes, have, replicas=1, others=(), **more):
    models = [model(replicas=replicas, have_weights=frozenset(have), **more), model("other", len(others))]
    return sorted(started(plan(fleet(nodes, models, others), 0)))


@pytest.mark.parametrize("seed", range(5))
def test_of_equal_nodes_those_with_the_weights_are_taken(seed):
    nodes = [node(f"n{n:02}", rack=f"r{n // 10}") for n in range(40)]
    have = [f"n{rack}{random.Random(seed + rack).randrange(10)}" for rack in range(4)]
    assert placed(nodes, have, 4) == have
    assert placed(nodes, have[3:]) == have[3:]


def test_spreading_and_packing_count_for_more():
    nodes = [node("a1", rack="a"), node("a2", rack="a"), node("b1", rack="b")]
    assert placed(nodes, ["a1", "a2"], 2) == ["a1", "b1"]
    assert placed(nodes, ["a1"], others=[replica("x", "a2", model="other")]) == ["a2"]


def test_a_node_with_the_weights_that_does_not_fit_is_passed_over():
    assert placed([node("a"), node("b", serve=False), node("c", gpus=0)], ["b", "c"]) == ["a"]


def test_a_replica_on_several_nodes_takes_those_with_the_weights():
    nodes = [node(f"n{n}", fabrics=frozenset({"ib"})) for n in range(6)]
    assert placed(nodes, ["n2", "n5"], profile=Profile(engine="vllm", gpus=2, nodes=2)) == ["n2", "n5"]


def test_the_planner_goes_by_what_nodes_offer_and_not_by_other_weights(state, db):
    for name in ("n1", "n2", "n3"):
        stored.add_node(db, name)
    earlier = stored.WEIGHTS.model_copy(update={"source": "shared:/earlier.gguf"})
    for name, weights, digest in (("n2", earlier, "a" * 64), ("n3", stored.WEIGHTS, "b" * 64)):
        served = ServedWeights(entry="m.gguf", blobs=[Blob(name="m.gguf", size=1, sha256=digest)])
        offers.grant_weights(db, "test", [name], weights, served)
        offers.save(db, name, offers.Offered(None, [set_id([digest])]))
    stored.add_model(db, profiles=[{"memory": "1GiB"}])
    assert started(stored.reconcile(db, state)) == ["n3"]
