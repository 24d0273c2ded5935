import pytest

from llmgw.activities.support import final
from llmgw.control import cancelling, installs
from llmgw.control.models import changes
from llmgw.proto.installs import BuildRequest
from llmgw.proto.reports import Load, NodeReport
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.intake import Intake
from llmgw.store import replicas
from llmgw.util.errors import Refused
from tests.support.stored import add_model
from tests.workflows.world import Node, world_on

pytestmark = pytest.mark.real


async def test_a_report_from_before_a_stop_that_comes_after_it_leaves_no_replica_stopping_for_ever(
    temporal, tmp_path, monkeypatch
):
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")
        await world.write(add_model, "chat")
        (replica,) = await world.serving("chat")
        late = [NodeReport(machine=node.machine, load=Load(), engines=node.engines, shards=dict(node.shards))]
        release = replicas.release

        def release_and_hear_late(db, id):
            release(db, id)
            if late:
                Intake(world.cluster).apply(db, Identity(Role.NODE, "n1"), "", late.pop(), first=True)

        monkeypatch.setattr(replicas, "release", release_and_hear_late)
        await world.write(changes.scale, "test", "chat", 0)
        await world.ended(f"replica/{replica.id}")
        assert not late
        assert await world.read(replicas.on_node, "n1") == []


@pytest.mark.parametrize(("end", "state"), [("cancel", "done"), ("turn off", "done"), ("fail", "failed")])
async def test_a_replica_that_waits_for_an_engine_fails_only_if_the_install_does(
    temporal, tmp_path, monkeypatch, end, state
):
    async def fail(self, _):
        raise final(Refused("the disk is full"))

    monkeypatch.setattr(Node, "install_engine", fail)
    async with world_on(temporal, tmp_path / "world") as world:
        world.stuck.add("install_engine")
        await world.add_node("bare", engines={})
        await world.write(add_model, "chat")
        (replica,) = await world.until(replicas.every)
        await world.step(f"replica/{replica.id}", "waiting for the engine's install")
        if end == "cancel":
            await world.write(cancelling.cancel, "ann", "install/bare/llamacpp")
        elif end == "turn off":
            off = BuildRequest(engine="llamacpp", build="none")
            await world.write(installs.choose, world.config, "ann", ["bare"], off)
        else:
            world.stuck.clear()
        assert (await world.ended(f"replica/{replica.id}")).state == state
        assert (await world.ended("install/bare/llamacpp")).cancelled == (end != "fail")
