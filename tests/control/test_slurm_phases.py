"""The handover's table of phases, and steps and commands that come when they are not due."""

import random
import time
from typing import get_args

import pytest
from sqlalchemy import event

from llmgw.control.jobs import jobs_in_the_way
from llmgw.control.maintenance import claims as operator_claims
from llmgw.control.maintenance import drains
from llmgw.control.slurm import cluster, convergence, handover, handover_status, handover_steps, lending
from llmgw.proto.events import EventQuery
from llmgw.proto.maintenance import DrainRequest
from llmgw.proto.slurm import LendRequest, Phase, ReclaimRequest
from llmgw.proto.slurm_calls import Confirmation
from llmgw.proto.slurm_node import ObservedState
from llmgw.slurm.phases import TRANSITIONS
from llmgw.store import claims, events, slurm
from tests.control.test_slurm import comply, lend, phase, report, room, serving  # noqa: F401
from tests.support.slurm_steps import advance_handover
from tests.support.stored import at_once


def reclaim(db, *ids, **more):
    return handover.reclaim(db, "test", ReclaimRequest(nodes=list(ids), **more))


def test_a_phase_changes_only_as_the_table_allows(db):
    pairs = {(old, new) for old in get_args(Phase) for new in get_args(Phase) if old != new}
    for old, new in pairs - TRANSITIONS.keys():
        with pytest.raises(RuntimeError, match=f"from the phase {old} to {new}"):
            handover.enter(db, "test", slurm.Member(node="a", phase=old), new)
    assert phase(db, "a") == "llmgw"


def test_in_any_order_of_commands_and_steps_a_node_that_may_have_jobs_is_claimed(db, state):
    def confirm():
        if desired := slurm.member(db, "a").posture:
            handover_steps.record_confirmation(db, Confirmation(node="a", number=desired.number))

    moves = [
        lambda: lend(db, state, "a"),
        lambda: reclaim(db, "a", deadline=chance.choice([None, 0])),
        lambda: report(db, "a", first=True, tenancy=ObservedState(slurm_has_it=True)),
        lambda: handover_steps.ask_for(db, "a", chance.choice(["open", "closed", "ours"])),
        lambda: handover_steps.mark_lent(db, "a"),
        lambda: handover_steps.mark_returned(db, "a"),
        lambda: handover_steps.end_window(db, "a"),
        lambda: handover_steps.call_off_lend(db, "a"),
        lambda: comply(db, "a"),
        confirm,
    ]
    chance, seen = random.Random(1), set()
    for _ in range(400):
        before, move = phase(db, "a"), chance.choice(moves)
        move()
        member = slurm.member(db, "a")
        seen.add((before, member.phase))
        assert (claims.get(db, "a", "slurm") is None) == (member.phase == "llmgw")
        assert not (member.may_have_jobs and member.phase == "llmgw")
    assert {pair for pair in seen if pair[0] != pair[1]} == TRANSITIONS.keys()


def test_a_step_that_comes_late_opens_no_node_that_has_a_replica_or_is_drained_or_reclaimed(db, state):
    busy = serving(db, state).nodes[0]
    other = "b" if busy == "a" else "a"
    lend(db, state, busy, other)
    assert handover_status.read(db, other).must_ask_for("open")

    def stays_shut(id):
        handover_steps.ask_for(db, id, "open")
        handover_steps.mark_lent(db, id)
        return slurm.member(db, id).posture is None and phase(db, id) != "lent"

    assert stays_shut(busy)
    drains.drain(db, state.config, "test", other, DrainRequest())
    assert stays_shut(other)
    operator_claims.uncordon(db, "test", other)
    reclaim(db, other)
    assert stays_shut(other)


def test_a_node_is_not_returned_before_it_has_confirmed(db, state):
    lend(db, state, "a")
    comply(db, "a")
    reclaim(db, "a")
    handover_steps.mark_returned(db, "a")
    assert (advance_handover(db, "a").phase, claims.nodes_of(db, "slurm")) == ("reclaiming", ["a"])


def events_from_now(db):
    (last,) = events.find(db, EventQuery(limit=1))
    return lambda: [each.what for each in events.find(db, EventQuery(after=last.id))]


def test_a_lend_or_reclaim_that_changes_nothing_starts_and_records_nothing(db, state):
    lend(db, state, "a", reason="thesis")
    comply(db, "a")
    recorded = events_from_now(db)
    again = lend(db, state, "a", reason="again")
    assert (again.lent, again.refused, again.operations) == ([], {}, [])
    assert (reclaim(db, "b").operations, recorded(), slurm.member(db, "a").reason) == ([], [], "thesis")
    assert reclaim(db, "a", "b", "a").operations == ["slurm/a"]
    assert recorded() == ["reclaiming a from Slurm"]


def test_a_lend_of_a_node_that_a_window_has_lent_says_that_it_stays(db, state):
    at_once(db, lending.prepare, state.config, "schedule n", LendRequest(nodes=["a"]), time.time() + 3600)
    comply(db, "a")
    recorded = events_from_now(db)
    assert (lend(db, state, "a").lent, comply(db, "a").until) == (["a"], None)
    assert recorded() == ["a stays lent to Slurm until it is reclaimed"]


@pytest.mark.parametrize(
    ("slurm_state", "shut"), [("IDLE+DRAIN", True), ("DOWN", True), ("IDLE+POWERED_DOWN", False)]
)
def test_a_node_that_slurm_would_wake_for_a_job_is_not_drained(db, state, slurm_state, shut):
    lend(db, state, "a")
    comply(db, "a")
    drains.drain(db, state.config, "test", "a", DrainRequest())
    comply(db, "a")
    report(db, "a", state=slurm_state)
    assert (jobs_in_the_way(db, "a") is None) == shut


def test_the_reads_of_the_workflows_write_nothing(db, state):
    lend(db, state, "a")
    cluster.disable(db, "test")
    verbs = set()
    event.listen(db, "before_cursor_execute", lambda _db, _cursor, sql, *_: verbs.add(sql.split()[0]))
    handover_status.read(db, "a")
    convergence.read(db, 0)
    assert verbs == {"SELECT"}
