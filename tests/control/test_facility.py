import time

import pytest

from llmgw.activities.control.maintenance import Maintenance
from llmgw.control import operations as operation_views
from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.models import changes
from llmgw.control.nodes import labels, membership
from llmgw.proto.maintenance import FACILITY, DrainOutcome, DrainRequest, HoldRequest, LabelRequest, Signalled
from llmgw.proto.models import ModelSpec
from llmgw.proto.views import RollbackRequest
from llmgw.store import claims as stored_claims
from llmgw.store import holds, operations, replicas
from llmgw.store import models as stored_models
from llmgw.store import nodes as stored_nodes
from llmgw.util.errors import NeedsConsent, NotFound, Refused
from tests.support.stored import WEIGHTS, add_model, add_node, at_once, reconcile, serve_all

RACK = "llmgw.io/rack"


def label(db, node, *remove, **values):
    return at_once(db, labels.prepare, "test", [node], LabelRequest(set=values, remove=list(remove)))[0]


def hold(db, state, domain, **more):
    return facility.hold(db, state.config, "test", HoldRequest(domain=domain, **more))


def test_the_operators_labels_win_wait_for_their_node_and_come_off_in_layers(db, state):
    assert "has not joined" in label(db, "n1", team="ours").notes[0]
    add_node(db, "n1", labels={"team": "theirs"})
    assert membership.view(db, state.config, "n1").labels == {"team": "ours"}
    assert label(db, "n1", "team").labels == {"team": "theirs"}
    assert label(db, "n1", "team").labels == {}


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("", "x", "key=value"),
        ("a b", "x", "no space"),
        ("a=b", "x", "no `=`"),
        ("team", "", "key- to remove"),
        ("llmgw.io/rak", "r1", "did you mean llmgw.io/rack"),
        ("llmgw.oi/rack", "r1", "the locations are"),
        ("LLMGW.IO/RACK", "r1", "the locations are"),
    ],
)
def test_a_bad_label_is_refused_with_the_valid_forms(key, value, words):
    with pytest.raises(ValueError, match=words):
        LabelRequest(set={key: value})


