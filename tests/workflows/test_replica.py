import pytest

from llmgw.control.models import changes
from llmgw.proto.reports import Load, NodeReport
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.intake import Intake
from llmgw.store import replicas
from tests.support.stored import add_model
from tests.workflows.world import world_on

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
