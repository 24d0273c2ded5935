"""Continuing as new, on a real Temporal, with limits so low that it happens all the time."""

import asyncio

import pytest

from llmgw.control.maintenance import drains, facility
from llmgw.control.nodes import onboarding
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import schedules
from llmgw.proto.events import EventQuery
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.onboarding import AddRequest
from llmgw.proto.slurm import EnableRequest, ScheduleRequest
from llmgw.proto.staging import stage_ref
from llmgw.store import claims, events, generations, holds, machines, operations, replicas
from llmgw.workflows import operation
from tests.support.stored import add_model, at_once
from tests.support.waiting import eventually
from tests.workflows.scenes import NIGHT
from tests.workflows.world import world_on

pytestmark = pytest.mark.real


@pytest.fixture
async def world(temporal, tmp_path, monkeypatch):
    monkeypatch.setattr(operation, "_MOST_EVENTS", 25)
    monkeypatch.setattr(operation, "_MOST_BUSY_EVENTS", 60)
    async with world_on(temporal, tmp_path / "world") as world:
        await world.add_node("n1")
        yield world


async def handled(world):
    found = await world.read(events.find, EventQuery(author="temporal", limit=1000))
    return [event.what for event in found]


async def renew(world, id):
    """Has the store wake it until it is in another run."""
    stored = await world.until(lambda db: (each := operations.get(db, id)) and each.seen and each)
    run = await world.run_of(id)

    async def renewed():
        await world.write(generations.wake, [stored.id])
        await world.until(lambda db: (each := operations.get(db, id)).seen == each.generation)
        return await world.run_of(id) != run

    await eventually(renewed, f"a new run of {id}", timeout=90)
    earlier = await world.handle(id, run_id=run).describe()
    assert earlier.status.name == "CONTINUED_AS_NEW"


async def test_a_burst_of_holds_and_releases_is_handled_once_each_and_in_order_across_runs(world):
    await world.step("facility", "nothing is held")
    first, domain = await world.run_of("facility"), "rack:of-n1"
    # They pile up while no worker runs, so the first run has to hand most of them on.
    await world.stop()
    for number in range(8):
        await world.handle("facility").signal("hold", {"domain": domain, "reason": f"number {number}"})
        await world.handle("facility").signal("release", {"domain": domain})
    await world.start()
    for number in range(8, 12):
        await world.handle("facility").signal("hold", {"domain": domain, "reason": f"number {number}"})
        await world.handle("facility").signal("release", {"domain": domain})
    await world.handle("facility").signal("hold", {"domain": domain, "reason": "the last"})
    await world.until(lambda db: (held := holds.get(db, domain)) and held.reason == "the last")
    each = [words for n in range(12) for words in (f"held {domain}: number {n}", f"released {domain}")]
    assert await handled(world) == [*each, f"held {domain}: the last"]
    last = (await world.handle("facility", run_id=first).fetch_history()).events[-1]
    assert b"number 7" in last.workflow_execution_continued_as_new_event_attributes.memo.SerializeToString()


async def test_lends_and_reclaims_are_handled_across_runs_also_while_the_node_does_not_answer(world):
    await world.write(slurm.enable, "ann", EnableRequest(controller="n1", nodes=["n1"]))
    await world.step("slurm", "Slurm is on")
    await world.step("slurm/n1", "llmgw has it")
    world.stuck.add("assume_posture")
    first = await world.run_of("slurm/n1")
    for name in ["lend", "reclaim"] * 5 + ["lend"]:
        await world.handle("slurm/n1").signal(name)

    async def all_handled():
        return len(found := [what.split()[0] for what in await handled(world)]) == 11 and found

    assert await eventually(all_handled, timeout=90) == ["lending", "reclaiming"] * 5 + ["lending"]
    assert await world.run_of("slurm/n1") != first
    world.stuck.clear()
    await world.step("slurm/n1", "lent, running")


