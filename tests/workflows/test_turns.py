"""One node's turn. The nodes are stand-ins, which run no script and reboot nothing."""

import hashlib

import pytest

from llmgw.control import cancelling
from llmgw.control.maintenance import facility, permits, turns
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import lending
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.reports import Health
from llmgw.proto.slurm import EnableRequest, LendRequest
from llmgw.proto.turns import Order, PermitRequest, ResetEnd, Script, ScriptEnd, Work
from llmgw.store import claims, nodes, scripts
from llmgw.store import turns as stored
from llmgw.util.errors import Refused
from llmgw.workflows import maintain_node
from tests.support.stored import add_model, at_once
from tests.workflows.world import world_on

pytestmark = pytest.mark.real

TEXT = "echo hunter2"
SCRIPT = Script(name="update.sh", sha256=hashlib.sha256(TEXT.encode()).hexdigest())
WORK = Work(script=SCRIPT, reboot=True)


async def begin(world, node, work=WORK):
    await world.write(scripts.keep, SCRIPT.sha256, TEXT)
    return (await world.write(turns.begin, world.config, "ann", node, "repair", "a test", work, "one")).id


async def owners(world, node):
    return {claim.owner for claim in await world.read(claims.on_node, node)}


async def test_a_node_is_emptied_changed_and_returned_even_if_it_is_unhealthy_in_between(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")
        await world.write(add_model, "chat")
        await world.serving("chat")
        id = await begin(world, "n1")
        await world.step("drain/n1/repair", "nowhere to go")
        turn = await world.read(stored.under_way, "n1")
        for step in ("script", "reboot"):
            early = PermitRequest(
                order=Order(owner="repair", attempt=turn.attempt, step=step), boot_id="boot-0"
            )
            with pytest.raises(Refused, match="no turn of n1 is at the step"):
                await world.write(permits.permit, "n1", early)

        world.stuck.add("run_script")
        await world.add_node("n2")
        await world.step(id, "running update.sh")
        node.health = Health(problems=["Driver/library version mismatch"])
        await node.report()
        assert await owners(world, "n1") == {"repair", "health"}
        world.stuck.clear()

        assert (await world.ended(id)).state == "done"
        assert (len(node.runs), node.boots, await owners(world, "n1")) == (1, 1, set())
        assert await world.read(scripts.outputs, "n1") == {"script": f"output of {TEXT}"}
        history = await world.handle(id).fetch_history()
        recorded = b"".join(event.SerializeToString() for event in history.events)
        assert b"update.sh" in recorded and b"hunter2" not in recorded


@pytest.mark.parametrize("why", [pytest.param("", marks=pytest.mark.long), "it is in use"])
async def test_a_repair_reboots_only_if_the_reset_is_not_enough(temporal, tmp_path, why):
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")
        node.reset_end = ResetEnd(reboot_because=why)
        ended = await world.ended(await begin(world, "n1", Work(reset=True)))
        assert (ended.state, world.begun["reset_gpus"], node.boots) == ("done", 1, int(bool(why)))
        assert ended.notes == ([f"a reset is not enough: {why}"] if why else [])


async def test_each_failure_keeps_the_node_out_and_the_next_turn_repeats_only_what_failed(
    temporal, tmp_path, monkeypatch
):
    monkeypatch.setattr(maintain_node, "LAST_CHANCE", 0.1)
    monkeypatch.setattr(maintain_node, "SETTLE_WITHIN", 0)
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")

        async def fails(words, work=WORK):
            ended = await world.ended(await begin(world, "n1", work))
            assert ended.state == "failed" and words in ended.step
            assert words in (await world.read(claims.get, "n1", "repair")).reason
            return len(node.runs), node.boots

        node.script_end = ScriptEnd(outcome="exited", status=3)
        assert await fails("update.sh ended with exit status 3") == (1, 0)
        node.script_end = ScriptEnd(outcome="unknown")
        assert await fails("the outcome of update.sh is unknown") == (2, 0)
        node.script_end, node.comes_back = ScriptEnd(outcome="exited"), False
        assert await fails("it was not back", WORK.model_copy(update={"reboot_timeout": 2})) == (3, 1)
        node.problems = ["the GPU GPU-1 is gone"]
        await node.report()
        assert await fails("its check failed: the GPU GPU-1 is gone") == (3, 1)
        node.problems = []
        assert (await world.ended(await begin(world, "n1"))).state == "done"
        assert (len(node.runs), node.boots, await owners(world, "n1")) == (3, 1, set())


@pytest.mark.long
async def test_a_machine_that_dies_under_the_script_is_reported_and_the_next_turn_runs_it_again(
    temporal, tmp_path, monkeypatch
):
    monkeypatch.setattr(maintain_node, "LAST_CHANCE", 0.1)
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")
        world.stuck.add("run_script answers")
        id = await begin(world, "n1", Work(script=SCRIPT, reboot_timeout=1.5))
        await world.until(lambda _: node.runs)
        await world.write(nodes.set_presence, "n1", "unreachable")
        await world.step(id, "running update.sh, but the node has gone silent")
        assert "the outcome of update.sh is unknown" in (await world.ended(id)).step

        (run,) = node.runs
        node.runs[run] = (TEXT, ScriptEnd(outcome="unknown", inherited=True))
        world.stuck.clear()
        await node.report()
        assert (await world.ended(await begin(world, "n1", Work(script=SCRIPT)))).state == "done"
        assert len(node.runs) == 2


@pytest.mark.long
async def test_a_hold_stops_a_turn_at_its_drain_and_waits_for_one_that_is_past_it(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        node, request = await world.add_node("n1"), HoldRequest(domain="rack:of-n1", drain=True)
        world.stuck |= {"confirm_empty", "run_script"}
        id = await begin(world, "n1", Work(script=SCRIPT))
        await world.write(facility.hold, world.config, "bob", request)
        world.stuck.remove("confirm_empty")
        await world.step(id, "draining: rack:of-n1 is held")
        await world.step("hold/rack:of-n1", "safe to power off")
        await world.write(facility.release, "bob", request.domain)
        await world.step(id, "running update.sh")
        await world.write(facility.hold, world.config, "bob", request)
        await world.ended("drain/n1/hold:rack:of-n1")
        await world.step("hold/rack:of-n1", "at work on n1")
        world.stuck.clear()
        await world.step("hold/rack:of-n1", "safe to power off")
        assert len(node.runs) == 1


@pytest.mark.long
async def test_a_lent_node_waits_for_its_job_and_is_lent_again(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")
        await world.write(slurm.enable, "ann", EnableRequest(controller="n1", nodes=["n1"]))
        await world.step("slurm", "Slurm is on")
        node.jobs = 1
        await world.write(at_once, lending.prepare, world.config, "ann", LendRequest(nodes=["n1"]))
        await world.step("slurm/n1", "lent, running 1 job")
        id = await begin(world, "n1")
        await world.step("drain/n1/repair", "Slurm has 1 job there")
        await world.step("slurm/n1", "takes no more, since it is out for a repair")
        assert not node.runs

        await world.until(lambda _: node.slurm.tenancy.is_drained)
        node.jobs = 0
        seen = node.slurm.tenancy.model_copy(update={"jobs": 0})
        node.slurm = node.slurm.model_copy(update={"tenancy": seen})
        await node.report()
        assert (await world.ended(id)).state == "done"
        assert [posture["want"] for _, posture in node.postures][-3:] == ["open", "closed", "open"]
        assert not any(posture["requeue"] for _, posture in node.postures)
        assert await owners(world, "n1") == {"slurm"}


@pytest.mark.long
async def test_a_cancel_returns_only_a_node_that_was_not_touched(temporal, tmp_path):
    async with world_on(temporal, tmp_path / "world") as world:
        node = await world.add_node("n1")
        world.stuck |= {"confirm_empty", "reboot"}
        await world.step(id := await begin(world, "n1"), "draining")
        await world.write(cancelling.cancel, "ann", id)
        assert await owners(world, "n1") == set()

        world.stuck.remove("confirm_empty")
        await world.step(await begin(world, "n1"), "rebooting")
        assert not await world.write(turns.let_back, "ann", "n1")
        await world.write(cancelling.cancel, "ann", id)
        await world.handle(id).result()
        assert (node.boots, await owners(world, "n1")) == (0, {"repair"})
        assert await world.write(turns.let_back, "ann", "n1")
        assert await owners(world, "n1") == set()
