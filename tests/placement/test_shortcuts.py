"""The shortcuts of dry runs and of `headroom` give the answers of the plain way, with less work."""

import random
from dataclasses import replace

from llmgw.placement import dry_run, filling, planner
from llmgw.placement.headroom import headroom
from llmgw.placement.host import Host
from llmgw.placement.plan_series import PlanSeries
from llmgw.proto.fleet import Claim, Fallback, Model
from llmgw.proto.models import Profile
from tests.placement.fleets import fleet, model, node, random_fleet, random_node, random_profile


class EachPlanAfresh:
    def __init__(self, whole):
        self.changing = whole

    @property
    def whole(self):
        return self.changing

    def plan(self, now):
        return planner.plan(self.changing, now)


def updated(seen, **changes):
    first, *others = seen.models
    first = replace(first, version=2, fallback=Fallback(1, first.profiles), **changes)
    return replace(seen, models=(first, *others))


def disturbed(seed):
    """A fleet that was at rest, until one model was updated and perhaps some nodes were drained."""
    rng, seen = random.Random(seed), random_fleet(seed)
    nodes = [replace(random_node(rng, n), measured_power=rng.choice((None, 1234.5))) for n in range(8)]
    others = [Model(f"x{n}", 2, (random_profile(rng),), priority=n) for n in range(3)]
    seen = dry_run.filled(replace(seen, nodes=tuple(nodes), models=(*seen.models, *others)), 0)
    models = (replace(m, replicas=sum(r.model == m.name for r in seen.replicas)) for m in seen.models)
    drain = (Claim("operator", "drain", 50),)
    nodes = (replace(each, claims=drain) if rng.random() < 0.1 else each for each in seen.nodes)
    seen = replace(seen, nodes=tuple(nodes), models=tuple(models))
    return updated(seen, profiles=(random_profile(rng),), replicas=rng.randint(1, 6))


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(result := function(*arguments))
        return result

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_a_dry_run_is_what_planning_the_whole_fleet_at_each_step_gives(monkeypatch):
    monkeypatch.setattr(planner, "SMALL_FLEET", 0)
    set_aside = preempted = 0
    for seed in range(120):
        seen, outcomes = disturbed(seed), []
        for series in PlanSeries, EachPlanAfresh:
            monkeypatch.setattr(dry_run, "PlanSeries", series)
            moves, after, last = dry_run.play(seen, 10)
            outcomes.append((moves, last, after.models, sorted(after.replicas, key=lambda each: each.id)))
        assert outcomes[0] == outcomes[1], seed
        at_rest = {m.name for m in seen.models} - {m.name for m in PlanSeries(seen).changing.models}
        set_aside += bool(at_rest)
        preempted += any(move.model in at_rest for move in moves)
    assert set_aside > 100 and preempted > 3


def test_headroom_is_what_placing_each_replica_gives(monkeypatch):
    fleets = [disturbed(seed) for seed in range(60)]
    rooms = calls_of(monkeypatch, filling.Filling, "_node_by_node")
    quick = [headroom(seen, 10) for seen in fleets]
    assert sum(bool(room and room.more) for room in rooms) > 40 and None in rooms
    monkeypatch.setattr(filling.Filling, "_node_by_node", lambda *_: None)
    assert quick == [headroom(seen, 10) for seen in fleets]


def counted_and_placed(monkeypatch, seen):
    placed = headroom(seen, 10)
    with monkeypatch.context() as patch:
        patch.setattr(filling, "LARGE", 0)
        patch.setattr(filling.Filling, "_replica_by_replica", None)
        return list(zip(headroom(seen, 10), placed, strict=True))


def test_counted_headroom_is_nearly_always_what_placing_each_replica_gives(monkeypatch):
    pairs = [pair for seed in range(60) for pair in counted_and_placed(monkeypatch, disturbed(seed))]
    assert sum(counted.more == placed.more for counted, placed in pairs) > 0.99 * len(pairs)
    assert sum(counted == placed for counted, placed in pairs) > 0.9 * len(pairs)


def test_counted_headroom_is_exact_under_nested_caps_and_across_whole_nodes(monkeypatch):
    nodes = [node(f"n{n:02}", 8, f"r{n // 5}", f"p{n // 10}", fabrics=frozenset("a")) for n in range(40)]
    caps = {f"rack:r{n}": 17_000 + 1500 * n for n in range(8)} | {f"pdu:p{n}": 41_000 for n in range(4)}
    shapes = [(1, 1, None), (4, 1, None), (8, 2, None), (8, 3, "rack"), (8, 4, "pdu")]
    models = [model(f"m{g}x{n}", 1, Profile(gpus=g, nodes=n, keep_within=kind)) for g, n, kind in shapes]
    for budgets in (caps, None):
        seen = dry_run.filled(fleet(nodes, models, caps=budgets), 0)
        for counted, placed in counted_and_placed(monkeypatch, seen):
            assert counted.more == placed.more > 0
            assert {each.rule for each in counted.limited_by} >= ({"power"} if budgets else {"gpus"})


def test_counted_headroom_has_no_end_for_replicas_that_take_nothing(monkeypatch):
    seen = fleet([node("n1", rack="r1")], [model(profile=Profile())], caps={"rack:r1": 5000})
    assert [(a.more, b.more) for a, b in counted_and_placed(monkeypatch, seen)] == [(None, None)]


def racks(size, *models):
    return dry_run.filled(fleet([node(f"n{n:03}", 8, rack=f"r{n // 10}") for n in range(size)], models), 0)


def test_a_longer_rollout_looks_at_the_other_nodes_no_more_often(monkeypatch):
    fleets = [updated(racks(70, model("a", count), model("b", 70))) for count in (2, 12)]
    made, counts = calls_of(monkeypatch, Host, "__init__"), []
    for seen in fleets:
        made.clear()
        assert len(dry_run.moves(seen, 0)) == seen.models[0].replicas
        counts.append(len(made))
    assert counts[0] == counts[1]


def test_headroom_tries_no_more_shards_on_more_nodes_of_one_kind(monkeypatch):
    tried, counts = calls_of(monkeypatch, Host, "add"), []
    for size in (10, 40):
        seen = racks(size, model(replicas=0))
        tried.clear()
        assert headroom(seen, 0)[0].more == 8 * size
        counts.append(len(tried))
    assert counts == [8, 8]
