"""What waiting costs in Temporal's actions, which Temporal Cloud bills: activities, heartbeats, timers and signals."""

import asyncio
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Worker

from llmgw.activities import support
from llmgw.activities.control.downloads import Downloads
from llmgw.activities.node.slurm import Slurm
from llmgw.activities.support import Waiting, heartbeat_pause, implements
from llmgw.clients.interrupted import Interrupted
from llmgw.control.maintenance import drains
from llmgw.control.nodes import onboarding
from llmgw.control.rolls import requests as rolls
from llmgw.control.slurm import cluster as slurm
from llmgw.proto import calls, gpu_calls, installs, turns
from llmgw.proto.maintenance import DrainRequest
from llmgw.proto.onboarding import AWAIT_ENGINES, AddRequest
from llmgw.proto.rolls import RollRequest, ScriptFile
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import DesiredState, ObservedState
from llmgw.store import machines, operations
from llmgw.workflows.operation import NODE_HEARTBEAT, SERVER_HEARTBEAT
from tests.support.stored import add_model, at_once
from tests.support.waiting import eventually
from tests.workflows.world import Elsewhere, Node, world_on


async def actions_an_hour(world):
    """From what is open now. A timer leads to an activity and another timer; heartbeats are at their rarest."""
    total = 0.0
    for id in await world.read(operations.running_ids):
        timers = {}
        async for event in world.handle(id).fetch_history_events():
            if event.event_type == EventType.EVENT_TYPE_TIMER_STARTED:
                timers[event.event_id] = event.timer_started_event_attributes.start_to_fire_timeout.seconds
            timers.pop(event.timer_fired_event_attributes.started_event_id, None)
            timers.pop(event.timer_canceled_event_attributes.started_event_id, None)
        total += sum(2 * 3600 / max(seconds, 1) for seconds in timers.values())
        pending = (await world.handle(id).describe()).raw_description.pending_activities
        total += len(pending) * 3600 / heartbeat_pause(3600, NODE_HEARTBEAT.seconds)
    return total


async def settles_at(world, actions):
    async def look():
        return not await world.read(operations.unseen) and await actions_an_hour(world) == actions

    await eventually(look, f"{actions} actions an hour", timeout=30)


async def wait_for(call, what):
    """Ends the calling activity as the real one does."""

    async def method(*_):
        raise Waiting(what)

    await implements(call)(method)(None, None)


def test_heartbeats_grow_rare_and_leave_a_stalled_machine_most_of_its_time_out():
    for timeout, most in ((NODE_HEARTBEAT.seconds, 380), (SERVER_HEARTBEAT.seconds, 740)):
        age, pauses = 0.0, []
        while age < 3600:
            pauses.append(heartbeat_pause(age, timeout))
            age += pauses[-1]
        assert pauses[0] == 1 and len(pauses) < most and timeout - max(pauses) >= 15


async def take_back(world):
    node = world.nodes["n1"]
    await world.write(slurm.enable, "ann", EnableRequest(controller="n1", nodes=["n1"]))
    await world.step("slurm/n1", "llmgw has it")
    await world.handle("slurm/n1").signal("lend")
    await world.step("slurm/n1", "lent, running")
    await settles_at(world, 0)
    node.jobs = 1
    await world.handle("slurm/n1").signal("reclaim")
    await world.step("slurm/n1", "being taken back: 1 job")
    await settles_at(world, 2)
    asked = world.begun["assume_posture"]
    node.jobs = 0
    await report_on_slurm(node)
    await world.step("slurm/n1", "llmgw has it")
    assert world.begun["assume_posture"] == asked + 1


async def report_on_slurm(node):
    desired = node.desired
    seen = ObservedState(
        slurm_has_it=desired.want != "ours" or bool(node.jobs),
        number=desired.number,
        met=None if node.jobs else desired.number,
        jobs=node.jobs,
    )
    node.slurm = node.slurm.model_copy(update={"tenancy": seen})
    await node.report()


