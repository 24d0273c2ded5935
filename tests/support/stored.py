"""Fills a store as reports and commands would, for tests that need no process."""

import time

from llmgw.control.models import changes
from llmgw.control.planning.reconcile import commit, propose
from llmgw.proto.models import ModelSpec
from llmgw.proto.reports import InstalledEngine, Load, Machine
from llmgw.proto.runner import RunnerStatus
from llmgw.proto.weights import Weights
from llmgw.store import nodes, replicas

WEIGHTS = Weights(source="shared:/m.gguf", format="gguf")
READY = RunnerStatus(state="ready", runner_pid=1, port=1, pid=2)


def add_node(db, id, **machine):
    basics = {"release": "0", "address": "127.0.0.1", "platform": "linux-64", "glibc": "2.36", "cpus": 1}
    node = nodes.Node(
        id=id,
        machine=Machine(**{"memory": 2**36, **basics, **machine}),
        load=Load(),
        engines={"llamacpp": InstalledEngine(version="9222")},
        presence="here",
        key="",
        seen_at=time.time(),
    )
    nodes.save(db, node)


def at_once(db, prepare, *arguments, **more):
    """Prepares a command and makes its change, in the caller's transaction."""
    return prepare(db, *arguments, **more)(db)


def add_model(db, name="m", **spec):
    return at_once(
        db, changes.prepare_model, "test", ModelSpec(name=name, source=WEIGHTS.source, **spec), WEIGHTS
    )


def reconcile(db, state, now=None):
    proposal = propose(db, state.config, now or time.time())
    assert commit(db, proposal)
    return proposal.plan


def serve_all(db):
    for replica in replicas.every(db):
        if replica.phase == "pending":
            for node in replica.nodes:
                replicas.set_status(db, replica.id, node, READY)
            replicas.route(db, replica.id)
