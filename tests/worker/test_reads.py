"""An activity whose name begins with `read_` writes nothing."""

import pytest
from sqlalchemy import Engine, event
from temporalio.testing import ActivityEnvironment

from llmgw.control.maintenance import bookings, drains, facility, rebalance, restarts, turns
from llmgw.control.nodes import onboarding
from llmgw.control.rolls import drafts
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm.auto import settings as auto
from llmgw.control.upgrades import requests
from llmgw.proto.calls import Seen
from llmgw.proto.gpu_calls import accept_ref
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.onboarding import AddRequest
from llmgw.proto.reports import FEATURES
from llmgw.proto.rolls import ROLL, RollRequest
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.staging import stage_ref
from llmgw.proto.turns import Work
from llmgw.proto.upgrades import UpgradeRequest
from llmgw.store import operations
from llmgw.worker.control import control_activities
from tests.support.stored import add_model, add_node, at_once, reconcile

READERS = {
    "read_acceptance": "AcceptGpus",
    "read_booking": "BookedHold",
    "read_demand": "SlurmAuto",
    "read_drain": "DrainNode",
    "read_facility": "Facility",
    "read_handover": "SlurmHandover",
    "read_hold": "HoldDomain",
    "read_onboarding": "OnboardNode",
    "read_racks": "UpgradeNodes",
    "read_rebalance": "Rebalance",
    "read_restart": "RestartReplicas",
    "read_replica": "Replica",
    "read_roll": "RollNodes",
    "read_slurm": "SlurmCluster",
    "read_stage": "StageWeights",
    "read_turn": "MaintainNode",
    "read_upgrade": "UpgradeNodes",
}
"""With the workflow that calls each."""


def begin_one_of_each(db, state):
    add_node(db, "n1", upgradable=True, own_unit=True, features=FEATURES, labels={"llmgw.io/rack": "r1"})
    add_model(db)
    reconcile(db, state)
    operations.request(db, stage_ref("m"))
    operations.request(db, accept_ref("n1"))
    drains.drain(db, state.config, "ann", "n1", DrainRequest())
    facility.hold(db, state.config, "ann", HoldRequest(domain="rack:r1", drain=True))
    slurm.enable(db, "ann", EnableRequest(controller="n1", nodes=["n1"]))
    auto.turn_on(db, "ann", AutoSettings())
    bookings.hold(db, state.config, "ann", HoldRequest(domain="rack:r1", at="+1d"))
    restarts.start(db, "ann", restarts.named(db, "m"), may_interrupt=False)
    rebalance.start(db, "ann")
    onboarding.add(db, "ann", AddRequest(addresses=["127.0.0.9"]))
    roll = drafts.draft(db, RollRequest(nodes=["n1"])).roll
    at_once(db, requests.prepare_start, "ann", UpgradeRequest(all=True))
    operations.request(db, ROLL, "ann", roll)
    add_node(db, "n2", own_unit=True, features=FEATURES)
    turns.begin(db, state.config, "ann", "n2", "repair", "a test", Work())


@pytest.fixture
def reads(state):
    named = {getattr(each, "__temporal_activity_definition").name: each for each in control_activities(state)}
    return {name: each for name, each in named.items() if name.startswith("read_")}


def test_every_read_is_tried(reads):
    assert reads.keys() == READERS.keys()


@pytest.mark.parametrize(("name", "kind"), READERS.items())
async def test_a_read_writes_nothing(state, reads, name, kind):
    await state.store.write(begin_one_of_each, state)
    operation, *_ = await state.store.read(operations.of_kind, kind)
    written_at, verbs = state.store.written_at, set()

    def note(_connection, _cursor, statement, *_):
        verbs.add(statement.split()[0])

    event.listen(Engine, "before_cursor_execute", note)
    try:
        found = await ActivityEnvironment().run(reads[name], operation.ref)
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert (verbs - {"BEGIN"}, state.store.written_at) == ({"SELECT"}, written_at)
    if isinstance(found, Seen):
        assert (found.generation, found.unacknowledged) == (operation.generation, True)
        await state.store.write(operations.acknowledge_up_to, operation.id, found.generation)
        assert not (await ActivityEnvironment().run(reads[name], operation.ref)).unacknowledged
