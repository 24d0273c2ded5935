"""Holds, drains and cancelling, as a real Temporal sees them."""

import json

import pytest
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import WorkflowExecutionStatus

from llmgw.control import cancelling, installs
from llmgw.control import operations as views
from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.nodes import onboarding, removal
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import handover, lending
from llmgw.proto.calls import CONTROL_QUEUE
from llmgw.proto.events import EventQuery
from llmgw.proto.installs import BuildRequest
from llmgw.proto.maintenance import DrainRequest, HoldRequest, hold_ref
from llmgw.proto.onboarding import AddRequest
from llmgw.proto.slurm import EnableRequest, LendRequest, ReclaimRequest
from llmgw.proto.staging import stage_ref
from llmgw.store import events, holds, nodes, operations, signals
from llmgw.util.errors import Refused
from llmgw.workflows import drain_node
from tests.support.stored import add_model, at_once
from tests.support.waiting import eventually
from tests.workflows.world import world_on

pytestmark = pytest.mark.real

RACK = {"llmgw.io/rack": "r1"}
HOLD = "hold/rack:r1"


@pytest.fixture
async def world(temporal, tmp_path, monkeypatch):
    monkeypatch.setattr(drain_node, "ASK_AGAIN_AFTER", 0.2)
    async with world_on(temporal, tmp_path / "world") as world:
        await world.add_node("n1", labels=RACK)
        yield world


async def hold(world, **more):
    await world.write(facility.hold, world.config, "ann", HoldRequest(domain="rack:r1", drain=True, **more))


async def commands_to(world, id):
    """Each signal of the latest run but `changed`, with its author and reason."""
    await world.until(lambda db: not signals.waiting(db))
    history = await world.handle(id).fetch_history()
    found = (event.workflow_execution_signaled_event_attributes for event in history.events)
    named = [
        (each.signal_name, each.input.payloads) for each in found if each.signal_name not in ("", "changed")
    ]
    given = [(name, json.loads(payloads[0].data)) for name, payloads in named]
    return [(name, each["author"], each["reason"]) for name, each in given]


async def details(world, id):
    metadata = await world.handle(id).query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    return metadata.current_details


async def found_by(world, query, expected):
    async def listed():
        return {each.id async for each in world.client.list_workflows(query)} >= expected

    await eventually(listed, query)


async def closed(world, id):
    async def status():
        return (await world.handle(id).describe()).status == WorkflowExecutionStatus.COMPLETED

    await eventually(status, f"{id} to close")


async def test_a_hold_drains_each_node_in_a_child_and_is_safe_only_once_each_has_confirmed(world):
    await world.write(add_model, "chat")
    (replica,) = await world.serving("chat")
    busy = await world.add_node("n2", labels=RACK)
    busy.leftovers = ["60GiB in use on GPU 0 by pid 7"]
    await world.add_node("spare")
    await hold(world, reason="PDU swap, ![see](http://127.0.0.1/x.png)")

    await world.step("drain/n2/hold:rack:r1", "confirm that it is empty: it still has 60GiB in use on GPU 0")
    assert (await world.ended("drain/n1/hold:rack:r1")).step == "n1 is drained"
    await world.step(HOLD, "n2 must yet confirm")
    assert (await world.read(views.one, HOLD)).state == "running"
    busy.leftovers = []
    assert (await world.step(HOLD, "safe to power off")).step.endswith("on its 2 nodes")

    await world.add_node("late", labels=RACK)
    await world.step(HOLD, "on its 3 nodes")
    children = {f"drain/{node}/hold:rack:r1" for node in ("n1", "n2", "late")}
    for child in children:
        assert (await world.handle(child).describe()).parent_id == HOLD
    shown = await details(world, HOLD)
    for words in ("ann", "late, n1, n2", "`llmgw ctl facility release rack:r1`", r"\!\[see\](http\://"):
        assert words in shown
    assert await (await world.handle(HOLD).describe()).static_summary() == "Hold rack:r1"
    await found_by(world, "Domain = 'rack:r1'", {HOLD, *children})
    await found_by(world, "Node = 'n1' AND Model = 'chat'", {f"replica/{replica.id}"})

    await world.write(facility.release, "bob", "rack:r1", "power is back")
    assert (await world.ended(HOLD)).state == "done"
    for id in (HOLD, "facility"):
        (held, released) = await commands_to(world, id)
        assert (held[:2], released) == (("hold", "ann"), ("release", "bob", "power is back"))
    assert await world.read(events.find, EventQuery(author="temporal")) == []


async def test_nodes_that_cannot_confirm_are_named(world):
    await world.add_node("old", labels=RACK, features=[])
    await world.add_node("gone", labels=RACK)
    await world.write(nodes.set_presence, "gone", "lost")
    await hold(world)
    said = (await world.step(HOLD, "safe to power off")).step
    assert said.endswith("not confirmed by gone (it is lost), old (its agent is too old)")

    world.nodes["n1"].leftovers = ["60GiB in use on GPU 0"]
    await world.write(drains.drain, world.config, "ann", "n1", DrainRequest(deadline=1))
    assert "has not confirmed that: it still has 60GiB" in (await world.ended("drain/n1")).step


