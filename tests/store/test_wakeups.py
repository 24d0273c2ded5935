"""Which change wakes whom, and that no write can leave its wake-up out."""

import ast
import re
from pathlib import Path

import pytest

import llmgw
from llmgw.control import cancelling
from llmgw.control.maintenance import claims as claim_commands
from llmgw.control.maintenance import drains, facility
from llmgw.control.models import changes
from llmgw.proto.calls import Outcome, install_ref
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.reports import Load
from llmgw.proto.staging import stage_ref
from llmgw.store import labels, nodes, operations, replicas, wakeups
from tests.control.test_large_fleet import fill, statements
from tests.support.stored import READY

SOURCE = Path(llmgw.__file__).parent
NO_WORKFLOW_WAITS_FOR = {
    *("buckets", "cache_notes", "certificates", "clock", "decisions", "demand", "endpoints", "events"),
    *("failures", "gateways", "intent_times", "keys", "machines", "password_attempts", "personal_tokens"),
    *("replica_logs", "restores", "revocations", "routes", "servers", "sign_ins", "traffic", "usage"),
    *("notifications", "spending", "gpu_history", "fault_history"),
    *("gpu_time", "usage_spans"),
    *("scripts", "groups", "grants", "replaced_tokens"),
    "offers",
    *("bulk", "counters"),
    *("write_check", "database", "move", "snapshot", "scratch", "generations", "operations", "signals"),
}
"""Modules of the store whose tables concern no waiting workflow, or that are the means of waking."""
QUIET = {
    "no workflow waits for it": {
        *("accounts.name_former_holder", "accounts.set_password_hash", "models.add_version"),
        *("models.set_weights", "models.forget_deleted", "models.forget_env", "scaling.set_trend"),
        *("replica_failures.correct_cause", "replicas.forget", "clock_shift.redate"),
        *("slurm_queue.note_requeues", "load_history.note", "load_history.forget"),
        "power_budgets.forget_copy",
    },
    "the only workflow that reads it has written it": {
        *("models.set_placement", "models.set_made_room", "replicas.begin", "upgrades.save"),
        "slurm_auto.save",
        *("turns.save", "rolls.save"),
    },
    "it is always part of a change that wakes": {
        *("models.note_served", "models.set_failures", "replica_failures.dismiss_failures"),
        *("clock_shift.keep_time_left", "slurm.save_schedule", "identities.put", "identities.remove"),
    },
    "only the checks of single sign-on read it": {
        *("identities.rename", "identities.claim_reminder", "identities.note_reminded"),
        *("refresh_tokens.claim", "refresh_tokens.put", "refresh_tokens.replace", "refresh_tokens.remove"),
    },
    "routine reports must cost no wake-up": {
        *("nodes.heard", "hearing.vouch", "hearing.add", "hearing.drop"),
        *("hearing.forget_node", "hearing.forget_idle_listeners"),
    },
}

WRITES = {
    *("insert", "update", "delete", "upsert", "bulk.put", "bulk.run", "_CHANGE"),
    *("counters.put", "counters.add", "operations.save_intent"),
}


def calls_in(function):
    """With the names that it uses, since some statements are built once."""
    found = (node.func if isinstance(node, ast.Call) else node for node in ast.walk(function))
    return {ast.unparse(node) for node in found if isinstance(node, ast.Name | ast.Attribute)}


def test_each_write_to_the_store_says_what_it_changed_or_is_known_to_concern_nobody():
    silent = set()
    for file in (SOURCE / "store").glob("*.py"):
        for function in ast.parse(file.read_text()).body if file.stem not in NO_WORKFLOW_WAITS_FOR else ():
            called = calls_in(function)
            if (
                isinstance(function, ast.FunctionDef)
                and called & WRITES
                and not called & {"wakeups.notify", "wakeups.notify_all"}
            ):
                silent.add(f"{file.stem}.{function.name}")
    assert silent == set().union(*QUIET.values()), "call `wakeups.notify`, or say in QUIET why not"


