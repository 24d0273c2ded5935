"""Rolls. The nodes are stand-ins, which run no script and reboot nothing."""

import pytest

from llmgw.control.rolls import requests
from llmgw.proto.rolls import RollRequest, ScriptFile
from llmgw.proto.turns import ScriptEnd
from llmgw.store import claims, replicas
from tests.support.stored import add_model, at_once
from tests.workflows.world import world_on

pytestmark = pytest.mark.real

SCRIPT, CHECK = ScriptFile(name="update.sh", text="update"), ScriptFile(name="check.sh", text="check")


async def roll(world, **more):
    request = RollRequest(**{"all": True, "run": SCRIPT, "reboot": True} | more)
    await world.write(at_once, requests.prepare, world.config, "ann", request)


async def states(world):
    return {stop.node: stop.state for stop in (await world.read(requests.last)).nodes}


def history(world):
    """What has been done to each node."""
    return {
        name: ([text for text, _ in node.runs.values()], node.boots) for name, node in world.nodes.items()
    }


async def test_the_first_failure_stops_a_roll_and_running_it_again_goes_on_from_there(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        _, second, _ = [await world.add_node(name) for name in ("n1", "n2", "n3")]
        second.script_end = ScriptEnd(outcome="exited", status=100)
        await roll(world)
        ended = await world.ended("roll")
        assert (
            ended.state == "failed" and "n2 is kept out: update.sh ended with exit status 100" in ended.step
        )
        assert history(world) == {"n1": (["update"], 1), "n2": (["update"], 0), "n3": ([], 0)}
        assert await world.read(claims.nodes_of, "roll") == ["n2"]
        assert (await world.handle("maintain/n2/roll").describe()).parent_id == "roll"

        second.script_end = ScriptEnd(outcome="exited")
        await roll(world)
        assert (await world.ended("roll")).step == "3 of 3 nodes done"
        assert history(world) == {"n1": (["update"], 1), "n2": (["update"] * 2, 1), "n3": (["update"], 1)}
        assert await world.read(claims.nodes_of, "roll") == []


@pytest.mark.long
@pytest.mark.parametrize("empty", [False, True], ids=["the server", "Temporal's database"])
async def test_each_step_is_taken_once_though_something_is_lost_at_every_one(temporal, tmp_path, empty):
    async with world_on(temporal, tmp_path / "world") as world:
        for name in ("n1", "n2"):
            await world.add_node(name)
        await world.write(add_model, "chat")
        await world.serving("chat")
        # Each is held before it acts, and again before it has answered.
        steps = [
            "confirm_empty",
            "run_script",
            "run_script answers",
            "reboot",
            "reboot answers",
            "check_node",
        ]
        world.stuck |= set(steps)
        await roll(world, check=CHECK)
        for step in steps:
            await world.until(lambda _, step=step: world.begun[step], step)
            await world.stop()
            if empty:
                temporal.kill()
                for file in temporal.folder.glob("temporal.db*"):
                    file.unlink()
                temporal.start()
            world.stuck.remove(step)
            await world.start()
            found = await world.read(replicas.of_model, "chat")
            assert any(each.phase == "serving" for each in found)
        assert (await world.ended("roll")).step == "2 of 2 nodes done"
        assert history(world) == dict.fromkeys(("n1", "n2"), (["update", "check"], 1))


@pytest.mark.long
async def test_a_cancel_lets_the_node_in_hand_finish_and_the_roll_can_be_resumed(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        for name in ("n1", "n2"):
            await world.add_node(name)
        world.stuck.add("reboot")
        await roll(world)
        await world.step("maintain/n1/roll", "rebooting")
        await world.handle("roll").cancel()
        await world.step("roll", "stopping, once this has ended")
        world.stuck.clear()
        assert (await world.ended("roll")).cancelled
        assert await states(world) == {"n1": "done", "n2": "waiting"}
        await roll(world)
        assert (await world.ended("roll")).state == "done"
        assert history(world) == dict.fromkeys(("n1", "n2"), (["update"], 1))
