from dataclasses import replace

import pytest

from llmgw.placement.explain import explain
from llmgw.placement.headroom import headroom
from llmgw.placement.planner import plan
from llmgw.placement.power import draws
from llmgw.placement.rejections import in_words
from llmgw.proto.fleet import Claim, Fleet, Gpu, Model, Node
from llmgw.proto.models import Profile
from llmgw.util.errors import NotFound
from tests.placement.fleets import GIB, fleet, model, node, replica, started, stopped

IB = frozenset({"ib"})


def rules(result):
    return [(each.rule, each.count) for each in result.unplaced[0].rejections]


@pytest.mark.parametrize(
    ("rule", "only", "profile"),
    [
        ("claims", node("a", claims=(Claim("operator"),)), {}),
        ("claims", node("a", lent=True), {}),
        ("silent", node("a", silent=True), {}),
        ("serve", node("a", serve=False), {}),
        ("hold", node("a", pdu="p1,held"), {}),
        ("selector", node("a"), {"selector": {"team": "nlp"}}),
        ("engine", node("a", engines=frozenset({"vllm"})), {}),
        ("gpu_class", node("a"), {"gpu_class": "a100"}),
        ("gpus", node("a", (Gpu(0, "h100"), Gpu(1, "a100"))), {"gpus": 2}),
        ("gpu_memory", node("a", (Gpu(0, "h100", 80 * GIB, 20 * GIB),)), {}),
        ("gpu_memory", node("a", (Gpu(0, "h100", 80 * GIB, 20 * GIB),)), {"gpu_memory": "61GiB"}),
        ("memory", node("a", memory=GIB), {"memory": "2GiB"}),
        ("memory", node("a", (Gpu(0, "gb10", unified=True),), memory=GIB), {"gpu_memory": "2GiB"}),
        ("fabric", node("a"), {"nodes": 2}),
        ("nodes", node("a", fabrics=IB), {"nodes": 2}),
        ("keep_within", node("a"), {"keep_within": "rack"}),
    ],
)
def test_each_rule_turns_a_node_down_by_its_name(rule, only, profile):
    result = plan(fleet([only], [model(profile=Profile(**{"gpus": 1} | profile))], holds=["pdu:held"]), 0)
    assert rules(result) == [(rule, 1)]


@pytest.mark.parametrize(("rule", "second"), [("fabric", frozenset({"other"})), ("keep_within", IB)])
def test_nodes_that_fit_only_singly_are_told_what_they_do_not_share(rule, second):
    nodes = [node("a", rack="r1", fabrics=IB), node("b", rack="r2", fabrics=second)]
    result = plan(fleet(nodes, [model(profile=Profile(gpus=1, nodes=2, keep_within="rack"))]), 0)
    assert rules(result) == [(rule, 2)]


def test_the_cap_counts_all_shards_and_is_named_though_smaller_replicas_took_the_gpus():
    nodes = [node(id, 8, "r1", fabrics=IB, base_power=800) for id in "ab"]
    models = [model("big", profile=Profile(gpus=8, nodes=2, power="9.9kW")), model("small", 2)]
    result = plan(fleet(nodes, models, caps={"rack:r1": "20kW"}, margin=0.1), 0)
    assert in_words(result.unplaced[0].rejections) == "2 nodes: rack:r1 would draw 21.4 of 18.0 kW"


def test_shards_that_share_a_gpu_count_its_limit_once():
    shares = model(replicas=5, profile=Profile(gpu_memory="20GiB"))
    result = plan(fleet([node("a", rack="r1")], [shares], caps={"rack:r1": 700}), 0)
    assert [start.shards[0].gpus for start in result.start] == [(0,)] * 4


def test_an_unknown_draw_is_turned_down_under_a_cap_until_there_is_an_estimate():
    parts = [node("a", rack="r1", watts=None)], [model()]
    (rejection,) = plan(fleet(*parts, caps={"rack:r1": 9000}), 0).unplaced[0].rejections
    assert "estimates.gpu_power" in rejection.detail
    assert plan(fleet(*parts, caps={"rack:r1": 9000}, estimates={"gpu_power": {"H100": 700}}), 0).start


def test_planned_and_loading_shards_count_on_top_of_a_measured_draw():
    nodes = [node("a", 8, "r1", measured_power=2000)]
    loading = [replica("r", "a", phase="starting")]
    assert len(plan(fleet(nodes, [model(replicas=8)], loading, caps={"rack:r1": 3500}), 0).start) == 1


