"""What needs attention, and how a node's state is told."""

import time
from dataclasses import replace

import pytest

from llmgw.control.attention import checks
from llmgw.control.attention.problem import Remedy
from llmgw.control.maintenance import claims, drains
from llmgw.control.models import changes
from llmgw.control.nodes import membership
from llmgw.control.slurm import lending
from llmgw.proto.maintenance import DrainRequest
from llmgw.proto.reports import Health
from llmgw.proto.slurm import LendRequest
from llmgw.security.identity import Identity, Role
from llmgw.store import certificates, demand, nodes, replicas, slurm
from tests.console.harness import enable_slurm
from tests.control.test_drains import HOUR, rack_with
from tests.control.test_facility import RACK, hold, label, settle
from tests.support.stored import READY, add_model, add_node, at_once, reconcile, serve_all


def listed(db, state):
    """By kind, with a gateway that is heard."""
    demand.put(db, "gateway", "w", {}, time.time())
    return {each.kind: each for each in checks.listing(db, state)}


def drain(db, state, **terms):
    drains.drain(db, state.config, "ann", "n1", DrainRequest(**terms))


def hold_rack(db, state, **terms):
    hold(db, state, "rack:r1", drain=True, **terms)


def lose(db, node):
    nodes.set_presence(db, node, "lost")
    for replica in replicas.on_node(db, node):
        replicas.set_answers(db, replica.id, False)


@pytest.mark.parametrize("terms", [{"grace": HOUR}, {"deadline": HOUR}, {"grace": HOUR, "deadline": HOUR}])
@pytest.mark.parametrize(
    ("begin", "cause", "remedy"),
    [
        (drain, "the drain of n1", Remedy("uncordon", {"nodes": "n1"})),
        (hold_rack, "the hold on rack:r1", Remedy("release", {"domain": "rack:r1"})),
    ],
)
def test_a_countdown_to_a_last_replica_is_listed_before_and_after_the_plan(
    db, state, begin, cause, remedy, terms
):
    rack_with(db, state, replicas=2)
    assert listed(db, state) == {}
    begin(db, state, **terms)
    for _ in range(2):
        problem = listed(db, state)["last_replica"]
        assert (problem.severity, problem.names, problem.remedy) == ("critical", ["m"], remedy)
        assert problem.detail.startswith(f"{cause} stops it at")
        reconcile(db, state)


def test_a_countdown_is_a_warning_while_the_replacement_loads_and_ends_when_that_serves(db, state):
    rack_with(db, state)
    add_node(db, "n2")
    drain(db, state, deadline=HOUR)
    for _ in range(2):
        reconcile(db, state)
        assert listed(db, state)["last_replica"].severity == "warning"
    serve_all(db)
    assert listed(db, state) == {}


def test_a_replacement_that_is_drained_too_is_no_comfort(db, state):
    rack_with(db, state)
    add_node(db, "n2")
    drain(db, state, deadline=HOUR)
    reconcile(db, state)
    drains.drain(db, state.config, "ann", "n2", DrainRequest(deadline=HOUR))
    assert listed(db, state)["last_replica"].severity == "critical"


@pytest.mark.parametrize(("model", "terms"), [({}, {}), ({"keep_serving": 1}, {"grace": HOUR})])
def test_a_drain_that_may_not_stop_the_last_replica_is_held_up_and_counts_down_to_nothing(
    db, state, model, terms
):
    rack_with(db, state, **model)
    drain(db, state, **terms)
    assert listed(db, state) == {}
    reconcile(db, state)
    assert list(listed(db, state)) == ["drain_blocked"]


def test_a_countdown_ends_with_its_drain(db, state):
    rack_with(db, state)
    drain(db, state, grace=HOUR)
    reconcile(db, state)
    claims.uncordon(db, "ann", "n1")
    assert listed(db, state) == {}


def test_a_replica_on_a_lost_node_does_not_hide_the_loss_of_the_last_one(db, state):
    add_node(db, "n2")
    rack_with(db, state, replicas=2)
    lose(db, "n2")
    drain(db, state, deadline=HOUR)
    reconcile(db, state)
    assert listed(db, state)["last_replica"].severity == "critical"