def test_a_hold_follows_nodes_into_and_out_of_its_domain(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    add_node(db, "n2", labels={RACK: "r2"})
    hold(db, state, "rack:r1", drain=True)
    label(db, "n2", **{RACK: "r1"})
    label(db, "n1", **{RACK: "r9"})
    assert [node.state for node in membership.views(db, state.config)] == ["ready", "drained"]


def test_a_domain_with_no_nodes_is_refused_with_the_nearest_names(db, state):
    add_node(db, "n1", labels={RACK: "r01"})
    with pytest.raises(NotFound, match="did you mean rack:r01"):
        hold(db, state, "rack:r1")


def test_asking_again_neither_weakens_a_drain_nor_moves_its_times(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    hold(db, state, "rack:r1", drain=True, grace=5, deadline=9, reason="why")
    drains.drain(db, state.config, "test", "n1", DrainRequest(grace=7))
    before = stored_claims.on_node(db, "n1")
    hold(db, state, "rack:r1")
    claims.cordon_all(db, "test", ["n1"], "")
    drains.drain(db, state.config, "test", "n1", DrainRequest())
    assert stored_claims.on_node(db, "n1") == before


def test_a_rack_is_not_safe_while_a_silent_node_has_yet_to_confirm(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    add_model(db)
    reconcile(db, state)
    serve_all(db)
    add_node(db, "n2", labels={RACK: "r1"})
    stored_nodes.set_presence(db, "n1", "lost")
    hold(db, state, "rack:r1", drain=True, deadline=0)
    reconcile(db, state, time.time() + 1)
    assert operation_views.one(db, "hold/rack:r1").state == "running"
    assert "node remove n1" in drains.status(db, "n1", "hold:rack:r1", 0).words
    membership.remove(db, "test", "n1")
    assert "n2 must yet confirm" in operation_views.one(db, "hold/rack:r1").step
    confirm_drains(db)
    assert "safe to power off" in operation_views.one(db, "hold/rack:r1").step


def test_a_drain_that_is_released_before_the_rack_is_empty_does_not_end_well(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    add_model(db)
    settle(db, state)

    def released_after(**how):
        hold(db, state, "rack:r1", **how)
        settle(db, state)
        facility.release(db, "test", "rack:r1")
        end = facility.status(db, "rack:r1", 0)
        return end.ended, end.failed

    assert released_after(drain=True) == (True, True)
    assert released_after() == (True, False)
    add_node(db, "n2")
    assert released_after(drain=True) == (True, False)


@pytest.mark.parametrize("emptied", [True, False])
def test_a_nodes_drain_that_looks_only_after_the_release_ends_as_its_hold_does(db, state, emptied):
    add_node(db, "n1", labels={RACK: "r1"})
    add_model(db)
    settle(db, state)
    add_node(db, "n2")
    hold(db, state, "rack:r1", drain=True)
    if emptied:
        settle(db, state)
    facility.release(db, "test", "rack:r1")
    drains.drain(db, state.config, "test", "n2", DrainRequest())
    settle(db, state)
    assert replicas.on_node(db, "n1")
    end = drains.status(db, "n1", "hold:rack:r1", 0)
    assert (end.ended, end.failed) == (True, not emptied)


def test_a_node_that_leaves_a_held_domain_is_not_called_drained(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    hold(db, state, "rack:r1", drain=True)
    label(db, "n1", RACK)
    assert drains.status(db, "n1", "hold:rack:r1", 0).failed


def test_a_domain_that_has_only_lost_its_labels_is_not_called_safe(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    hold(db, state, "rack:r1", drain=True)
    label(db, "n1", RACK)
    assert "safe" not in operation_views.one(db, "hold/rack:r1").step


def test_a_signal_is_handled_once_and_never_over_a_newer_command(db, state):
    add_node(db, "n1", labels={RACK: "r1"})
    handle, sent = Maintenance(state)._handle, time.time() - 10
    signal = Signalled(to=FACILITY, name="hold", number=0, argument={"domain": "rack:r1"})
    assert handle(db, signal, sent).startswith("handled")
    assert handle(db, signal, sent).startswith("left rack:r1 alone")
    facility.release(db, "test", "rack:r1")
    assert handle(db, signal, sent + 5).startswith("left rack:r1 alone")
    assert holds.every(db) == []


def settle(db, state):
    while (plan := reconcile(db, state)).start or plan.stop:
        serve_all(db)
        for replica in replicas.every(db):
            if replica.phase == "stopping":
                replicas.release(db, replica.id)
    confirm_drains(db)


def confirm_drains(db):
    """As the drains' workflows do once their nodes have answered."""
    for drain in operations.of_kind(db, "DrainNode"):
        if drains.status(db, *drain.subject.split("/"), 0).to_confirm:
            drains.finish(db, DrainOutcome(id=drain.id, generation=drain.generation, step="drained"))


def check_consent(db, state, **spec):
    specs = [ModelSpec(name="m", source=WEIGHTS.source, **spec)]
    changes._check_consent(db, state.config, specs, lambda db: [add_model(db, **spec)])


def test_rollback_returns_to_the_last_version_that_served_and_keeps_the_scale(db, state):
    add_node(db, "n1")
    add_model(db, context=100)
    with pytest.raises(Refused, match="no earlier version"):
        at_once(db, changes.prepare_rollback, state.config, "test", RollbackRequest(model="m"))
    settle(db, state)
    add_model(db, context=200)
    add_model(db, context=300, replicas=2)
    at_once(db, changes.prepare_rollback, state.config, "test", RollbackRequest(model="m"))
    model = stored_models.require(db, "m")
    assert (model.version, model.spec.context, model.wanted) == (1, 100, 2)


def test_on_a_full_fleet_the_only_replica_is_stopped_only_with_consent(db, state):
    add_node(db, "n1", memory=100)
    add_model(db, profiles=[{"memory": 80}])
    settle(db, state)
    with pytest.raises(NeedsConsent, match="requests would fail"):
        check_consent(db, state, profiles=[{"memory": 90}])
    add_model(db, profiles=[{"memory": 90}])
    assert reconcile(db, state).stop == ()
    stored_models.save(db, stored_models.require(db, "m").spec, 2, "test", may_interrupt=True)
    settle(db, state)
    assert [(replica.version, replica.phase) for replica in replicas.every(db)] == [(2, "serving")]