def test_only_the_store_wakes_and_each_change_is_in_the_table_and_in_use():
    used = set()
    for file in SOURCE.rglob("*.py"):
        text = file.read_text()
        if file.parent.name != "store":
            assert not re.search(r"wakeups\.notify|generations\.(wake|start)", text), file
        elif file.stem != "wakeups":
            used |= set(re.findall(r"\bChanged\.([A-Z_]+)", text))
    assert used == {change.name for change in wakeups.WAKES} == set(wakeups.Changed.__members__)


@pytest.fixture
def woken_by(db, state):
    """In a fleet of two nodes with a replica each, where a hold drains n0. Replicas go by their nodes' names."""
    fill(db, state, 2)
    labels.put(db, "n0", "llmgw.io/rack", "r0")
    facility.hold(db, state.config, "ann", HoldRequest(domain="rack:r0", drain=True))
    for ref in (install_ref("n0", "vllm"), install_ref("n1", "vllm"), stage_ref("m")):
        operations.request(db, ref)
    names = {f"replica/{each.id}": f"replica on {each.nodes[0]}" for each in replicas.every(db)}

    def woken_by(change, *arguments):
        for operation in operations.running(db):
            operations.acknowledge(db, operation.id)
        change(db, *arguments)
        return {names.get(each.id, each.id) for each in operations.unseen(db)}

    return woken_by


HOLD, DRAIN = "hold/rack:r0", "drain/n0/hold:rack:r0"


def test_reports_wake_only_what_is_on_their_node_and_routine_ones_nothing(db, woken_by):
    node, (replica,) = nodes.get(db, "n1"), replicas.on_node(db, "n1")
    assert woken_by(nodes.heard, {"n1": 1.0}, {"n1": Load()}) == set()
    assert woken_by(nodes.save, node, node) == set()
    assert woken_by(replicas.set_status, replica.id, "n1", READY) == {"replica on n1"}
    bare = node.model_copy(update={"engines": {}})
    assert woken_by(nodes.save, bare, node) == {"reconcile", "install/n1/vllm", "replica on n1"}
    assert woken_by(nodes.set_presence, "n1", "lost") == {"reconcile"}
    assert woken_by(nodes.set_presence, "n0", "lost") == {"reconcile", HOLD, DRAIN}


def test_commands_wake_those_that_read_what_they_change(db, state, woken_by):
    assert woken_by(claim_commands.cordon_all, "ann", ["n1"], "") == {"reconcile", "replica on n1"}
    assert woken_by(cancelling.cancel, "ann", "install/n1/vllm") == {"reconcile", "replica on n1"}
    (replica,) = replicas.on_node(db, "n0")
    assert woken_by(replicas.stop, replica.id, "a test") == {"reconcile", "replica on n0", HOLD, DRAIN}
    assert woken_by(changes.delete, "ann", "m") == {"reconcile", "stage/m"}


def test_a_drains_end_wakes_its_hold_and_a_replicas_return_starts_the_drain_again(db, woken_by):
    end = Outcome(id=DRAIN, generation=operations.generation(db, DRAIN), step="drained")
    assert woken_by(operations.finish, end) == {HOLD}
    (replica,) = replicas.on_node(db, "n0")
    assert DRAIN in woken_by(replicas.set_answers, replica.id, True)


def test_a_change_to_one_node_costs_no_more_in_a_larger_fleet(db, state):
    counts = []
    for size in (2, 12):
        fill(db, state, size)
        with db.begin_nested() as undone, statements(db) as seen:
            drains.drain(db, state.config, "ann", "n0", DrainRequest())
            nodes.save(db, nodes.get(db, "n0"))
            replicas.stop(db, replicas.on_node(db, "n0")[0].id, "a test")
            counts.append(len(seen))
            undone.rollback()
    assert counts[0] == counts[1]
