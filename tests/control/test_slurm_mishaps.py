"""Slurm when the store, a node, a controller or a schedule is not as it was."""

import time

import pytest

from llmgw.control.maintenance import drains
from llmgw.control.slurm import cluster, handover, schedules, status
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.maintenance import DrainRequest
from llmgw.proto.slurm import (
    EnableRequest,
    MembersRequest,
    ReclaimRequest,
    ScheduleRequest,
    Shared,
    SharedRequest,
)
from llmgw.proto.slurm_node import ObservedState
from llmgw.store import claims, nodes, slurm
from llmgw.util.errors import BadInput
from tests.control.test_slurm import comply, lend, moment, phase, report, room  # noqa: F401
from tests.support.slurm_steps import advance_slurm
from tests.support.stored import add_node, at_once


@pytest.fixture
def lent(db, state):
    lend(db, state, "a")
    return comply(db, "a")


def converged(db, *ids, **more):
    for id in ids:
        digest = ClusterSnapshot.read(db).desired_setup(id).digest
        report(db, id, **{"applied": digest, "tried": digest, **more})


def test_a_node_that_slurm_has_is_reclaimed_even_if_the_store_has_no_such_member(db):
    cluster.change_members(db, "test", MembersRequest(remove=["a"]))
    report(db, "a", first=True, tenancy=ObservedState(slurm_has_it=True, jobs=1))
    assert (phase(db, "a"), claims.nodes_of(db, "slurm")) == ("reclaiming", ["a"])
    back = comply(db, "a")
    assert (back.want, back.requeue, slurm.member(db, "a")) == ("ours", False, None)


def test_a_restored_store_asks_again_above_the_ledgers_number(db, lent):
    handover.reclaim(db, "test", ReclaimRequest(nodes=["a"]))
    newer = lent.number + 10**9
    report(db, "a", tenancy=ObservedState(slurm_has_it=True, number=newer))
    assert comply(db, "a").number > newer


def test_a_reinstalled_node_is_set_up_and_lent_again_and_keeps_its_line(db, lent):
    converged(db, "a")
    cluster.follow_report(db, "a", None, first=False)
    report_kept = "a" not in advance_slurm(db).behind
    cluster.follow_report(db, "a", None, first=True)
    assert (report_kept, "a" in advance_slurm(db).behind) == (True, True)
    assert [line.name for line in ClusterSnapshot.read(db).desired_setup("head").layout.members] == ["a", "b"]
    report(db, "a", tenancy=ObservedState(number=0))
    assert comply(db, "a").want == "open"


def test_a_drain_past_its_deadline_ends_without_the_controller(db, state, lent):
    drains.drain(db, state.config, "test", "a", DrainRequest(deadline=0))
    report(db, "a", state="")
    assert not drains.status(db, "a", "operator", 0).ended
    comply(db, "a")
    assert drains.status(db, "a", "operator", 0).ended


def test_a_job_on_a_node_that_is_not_lent_keeps_it_from_being_drained(db, state):
    drains.drain(db, state.config, "test", "a", DrainRequest())
    report(db, "a", jobs=1)
    assert drains.status(db, "a", "operator", 0).words == "a: Slurm has 1 job there"


def test_a_refused_lend_does_not_fail_the_reclaim_that_is_under_way(db, state, lent):
    handover.reclaim(db, "test", ReclaimRequest(nodes=["a"]))
    drains.drain(db, state.config, "test", "a", DrainRequest())
    assert list(lend(db, state, "a").refused) == ["a"]
    comply(db, "a")
    assert status.of_handover(db, "a")[0] == "done"


def test_the_status_passes_on_what_a_node_waits_for_and_counts_its_jobs_once(db, lent):
    handover.reclaim(db, "test", ReclaimRequest(nodes=["a"]))
    report(db, "a", tenancy=ObservedState(jobs=2, waiting="2 jobs still running, and no controller"))
    report(db, "b", tenancy=ObservedState(jobs=0, waiting="Slurm has no node named b"))
    assert [node.detail for node in status.status(db).nodes] == [
        "being taken back: 2 jobs still running, and no controller",
        "llmgw has it; Slurm has no node named b",
    ]


def test_disable_is_followed_past_a_machines_old_error(db, lent):
    converged(db, "head", applied=None, error="no mirror")
    slurm.save(db, slurm.member(db, "a"), leaving=True)
    assert ClusterSnapshot.read(db).errors
    assert status.of_cluster(db) == ("running", "taking back a")


def test_a_path_is_exported_before_it_is_mounted_and_a_failed_export_holds_up_nobody(db):
    cluster.set_shared(db, "test", SharedRequest(shared=Shared(path="/s", server="b")))
    assert list(advance_slurm(db).behind) == ["b"]
    converged(db, "b", applied=None, error="no exportfs")
    assert list(advance_slurm(db).behind) == ["a", "b", "head"]


def test_a_name_that_slurm_reserves_never_reaches_its_files(db):
    with pytest.raises(BadInput, match="reserves"):
        cluster.change_members(db, "test", MembersRequest(add=["all"]))
    add_node(db, "default")
    cluster.follow_node(db, nodes.get(db, "default"))
    assert list(slurm.members(db)) == ["a", "b"]
    with pytest.raises(BadInput, match="reserves"):
        cluster.enable(db, "test", EnableRequest(controller="head", all_nodes=True, partition="default"))


def test_the_later_of_two_missed_windows_counts_and_a_replacement_cuts_it_short(db, state, monkeypatch):
    def put(name, opens, closes, was=""):
        request = ScheduleRequest(
            name=name, nodes=["a"], days="daily", opens=opens, closes=closes, zone="UTC"
        )
        at_once(db, schedules.prepare_put, state.config, "test", request, was)

    monkeypatch.setattr(time, "time", lambda: moment("2099-01-01T12:00"))
    put("long", "20:00", "07:00")
    put("short", "22:00", "02:00")
    monkeypatch.setattr(time, "time", lambda: moment("2099-01-01T23:00"))
    for name in ("short", "long"):
        at_once(db, schedules.prepare_run, state.config, name)
    assert comply(db, "a").until == moment("2099-01-02T06:50")
    for was, name, closes, until in (
        ("long", "long", "05:00", "04:50"),
        ("long", "renamed", "04:00", "03:50"),
        ("", "renamed", "01:00", "01:50"),
    ):
        put(name, "20:00", closes, was)
        at_once(db, schedules.prepare_run, state.config, name)
        assert comply(db, "a").until == moment(f"2099-01-02T{until}")