async def assume_posture(node, posture):
    """The agent's own activity, on a machine that only counts jobs."""

    def apply(_, __, tick):
        while node.jobs:
            tick()
            time.sleep(0.01)

    node.desired, real = DesiredState(**posture), Slurm(None)
    real._loaded, real._look = SimpleNamespace(apply=apply), lambda: report_on_slurm(node)
    await real.apply_state(node.desired)


async def change(node, **machine):
    node.machine = node.machine.model_copy(update=machine)
    await node.report()


@pytest.mark.real
async def test_an_idle_fleet_costs_nothing_and_whatever_waits_holds_no_activity(
    temporal, tmp_path, monkeypatch
):
    slow = {"script", "stop", "engines"}
    run_script, stop_shard = Node.run_script, Node.stop_shard

    async def slow_script(node, order):
        if "script" in slow:
            await change(node, runs_script=True)
            await wait_for(turns.RUN_SCRIPT, "the script")
        return await run_script(node, order)

    async def slow_stop(node, order):
        if "stop" in slow:
            await wait_for(calls.STOP_SHARD, "open requests")
        await stop_shard(node, order)

    async def slow_engines(*_):
        if "engines" in slow:
            await wait_for(AWAIT_ENGINES, "the engines")
        return "new is ready"

    monkeypatch.setattr(support, "PATIENCE", 0.05)
    monkeypatch.setattr(Node, "assume_posture", assume_posture)
    monkeypatch.setattr(Node, "run_script", slow_script)
    monkeypatch.setattr(Node, "stop_shard", slow_stop)
    monkeypatch.setattr(Elsewhere, "await_engines", slow_engines)
    async with world_on(temporal, tmp_path / "state") as world:
        await world.add_node("n1")
        await take_back(world)

        node = await world.add_node("n2")
        request = RollRequest(nodes=["n2"], run=ScriptFile(name="slow.sh", text="#!/bin/sh\n"))
        await world.write(at_once, rolls.prepare, world.config, "ann", request)
        await world.step("maintain/n2/roll", "running slow.sh")
        await has_no_activity(world, "maintain/n2/roll", "run_script")
        slow.remove("script")
        await change(node, runs_script=False)
        assert (await world.ended("maintain/n2/roll")).state == "done"

        await world.write(add_model, "chat")
        (replica,) = await world.serving("chat")
        await settles_at(world, 0)
        node = world.nodes[replica.nodes[0]]
        await world.write(drains.drain, world.config, "ann", node.name, DrainRequest())
        await has_no_activity(world, f"replica/{replica.id}", "stop_shard")
        slow.remove("stop")
        shard = node.shards[replica.id]
        ended = shard.status.model_copy(update={"state": "stopped"})
        node.shards[replica.id] = shard.model_copy(update={"status": ended})
        await node.report()
        await asyncio.wait_for(world.ended(f"replica/{replica.id}"), 45)

        await world.write(onboarding.add, "ann", AddRequest(addresses=["127.0.0.9"]))
        await has_no_activity(world, "onboard/127.0.0.9", "await_engines")
        onboarded = machines.Machine(address="127.0.0.9", login={}, node="new")
        await world.write(machines.save, onboarded)
        slow.remove("engines")
        await world.add_node("new")
        assert (await world.ended("onboard/127.0.0.9")).step == "new is ready"


