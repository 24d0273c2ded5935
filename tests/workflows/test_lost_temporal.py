"""Temporal's database is deleted in the middle of everything."""

import time

import pytest
from temporalio.service import RPCError

from llmgw.control.maintenance import drains, facility
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import handover, lending
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.slurm import EnableRequest, LendRequest, ReclaimRequest
from llmgw.store import claims, operations
from llmgw.store import slurm as members
from tests.support.stored import add_model, at_once
from tests.support.waiting import eventually
from tests.workflows.world import world_on

pytestmark = pytest.mark.real

HOUR = 3600
NODES = ("drained", "held", "lending", "reclaiming")


def times(db):
    found = {node: max(c.deadline or 0 for c in claims.on_node(db, node)) for node in NODES[:3]}
    return found | {"reclaiming": members.member(db, "reclaiming").deadline}


async def timers(world, id):
    """When each timer of the present run is to fire."""
    try:
        history = await world.handle(id).fetch_history()
    except RPCError:
        return []
    started = [e for e in history.events if e.HasField("timer_started_event_attributes")]
    return [
        e.event_time.ToMilliseconds() / 1000 + e.timer_started_event_attributes.start_to_fire_timeout.seconds
        for e in started
    ]


async def test_every_drain_hold_lend_reclaim_and_install_carries_on_with_its_own_deadline(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        config = world.config
        for name in NODES:
            await world.add_node(name)
        for name in NODES[:3]:
            await world.write(add_model, name, profiles=[{"selector": {"llmgw.io/rack": f"of-{name}"}}])
            await world.serving(name)
        await world.write(slurm.enable, "ann", EnableRequest(controller="lending", nodes=NODES[2:]))
        await world.step("slurm", "Slurm is on")
        await world.write(at_once, lending.prepare, config, "ann", LendRequest(nodes=["reclaiming"]))
        await world.step("slurm/reclaiming", "lent, running")
        world.nodes["reclaiming"].jobs = 1
        world.stuck.add("install_engine")
        await world.add_node("bare", engines={})
        await world.step("install/bare/llamacpp", "installing")

        def begin(db, deadline):
            terms = {"grace": 2 * HOUR, "deadline": deadline}
            drains.drain(db, config, "ann", "drained", DrainRequest(**terms))
            facility.hold(db, config, "ann", HoldRequest(domain="rack:of-held", drain=True, **terms))
            at_once(db, lending.prepare, config, "ann", LendRequest(nodes=["lending"], force=True, **terms))
            handover.reclaim(db, "ann", ReclaimRequest(nodes=["reclaiming"], deadline=deadline))

        async def lose_temporal(meanwhile):
            await world.until(lambda db: not operations.unseen(db))
            await world.stop()
            temporal.kill()
            for file in temporal.folder.glob("temporal.db*"):
                file.unlink()
            await meanwhile()
            temporal.start()
            await world.start()

        # Far off, so that no machine is too slow. Moved back as if half of the wait had gone by already.
        await world.write(begin, HOUR)

        def age(db, seconds):
            for node in NODES[:3]:
                (claim,) = claims.on_node(db, node)
                claims.put(db, claim.model_copy(update={"deadline": claim.deadline - seconds}))
            member = members.member(db, "reclaiming")
            members.save(db, member, deadline=member.deadline - seconds)
            # As the lost Temporal had seen it all: nothing is left for the sweep to pass on.
            for operation in operations.running(db):
                operations.acknowledge(db, operation.id)

        await lose_temporal(lambda: world.write(age, HOUR / 2))
        due = await world.read(times)
        followers = (
            "drain/drained",
            "drain/held/hold:rack:of-held",
            "drain/lending/slurm",
            "slurm/reclaiming",
        )
        for node, id in zip(NODES, followers, strict=True):
            set_for = await eventually(lambda id=id: timers(world, id), timeout=90)
            assert abs(set_for[-1] - due[node]) < HOUR / 10, id
        assert await world.read(times) == due
        assert [node.stopped_at for node in world.nodes.values()] == [{}] * 5
        assert world.nodes["reclaiming"].jobs == 1

        # Now the deadlines come, with nothing but the new Temporal's timers to notice.
        await lose_temporal(lambda: world.write(age, max(due.values()) - time.time() - 8))
        due = await world.read(times)
        world.stuck.clear()
        assert (await world.ended("drain/drained")).state == "done"
        await world.step("hold/rack:of-held", "safe to power off")
        await world.step("slurm/lending", "lent, running")
        await world.step("slurm/reclaiming", "llmgw has it")
        assert "is ready" in (await world.ended("install/bare/llamacpp")).step
        for name in NODES[:3]:
            (stopped,) = world.nodes[name].stopped_at.values()
            assert stopped >= due[name]
        requeued = next(at for at, posture in world.nodes["reclaiming"].postures if posture["requeue"])
        assert requeued >= due["reclaiming"]
