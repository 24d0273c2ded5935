"""Which nodes a roll takes, when, and what a second one takes over."""

import hashlib

import pytest

from llmgw.control import cancelling
from llmgw.control.restore import waiting
from llmgw.control.rolls import requests
from llmgw.control.upgrades import requests as upgrades
from llmgw.proto.events import EventQuery
from llmgw.proto.slurm import Shared
from llmgw.proto.upgrades import UpgradeRequest
from llmgw.store import claims, events, nodes, operations, rolls, slurm
from llmgw.util.errors import Refused
from tests.support.rolls import MENDED, Fleet
from tests.support.stored import add_model, reconcile, serve_all


@pytest.fixture
def fleet(db, state):
    return Fleet(db, state)


def test_it_goes_rack_by_rack_within_its_limit(fleet):
    fleet.add("r10", "a1")
    fleet.add("r2", "n10", "n9", "n1")
    fleet.roll(max_unavailable=2)
    assert fleet.play() == [["n1", "n9"], ["n10"], ["a1"]]


def test_a_second_node_waits_if_a_model_needs_it(fleet, db, state):
    fleet.add("r1", "n1", "n2")
    add_model(db)
    reconcile(db, state)
    serve_all(db)
    fleet.roll(max_unavailable=2)
    status = fleet.advance()
    assert status.running == ["n1"] and "n2 waits, since it would be held up by m-" in status.words


def test_nobody_is_told_to_name_a_head_that_cannot_be_rolled(fleet):
    fleet.add("r1", "head", services=["server"], own_unit=False)
    fleet.add("r1", "n1")
    said = " ".join(fleet.roll(domain="rack:r1").warnings)
    assert "head is left out: its agent does not run as root" in said and "name it" not in said


def test_the_head_the_controller_and_the_nfs_server_go_only_by_name_last_and_alone(fleet, db):
    fleet.add("r1", "a-head", services=["server"])
    fleet.add("r1", "b-slurm", "c-nfs", "n1")
    fleet.add("r1", "old", features=[])
    fleet.add("r1", "by-hand", own_unit=False)
    slurm.configure(db, controller="b-slurm", shared=Shared(path="/shared", server="c-nfs"))
    said = " ".join(fleet.roll(domain="rack:r1").warnings)
    for words in (
        "a-head is left out: it is llmgw's head",
        "it is Slurm's controller",
        "it is the NFS server",
    ):
        assert words in said
    assert "old is left out: its agent is too old" in said and "by-hand is left out" in said
    assert fleet.play() == [["n1"]]
    fleet.roll(nodes=["a-head", "b-slurm", "n1"], max_unavailable=3, resume=False)
    assert fleet.play() == [["n1"], ["a-head"], ["b-slurm"]]
    with pytest.raises(Refused, match="by-hand cannot be rolled: its agent does not run as root in the unit"):
        fleet.roll(nodes=["by-hand"])


@pytest.mark.parametrize(
    ("again", "order"),
    [
        ({}, [["n3"], ["n4"]]),
        ({"check": MENDED}, [["n3"], ["n4"]]),
        ({"run": MENDED, "resume": True}, [["n3"], ["n4"]]),
        ({"run": MENDED}, [["n3"], ["n1", "n2"], ["n4"]]),
        ({"reboot": True}, [["n3"], ["n1", "n2"], ["n4"]]),
        ({"resume": False}, [["n3"], ["n1", "n2"], ["n4"]]),
    ],
)
def test_only_the_same_change_skips_the_nodes_that_have_it(fleet, again, order):
    fleet.add("r1", "n1", "n2", "n3", "n4")
    fleet.roll()
    assert fleet.play(failing="n3") == [["n1"], ["n2"], ["n3"]]
    assert fleet.problems() == {("node_kept_out", "n3")}
    assert "rebalance" not in operations.running_ids(fleet.db)
    fleet.roll(max_unavailable=2, **again)
    assert fleet.play() == order
    assert fleet.problems() == set() and "rebalance" in operations.running_ids(fleet.db)


