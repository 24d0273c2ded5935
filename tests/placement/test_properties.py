"""Seeded random fleets. LLMGW_TEST_FLEETS sets how many."""

import os
import random
from dataclasses import replace
from itertools import combinations

import pytest

from llmgw.config import yamlfile
from llmgw.config.fleet_file import FleetFile
from llmgw.placement import dry_run
from llmgw.placement.explain import explain
from llmgw.placement.files import to_file, to_fleet
from llmgw.placement.headroom import headroom
from llmgw.placement.planner import plan
from llmgw.proto.fleet import Claim, Model
from tests.placement.fleets import World, check_starts, random_fleet, random_profile

FLEETS = int(os.environ.get("LLMGW_TEST_FLEETS", 100))


def for_random_fleets(test):
    def run():
        for seed in range(FLEETS):
            try:
                test(seed)
            except AssertionError as error:
                pytest.fail(f"seed {seed}: {error}")

    return run


def settled(seed, **options):
    world = World(random_fleet(seed), seed, **options)
    world.run(check=check_starts)
    world.starts.clear()
    assert not world.stops
    return world


def disturb(world):
    rng = world.random
    for _ in range(rng.randint(1, 3)):
        name, id = rng.choice(world.fleet.models).name, rng.choice(world.fleet.nodes).id
        match rng.choice(("drain", "drain", "update", "update", "scale", "silence", "urgent")):
            case "drain":
                world.change_nodes([id], claims=(Claim("operator", "drain", 100, rng.choice((None, 200))),))
            case "update":
                world.update(name, rng.choice((None, random_profile(rng))), may_interrupt=rng.random() < 0.5)
            case "scale":
                world.change(name, replicas=rng.randint(0, 6))
            case "silence":
                world.change_nodes([id], silent=True)
            case "urgent":
                world.change(name, priority=5, replicas=rng.randint(2, 6))


def midway(seed):
    world = settled(seed)
    disturb(world)
    seen = []
    world.run(check=lambda before, _: seen.append((before, world.now)))
    return world.random.choice(seen[:6])


@for_random_fleets
def test_nothing_is_overcommitted_and_every_replica_is_accounted_for(seed):
    fleet = random_fleet(seed)
    result = plan(fleet, 0)
    check_starts(fleet, result)
    for model in fleet.models:
        assert sum(each.model == model.name for each in result.start + result.unplaced) == model.replicas
    assert all(each.rejections for each in result.unplaced)


@for_random_fleets
def test_the_order_of_the_input_does_not_matter(seed):
    (fleet, now), rng = midway(seed), random.Random(seed)

    def shuffled(items):
        return tuple(rng.sample(items, len(items)))

    nodes = [replace(node, gpus=shuffled(node.gpus)) for node in fleet.nodes]
    other = replace(
        fleet, nodes=shuffled(nodes), models=shuffled(fleet.models), replicas=shuffled(fleet.replicas)
    )
    assert plan(other, now) == plan(fleet, now)


@for_random_fleets
def test_planning_again_changes_nothing(seed):
    world = World(random_fleet(seed))
    first, again = world.commit(), world.commit()
    assert (again.start, again.stop, again.unplaced) == ((), (), first.unplaced)


@for_random_fleets
def test_plans_come_to_rest_whatever_happens_and_break_no_rule_on_the_way(seed):
    world = settled(seed, hints=seed % 2)
    if seed % 3 == 0:
        world.fails = lambda replica: replica.version > 1
    disturb(world)
    last = world.run(until=400, check=check_starts)
    assert not any(each.waits for each in last.unplaced)
    # What is left on a draining node waits for an operator, or for its node to be heard again.
    silent = {replica.id for replica in world.fleet.replicas if not replica.answers}
    assert all(each.blocked or each.replica in silent for each in last.leaving)
    said = {each.replica for each in last.leaving}
    leaving = {node.id for node in world.fleet.nodes for claim in node.claims if claim.effect == "drain"}
    assert {
        r.id for r in world.fleet.replicas if r.phase == "serving" and r.shards[0].node in leaving
    } <= said
    for model in world.fleet.models:
        assert len(world.serving(model.name)) <= model.replicas
    # Going round in circles would show as the same replica started at the same place again and again.
    places = [
        (r.model, r.version, r.shards) for r in world.starts if not world.fails(r) and r.profile.gpu_count
    ]
    assert all(places.count(place) <= 6 for place in places)