async def test_a_node_that_goes_silent_after_it_has_found_something_is_waited_for(world):
    world.nodes["n1"].leftovers = ["a job"]
    await hold(world)
    await world.step("drain/n1/hold:rack:r1", "it still has a job")
    await world.write(nodes.set_presence, "n1", "unreachable")
    await world.step("drain/n1/hold:rack:r1", "empty: it is unreachable, and it last had a job")
    assert (await world.read(views.one, HOLD)).state == "running"
    world.nodes["n1"].leftovers = []
    await world.nodes["n1"].report()
    assert (await world.step(HOLD, "safe to power off")).step.endswith("on its 1 node")


async def test_a_removal_that_has_begun_to_uninstall_goes_on_when_it_is_cancelled(world):
    world.stuck.add("uninstall")
    await world.write(removal.uninstall, world.config, "ann", "n1")
    await eventually(lambda: world.begun["uninstall"])
    await world.handle("remove/n1").cancel()

    async def refused():
        return (await world.handle("remove/n1").query("progress"))["notes"]

    await eventually(refused)
    world.stuck.clear()
    assert (await world.ended("remove/n1")).state == "done"
    assert await world.read(nodes.get, "n1") is None


async def test_lends_and_reclaims_arrive_as_signals_and_are_not_run_twice(world):
    await world.write(slurm.enable, "ann", EnableRequest(controller="n1", nodes=["n1"]))
    await world.step("slurm/n1", "llmgw has it")
    await world.write(
        at_once, lending.prepare, world.config, "ann", LendRequest(nodes=["n1"], reason="thesis")
    )
    await world.step("slurm/n1", "lent, running")
    assert "thesis" in await details(world, "slurm/n1")
    assert "**Waiting for:** a reclaim" in await details(world, "slurm/n1")
    await world.write(handover.reclaim, "bob", ReclaimRequest(nodes=["n1"], reason="demo"))
    await world.step("slurm/n1", "llmgw has it")
    assert await commands_to(world, "slurm/n1") == [("lend", "ann", "thesis"), ("reclaim", "bob", "demo")]
    assert await world.read(events.find, EventQuery(author="temporal")) == []


async def test_cancelling_in_temporal_does_the_operations_own_cancel_or_says_why_not(world):
    world.nodes["n1"].leftovers = ["a job"]
    await hold(world)
    child = "drain/n1/hold:rack:r1"
    await world.step(child, "a job")
    # Twice, since a run hears only its first request.
    for _ in range(2):
        run = await world.run_of(child)
        await world.handle(child).cancel()

        async def renewed(run=run):
            return await world.run_of(child) != run

        await eventually(renewed)
    refusals = await world.read(events.find, EventQuery(author="temporal"))
    assert [each.what for each in refusals] == 2 * [
        f"{child} cannot be cancelled: this drain belongs to hold:rack:r1; "
        "`llmgw ctl facility release rack:r1` ends it"
    ]
    assert "cannot be cancelled" in await details(world, child)

    await world.handle(HOLD).cancel()
    for id in (HOLD, child):
        assert (await world.ended(id)).cancelled
        await closed(world, id)
    assert await world.read(holds.every) == []


async def test_work_that_is_stuck_can_be_cancelled_and_started_again(world):
    await world.write(add_model, "chat")
    await world.serving("chat")
    world.stuck |= {"install_engine", "stage_weights", "log_in"}
    await world.write(operations.request, stage_ref("chat"))
    await world.add_node("bare", engines={})
    await world.write(onboarding.add, "ann", AddRequest(addresses=["127.0.0.9"]))
    await world.write(drains.drain, world.config, "ann", "n1", DrainRequest())
    await eventually(lambda: world.stuck <= set(world.begun))

    for id in ("stage/chat", "install/bare/llamacpp", "onboard/127.0.0.9", "drain/n1"):
        await world.write(cancelling.cancel, "bob", id)
        await closed(world, id)
        view = await world.read(views.one, id)
        assert (view.state, view.shown_state) == ("failed", "cancelled"), id
        with pytest.raises(Refused, match="it has ended"):
            await world.write(cancelling.cancel, "bob", id)
    with pytest.raises(Refused, match="as long as the cluster"):
        await world.write(cancelling.cancel, "bob", "reconcile")
    assert not await world.write(claims.uncordon, "bob", "n1")

    await world.write(at_once, installs.prepare_retry, world.config)
    assert (await world.read(operations.get, "install/bare/llamacpp")).cancelled

    world.stuck.clear()
    await world.write(
        installs.choose, world.config, "ann", ["bare"], BuildRequest(engine="llamacpp", build="auto")
    )
    assert (await world.ended("install/bare/llamacpp")).state == "done"
    await world.write(onboarding.add, "ann", AddRequest(addresses=["127.0.0.9"]))
    again = await world.ended("onboard/127.0.0.9")
    assert (again.state, again.cancelled) == ("done", False)


async def test_a_run_of_an_earlier_revision_is_started_again_from_the_store(world):
    await world.stop()
    await hold(world)
    old = await world.client.start_workflow("HoldDomain", hold_ref("rack:r1"), id=HOLD, task_queue="nobody's")
    await found_by(world, "ExecutionStatus = 'Running'", {HOLD})
    await world.start()
    await world.step(HOLD, "safe to power off")
    assert (await world.handle(HOLD, run_id=old.result_run_id).describe()).status.name == "TERMINATED"
    assert (await world.handle(HOLD).describe()).task_queue == CONTROL_QUEUE
