"""The server's decisions about Slurm. The node's side is played by `comply`."""

import time
from datetime import UTC, datetime

import pytest

from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.nodes import membership
from llmgw.control.slurm import cluster, handover, handover_steps, lending, schedules, status
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.facility import FacilitySettings
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.reports import Gpu
from llmgw.proto.slurm import (
    EnableRequest,
    LendRequest,
    MembersRequest,
    ReclaimRequest,
    ScheduleRequest,
    Shared,
    SharedRequest,
    UsersRequest,
)
from llmgw.proto.slurm_calls import Confirmation
from llmgw.proto.slurm_node import Hardware, ObservedState, SlurmReport
from llmgw.slurm import windows
from llmgw.store import nodes as stored_nodes
from llmgw.store import replicas, slurm
from llmgw.util.errors import BadInput, Refused
from tests.support.slurm_steps import advance_handover, advance_slurm
from tests.support.stored import add_model, add_node, at_once, reconcile, serve_all

GPU = Gpu(index=0, minor=3, uuid="GPU-a", gpu_class="h100", memory=2**36, power_limit=700)


def report(db, node, jobs=0, state="IDLE+DRAIN", first=False, **more):
    hardware = Hardware(hostname=node, cpus=2, memory_mib=1000, version="22.05")
    fields = {"applied": "x", "hardware": hardware, "tenancy": ObservedState(jobs=jobs, state=state), **more}
    cluster.follow_report(db, node, SlurmReport(**fields), first=first)


@pytest.fixture(autouse=True)
def room(db):
    add_node(db, "head", serve=False)
    for name in ("a", "b"):
        add_node(db, name, labels={"llmgw.io/rack": "r1"}, gpus=[GPU], base_power=100)
    cluster.enable(db, "test", EnableRequest(controller="head", all_nodes=True))
    for name in ("head", "a", "b"):
        report(db, name)


def lend(db, state, *ids, config=None, **more):
    return at_once(db, lending.prepare, config or state.config, "test", LendRequest(nodes=list(ids), **more))


def comply(db, node):
    """Confirms what the node is asked for, and gives that."""
    found = advance_handover(db, node)
    if found.confirmed:
        return None
    handover_steps.record_confirmation(db, Confirmation(node=node, number=found.desired.number))
    advance_handover(db, node)
    return found.desired


def phase(db, node):
    return slurm.member(db, node).phase


def serving(db, state, **spec):
    add_model(db, **spec)
    reconcile(db, state)
    serve_all(db)
    return replicas.every(db)[0]


def test_slurm_is_offered_a_node_only_when_its_last_reservation_is_freed(db, state):
    old = serving(db, state)
    lend(db, state, old.nodes[0])
    assert comply(db, old.nodes[0]) is None
    replicas.stop(db, old.id, "test")
    assert comply(db, old.nodes[0]) is None
    replicas.release(db, old.id)
    assert (comply(db, old.nodes[0]).want, phase(db, old.nodes[0])) == ("open", "lent")


def test_a_lend_that_is_reversed_before_slurm_was_asked_needs_nothing_of_the_node(db, state):
    node = serving(db, state).nodes[0]
    lend(db, state, node)
    handover.reclaim(db, "test", ReclaimRequest(nodes=[node]))
    assert (phase(db, node), comply(db, node), membership.view(db, state.config, node).state) == (
        "llmgw",
        None,
        "ready",
    )


def test_an_unconfirmed_lend_is_taken_back_in_full_and_its_late_confirmation_changes_nothing(db, state):
    lend(db, state, "a")
    opening = advance_handover(db, "a").desired
    handover.reclaim(db, "test", ReclaimRequest(nodes=["a"]))
    handover_steps.record_confirmation(db, Confirmation(node="a", number=opening.number))
    closing = advance_handover(db, "a").desired
    assert (phase(db, "a"), closing.want, closing.number > opening.number) == ("reclaiming", "ours", True)
    lend(db, state, "a")
    handover_steps.record_confirmation(db, Confirmation(node="a", number=closing.number))
    assert (comply(db, "a").want, phase(db, "a")) == ("open", "lent")


def test_a_cordon_survives_the_round_trip_and_releasing_a_rack_leaves_a_lent_node_with_slurm(db, state):
    claims.cordon_all(db, "test", ["a"], "")
    lend(db, state, "a")
    comply(db, "a")
    report(db, "a", jobs=2, state="MIXED")
    facility.hold(db, state.config, "test", HoldRequest(domain="rack:r1", drain=True, deadline=0))
    closed = comply(db, "a")
    assert (closed.want, closed.requeue, membership.view(db, state.config, "a").state) == (
        "closed",
        True,
        "draining",
    )
    assert not drains.status(db, "a", "hold:rack:r1", 0).ended
    report(db, "a")
    assert membership.view(db, state.config, "a").state == "drained"
    facility.release(db, "test", "rack:r1")
    assert (comply(db, "a").want, phase(db, "a")) == ("open", "lent")
    handover.reclaim(db, "test", ReclaimRequest(nodes=["a"]))
    report(db, "a", jobs=2)
    assert status.status(db).nodes[0].detail == "being taken back: 2 jobs still running"
    comply(db, "a")
    assert [claim.owner for claim in membership.view(db, state.config, "a").claims] == ["operator"]


