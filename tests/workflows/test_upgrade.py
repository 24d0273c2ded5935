"""The order of an upgrade's steps, on a real Temporal. tests/control/test_upgrades.py has what each step decides."""

import pytest

from llmgw.activities.support import final
from llmgw.control.upgrades import requests, rolling
from llmgw.proto.upgrades import UpgradeRequest
from llmgw.store import nodes, operations
from llmgw.util.errors import Refused
from llmgw.workflows import operation
from tests.support.stored import at_once
from tests.support.waiting import eventually
from tests.workflows.test_maintenance import details
from tests.workflows.world import Elsewhere, Node, world_on

pytestmark = pytest.mark.real


@pytest.fixture
def taken(monkeypatch):
    """The steps that the nodes have taken, in order."""
    steps = []

    def note(name):
        step = getattr(Node, f"{name}_release")

        async def noted(self, argument):
            steps.append(f"{name} {self.name}")
            await step(self, argument)

        monkeypatch.setattr(Node, f"{name}_release", noted)

    for name in ("copy", "try", "keep"):
        note(name)
    return steps


@pytest.fixture
async def world(temporal, tmp_path, taken):
    async with world_on(temporal, tmp_path / "world", timings={"upgrade_settle": "0.1s"}) as world:
        yield world


async def start(world, **racks):
    for name, rack in racks.items():
        await world.add_node(name, upgradable=True, labels={"llmgw.io/rack": rack})
    await world.write(at_once, requests.prepare_start, "ann", UpgradeRequest(all=True))


async def report_until(world, condition):
    """A new agent is kept only if it goes on reporting."""

    async def look():
        for node in world.nodes.values():
            if node.machine.trial and node.machine.trial.open:
                await node.report()
        return condition(upgrade := await world.read(operations.get, "upgrade")) and upgrade

    return await eventually(look, timeout=90)


async def ended(world):
    return await report_until(world, lambda upgrade: upgrade.state != "running")


async def test_each_batch_copies_together_and_switches_one_node_at_a_time_across_runs(
    world, taken, monkeypatch
):
    monkeypatch.setattr(rolling, "AT_ONCE", 2)
    monkeypatch.setattr(operation, "_MOST_EVENTS", 100)
    await start(world, a="r10", b="r2", c="r2", d="r2")
    assert (await ended(world)).step == "4 upgraded"
    assert sorted(taken[:2]) == ["copy b", "copy c"]
    assert taken[2:] == [
        *("try b", "keep b", "try c", "keep c"),
        *(f"{step} {node}" for node in "da" for step in ("copy", "try", "keep")),
    ]
    first, *_ = (await world.handle("upgrade").fetch_history()).events
    assert first.workflow_execution_started_event_attributes.continued_execution_run_id


async def test_a_rollback_stops_the_upgrade(world, taken):
    await start(world, broken="r1", next="r1", other="r2")
    end = await ended(world)
    assert (end.state, end.step.splitlines()[-1]) == ("failed", "0 upgraded, 2 not reached")
    assert sorted(taken) == ["copy broken", "copy next", "try broken"]


@pytest.mark.parametrize(
    ("holder", "step"), [(Elsewhere, "fetch_release"), (Node, "copy_release"), (Node, "try_release")]
)
async def test_a_step_that_fails_stops_the_upgrade_with_its_cause(world, monkeypatch, holder, step):
    async def fail(self, _):
        raise final(Refused("the disk is full"))

    monkeypatch.setattr(holder, step, fail)
    await start(world, a="r1", b="r2")
    end = await ended(world)
    assert (end.state, "the disk is full" in end.step, world.begun[step]) == ("failed", True, 1)


async def test_a_node_that_goes_away_while_it_copies_is_left_out(world):
    world.stuck.add("copy_release")
    await start(world, a="r1")
    await world.step("upgrade", "rack r1: copying the release to a (0 of 1 done)")
    await world.write(nodes.set_presence, "a", "unreachable")
    end = await ended(world)
    assert (end.state, end.step, end.notes[0][:12]) == ("done", "0 upgraded, 1 left out", "left out a: ")


async def test_cancelling_drops_a_copy_at_once(world):
    world.stuck.add("copy_release")
    await start(world, a="r1")
    await world.step("upgrade", "copying the release")
    await world.write(requests.cancel, "bob")
    assert (await ended(world)).step == "cancelled by bob\n0 upgraded, 1 not reached"


async def test_cancelling_in_temporal_lets_the_node_on_trial_finish(world, taken):
    await start(world, a="r1", b="r1")
    await world.step("upgrade", "watching the new agent of a")
    described = await details(world, "upgrade")
    assert "**Asked by:** ann" in described
    assert "**Nodes left:** a, b" in described
    await world.handle("upgrade").cancel()
    await world.step("upgrade", "cancelled, once this has ended: rack r1: watching")
    end = await ended(world)
    assert (end.cancelled, end.step) == (True, "cancelled by temporal\n1 upgraded, 1 not reached")
    assert taken[2:] == ["try a", "keep a"]


async def test_after_an_empty_temporal_it_ends_the_open_trial_and_skips_what_is_done(world, temporal, taken):
    await start(world, a="r1", b="r1", c="r2")
    await report_until(world, lambda _: "keep a" in taken)
    await world.step("upgrade", "watching the new agent of b")
    await world.stop()
    temporal.kill()
    for file in temporal.folder.glob("temporal.db*"):
        file.unlink()
    temporal.start()
    await world.start()
    assert (await ended(world)).step == "3 upgraded"
    assert taken[2:] == ["try a", "keep a", "try b", "keep b", "copy c", "try c", "keep c"]
    assert world.begun["fetch_release"] == 1
