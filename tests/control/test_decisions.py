"""Commands and plans are decided on a snapshot while others write. tests/monitoring/test_audit.py has the routes."""

import asyncio
import threading
import time

import pytest
from temporalio.testing import ActivityEnvironment

from llmgw.activities.control import signals
from llmgw.activities.control.operations import Planning
from llmgw.activities.control.slurm import Slurm
from llmgw.control.maintenance import claims, drains
from llmgw.control.models import changes
from llmgw.control.planning import insight
from llmgw.control.planning.reconcile import commit, propose
from llmgw.control.slurm import cluster, handover, lending, schedules
from llmgw.placement import planner
from llmgw.proto.calls import RECONCILE, SLURM_CLUSTER
from llmgw.proto.facility import FacilitySettings
from llmgw.proto.fleet import Shard, Start
from llmgw.proto.maintenance import DrainRequest, Signalled
from llmgw.proto.reports import Gpu
from llmgw.proto.slurm import (
    EnableRequest,
    LendRequest,
    ReclaimRequest,
    ScheduleRequest,
    handover_ref,
    schedule_ref,
)
from llmgw.server.upkeep import Upkeep
from llmgw.store import decisions, operations, replica_failures, replicas, slurm
from llmgw.util.errors import Refused
from tests.support.stored import add_model, add_node, at_once, reconcile, serve_all
from tests.support.write_guard import forbid_planning_in_writes

GPU = Gpu(index=0, minor=3, uuid="GPU-a", gpu_class="h100", memory=2**36, power_limit=700)
ONE_GPU = [{"engine": "llamacpp", "gpus": 1}]


def add_nodes(db, names):
    for name in names:
        add_node(db, name, labels={"llmgw.io/rack": "r1"}, gpus=[GPU], base_power=100)


@pytest.fixture
def store(state):
    """Two of Slurm's nodes, with one GPU each."""
    with state.store.writing() as db:
        add_nodes(db, "ab")
        cluster.enable(db, "test", EnableRequest(controller="a", all_nodes=True))
    return state.store


def write(store, change, *arguments, **more):
    with store.writing() as db:
        return change(db, *arguments, **more)


def serve(db, state, name="m", **spec):
    add_model(db, name, profiles=ONE_GPU, **spec)
    reconcile(db, state)
    serve_all(db)


def lend(store, config, node, *meanwhile):
    """Each try is overtaken by the next of `meanwhile`. Gives the outcome, and the number of tries."""
    others, tries = list(meanwhile), []

    def prepare(db):
        tries.append(lending.prepare(db, config, "test", LendRequest(nodes=[node])))
        if others:
            others.pop(0)()
        return tries[-1]

    return asyncio.run(decisions.commit(store, prepare)), len(tries)


def test_two_lends_at_once_do_not_take_a_model_below_keep_serving(store, state):
    write(store, serve, state, keep_serving=1)
    lent, tries = lend(store, state.config, "a", lambda: lend(store, state.config, "b"))
    assert (lent.lent, tries, "must keep serving" in lent.refused["a"]) == ([], 2, True)


def test_a_fleet_whose_revision_keeps_rising_does_not_hold_a_lend_up(store, state):
    write(store, serve, state, keep_serving=1)
    lent, tries = lend(store, state.config, "a", *[lambda: write(store, operations.replan)] * 5)
    assert (lent.lent, tries) == (["a"], 1)


def test_a_node_that_comes_back_while_a_lend_decides_is_judged_before_it_goes_again(store, state):
    write(store, serve, state, keep_serving=1)
    for node in "ab":
        write(store, at_once, lending.prepare, state.config, "test", LendRequest(nodes=[node], force=True))
    lent, _ = lend(
        store, state.config, "b", lambda: write(store, handover.reclaim, "test", ReclaimRequest(nodes=["b"]))
    )
    assert list(lent.refused) == ["b"]


@pytest.fixture
def capped(state, store):
    """There is power for one of the two GPUs. A model waits for its place, which can only be b."""
    write(store, claims.cordon_all, "test", ["a"], "")
    write(store, add_model, profiles=ONE_GPU)
    return state.config.model_copy(update={"facility": FacilitySettings(margin=0, budgets={"rack:r1": 1000})})


def test_a_lend_does_not_take_power_that_a_plan_has_given_away_meanwhile(store, capped):
    lent, _ = lend(store, capped, "a", lambda: write(store, lambda db: commit(db, propose(db, capped, 0))))
    assert "would draw" in lent.refused["a"]


def test_a_plan_does_not_take_power_that_a_lend_has_taken_meanwhile(store, capped):
    proposal = write(store, propose, capped, 0)
    assert (len(proposal.plan.start), lend(store, capped, "a")[0].lent) == (1, ["a"])
    write(store, commit, proposal)
    assert write(store, replicas.every) == []


async def test_quick_commands_wait_for_one_that_they_have_overtaken(store, monkeypatch):
    loop, done, rivals = asyncio.get_running_loop(), [], []
    take_turn, overtaken = decisions._take_turn, threading.Semaphore(0)

    async def noted(*arguments):
        overtaken.release()
        return await take_turn(*arguments)

    monkeypatch.setattr(decisions, "_take_turn", noted)

    def quick(_):
        return lambda _: done.append("quick")

    def slow(_):
        rivals.append(asyncio.run_coroutine_threadsafe(decisions.commit(store, quick), loop))
        if len(rivals) == 1:
            rivals[0].result()
        else:
            # Once itself, and then its second rival.
            assert overtaken.acquire(timeout=30) and overtaken.acquire(timeout=30)
        return lambda _: done.append("slow")

    await decisions.commit(store, slow)
    await asyncio.wrap_future(rivals[1])
    assert done == ["quick", "slow", "quick"]


