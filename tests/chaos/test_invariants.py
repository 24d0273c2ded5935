"""Each rule of the fault suite, with the nearest case that is sound and the one that is not."""

from dataclasses import replace

import pytest

from tests.chaos import invariants
from tests.chaos.census import Census, Process
from tests.chaos.faults import KINDS
from tests.chaos.invariants import Closed, Look, Moment
from tests.chaos.load import WHOLE, Answer
from tests.chaos.operations import OPERATIONS
from tests.chaos.schedule import Schedule

A, B = (
    Process("engine", 1, replica="chat-a", gpus=("u0",)),
    Process("engine", 2, replica="chat-b", gpus=("u1",)),
)
C = Process("engine", 5, replica="chat-c")
RUNNER, JOB = Process("runner", 3, replica="chat-a"), Process("job", 4)


def host(*processes, ledger=(A,), lent=False, stopped=()):
    entries = {engine.replica: {"gpus": dict.fromkeys(engine.gpus, 0)} for engine in ledger}
    return Census(
        "g1", list(processes), {"replicas": entries, "stopped": stopped, "slurm": {"has_node": lent}}
    )


def store(at=1, **gpus):
    shards = {f"chat-{id}": [{"node": "g1", "gpus": [gpu]}] for id, gpu in gpus.items()}
    return Look(at, replicas=[{"id": id, "state": "serving", "shards": each} for id, each in shards.items()])


def operation(state, step):
    return Look(1, operations=[{"id": "drain/g1", "kind": "DrainNode", "state": state, "step": step}])


CLOSED = Closed(("g1",), frozenset({"chat-a"}), since=0)
UNKEPT = {"cordon g1": (2, lambda _: False)}
B_ON_A = replace(B, gpus=A.gpus)
CASES = [
    (invariants.lost_commands, (Look(1), UNKEPT), (Look(3), UNKEPT)),
    (invariants.silent_operations, [operation("running", "waiting for g1")], [operation("running", "")]),
    (invariants.silent_operations, [operation("done", "empty")], [operation("failed", "gave up")]),
    (invariants.gpus_on_host, [host(A, B)], [host(A, B_ON_A)]),
    (invariants.gpus_on_host, [host(ledger=(A, B))], [host(ledger=(A, B_ON_A))]),
    (invariants.gpus_on_host, [host(B, ledger=(B,))], [host(B_ON_A, ledger=(B,))]),
    (invariants.gpus_in_store, [store(a=0, b=1)], [store(a=0, b=0)]),
    (invariants.jobs_beside_engines, [host(JOB, ledger=())], [host(JOB, A, ledger=())]),
    (invariants.jobs_beside_engines, [host(ledger=(), lent=True)], [host(lent=True)]),
    (invariants.placed_on_host, (host(A), CLOSED), (host(A, ledger=(A, B)), CLOSED)),
    (invariants.placed_in_store, (store(a=0), CLOSED), (store(a=0, b=1), CLOSED)),
    (invariants.left_behind, ([host(ledger=())], ["g1"]), ([host(A, ledger=())], ["g1"])),
    (invariants.engines_off_the_ledger, [host(A)], [host(A, B)]),
    (invariants.disagreements, (store(a=0), [host(A, RUNNER)]), (store(a=0), [host(A)])),
    (invariants.disagreements, (store(a=0), [host(A, RUNNER)]), (store(), [host(A, RUNNER)])),
    (invariants.stopped_unseen, ([A], [host()], {"chat-a"}), ([A], [host()], set())),
    (invariants.stopped_unseen, ([A], [host(A)], ()), ([A], [host(A, stopped=["chat-a"])], ())),
    (invariants.stopped_unasked, ([JOB], [host(JOB)], []), ([JOB], [host()], [])),
    (invariants.stopped_unasked, ([A], [host(B, C)], [B, C]), ([A], [host(B, C)], [B])),
    (invariants.stopped_unasked, ([A], [host(A)], [A]), ([A], [host(A, stopped=["chat-a"])], [])),
]


@pytest.mark.parametrize(("rule", "sound", "broken"), CASES)
def test_a_rule_passes_what_is_sound_and_fails_what_is_not(rule, sound, broken):
    assert list(rule(*sound)) == []
    assert list(rule(*broken))


@pytest.mark.parametrize(
    ("answer", "healthy", "harmed", "sound"),
    [
        ({"text": WHOLE}, [], [], True),
        ({"text": "w0 w1 "}, [], ["chat-a"], False),
        ({"text": "w0 w0 ", "error": "cut"}, [], ["chat-a"], False),
        ({"broken": "reset"}, [], ["chat-a"], False),
        ({"error": "503"}, [], ["chat-a"], True),
        ({"error": "503"}, ["chat-b"], ["chat-a"], False),
        ({"error": "503"}, [], ["batch-a"], False),
        ({"text": "w0 ", "error": "cut"}, ["chat-b"], ["chat-a"], False),
        ({"text": "w0 ", "error": "cut", "continuable": False}, ["chat-b"], ["chat-a"], True),
        ({"text": "w0 ", "error": "cut", "continuable": False}, ["chat-b"], ["chat-c"], False),
    ],
)
def test_only_harm_to_its_own_replicas_excuses_a_request(answer, healthy, harmed, sound):
    asked = replace(Answer("chat", True, 0, replica="chat-a"), **answer)
    evidence = list(invariants.failed_request(asked, [Moment(0, frozenset(healthy), frozenset(harmed))]))
    assert (evidence == []) == sound


def played(seed, faults):
    """Some faults come too late to count, as in a real run."""
    schedule, order = Schedule(seed, faults), []
    for _, name, dice in schedule.rounds():
        for kind in schedule.kinds(name, dice)[: dice.randrange(6)]:
            schedule.done[kind, name] += 1
            order.append((kind, name))
    return order


@pytest.mark.parametrize("seed", range(5))
def test_a_long_schedule_has_each_kind_during_each_operation_and_a_short_one_each_kind(seed):
    long = played(seed, 200)
    assert len(long) >= 200
    assert set(long) == {(kind, name) for kind in KINDS for name in OPERATIONS}
    assert {kind for kind, _ in played(seed, len(KINDS))} == set(KINDS)
    assert long == played(seed, 200) != played(seed + 1, 200)
