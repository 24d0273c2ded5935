import time

import pytest

from llmgw.proto import fleet
from llmgw.proto.models import Profile
from llmgw.proto.runner import RunnerStatus
from llmgw.store import replica_logs, replicas
from tests.support.stored import add_model


def reserve(db, model="m", nodes="a"):
    start = fleet.Start(model, 1, Profile(engine="vllm", nodes=len(nodes)), tuple(map(fleet.Shard, nodes)))
    return replicas.reserve(db, start)


@pytest.mark.parametrize(
    ("kind", "has_served", "minutes"), [("model", False, 30), ("model", True, 1), ("node", False, 1)]
)
def test_what_can_succeed_nowhere_waits_the_longest(db, kind, has_served, minutes):
    add_model(db, "m")
    if has_served:
        replicas.route(db, reserve(db))
    replicas.fail(db, id := reserve(db), "why", 60, kind)
    assert round((replicas.get(db, id).retry_at - time.time()) / 60) == minutes


def test_the_rank_with_the_cause_wins_although_it_fails_later(db):
    id = reserve(db, nodes="abc")
    for node, kind in zip("abc", ["peer", "node", "transient"], strict=True):
        status = RunnerStatus(state="failed", runner_pid=1, port=1, failure=kind, detail=f"rank {node}")
        replicas.correct_cause(db, replicas.get(db, id), status)
        replicas.set_status(db, id, node, status)
        replicas.fail(db, id, status.detail, 60, kind)
    assert replicas.get(db, id).detail == "rank b"


def test_kept_logs_are_bounded_in_number_and_age(db, monkeypatch):
    monkeypatch.setattr(replica_logs, "MOST_REPLICAS", 7)
    ids = [reserve(db, model, "ab") for model in "xyz" + "m" * 6]
    for id in ids:
        for node in "ab":
            replica_logs.keep(db, replicas.get(db, id), node, f"of {node}\0")
    replicas.forget(db, ids)
    assert [id for id in ids if replica_logs.get(db, id)] == ids[1:3] + ids[4:]
    assert replica_logs.get(db, ids[-1]) == {"a": "of a\ufffd", "b": "of b\ufffd"}
    replica_logs.forget_old(db, time.time() + replica_logs.KEPT_FOR - 60)
    assert replica_logs.model_of(db, ids[-1]) == "m"
    replica_logs.forget_old(db, time.time() + replica_logs.KEPT_FOR + 60)
    assert replica_logs.model_of(db, ids[-1]) is None
