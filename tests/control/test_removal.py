"""Which nodes can be removed, and what an uninstall waits for."""

import socket
import time

import pytest

from llmgw.agent.ledger import Entry
from llmgw.agent.runners import Runners
from llmgw.control.maintenance import claims
from llmgw.control.nodes import membership, removal
from llmgw.control.slurm import cluster as slurm_cluster
from llmgw.proto.calls import Outcome
from llmgw.proto.reports import FEATURES
from llmgw.proto.runner import RunnerSpec
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import DesiredState, SlurmReport
from llmgw.security import keys
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity, Role
from llmgw.store import claims as stored_claims
from llmgw.store import nodes as stored_nodes
from llmgw.store import operations, replicas, slurm
from llmgw.util.errors import Refused
from tests.support import fake_engine
from tests.support.stored import add_model, add_node, reconcile, serve_all
from tests.support.waiting import until


def serve_on_n1(db, state):
    add_node(db, "n1", features=FEATURES)
    add_model(db)
    reconcile(db, state)
    serve_all(db)
    return replicas.every(db)[0].id


def enable_slurm(db):
    add_node(db, "head", features=FEATURES, address="127.0.0.2")
    add_node(db, "n1", features=FEATURES)
    slurm_cluster.enable(db, "ann", EnableRequest(controller="head", all_nodes=True))


@pytest.mark.parametrize("stopping", [False, True])
async def test_a_lost_node_stays_while_its_replica_answers(state, tmp_path, stopping):
    key, pki, runners = keys.new_key(), Credentials(tmp_path / "node-pki"), Runners(tmp_path)
    with state.store.writing() as db:
        replica = serve_on_n1(db, state)
        pki.save(state.certify(db, Identity(Role.NODE, "n1"), keys.load_key(key).public_key()), key)
    spec = RunnerSpec(replica=replica, host="127.0.0.1", command=fake_engine.COMMAND, pki=pki.folder)
    try:
        runners.start(replica, Entry(model="m"), {}, lambda _: spec)
        until(lambda: runners.status(replica).state == "ready")
        with state.store.writing() as db:
            replicas.set_status(db, replica, "n1", runners.status(replica))
            stored_nodes.set_presence(db, "n1", "lost")
            if stopping:
                replicas.stop(db, replica, "scaled down")
        with pytest.raises(Refused, match=f"{replica} on n1 still answers"):
            await removal.remove_lost(state, "ann", "n1")
    finally:
        runners.halt_all()
    await removal.remove_lost(state, "ann", "n1")
    assert await state.store.read(stored_nodes.every) == []


@pytest.mark.parametrize("address_is_reused", [False, True])
async def test_a_lost_node_that_is_lent_stays_while_its_slurmd_answers(state, monkeypatch, address_is_reused):
    with state.store.writing() as db:
        enable_slurm(db)
        slurm.save(db, slurm.member(db, "n1"), phase="lent", posture=DesiredState(want="open", number=1))
        stored_nodes.set_presence(db, "n1", "lost")
    with socket.create_server(("127.0.0.1", 0)) as slurmd:
        monkeypatch.setattr(removal, "NODE_PORT", slurmd.getsockname()[1])
        with pytest.raises(Refused, match="slurmd still answers"):
            await removal.remove_lost(state, "ann", "n1")
        if address_is_reused:
            await state.store.write(add_node, "successor")
        else:
            slurmd.close()
        await removal.remove_lost(state, "ann", "n1")
    with state.store.reading() as db:
        assert (stored_nodes.get(db, "n1"), slurm.settings(db).key_due) == (None, True)


def test_an_uninstall_stops_no_replica_that_has_nowhere_to_go_and_can_be_called_off(db, state):
    serve_on_n1(db, state)
    removal.uninstall(db, state.config.model_copy(update={"drain_grace": 60}), "ann", "n1")
    assert stored_claims.get(db, "n1", "operator").keeps == "all"
    assert reconcile(db, state, time.time() + 86400).stop == ()
    assert removal.status(db, "n1").state == "in use"
    claims.uncordon(db, "ann", "n1")
    assert removal.status(db, "n1").state == "called off"


def test_an_uninstall_waits_for_slurm_to_be_gone_and_changes_the_munge_key(db, state):
    enable_slurm(db)
    slurm.save_report(db, "n1", SlurmReport(applied="orders"))
    removal.uninstall(db, state.config, "ann", "n1")
    removal.leave_slurm(db, "n1")
    assert (removal.status(db, "n1").state, slurm.settings(db).key_due) == ("in Slurm", True)
    slurm.save_report(db, "n1", SlurmReport(applied=""))
    assert removal.status(db, "n1").state == "empty"
    for _ in range(2):
        removal.forget(db, Outcome(id="remove/n1", generation=0, step="removed"))
    assert (stored_nodes.get(db, "n1"), operations.get(db, "remove/n1").state) == (None, "done")
    assert slurm.settings(db).excluded == []


@pytest.mark.parametrize(
    ("id", "words"), [("head", "controller"), ("old", "node upgrade"), ("n1", "is lost")]
)
def test_an_uninstall_that_cannot_end_drains_nothing(db, state, id, words):
    enable_slurm(db)
    add_node(db, "old")
    stored_nodes.set_presence(db, "n1", "lost")
    with pytest.raises(Refused, match=words):
        removal.uninstall(db, state.config, "ann", id)
    assert membership.view(db, state.config, id).claims == []


@pytest.mark.parametrize(
    "change",
    [
        lambda db: stored_nodes.set_presence(db, "n1", "here"),
        lambda db: slurm.save_report(db, "n1", SlurmReport(applied="")),
        lambda db: claims.uncordon(db, "ann", "n1"),
        lambda db: membership.remove(db, "ann", "n1"),
    ],
    ids=["it is back", "Slurm is gone", "it is called off", "it is removed as lost"],
)
def test_an_uninstall_is_woken_by_whatever_it_waits_for(db, state, change):
    add_node(db, "n1", features=FEATURES)
    removal.uninstall(db, state.config, "ann", "n1")
    drain = "drain/n1/operator"
    operations.finish(db, Outcome(id=drain, generation=operations.generation(db, drain), step="drained"))
    stored_nodes.set_presence(db, "n1", "lost")
    assert removal.status(db, "n1").state == "in use"
    change(db)
    assert "remove/n1" in {each.id for each in operations.unseen(db)}


def test_an_uninstall_ends_although_forgetting_the_node_wakes_it(db, state):
    enable_slurm(db)
    removal.uninstall(db, state.config, "ann", "n1")
    removal.forget(db, Outcome(id="remove/n1", generation=0, step="removed"))
    assert operations.get(db, "remove/n1").state == "done"