@pytest.mark.real
@pytest.mark.parametrize("call", [calls.PREPARE_WEIGHTS, installs.FETCH_ENGINE], ids=lambda call: call.name)
async def test_of_those_that_need_one_download_only_one_holds_an_activity(
    temporal, tmp_path, monkeypatch, call
):
    arrived, stand_in = threading.Event(), getattr(Elsewhere, call.name)

    async def fetch(self, argument):
        ref = calls.Ref(**argument) if "id" in argument else calls.install_ref(argument["node"], "llamacpp")

        async def download(*_):
            await downloads.run("the file", ref, lambda _: arrived.wait(90))

        await implements(call)(download)(None, None)
        return await stand_in(self, argument)

    monkeypatch.setattr(support, "PATIENCE", 0.05)
    monkeypatch.setattr(Elsewhere, call.name, fetch)
    for workflow in ("replica", "install_engine"):
        monkeypatch.setattr(f"llmgw.workflows.{workflow}.CHECK_DOWNLOAD_EVERY", 3600)
    async with world_on(temporal, tmp_path / "state") as world:
        downloads = Downloads(world.cluster.store)
        for name in ("n1", "n2", "n3"):
            await world.add_node(name, engines={})
        await world.write(add_model, "chat", replicas=3)
        await settles_at(world, 3600 / heartbeat_pause(3600, NODE_HEARTBEAT.seconds) + 2 * 2)
        arrived.set()
        await world.serving("chat", 3)


async def test_a_download_that_is_tried_again_keeps_its_count_of_attempts(state, monkeypatch):
    monkeypatch.setattr(support, "PATIENCE", 0)
    downloads, began, arrived = Downloads(state.store), threading.Event(), threading.Event()

    async def attempt(number, fetch):
        async def download(*_):
            return await downloads.run("the file", calls.replica_ref("r"), fetch)

        environment = ActivityEnvironment()
        environment.info = replace(environment.info, attempt=number)
        return await environment.run(implements(calls.PREPARE_WEIGHTS)(download), None, None)

    first = asyncio.create_task(attempt(1, lambda _: began.set() or arrived.wait(90)))
    await asyncio.to_thread(began.wait)
    with pytest.raises(ApplicationError, match="waiting for another operation's download"):
        await attempt(1, lambda _: "fetched")
    assert await attempt(2, lambda _: "fetched") == "fetched"
    arrived.set()
    assert await first


async def has_no_activity(world, id, after):
    async def look():
        return (
            world.begun[after] and not (await world.handle(id).describe()).raw_description.pending_activities
        )

    await eventually(look, f"{id} to wait by itself")


@pytest.mark.real
async def test_an_activity_that_died_with_its_process_is_tried_again_with_no_time_out(temporal, tmp_path):
    running, notes = asyncio.Event(), Interrupted(tmp_path / "activities")

    class Agent:
        @implements(gpu_calls.ACCEPT_GPUS)
        async def accept_gpus(self, _: calls.Ref) -> gpu_calls.GpusFound:
            if not running.is_set():
                running.set()
                await asyncio.Event().wait()
            return gpu_calls.GpusFound(gpus=0, faults=[])

    async with world_on(temporal, tmp_path / "state") as world:
        await Node(world, "n1").report(first=True)
        queue, activities = calls.node_queue("n1"), [Agent().accept_gpus]
        async with Worker(world.client, task_queue=queue, activities=activities, interceptors=[notes]):
            await world.write(
                operations.request, calls.Ref(id="accept-gpus/n1", kind="AcceptGpus", subject="n1")
            )
            await running.wait()
            # The first attempt still sends heartbeats, so nothing else would end it.
            successor = Interrupted(tmp_path / "activities")
            await successor.fail(world.client, successor.left())
            assert (await world.ended("accept-gpus/n1")).state == "done"
            assert successor.left() == {}


@pytest.mark.parametrize("shuts_down", [False, True])
async def test_an_activity_that_a_shutdown_ends_is_left_for_the_next_worker(tmp_path, shuts_down):
    """Its server may have stopped first, and then Temporal hears nothing of its end."""
    running, notes, environment = asyncio.Event(), Interrupted(tmp_path / "notes"), ActivityEnvironment()

    async def work(_):
        running.set()
        await asyncio.Event().wait()

    noting = notes.intercept_activity(SimpleNamespace(execute_activity=work))
    task = asyncio.create_task(environment.run(noting.execute_activity, None))
    await running.wait()
    if shuts_down:
        environment.worker_shutdown()
    environment.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert list(notes.left().values()) == ([environment.info.task_token] if shuts_down else [])
