"""A roll repeats nothing unasked, and keeps out of the way of holds, removals and restores."""

import time

import pytest

from llmgw.control.maintenance import facility, permits, turns
from llmgw.control.nodes import membership, removal
from llmgw.control.restore import waiting
from llmgw.control.rolls import history, requests
from llmgw.proto.calls import Outcome
from llmgw.proto.gpu_faults import GpuFault
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.onboarding import Login, onboard_ref
from llmgw.proto.reports import Gpu
from llmgw.proto.turns import Order, PermitRequest
from llmgw.store import claims, holds, machines, nodes, operations
from llmgw.store import turns as stored_turns
from llmgw.util.errors import NotFound, Refused
from tests.support.rolls import MENDED, Fleet

SICK = [Gpu(index=0, uuid="GPU-1", fault=GpuFault(remedy="replace", cause="row remapping failed"))]


@pytest.fixture
def fleet(db, state):
    fleet = Fleet(db, state)
    fleet.add("r1", "n1", "n2", "n3", boot_id="one")
    return fleet


def rolled(fleet, failing=None, **request):
    fleet.roll(**request)
    return [id for together in fleet.play(failing) for id in together]


def start_script(fleet, id):
    """Ends the drain, and gives the name under which the node would run the script."""
    fleet.end_step(id)
    turn = stored_turns.under_way(fleet.db, id)
    order = Order(owner="roll", attempt=turn.attempt, step="script")
    return permits.permit(fleet.db, id, PermitRequest(order=order, boot_id="one")).run


def hold(fleet, drain=True):
    facility.hold(fleet.db, fleet.state.config, "bob", HoldRequest(domain="rack:r1", drain=drain))
    for id in facility.members(fleet.db, "rack:r1") if drain else ():
        name = f"drain/{id}/hold:rack:r1"
        operations.finish(
            fleet.db, Outcome(id=name, generation=operations.generation(fleet.db, name), step="")
        )


def hold_says(fleet):
    view, words = facility.describe(fleet.db, holds.get(fleet.db, "rack:r1"))
    return view.state, "safe to power off" in words


def test_another_roll_in_between_forgets_neither_what_is_done_nor_that_the_script_failed(fleet):
    fleet.roll()
    fleet.advance()
    fleet.end_turn("n1")
    fleet.advance()
    failed = start_script(fleet, "n2")
    fleet.end_step("n2", "it broke", "ended")
    fleet.play()
    assert rolled(fleet, nodes=["n2"], run=None, reboot=True) == ["n2"]
    fleet.roll()
    assert fleet.advance().running == ["n2"]
    assert start_script(fleet, "n2") != failed
    assert fleet.play() == [["n2"], ["n3"]]


def test_a_node_that_was_silent_is_rolled_alone_and_a_repeat_warns(fleet, db):
    nodes.set_presence(db, "n2", "lost")
    assert rolled(fleet) == ["n1", "n3"]
    nodes.set_presence(db, "n2", "here")
    assert rolled(fleet) == ["n2"]
    (warning,) = fleet.roll().warnings
    assert "n1, n2" in warning and "makes it again" in warning
    assert fleet.play() == [["n1"], ["n2"], ["n3"]]


def test_nothing_is_repeated_once_the_last_failed_node_is_removed(fleet, db):
    rolled(fleet, failing="n3")
    membership.forget(db, "ann", "n3")
    with pytest.raises(Refused, match="no node is left; --start-over"):
        fleet.roll()
    assert rolled(fleet, resume=False) == ["n1", "n2"]


def test_what_is_done_is_forgotten_after_a_week(fleet, monkeypatch):
    rolled(fleet, failing="n2")
    rolled(fleet, nodes=["n2"], run=None)
    monkeypatch.setattr(history, "KEPT_FOR", -1)
    assert rolled(fleet) == ["n1", "n2", "n3"]


def test_resume_counts_a_stopped_roll_for_the_mended_script_from_then_on(fleet):
    rolled(fleet, failing="n2")
    assert rolled(fleet, nodes=["n2"], run=MENDED, resume=True) == ["n2"]
    assert rolled(fleet, run=MENDED) == ["n3"]


def test_after_a_restore_the_nodes_know_the_scripts_that_ran_since_the_backup(fleet, db):
    def runs():
        found = []
        while running := fleet.advance().running:
            found.append(start_script(fleet, running[0]))
            fleet.end_turn(running[0])
        return found

    fleet.roll()
    fleet.advance()
    backup = db.begin_nested()
    before = runs()
    backup.rollback()
    waiting.begin(db, 1000.0)
    assert fleet.play() == [] and claims.nodes_of(db, "roll") == ["n1"]
    fleet.roll()
    assert runs() == before and len(set(before)) == 3
    fleet.roll()
    assert not set(runs()) & set(before)