async def test_work_that_never_ends_does_not_keep_a_workflow_from_renewing_and_is_taken_up_again(
    world, monkeypatch
):
    await world.write(add_model, "old")
    (old,) = await world.serving("old")
    world.stuck |= {
        "install_engine",
        "fetch_weights",
        "stage_weights",
        "stop_shard",
        "converge_slurm",
        "log_in",
    }
    await world.write(replicas.stop, old.id, "a test")
    await world.write(operations.request, stage_ref("old"))
    (new,) = await world.until(lambda db: [r for r in replicas.of_model(db, "old") if r.id != old.id])
    await world.add_node("bare", engines={})
    await world.write(slurm.enable, "ann", EnableRequest(controller="n1", nodes=["n1"]))
    await world.write(onboarding.add, "ann", AddRequest(addresses=["127.0.0.9"]))
    await eventually(lambda: world.stuck <= set(world.begun), timeout=90)
    ending = ["install/bare/llamacpp", "stage/old", f"replica/{old.id}", "onboard/127.0.0.9"]
    await asyncio.gather(*(renew(world, id) for id in [*ending, f"replica/{new.id}", "slurm"]))
    await world.handle("install/bare/llamacpp").signal("choose", "anything")
    # An onboarding begins again in each run, so one run must have room for all its steps.
    monkeypatch.setattr(operation, "_MOST_BUSY_EVENTS", 1000)
    world.stuck.clear()
    assert [(await world.ended(id)).state for id in ending] == ["done"] * 4
    assert [each.id for each in await world.serving("old")] == [new.id]
    await world.step("slurm", "Slurm is on")


async def test_workflows_that_only_wait_renew_and_still_take_their_signals(world):
    await world.write(add_model, "chat")
    (replica,) = await world.serving("chat")
    await world.write(slurm.enable, "ann", EnableRequest(controller="n1", nodes=["n1"]))
    await world.write(
        at_once,
        schedules.prepare_put,
        world.config,
        "ann",
        ScheduleRequest(name="night", nodes=["n1"], **NIGHT),
    )
    await world.write(facility.hold, world.config, "ann", HoldRequest(domain="rack:of-n1"))
    await world.write(drains.drain, world.config, "ann", "n1", DrainRequest(grace=3600))
    ids = ["reconcile", "schedule/night", "hold/rack:of-n1", "drain/n1", f"replica/{replica.id}"]
    await asyncio.gather(*(renew(world, id) for id in ids))
    await world.handle("hold/rack:of-n1").signal("release")
    await world.handle("drain/n1").signal("cancel")
    await world.until(lambda db: not claims.on_node(db, "n1"))
    await world.handle(f"replica/{replica.id}").signal("stop")
    await world.ended(f"replica/{replica.id}")


@pytest.mark.long
async def test_a_question_about_fabrics_stays_open_however_long_the_history_grows(world):
    id = "onboard/127.0.0.9"
    await world.write(onboarding.add, "ann", AddRequest(addresses=["127.0.0.9"], interactive=True))
    await world.step(id, "waiting for a fabric's name")
    asked = world.begun["log_in"]
    while (await world.handle(id).describe()).history_length < 2 * operation._MOST_BUSY_EVENTS:
        await world.handle(id).signal("changed")
    assert world.begun["log_in"] == asked
    await world.handle(id).signal("name_fabrics", {"ib-a": "east"})
    await world.until(lambda db: machines.fabric_name(db, "one") == "east")
    assert (await world.ended(id)).state == "done"


async def test_a_history_is_kept_short_enough_to_replay_within_a_workflow_task(temporal, tmp_path):
    """At 1,800 events, the planner's replay timed out again and again on a busy server that had restarted."""
    async with world_on(temporal, tmp_path / "world") as world:
        await world.add_node("n1")
        await world.until(lambda db: (each := operations.get(db, "reconcile")) and each.seen)
        run = await world.run_of("reconcile")
        for _ in range(26):
            await asyncio.gather(*(world.handle("reconcile").signal("changed") for _ in range(20)))

        async def renewed():
            return await world.run_of("reconcile") != run

        await eventually(renewed, "a new run", timeout=90)