async def test_a_turn_is_given_back_by_a_refusal_and_runs_out_when_its_server_has_died(store):
    await decisions._take_turn(store, 1)
    tries = []

    def refused_at_last(_):
        if tries:
            raise Refused("no")
        tries.append(1)
        return lambda _: None

    with pytest.raises(Refused):
        await decisions.commit(store, refused_at_last)
    assert (await store.read(decisions._read)).turn == 0


async def test_a_plan_that_is_always_overtaken_still_starts_what_has_not_changed(store, state, monkeypatch):
    write(store, add_nodes, "c")
    for name in ("m", "n", "o"):
        write(store, add_model, name, profiles=ONE_GPU)
    plan, planned = planner.plan, {}

    def overtaken(*arguments):
        result = plan(*arguments)
        planned.update({start.model: start.shards[0].node for start in result.start})
        write(store, claims.cordon_all, "test", [planned["n"]], "")
        write(store, changes.delete, "test", "o")
        return result

    monkeypatch.setattr(planner, "plan", overtaken)
    forbid_planning_in_writes(store, monkeypatch)
    answer = await ActivityEnvironment().run(Planning(state).plan_and_commit, RECONCILE)
    assert [(each.model, each.nodes) for each in await store.read(replicas.every)] == [("m", [planned["m"]])]
    assert answer.again_in == 0


@pytest.mark.parametrize(
    "meanwhile", ["another change", "its replacement fails", "the drain ends", "another plan"]
)
def test_an_overtaken_plan_stops_a_replica_only_if_its_reasons_stand(db, state, meanwhile):
    add_nodes(db, "ab")
    serve(db, state)
    (old,) = replicas.every(db)
    drains.drain(db, state.config, "test", old.nodes[0], DrainRequest())
    reconcile(db, state)
    serve_all(db)
    proposal = propose(db, state.config, time.time())
    if meanwhile == "its replacement fails":
        replica_failures.fail(db, replicas.every(db)[1].id, "it crashed", 60)
    elif meanwhile == "the drain ends":
        claims.uncordon(db, "test", old.nodes[0])
    elif meanwhile == "another plan":
        replicas.reserve(db, Start("other", 1, old.profile, (Shard("c"),)))
    operations.replan(db)
    assert not commit(db, proposal)
    assert replicas.get(db, old.id).phase == ("stopping" if meanwhile == "another change" else "serving")


def test_an_overtaken_plan_leaves_a_blocked_drain_as_it_is(db, state):
    add_nodes(db, "a")
    serve(db, state)
    drains.drain(db, state.config, "test", "a", DrainRequest())
    reconcile(db, state)
    (blocked,) = replicas.blocked(db)
    proposal = propose(db, state.config, time.time())
    drains.drain(db, state.config, "test", "a", DrainRequest(deadline=3600))
    assert not commit(db, proposal)
    assert replicas.blocked(db) == [blocked]


def test_a_schedule_is_not_stored_if_slurm_was_disabled_during_its_forecast(store, state):
    request = ScheduleRequest(name="n", nodes=["a"], days="daily", opens="01:00", closes="02:00", zone="UTC")
    with store.writing() as db:
        put = schedules.prepare_put(db, state.config, "test", request)
        cluster.disable(db, "test")
        with pytest.raises(Refused):
            put(db)


@pytest.mark.parametrize("called_off", [False, True])
def test_an_overtaken_plan_preempts_only_for_a_model_that_is_still_wanted(db, state, called_off):
    add_nodes(db, "a")
    serve(db, state)
    add_model(db, "urgent", profiles=ONE_GPU, priority=9)
    proposal = propose(db, state.config, time.time())
    if called_off:
        changes.delete(db, "test", "urgent")
    operations.replan(db)
    assert not commit(db, proposal)
    assert [each.phase for each in replicas.every(db)] == ["serving" if called_off else "stopping"]


async def test_schedules_signals_and_upkeep_plan_outside_their_writes(store, state, monkeypatch):
    write(store, serve, state, keep_serving=1)
    always = ScheduleRequest(
        name="n", nodes=["a"], days="daily", opens="00:00", closes="24:00", zone="UTC", lead=0
    )
    write(store, at_once, schedules.prepare_put, state.config, "test", always)

    async def just_now(_):
        return time.time()

    monkeypatch.setattr(signals, "_when_sent", just_now)
    called, run, activities = (
        forbid_planning_in_writes(store, monkeypatch),
        ActivityEnvironment().run,
        Slurm(state),
    )
    await run(activities.run_schedule, schedule_ref("n"))
    said = await run(
        activities.handle_handover_signal, Signalled(to=handover_ref("b"), name="lend", number=0)
    )
    await run(activities.read_slurm, SLURM_CLUSTER)
    await store.write(await store.read(Upkeep(state)._prepare_tidy, True))
    assert ((await store.read(slurm.member, "a")).phase, said) == ("lending", "handled the signal lend for b")
    assert "decide" in called


async def test_a_dry_run_needs_no_turn_at_writing(store, state):
    write(store, serve, state)
    with store.writing():
        async with asyncio.timeout(30):
            _, moves = await insight.with_moves(state, lambda db: changes.scale(db, "test", "m", 2), dry=True)
    assert [move.action for move in moves] == ["start"]