def test_a_domain_over_its_cap_gets_nothing_new_and_loses_nothing():
    running = [replica("r0", "a"), replica("r1", "a", (1,))]
    models = [model(replicas=2), model("urgent", priority=1)]
    result = plan(fleet([node("a", 4, "r1")], models, running, caps={"rack:r1": 1000}), 0)
    assert (result.start, result.stop, rules(result)) == ((), (), [("power", 1)])


def test_draws_count_two_feeds_whole_lent_gpus_in_full_and_silent_nodes_too():
    nodes = [
        node("a", pdu="p1,p2", base_power=100, silent=True),
        node("b", pdu="p2", base_power=100, lent=True),
        node("c", pdu="p3", base_power=100, measured_power=900),
    ]
    rows = draws(fleet(nodes, [model()], [replica("r", "a")], caps={"rack:empty": 5}, holds=["row:x"]))
    expected = {"row:x": 0, "rack:empty": 0, "pdu:p1": 800, "pdu:p2": 2300, "pdu:p3": 900}
    assert {row.domain: row.draw for row in rows} == expected


def test_replicas_spread_over_racks_and_feeds_before_nodes():
    nodes = [
        node("a", 8, "r1", "p1"),
        node("b", 8, "r1", "p1"),
        node("c", 8, "r2", "p1"),
        node("d", 8, "r3", "p2"),
    ]
    assert started(plan(fleet(nodes, [model(replicas=3)]), 0)) == ["a", "d", "c"]


def test_small_replicas_pack_and_those_on_the_cpu_leave_gpu_nodes_alone():
    models = [model("x"), model("y"), model("cpu", profile=Profile())]
    assert started(plan(fleet([node("a", 8), node("b", 8), node("c", 0)], models), 0)) == ["a", "a", "c"]


def test_profiles_are_tried_in_order():
    both = Model("m", 2, (Profile(gpus=2), Profile(gpus=1)))
    assert [start.profile.gpus for start in plan(fleet([node("a", 3)], [both]), 0).start] == [2, 1]


def test_a_model_that_can_go_anywhere_does_not_crowd_out_one_that_cannot():
    other = node("b", tuple(Gpu(index, "a100") for index in range(2)))
    models = [model("any", profile=Profile(gpus=2)), model("picky", 2, Profile(gpu_class="h100"))]
    assert plan(fleet([node("a"), other], models), 0).unplaced == ()


def test_scaling_down_keeps_the_spread():
    nodes = [node("a", rack="r1"), node("b", rack="r1"), node("c", rack="r2")]
    running = [replica(id, id, created_at=age) for age, id in enumerate("abc")]
    assert stopped(plan(fleet(nodes, [model(replicas=2)], running), 0)) == ["b"]


def test_a_placed_replica_is_explained_too():
    nodes = [node("a", rack="r1"), node("b", rack="r2")]
    whole = fleet(nodes, [model()], [replica("r", "b")], caps={"rack:r1": 500})
    (placed,) = explain(whole, "m", 0).placed
    assert (placed.replica, placed.candidates) == ("r", 1)
    assert in_words(placed.rejections) == "1 node: rack:r1 would draw 700 of 500 W"
    with pytest.raises(NotFound, match="did you mean m"):
        explain(whole, "mm", 0)
    assert in_words(explain(replace(whole, nodes=()), "m", 0).unplaced[0].rejections).endswith("no nodes yet")


def test_headroom_names_the_single_points_of_failure_but_not_a_second_feed():
    nodes = [node("a", rack="r1", pdu="p1"), node("b", rack="r1", pdu="p1,p2")]
    cpu, m = headroom(fleet(nodes, [model(replicas=2), model("cpu", 0, Profile())]), 0)
    assert (m.more, m.would_not_survive, cpu.more) == (2, ["rack:r1"], None)


def test_an_engine_is_given_only_gpus_that_its_build_can_use():
    gpus = (Gpu(0, "v100"), Gpu(1, "h100"))
    node = Node("a", gpus=gpus, engine_classes={"vllm": frozenset({"h100"}), "llamacpp": frozenset()})
    models = (Model("l", 1, (Profile(gpus=1),)), Model("v", 2, (Profile(engine="vllm"),)))
    result = plan(Fleet((node,), models), 0)
    assert [(start.model, start.shards[0].gpus) for start in result.start] == [("v", (1,))]
    assert result.unplaced[0].rejections[0].detail == "its build of llamacpp cannot use its GPUs"