def test_a_drained_or_silent_node_is_not_lent_and_the_status_says_why(db, state):
    drains.drain(db, state.config, "test", "a", DrainRequest())
    stored_nodes.set_presence(db, "b", "unreachable")
    assert lend(db, state, "a", "b").lent == []
    details = [node.detail for node in status.status(db).nodes]
    assert details == ["not lent: an operator has drained it", "not lent: it is not being heard from"]


def test_only_as_many_nodes_are_lent_as_the_cap_allows_at_full_draw(db, state):
    capped = state.config.model_copy(
        update={"facility": FacilitySettings(margin=0, budgets={"rack:r1": 1000})}
    )
    result = lend(db, state, "a", "b", config=capped, force=True)
    assert (result.lent, result.refused) == (["a"], {"b": "rack:r1 would draw 1.6 kW of 1 kW"})


def test_no_lend_takes_a_model_below_keep_serving_without_force(db, state):
    serving(db, state, keep_serving=1)
    assert list(lend(db, state, "a", "b").refused) == ["b"]
    assert lend(db, state, "b", force=True).lent == ["b"]


def test_a_lend_is_called_off_when_the_room_that_it_counted_on_vanishes(db, state):
    node = serving(db, state, keep_serving=1).nodes[0]
    lend(db, state, node)
    claims.cordon_all(db, "test", ["b" if node == "a" else "a"], "")
    reconcile(db, state)
    advance_handover(db, node)
    assert status.of_handover(db, node)[0] == "failed"
    assert reconcile(db, state, time.time() + 3600).stop == ()


def test_a_silent_node_keeps_its_line_and_one_that_never_reported_waits(db):
    cluster.change_members(db, "test", MembersRequest(add=["new"]))
    stored_nodes.set_presence(db, "a", "lost")
    report(db, "b", hardware=None)
    snapshot = ClusterSnapshot.read(db)
    lines = snapshot.desired_setup("head").layout.members
    assert [(line.name, [gpu.minor for gpu in line.gpus]) for line in lines] == [("a", [3]), ("b", [3])]
    assert (snapshot.waiting, status.status(db).nodes[2].phase) == (["new"], "unknown")


def test_a_node_with_jobs_is_not_removed_and_disable_reclaims_first(db, state):
    lend(db, state, "a")
    comply(db, "a")
    report(db, "a", jobs=1)
    with pytest.raises(Refused, match="a has 1 job"):
        cluster.change_members(db, "test", MembersRequest(remove=["a"]))
    cluster.disable(db, "test")
    advance_slurm(db)
    assert (list(slurm.members(db)), status.status(db).enabled) == (["a"], True)
    assert comply(db, "a").want == "ours"
    assert advance_slurm(db).behind == {"a": "", "b": "", "head": ""}
    assert not status.status(db).enabled


@pytest.mark.parametrize(
    ("shared", "makers"),
    [
        (None, ["a", "b", "head"]),
        (Shared(path="/s", server="b"), ["b"]),
        (Shared(path="/s", nfs="nas:/x"), ["head"]),
    ],
)
def test_homes_are_made_by_one_machine_where_they_are_shared(db, shared, makers):
    cluster.set_users(db, "test", UsersRequest(users="llmgw"))
    cluster.set_shared(db, "test", SharedRequest(shared=shared))
    snapshot = ClusterSnapshot.read(db)
    assert [id for id in snapshot.machines if snapshot.desired_setup(id).users.makes_homes] == makers


@pytest.mark.parametrize("path", ["/", "shared", "/etc/x", "/a b", "/a/../etc", "/a\n/b", "/var/lib/llmgw/x"])
def test_a_shared_path_that_is_not_a_plain_folder_of_its_own_is_refused(path):
    with pytest.raises(ValueError, match=r"not a plain|belongs to the system"):
        Shared(path=path)