def test_a_roll_of_the_failed_node_alone_does_not_forget_the_rest_and_a_whole_one_starts_afresh(fleet):
    fleet.add("r1", "n1", "n2", "n3")
    fleet.roll()
    fleet.play(failing="n2")
    for request, order in (({"nodes": ["n2"]}, [["n2"]]), ({}, [["n3"]]), ({}, [["n1"], ["n2"], ["n3"]])):
        fleet.roll(**request)
        assert fleet.play() == order


def test_it_does_not_go_past_a_node_that_it_has_lost(fleet, db):
    fleet.add("r1", "n1", "n2")
    fleet.roll(reboot=True)
    fleet.advance()
    fleet.end_step("n1")
    nodes.set_presence(db, "n1", "lost")
    assert fleet.problems() == {("node_silent", "n1")}
    fleet.end_step("n1")
    assert fleet.problems() == set()
    fleet.play(failing="n1")
    assert fleet.problems() == {("node_kept_out", "n1"), ("node_silent", "n1")}
    with pytest.raises(Refused, match="the last roll stopped at n1, which is lost"):
        fleet.roll()
    fleet.roll(exclude=["n1"])
    assert fleet.play() == [["n2"]]


@pytest.mark.parametrize("why", ["failure", "cancel"])
def test_when_it_stops_untouched_nodes_go_back_and_the_others_finish(fleet, db, why):
    fleet.add("r1", "n1", "n2", "n3", "n4")
    fleet.roll(max_unavailable=3)
    fleet.advance()
    fleet.end_step("n1")
    if why == "failure":
        fleet.end_step("n2", "it broke")
    else:
        assert cancelling.least_role(db, "roll") == cancelling.least_role(db, "maintain/n1/roll") == "admin"
        cancelling.cancel(db, "ann", "roll")
    assert fleet.play() == [["n1"]]
    second = "failed" if why == "failure" else "waiting"
    assert [stop.state for stop in requests.last(db).nodes] == ["done", second, "waiting", "waiting"]
    assert claims.nodes_of(db, "roll") == (["n2"] if why == "failure" else [])


def test_a_dry_run_says_where_it_would_wait_and_repeating_the_command_gives_that_node_a_grace(
    fleet, db, state
):
    fleet.add("r1", "n1", upgradable=True)
    add_model(db)
    reconcile(db, state)
    serve_all(db)
    (warning,) = requests.preview(db, state.config, "ann", fleet.request()).warnings
    assert "would wait at n1" in warning and "nowhere to go" in warning and rolls.last(db) is None
    fleet.roll()
    fleet.advance()
    assert claims.get(db, "n1", "roll").keeps == "all"
    fleet.roll(grace="1m")
    assert claims.get(db, "n1", "roll").keeps == "keep_serving"
    with pytest.raises(Refused, match="another roll is under way"):
        fleet.roll(run=MENDED)
    with pytest.raises(Refused, match="a roll is under way"):
        upgrades.prepare_start(db, "ann", UpgradeRequest(all=True))


def test_a_restored_store_goes_on_with_no_roll(fleet, db):
    fleet.add("r1", "n1", "n2")
    fleet.roll()
    fleet.advance()
    fleet.end_step("n1")
    waiting.begin(db, 1000.0)
    assert fleet.play() == [] and claims.nodes_of(db, "roll") == ["n1"]


def test_the_record_has_the_scripts_digest_and_not_its_text(fleet, db):
    fleet.add("r1", "n1")
    fleet.roll(reason="CVE")
    (event,) = events.find(db, EventQuery(author="ann"))
    digest = hashlib.sha256(b"echo hunter2\n").hexdigest()
    assert event.what == f"began rolling update.sh over n1: CVE; the script update.sh has sha256 {digest}"
    assert "hunter2" not in requests.last(db).model_dump_json()
