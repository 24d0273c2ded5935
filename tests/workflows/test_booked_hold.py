"""A booked hold, a rebalancing and a restart, on a real Temporal."""

import pytest

from llmgw.control import cancelling
from llmgw.control.maintenance import bookings, restarts
from llmgw.proto.maintenance import HoldRequest
from llmgw.store import holds, replicas
from tests.support.stored import add_model
from tests.workflows.world import world_on

pytestmark = pytest.mark.real


@pytest.fixture
async def world(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        for name in "ab":
            await world.add_node(name)
        await world.write(add_model, "m", replicas=2)
        await world.serving("m", 2)
        yield world


async def places(world):
    return sorted(node for replica in await world.serving("m", 2) for node in replica.nodes)


async def test_a_booked_hold_opens_and_ends_across_restarts_and_the_spread_returns(world):
    await world.write(bookings.hold, world.config, "ann", HoldRequest(domain="rack:of-a", at="+2s"))
    await world.step("booking/rack:of-a", "it begins at")
    await world.stop()
    await world.start()
    await world.until(lambda db: holds.get(db, "rack:of-a"))
    await world.handle("facility").signal("hold", {"domain": "rack:of-a", "drain": True})
    await world.step("hold/rack:of-a", "safe to power off")
    assert await places(world) == ["b", "b"]

    await world.handle("facility").signal("hold", {"domain": "rack:of-a", "until": "+3s"})
    await world.step("booking/rack:of-a", "until")
    await world.stop()
    await world.start()
    assert [(await world.ended(id)).state for id in ("booking/rack:of-a", "rebalance")] == ["done", "done"]
    assert await places(world) == ["a", "b"]


async def test_a_restart_stops_no_replica_before_its_successor_serves_and_can_be_cancelled(world):
    old = {replica.id for replica in await world.serving("m", 2)}

    def restart(db):
        restarts.start(db, "ann", restarts.named(db, "m"), may_interrupt=False)

    world.stuck.add("start_shard")
    await world.write(restart)
    await world.step("restart/m", "its replacement is loading")
    assert {each.id for each in await world.read(replicas.every) if each.phase == "serving"} == old
    await world.write(cancelling.cancel, "ann", "restart/m")
    assert (await world.ended("restart/m")).cancelled
    world.stuck.clear()
    old = {replica.id for replica in await world.serving("m", 2)}

    await world.write(restart)
    assert (await world.ended("restart/m")).state == "done"
    assert (await places(world), old & {each.id for each in await world.serving("m", 2)}) == (
        ["a", "b"],
        set(),
    )
