"""Lending by demand, from the stored queue and load to the handovers. The node's side is played by `comply`."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from llmgw.control.maintenance import facility
from llmgw.control.slurm import cluster, handover, schedules, status
from llmgw.control.slurm.auto import settings, situation, steps
from llmgw.control.usage.traffic import take
from llmgw.proto.events import EventQuery
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.slurm import EnableRequest, ReclaimRequest, ScheduleRequest
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.slurm_node import ObservedState
from llmgw.proto.slurm_queue import Queue, Running, SlurmNode, Waiting
from llmgw.proto.traffic import Demand, TrafficReport
from llmgw.store import claims, events, models, replicas, slurm, slurm_queue
from llmgw.store.decisions import Overtaken
from llmgw.util.errors import NotFound
from tests.control.test_slurm import GPU, comply, lend, phase, report
from tests.support.stored import add_model, add_node, at_once, reconcile, serve_all

ON_A_GPU = [{"gpus": 1}]


def connected(db, node, **more):
    report(db, node, **{"tenancy": ObservedState(jobs=0, connected=True), "key_number": 0} | more)


@pytest.fixture(autouse=True)
def room(db):
    add_node(db, "head", serve=False)
    for name in "ab":
        add_node(db, name, labels={"llmgw.io/rack": name}, gpus=[GPU])
    cluster.enable(db, "test", EnableRequest(controller="head", all_nodes=True))
    for name in ("head", "a", "b"):
        connected(db, name)
    settings.turn_on(db, "test", AutoSettings())


def queue(db, waiting=0, running="", kill_wait=120):
    found = Queue(
        pending=waiting,
        waiting=[Waiting(count=waiting, first="7", gpus_per_node=1)] if waiting else [],
        running=[Running(id=id, nodes=[id], gpus=1, started_at=time.time()) for id in running],
        nodes={id: SlurmNode(gpus={"h100": 1}) for id in "ab"},
        kill_wait=kill_wait,
    )
    slurm_queue.save(db, "head", found)


@pytest.fixture
def follow(db, state):
    """Takes the workflow's steps, and gives each node's phase."""

    def follow():
        for _ in range(5):
            if not steps.read(db, state.config, 0).must_act:
                return phase(db, "a"), phase(db, "b")
            steps.prepare(db, state.config)(db)
        raise AssertionError("it never comes to rest")

    return follow


@pytest.fixture
def both_lent(db, follow):
    queue(db, waiting=2)
    follow()
    for node in "ab":
        comply(db, node)
    queue(db, running="ab")


def test_a_waiting_job_gets_a_node_and_the_status_and_the_events_say_why(db, follow):
    queue(db, waiting=1)
    assert follow() == ("lending", "llmgw")
    assert comply(db, "a").want == "open"
    shown = status.status(db)
    (decision,) = shown.auto.decisions
    assert (shown.pending_jobs, shown.pending_gpus, decision.nodes) == (1, 1, ["a"])
    said = [(event.author, event.what) for event in events.find(db, EventQuery(node="a"))]
    assert ("slurm auto", f"lending a to Slurm: {decision.reason}") in said


def test_no_grace_stops_a_replica_that_must_move(db, state, follow):
    add_model(db, profiles=ON_A_GPU)
    reconcile(db, state)
    serve_all(db)
    (node,) = replicas.every(db)[0].nodes
    settings.turn_on(db, "test", AutoSettings(nodes=[node]))
    queue(db, waiting=1)
    follow()
    claim = claims.get(db, node, "slurm")
    assert (claim.effect, claim.keeps, claim.grace_ends, claim.deadline) == ("drain", "all", None, None)


@pytest.mark.parametrize("cancel_jobs", [False, True])
def test_a_model_takes_a_node_back_with_notice(db, follow, both_lent, cancel_jobs):
    settings.turn_on(db, "test", AutoSettings(cancel_jobs=cancel_jobs))
    add_model(db, profiles=ON_A_GPU)
    assert follow() == ("lent", "reclaiming")
    asked = comply(db, "b")
    assert (asked.want, asked.requeue, asked.cancels, phase(db, "b")) == ("ours", True, cancel_jobs, "llmgw")


def test_a_short_kill_wait_puts_the_requeue_off(db, follow, both_lent):
    queue(db, running="ab", kill_wait=30)
    add_model(db, profiles=ON_A_GPU)
    before = time.time()
    follow()
    assert before + 90 <= slurm.member(db, "b").deadline <= time.time() + 90


def test_only_an_operators_deadline_cancels_what_cannot_be_requeued(db, state, follow, both_lent):
    add_model(db, profiles=ON_A_GPU, replicas=2)
    follow()
    handover.reclaim(db, "ann", ReclaimRequest(nodes=["a", "b"]))
    assert [slurm.member(db, id).spares_jobs for id in "ab"] == [True, True]
    handover.reclaim(db, "ann", ReclaimRequest(nodes=["a"], deadline=0))
    facility.hold(db, state.config, "ann", HoldRequest(domain="rack:b", drain=True, deadline=0))
    assert [comply(db, id).cancels for id in "ab"] == [True, True]


def test_a_node_that_an_operator_lends_is_never_taken_back(db, state, follow, both_lent):
    assert lend(db, state, "b").lent == ["b"]
    add_model(db, profiles=ON_A_GPU, replicas=2)
    assert follow() == ("reclaiming", "lent")


def test_a_node_that_an_operator_reclaims_stays_until_lending_is_turned_on_again(db, follow, both_lent):
    handover.reclaim(db, "ann", ReclaimRequest(nodes=["a"]))
    assert not comply(db, "a").requeue
    queue(db, waiting=1, running="b")
    assert follow() == ("llmgw", "lent")
    assert settings.turn_on(db, "ann", AutoSettings()) == ["a"]
    assert follow() == ("lending", "lent")


def test_a_window_takes_over_a_node_that_is_lent_by_demand(db, state, follow, both_lent):
    now = datetime.now(UTC)
    times = {"opens": f"{now - timedelta(hours=1):%H:%M}", "closes": f"{now + timedelta(hours=1):%H:%M}"}
    window = ScheduleRequest(name="now", nodes=["b"], days="mon-sun", zone="UTC", **times)
    at_once(db, schedules.prepare_put, state.config, "ann", window)
    at_once(db, schedules.prepare_run, state.config, "now")
    add_model(db, profiles=ON_A_GPU, replicas=2)
    assert (follow(), slurm.member(db, "b").until is not None) == (("reclaiming", "lent"), True)


def test_a_command_that_comes_during_a_decision_wins(db, state):
    queue(db, waiting=1)
    change = steps.prepare(db, state.config)
    handover.reclaim(db, "ann", ReclaimRequest(nodes=["a"]))
    with pytest.raises(Overtaken):
        change(db)


def test_turning_it_off_brings_its_nodes_back_after_their_jobs(db, state, both_lent):
    lend(db, state, "a")
    assert settings.turn_off(db, "ann") == ["b"]
    assert (phase(db, "a"), comply(db, "b").requeue, steps.read(db, state.config, 0).ended) == (
        "lent",
        False,
        True,
    )


def test_nodes_that_are_unfit_or_have_an_old_agent_are_passed_over(db, state, follow):
    add_node(db, "a", gpus=[GPU.model_copy(update={"unusable": "it is in MIG mode"})])
    queue(db, waiting=2)
    connected(db, "b", key_number=None)
    assert follow() == ("llmgw", "llmgw")
    connected(db, "b")
    assert follow() == ("llmgw", "lending")


def test_an_unread_queue_changes_nothing(db, state, follow):
    slurm_queue.save(db, "head", Queue(error="no answer"))
    assert follow() == ("llmgw", "llmgw")
    assert "cannot read the queue: no answer" in steps.read(db, state.config, 0).words


def test_a_peak_outlasts_the_scalers_shrinking_and_a_blip_is_no_peak(db, state):
    add_model(db, profiles=ON_A_GPU, replicas={"max": 9, "target": 1, "up_after": "2s", "down_after": "10s"})
    loads = [1] * 40 + [9] + [2] * 4 + [0] * 40
    seen = []
    for now, load in enumerate(loads, 1000):
        take(db, "g", TrafficReport(sender="w", demand={"m": Demand(peak=load)}), now)
        peak = situation.read(db, state.config, AutoSettings(), now).scaled["m"].peak
        if seen[-1:] != [(size_and_peak := (models.get(db, "m").wanted, peak))]:
            seen.append(size_and_peak)
    assert seen == [(1, 1), (2, 2), (1, 2), (1, 1)]


def test_a_node_that_is_not_slurms_is_refused(db):
    with pytest.raises(NotFound, match="head is not one of Slurm's nodes"):
        settings.turn_on(db, "test", AutoSettings(nodes=["head"]))
