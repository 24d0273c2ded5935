"""Drains and holds stop nothing unasked, and call nothing safe that is not."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from llmgw.control import operations
from llmgw.control.maintenance import claims, drains, facility, locations
from llmgw.control.nodes import onboarding
from llmgw.proto.events import EventQuery
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.onboarding import AddRequest
from llmgw.store import claims as stored_claims
from llmgw.store import events, holds, replica_failures, replicas
from llmgw.store import models as stored_models
from llmgw.store import operations as stored_operations
from llmgw.util.errors import NeedsConsent, Refused
from tests.control.test_facility import RACK, check_consent, hold, label, settle
from tests.fixtures import STATES
from tests.store.test_fixtures import load
from tests.support.stored import READY, add_model, add_node, reconcile, serve_all

ROOM, ROW, SITE = "llmgw.io/room", "llmgw.io/row", "llmgw.io/site"
HOUR = 3600


def serving(db):
    return [replica.id for replica in replicas.every(db) if replica.phase == "serving"]


def rack_with(db, state, **model):
    add_node(db, "n1", labels={RACK: "r1"})
    add_model(db, **model)
    settle(db, state)


def test_a_hold_whose_replacements_fail_stops_nothing_and_says_why_once(db, state):
    rack_with(db, state, replicas=3)
    before, now = serving(db), time.time()
    add_node(db, "n2")
    hold(db, state, "rack:r1", drain=True, grace=1)
    for hours in range(1, 9):
        assert len(reconcile(db, state, now + hours * HOUR).start) == 1
        (new,) = replicas.on_node(db, "n2")
        replica_failures.fail(db, new.id, "out of memory", 10)
        replicas.release(db, new.id)
        replica_failures.forget_old_failures(db, now + hours * HOUR)
    claims.cordon_all(db, "test", ["n2"], "")
    reconcile(db, state, now + 24 * HOUR)
    assert serving(db) == before == [each.id for each in replicas.blocked(db)]
    operation = operations.one(db, "hold/rack:r1")
    assert (operation.state, "its replacement has failed" in operation.step) == ("running", True)
    assert "--deadline" in drains.status(db, "n1", "hold:rack:r1", 0).words
    said = [each.what for each in events.find(db, EventQuery(model="m", limit=1000))]
    assert sum(what.startswith("the drain waits for replica") for what in said) == 3


@pytest.mark.parametrize("command", ["drain", "hold"])
@pytest.mark.parametrize(("written", "left"), [("nowhere", 3), ("flag", 1), ("server.yaml", 1)])
def test_only_a_grace_that_was_written_stops_a_replica_and_never_below_keep_serving(
    db, state, command, written, left
):
    rack_with(db, state, replicas=3, keep_serving=1)
    if written == "server.yaml":
        state = replace(state, config=state.config.model_copy(update={"drain_grace": 600.0}))
    # Asking again, with no flag, changes nothing.
    for grace in (600 if written == "flag" else None, None):
        if command == "drain":
            drains.drain(db, state.config, "test", "n1", DrainRequest(grace=grace))
        else:
            hold(db, state, "rack:r1", drain=True, grace=grace)
    reconcile(db, state, time.time() + HOUR)
    assert len(serving(db)) == len(replicas.blocked(db)) == left


@pytest.mark.parametrize("how", ["label", "join"])
def test_a_node_that_comes_into_a_hold_gets_the_full_times(db, state, monkeypatch, how):
    add_node(db, "n2")
    add_model(db)
    settle(db, state)
    add_node(db, "n1", labels={RACK: "r1"})
    hold(db, state, "rack:r1", drain=True, grace=60, deadline=120)
    first, later = stored_claims.on_node(db, "n1"), time.time() + HOUR
    monkeypatch.setattr(time, "time", lambda: later)
    if how == "label":
        label(db, "n2", **{RACK: "r1"})
    else:
        facility.follow_labels(db, "n2", {RACK: "r1"})
    assert reconcile(db, state).stop == ()
    hold(db, state, "rack:r1")
    (claim,) = stored_claims.on_node(db, "n2")
    assert (claim.grace_ends, claim.deadline) == (later + 60, later + 120)
    assert stored_claims.on_node(db, "n1") == first


@pytest.mark.parametrize("another_stays", [True, False])
def test_a_rack_whose_node_was_relabelled_while_it_serves_is_not_safe(db, state, another_stays):
    rack_with(db, state)
    if another_stays:
        add_node(db, "n2", labels={RACK: "r1"})
    hold(db, state, "rack:r1", drain=True)
    label(db, "n1", **{RACK: "r9"})
    operation = operations.one(db, "hold/rack:r1")
    assert (operation.state, "safe" in operation.step, "n1" in operation.step) == ("failed", False, True)
    assert facility.describe(db, holds.get(db, "rack:r1"))[0].state == "relabelled"
    label(db, "n1", RACK)
    assert operations.one(db, "hold/rack:r1").state == "running"
    label(db, "n1", **{RACK: "r9"})
    facility.release(db, "test", "rack:r1")
    assert facility.status(db, "rack:r1", 0).failed


@pytest.mark.parametrize(("outer", "inner"), [(ROOM, RACK), (ROW, RACK), (ROOM, ROW), (SITE, ROOM)])
@pytest.mark.parametrize("joined", [True, False])
def test_a_domain_cannot_be_labelled_into_two_places(db, outer, inner, joined):
    if joined:
        add_node(db, "n1")
    label(db, "n1", **{outer: "a", inner: "x"})
    with pytest.raises(Refused, match=f"{inner}=b-x"):
        label(db, "n2", **{outer: "b", inner: "x"})
    assert label(db, "n2", **{inner: "x"}).labels == {inner: "x"}
    with pytest.raises(Refused, match=r"a \(n1\) and .*b \(n2\)"):
        label(db, "n2", **{outer: "b"})


def test_a_feed_may_span_rooms_and_a_racks_only_node_may_move(db):
    label(db, "n1", **{ROOM: "a", RACK: "r1", "llmgw.io/pdu": "p1"})
    label(db, "n2", **{ROOM: "b", "llmgw.io/pdu": "p1"})
    assert label(db, "n1", **{ROOM: "c"}).labels[ROOM] == "c"


def test_node_add_refuses_a_rack_of_another_room(db):
    add_node(db, "n1", labels={ROOM: "a", RACK: "r1"})
    request = AddRequest(addresses=["127.0.0.2"], settings={"labels": {ROOM: "b", RACK: "r1"}})
    with pytest.raises(Refused, match="rack:r1 cannot be in"):
        onboarding.add(db, "test", request)


def test_a_stored_clash_drains_neither_room_and_is_mended_node_by_node(db, state):
    for id, room in (("n1", "a"), ("n2", "b"), ("n3", "b")):
        add_node(db, id, labels={ROOM: room, RACK: "r1"})
    with pytest.raises(Refused, match="rack:r1 cannot be in"):
        hold(db, state, "rack:r1", drain=True)
    label(db, "n2", **{ROOM: "a"})
    label(db, "n3", **{RACK: "b-r1"})
    assert locations.stored_clashes(db) == []
    assert hold(db, state, "rack:r1", drain=True).nodes == ["n1", "n2"]


def test_an_update_that_would_go_below_keep_serving_asks_first(db, state):
    add_node(db, "n1", memory=100)
    add_model(db, replicas=2, keep_serving=2, profiles=[{"memory": 45}])
    settle(db, state)
    with pytest.raises(NeedsConsent, match="keep_serving"):
        check_consent(db, state, replicas=2, keep_serving=2, profiles=[{"memory": 50}])
    add_model(db, replicas=2, keep_serving=2, profiles=[{"memory": 50}])
    stored_models.save(db, stored_models.require(db, "m").spec, 2, "test", may_interrupt=True)
    settle(db, state)
    assert [replica.version for replica in replicas.every(db)] == [2, 2]


def test_a_drain_stops_no_replica_for_a_replacement_that_has_crashed_since_it_served(db, state):
    rack_with(db, state)
    (old,) = serving(db)
    add_node(db, "n2")
    drains.drain(db, state.config, "test", "n1", DrainRequest(grace=0))
    reconcile(db, state)
    serve_all(db)
    (new,) = replicas.on_node(db, "n2")
    for shown, stops in (("backoff", []), ("ready", [old])):
        before = stored_operations.revision(db)
        replicas.set_status(db, new.id, "n2", READY.model_copy(update={"state": shown}))
        assert stored_operations.revision(db) > before
        assert [stop.replica for stop in reconcile(db, state).stop] == stops


@pytest.mark.parametrize(("more", "keeps"), [(0, ("last", "all")), (60, ("keep_serving", "keep_serving"))])
def test_a_drain_of_an_earlier_release_keeps_the_grace_that_was_written(tmp_path, more, keeps):
    with closing(load(STATES / "0002.sql", tmp_path / "old.db")) as store:
        with store.writing() as db:
            db.exec_driver_sql("UPDATE claims SET grace_ends = grace_ends + ?", (more,))
            db.exec_driver_sql("UPDATE holds SET deadline = since + 900")
        store.migrate()
        with store.reading() as db:
            lend, drain = (
                stored_claims.get(db, "gpu-lent", "slurm"),
                stored_claims.get(db, "gpu-sick", "operator"),
            )
            assert (lend.keeps, drain.keeps) == keeps
            assert holds.get(db, "rack:r2").deadline_after == pytest.approx(900)


def test_a_reason_stays_under_its_own_authors_name(db, state):
    def shown():
        return {(claim.author, claim.reason) for claim in stored_claims.on_node(db, "n1")}

    def hold_as(author, reason):
        facility.hold(db, state.config, author, HoldRequest(domain="rack:r1", reason=reason))

    add_node(db, "n1", labels={RACK: "r1"})
    claims.cordon_all(db, "ann", ["n1"], "fan")
    hold_as("ann", "fan")
    drains.drain(db, state.config, "bob", "n1", DrainRequest())
    hold_as("bob", "")
    assert shown() == {("ann", "fan")}
    claims.cordon_all(db, "cy", ["n1"], "disk")
    hold_as("cy", "disk")
    assert shown() == {("cy", "disk")}