@pytest.mark.parametrize("has_room", [True, False])
def test_a_lost_node_is_named_with_the_model_that_is_down_because_of_it(db, state, has_room):
    rack_with(db, state)
    if has_room:
        add_node(db, "n2")
    lose(db, "n1")
    for _ in range(2):
        found = listed(db, state)
        assert found["node_silent"].view().what.startswith("lost: m is down; last heard")
        assert found["model_down"].view().what.startswith("down: it was on n1;")
        assert found["model_down"].severity == "critical"
        reconcile(db, state)
    add_node(db, "n3")
    reconcile(db, state)
    serve_all(db)
    found = listed(db, state)
    assert list(found) == ["node_silent"] and "down" not in found["node_silent"].detail


def test_a_lost_node_is_not_blamed_for_a_model_that_serves_elsewhere_or_is_deleted(db, state):
    add_node(db, "n2")
    rack_with(db, state, replicas=2)
    add_model(db, "old")
    settle(db, state)
    lose(db, replicas.of_model(db, "old")[0].nodes[0])
    changes.delete(db, "ann", "old")
    found = listed(db, state)
    assert list(found) == ["node_silent"] and "down" not in found["node_silent"].detail


@pytest.mark.parametrize(
    ("count", "kind", "severity"), [(1, "model_down", "critical"), (2, "model_degraded", "warning")]
)
def test_an_engine_that_restarts_needs_attention(db, state, count, kind, severity):
    rack_with(db, state, replicas=count)
    crashed = replicas.on_node(db, "n1")[0].id
    replicas.set_status(db, crashed, "n1", READY.model_copy(update={"state": "backoff"}))
    assert [(each.kind, each.severity) for each in listed(db, state).values()] == [(kind, severity)]
    replicas.set_status(db, crashed, "n1", READY)
    assert listed(db, state) == {}


def test_a_held_rack_whose_last_node_was_relabelled_is_not_safe(db, state):
    rack_with(db, state)
    hold_rack(db, state)
    label(db, "n1", **{RACK: "r2"})
    assert "n1 left it" in listed(db, state)["hold_relabelled"].detail


def test_a_lent_node_is_told_from_a_sick_a_cordoned_and_a_held_one(db, state):
    for id in ("ready", "lent", "sick", "cordoned", "held", "lost"):
        add_node(db, id, labels={RACK: id})
    enable_slurm(db, "lent", "sick")
    at_once(db, lending.prepare, state.config, "ann", LendRequest(nodes=["lent", "sick"]))
    assert membership.view(db, state.config, "lent").status == "lending"
    slurm.save(db, slurm.member(db, "lent"), phase="lent")
    claims.follow_health(db, "sick", Health(problems=["Xid 79"]))
    claims.cordon_all(db, "ann", ["cordoned"], "")
    hold(db, state, "rack:held")
    lose(db, "lost")
    assert {node.id: (node.status, node.holder) for node in membership.views(db, state.config)} == {
        "ready": ("ready", "llmgw"),
        "lent": ("lent", "slurm"),
        "sick": ("unhealthy", "unhealthy"),
        "cordoned": ("cordoned", "held"),
        "held": ("held", "held"),
        "lost": ("lost", "unhealthy"),
    }


def test_a_silent_temporal_and_certificates_that_end_are_listed(db, state, monkeypatch):
    for id, days in (("late", 6), ("renewed", 14)):
        add_node(db, id)
        certificates.record(db, id, Identity(Role.NODE, id), time.time() + days * 86400)
    found = listed(db, state)
    assert (set(found), found["certificate_not_renewed"].names) == ({"certificate_not_renewed"}, ["late"])
    assert listed(db, replace(state, temporal_is_away=lambda: True))["temporal_away"].severity == "critical"
    monkeypatch.setattr(type(state.authority), "expires_at", time.time() + 89 * 86400)
    assert "authority_ending" in listed(db, state)


def test_a_model_is_down_until_its_next_replica_serves_but_not_at_its_first_start(db, state):
    add_node(db, "n1")
    add_model(db, "chat", profiles=[{"memory": "1GiB"}])
    reconcile(db, state)
    assert listed(db, state) == {}
    serve_all(db)
    (replica,) = replicas.every(db)
    replicas.stop(db, replica.id, "its deadline has passed")
    reconcile(db, state)
    assert listed(db, state)["model_down"].severity == "critical"
    serve_all(db)
    assert listed(db, state) == {}


def test_a_held_node_that_is_switched_off_is_not_offered_for_draining_or_removal(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    hold_rack(db, state)
    lose(db, "n1")
    found = listed(db, state)["node_silent"]
    assert (found.severity, found.remedy) == ("warning", None)
    assert "rack:r1 is held" in found.detail and "remove" not in found.advice