def test_pyxis_is_loaded_only_once_every_machine_has_it_and_a_latecomer_gets_no_job_before(db, state):
    slurm.configure(db, containers=True)
    for name in ("head", "a", "b"):
        advance_slurm(db)
        assert (slurm.settings(db).pyxis_loaded, status.status(db).containers) == (False, "installing")
        report(db, name, containers=True)
    advance_slurm(db)
    add_node(db, "late")
    cluster.follow_node(db, stored_nodes.get(db, "late"))
    report(db, "late")
    assert ClusterSnapshot.read(db).desired_setup("head").layout.pyxis
    lend(db, state, "late")
    assert comply(db, "late") is None
    report(db, "late", containers=True)
    assert comply(db, "late").want == "open"


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("window", "now", "start", "end"),
    [
        (("mon-fri", "20:00", "07:00", "UTC"), "2026-12-26T03:00", "2026-12-25T20:00", "2026-12-26T07:00"),
        (("mon-fri", "20:00", "07:00", "UTC"), "2026-12-26T07:00", "2026-12-28T20:00", "2026-12-29T07:00"),
        (
            ("Sat", "20:00", "7:00", "Europe/Berlin"),
            "2026-03-28T00:00",
            "2026-03-28T19:00",
            "2026-03-29T05:00",
        ),
        (("fri-mon", "00:00", "24:00", "UTC"), "2026-12-27T12:00", "2026-12-25T00:00", "2026-12-29T00:00"),
    ],
    ids=["overnight", "over the weekend", "the night that loses an hour", "whole days"],
)
def test_a_window_follows_the_wall_clock(window, now, start, end):
    assert windows.current_or_next(windows.parse(*window), moment(now)) == (moment(start), moment(end))


@pytest.mark.parametrize(
    "window",
    [("mo", "1:00", "2:00", "UTC"), ("mon", "8pm", "2:00", "UTC"), ("mon", "1:00", "2:00", "Berlin")],
)
def test_a_bad_window_is_refused_with_an_example(window):
    with pytest.raises(BadInput, match="as in"):
        windows.parse(*window)


def test_a_window_edge_that_was_missed_is_caught_up_and_an_operators_reclaim_stands(db, state, monkeypatch):
    def at(text):
        monkeypatch.setattr(time, "time", lambda: moment(text))

    at("2099-01-01T12:00")
    serving(db, state)
    request = ScheduleRequest(
        name="n", nodes=["a", "b"], days="daily", opens="20:00", closes="07:00", zone="UTC", force=True
    )
    assert at_once(db, schedules.prepare_put, state.config, "test", request).stops == {"m": "would stop"}
    assert at_once(db, schedules.prepare_run, state.config, "n").due == moment("2099-01-01T20:00")
    replicas.lose_node(db, "a"), replicas.lose_node(db, "b")
    at("2099-01-02T03:00")
    at_once(db, schedules.prepare_run, state.config, "n")
    assert comply(db, "a").until == moment("2099-01-02T06:50")
    handover.reclaim(db, "test", ReclaimRequest(nodes=["b"]))
    at_once(db, schedules.prepare_run, state.config, "n")
    assert phase(db, "b") == "llmgw"
    at("2099-01-02T09:00")
    back = comply(db, "a")
    assert (back.want, back.requeue, phase(db, "a")) == ("ours", True, "llmgw")


def open_window(db, state, **more):
    request = ScheduleRequest(
        name="n", nodes=["a", "b"], days="daily", opens="00:00", closes="24:00", zone="UTC", grace=0, **more
    )
    told = at_once(db, schedules.prepare_put, state.config, "test", request)
    at_once(db, schedules.prepare_run, state.config, "n")
    return told


@pytest.mark.parametrize(("force", "left"), [(False, 1), (True, 0)])
def test_a_schedule_takes_a_models_last_replica_only_with_force(db, state, force, left):
    serving(db, state, replicas=2)
    told = open_window(db, state, force=force)
    assert ["--force" in why for why in told.refused.values()] == [True] * left
    assert slurm.schedules(db)["n"].pending == told.refused
    reconcile(db, state, time.time() + 1)
    assert sum(replica.phase == "serving" for replica in replicas.every(db)) == left


def test_a_schedule_keeps_the_last_replica_when_force_is_taken_back_in_mid_lend(db, state):
    serving(db, state)
    open_window(db, state, force=True)
    open_window(db, state)
    assert reconcile(db, state, time.time() + 3600).stop == ()


def test_a_schedules_grace_does_not_take_the_last_replica_that_an_operators_lend_waits_for(db, state):
    serving(db, state)
    lend(db, state, "a", "b")
    open_window(db, state)
    assert reconcile(db, state, time.time() + 3600).stop == ()


def test_a_lend_with_no_grace_given_waits_for_a_last_replica_and_says_so(db, state):
    node = serving(db, state).nodes[0]
    lend(db, state, "a", "b")
    assert reconcile(db, state, time.time() + 3600).stop == ()
    assert "the last replica of m" in advance_handover(db, node).words
    lend(db, state, node, grace=0)
    assert len(reconcile(db, state, time.time() + 1).stop) == 1
