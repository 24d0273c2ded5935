import time

import pytest

from llmgw.control.models import logs
from llmgw.control.models.model_status import replica_view
from llmgw.proto import fleet
from llmgw.proto.agent_api import FailedLog
from llmgw.proto.models import Profile
from llmgw.proto.reports import NodeReport, ShardReport
from llmgw.proto.runner import RunnerStatus
from llmgw.proto.views import LogsRequest
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.intake import Intake
from llmgw.store import replica_failures, replica_logs, replicas
from llmgw.util.errors import Refused
from tests.support.stored import add_model, add_node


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
    replica_failures.fail(db, id := reserve(db), "why", 60, kind)
    assert round((replicas.get(db, id).retry_at - time.time()) / 60) == minutes


def test_the_rank_with_the_cause_wins_although_it_fails_later(state, db):
    id, kinds = reserve(db, nodes="abc"), {"a": "peer", "b": "node", "c": "transient"}
    for node in kinds:
        add_node(db, node)
    for runner_state in ("failed", "stopped"):
        for node, kind in kinds.items():
            said = {"failure": kind, "detail": f"rank {node}", "log_tail": f"tail {node}"}
            shard = ShardReport(
                model="m", status=RunnerStatus(state=runner_state, runner_pid=1, port=1, **said)
            )
            Intake(state).apply(
                db, Identity(Role.NODE, node), "", NodeReport(shards={id: shard}), first=False
            )
        view = replica_view(replicas.get(db, id))
        assert (view.state, view.detail, view.log_tail) == ("failed", "rank b", "tail b")


async def test_the_logs_of_all_ranks_are_given_once_the_replica_is_gone(state):
    id = await state.store.write(reserve, "m", "ab")
    await state.store.write(replica_failures.fail, id, "why", 60)
    for node in "ab":
        await Intake(state).take_log(node, FailedLog(replica=id, text=f"of {node}\n"))
    with pytest.raises(Refused, match="c has no failed replica"):
        await Intake(state).take_log("c", FailedLog(replica=id, text="made up"))
    await state.store.write(replicas.forget, [id])
    (log,) = await logs.read(state, LogsRequest(target=id))
    assert log.text == "==> a <==\nof a\n==> b <==\nof b\n"
    (followed,) = await logs.read(state, LogsRequest(target=id, offsets={id: log.offset}))
    assert followed.text == ""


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