def test_no_turn_begins_or_goes_past_its_drain_in_a_held_domain(fleet, db):
    hold(fleet)
    assert "The roll waits at n1 for as long as rack:r1 is held." in fleet.roll().warnings
    status = fleet.advance()
    assert status.held_back and "n1 waits, since rack:r1 is held" in status.words
    facility.release(db, "bob", "rack:r1")
    fleet.advance()
    hold(fleet)
    fleet.end_step("n1")
    assert stored_turns.under_way(db, "n1").step == "drain" and hold_says(fleet) == ("empty", True)


@pytest.mark.parametrize(("drain", "state_of_hold"), [(True, "draining"), (False, "held")])
def test_a_hold_is_not_safe_until_a_turn_has_ended_and_hears_of_that(fleet, db, drain, state_of_hold):
    fleet.roll()
    fleet.advance()
    for _ in ("drain", "script", "check"):
        fleet.end_step("n1")
    hold(fleet, drain)
    assert hold_says(fleet) == (state_of_hold, False)
    before = operations.generation(db, "hold/rack:r1")
    fleet.end_turn("n1")
    assert hold_says(fleet) == ("empty", True) and operations.generation(db, "hold/rack:r1") > before


@pytest.mark.parametrize("end", ["a check", "a reboot", "its time limit"])
def test_the_script_of_a_cancelled_turn_keeps_its_node_out_until_it_has_ended(fleet, db, monkeypatch, end):
    fleet.roll()
    fleet.advance()
    start_script(fleet, "n1")
    turns.cancel(db, "ann", "n1")
    fleet.play()
    with pytest.raises(Refused, match="script may run on n1"):
        turns.let_back(db, "ann", "n1")
    with pytest.raises(Refused, match="script may run on n1"):
        removal.uninstall(db, fleet.state.config, "ann", "n1")
    hold(fleet)
    assert hold_says(fleet) == ("draining", False)
    facility.release(db, "bob", "rack:r1")
    if end == "a check":
        rolled(fleet, nodes=["n1"], run=None)
    elif end == "a reboot":
        fleet.add("r1", "n1", boot_id="two")
    else:
        later = time.time() + 3700
        monkeypatch.setattr(time, "time", lambda: later)
    turns.let_back(db, "ann", "n1")
    assert claims.nodes_of(db, "roll") == []


@pytest.mark.parametrize("in_its_turn", [False, True])
def test_a_machine_that_is_added_under_an_old_name_has_done_nothing(fleet, db, in_its_turn):
    fleet.roll()
    fleet.advance()
    fleet.end_turn("n1")
    fleet.advance()
    fleet.end_step("n2")
    fleet.end_step("n2")
    if not in_its_turn:
        fleet.play(failing="n2")
    for id in ("n1", "n2"):
        membership.forget(db, "ann", id)
        fleet.add("r1", id)
    assert fleet.play() == []
    fleet.roll()
    for id in ("n1", "n2"):
        assert fleet.advance().running == [id] and stored_turns.under_way(db, id).done == []
        fleet.end_turn(id)


def test_a_turn_excludes_a_removal_and_an_onboarding(fleet, db, state):
    fleet.roll()
    fleet.advance()
    with pytest.raises(Refused, match="maintain/n1/roll is under way"):
        removal.uninstall(db, state.config, "ann", "n1")
    removal.uninstall(db, state.config, "ann", "n2")
    machines.save(db, machines.Machine(address="127.0.0.3", login=Login(user="root"), node="n3"))
    operations.request(db, onboard_ref("127.0.0.3"))
    fleet.end_turn("n1")
    assert "n2 waits, since it is being removed" in fleet.advance().words
    membership.forget(db, "ann", "n2")
    assert "n3 waits, since it is being added" in fleet.advance().words


def test_a_node_with_a_gpu_fault_is_left_out_unless_it_is_named(fleet, db, state):
    fleet.add("r1", "n1", gpus=SICK)
    named = requests.preview(db, state.config, "ann", fleet.request(nodes=["n1"]))
    assert named.warnings == [
        "n1 will fail its check unless the roll mends this: its GPU 0 must be replaced."
    ]
    assert fleet.roll().warnings == ["n1 is left out: its GPU 0 must be replaced."]
    fleet.add("r1", "n3", gpus=SICK)
    assert fleet.play() == [["n2"]]
    assert rolled(fleet, nodes=["n1"], failing="n1") == ["n1"]
    # The roll may have caused it, so it does not go on to the next node.
    assert rolled(fleet, run=MENDED, failing="n1") == ["n1"]


def test_exclude_refuses_a_misspelt_name_and_is_not_dropped_from_a_repeated_command(fleet):
    with pytest.raises(NotFound, match="n22"):
        fleet.roll(exclude=["n22"])
    fleet.roll(exclude=["n2"])
    with pytest.raises(Refused, match="another roll is under way"):
        fleet.roll(exclude=["n2", "n3"])
    assert fleet.play() == [["n1"], ["n3"]]