@for_random_fleets
def test_a_drain_that_says_there_is_room_never_lowers_the_serving_count(seed):
    world = settled(seed)
    for model in world.fleet.models:
        world.change(model.name, priority=0, replicas=len(world.serving(model.name)))
    used = sorted({shard.node for replica in world.fleet.replicas for shard in replica.shards})
    world.change_nodes(
        world.random.sample(used, min(2, len(used))), claims=(Claim("operator", "drain", 100),)
    )
    if any(each.stops_at for each in plan(world.fleet, world.now).leaving):
        return

    def check(before, result):
        for model in world.fleet.models:
            assert len(world.serving(model.name)) >= model.replicas
            assert sum(replica.model == model.name for replica in world.fleet.replicas) <= model.replicas + 1

    assert not world.run(check=check).leaving


@for_random_fleets
def test_no_drain_takes_a_model_below_keep_serving_whatever_fails(seed):
    world = settled(seed)
    rng, floors = world.random, {}
    for model in world.fleet.models:
        serving = len(world.serving(model.name))
        floors[model.name] = rng.randint(0, serving)
        world.change(model.name, replicas=serving, keep_serving=floors[model.name])
    world.fails = lambda replica: seed % 2 and rng.random() < 0.5
    ids = rng.sample([node.id for node in world.fleet.nodes], 2)
    world.change_nodes(ids, claims=(Claim("operator", "drain", 100),))

    def check(before, result):
        assert all(len(world.serving(name)) >= floor for name, floor in floors.items())

    world.run(until=400, check=check)


@for_random_fleets
def test_a_bad_update_costs_no_capacity_in_the_end(seed):
    world = settled(seed)
    name = world.random.choice(world.fleet.models).name
    for model in world.fleet.models:
        world.change(model.name, priority=0)
    before = len(world.serving(name))
    world.fails = lambda replica: replica.version == 2
    world.update(name)
    world.run(until=300)
    assert len(world.serving(name)) >= before
    assert len(world.stops) <= 1


@for_random_fleets
def test_preemption_stops_the_fewest_and_none_in_vain(seed):
    world = settled(seed)
    for model in world.fleet.models:
        world.change(model.name, replicas=len(world.serving(model.name)))
    urgent = Model("urgent", 1, (random_profile(world.random),), priority=9)
    fleet = replace(world.fleet, models=(*world.fleet.models, urgent))
    victims = {stop.replica for stop in plan(fleet, 0).stop if stop.reason == "preempted by urgent"}

    def fits_without(gone):
        replicas = tuple(replica for replica in fleet.replicas if replica.id not in gone)
        return any(start.model == "urgent" for start in plan(replace(fleet, replicas=replicas), 0).start)

    ids = [replica.id for replica in fleet.replicas]
    assert fits_without(victims) == fits_without(ids)
    if victims:
        assert fits_without(victims)
        assert not any(fits_without(fewer) for fewer in combinations(ids, min(len(victims) - 1, 2)))


@for_random_fleets
def test_an_exported_fleet_gets_the_same_plan(seed):
    fleet, _ = midway(seed)
    text = yamlfile.dump(to_file(fleet).model_dump(mode="json", exclude_defaults=True))
    assert plan(to_fleet(yamlfile.parse(text.encode(), FleetFile, name="export")), 0) == plan(fleet, 0)


@for_random_fleets
def test_a_dry_run_leads_to_where_the_replicas_end_up(seed):
    fleet, now = midway(seed)
    outcome = dry_run.play(fleet, now)
    left = {move.replica for move in outcome.moves if move.action in ("move", "stop")}
    stay = [r for r in fleet.replicas if r.phase in ("serving", "starting") and r.id not in left]
    places = {(r.model, s.node, s.gpus) for r in stay for s in r.shards}
    places |= {(move.model, p.node, tuple(p.gpus)) for move in outcome.moves for p in move.goes_to}
    serving = [r for r in outcome.fleet.replicas if r.phase == "serving"]
    final = {(r.model, s.node, s.gpus) for r in serving for s in r.shards}
    vacated = {(move.model, p.node, tuple(p.gpus)) for move in outcome.moves for p in move.leaves}
    assert places - vacated <= final <= places
    for model in fleet.models:
        assert all(each.candidates >= 0 for each in explain(fleet, model.name, now).placed)


@for_random_fleets
def test_headroom_is_how_many_more_would_be_started(seed):
    world = settled(seed)
    for model in world.fleet.models:
        world.change(model.name, priority=0)
    row = world.random.choice(headroom(world.fleet, 0))
    world.change(row.model, replicas=row.replicas + (50 if row.more is None else row.more + 1))
    assert len(plan(world.fleet, 0).start) == (50 if row.more is None else row.more)
