"""What the server does about a GPU with a fault."""

import pytest

from llmgw.control.health import accepting
from llmgw.control.models import routes
from llmgw.control.planning import fleet
from llmgw.engines.node_kinds import hardware_of
from llmgw.proto.events import EventQuery
from llmgw.proto.fleet import Shard, Start
from llmgw.proto.gpu_faults import GpuFault
from llmgw.proto.reports import Gpu, NodeReport
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.intake import Intake
from llmgw.store import events, nodes, replicas
from llmgw.util.errors import Refused
from tests.control.test_attention import listed
from tests.support.stored import READY, add_model, add_node, reconcile, serve_all

ONE_GPU = [{"engine": "llamacpp", "gpus": 1}]


def cards(count):
    return [
        Gpu(index=n, uuid=f"GPU-{n}", serial=f"165{n}", gpu_class="h100", memory=80 * 2**30)
        for n in range(count)
    ]


def change_gpu(db, state, node, index, **fields):
    machine = nodes.get(db, node).machine
    gpus = [gpu.model_copy(update=fields) if gpu.index == index else gpu for gpu in machine.gpus]
    report = NodeReport(machine=machine.model_copy(update={"gpus": gpus}))
    Intake(state).apply(db, Identity(Role.NODE, node), "", report, first=False)


def sicken(db, state, node, index=0, remedy="reset", cause="Xid 48"):
    fault = GpuFault(remedy=remedy, cause=cause, evidence=["the kernel's line"])
    change_gpu(db, state, node, index, fault=fault, unusable="it is sick")


def serve(db, state, gpus, wanted):
    """Gives the ids of the replicas, by their GPU."""
    add_node(db, "n1", gpus=cards(gpus))
    add_model(db, profiles=ONE_GPU, replicas=wanted)
    reconcile(db, state)
    serve_all(db)
    return {each.shards[0].gpus[0]: each.id for each in replicas.every(db)}


def routed(db):
    return {backend.id for backend in routes.table(db).routes[0].replicas}


def test_a_replica_gets_no_request_at_once_and_stops_when_its_successor_serves(db, state):
    on = serve(db, state, gpus=3, wanted=2)
    sicken(db, state, "n1")
    assert routed(db) == {on[1]}
    plan = reconcile(db, state)
    assert ([start.shards[0].gpus for start in plan.start], plan.stop) == ([(2,)], ())
    serve_all(db)
    (stop,) = reconcile(db, state).stop
    assert (stop.replica, stop.reason) == (on[0], "replaced, because GPU 0 of n1 needs a reset")
    assert listed(db, state)["gpu_fault"].severity == "warning"


def test_it_gets_requests_again_while_the_healthy_one_restarts(db, state):
    on = serve(db, state, gpus=3, wanted=2)
    sicken(db, state, "n1")
    replicas.set_status(db, on[1], "n1", READY.model_copy(update={"state": "backoff"}))
    assert routed(db) == {on[0], on[1]}


def test_with_no_room_it_stops_only_if_a_healthy_one_serves(db, state):
    on = serve(db, state, gpus=2, wanted=2)
    sicken(db, state, "n1")
    assert [stop.replica for stop in reconcile(db, state).stop] == [on[0]]
    sicken(db, state, "n1", 1)
    assert (reconcile(db, state).stop, routed(db)) == ((), {on[1]})
    problems = listed(db, state)
    assert problems["gpu_fault"].severity == "critical" and "drain_blocked" not in problems
    assert problems["gpu_fault"].detail.startswith("requests for m still go there")


def test_a_fault_under_any_rank_moves_a_replica_of_several_nodes(db, state):
    for name in "abcd":
        add_node(db, name, gpus=cards(1), fabrics=["ib"])
    add_model(db, profiles=ONE_GPU, replicas=1)
    (start,) = reconcile(db, state).start
    spare, other = [name for name in "abcd" if name != start.shards[0].node][:2]
    shards = (Shard(spare, (0,)), Shard(other, (0,)))
    team = replicas.reserve(db, Start("m", 1, start.profile, shards))
    serve_all(db)
    assert team in routed(db)
    sicken(db, state, other)
    assert team not in routed(db)
    assert [stop.replica for stop in reconcile(db, state).stop] == [team]


def test_a_gpu_that_an_agent_of_the_first_release_calls_unusable_is_left_replacement_first(db, state):
    on = serve(db, state, gpus=2, wanted=1)
    change_gpu(db, state, "n1", 0, unusable="it has 1 new uncorrectable ECC error")
    plan = reconcile(db, state)
    assert (len(plan.start), plan.stop) == (1, ())
    serve_all(db)
    assert [stop.replica for stop in reconcile(db, state).stop] == [on[0]]
    with pytest.raises(Refused, match="node upgrade n1"):
        accepting.accept(db, "ann", "n1")


def test_a_fault_does_not_change_what_profiles_are_made_for(db, state):
    add_node(db, "n1", gpus=cards(1))
    before = hardware_of(fleet.snapshot(db, state.config).nodes)
    sicken(db, state, "n1")
    assert hardware_of(fleet.snapshot(db, state.config).nodes) == before


def test_each_change_is_one_event_and_a_card_to_replace_is_listed_with_its_serial_number(db, state):
    add_node(db, "n1", gpus=cards(2))
    for _ in range(2):
        change_gpu(db, state, "n1", 0, harmless_xids=[31])
        sicken(db, state, "n1", 1, "replace")
    assert "serial 1651" in listed(db, state)["gpu_fault"].detail
    change_gpu(db, state, "n1", 1, fault=None, unusable=None)
    assert [each.what for each in events.find(db, EventQuery(node="n1"))] == [
        "GPU 0 of n1 stays in use after Xid 31, which is an application's fault or needs no repair",
        "GPU 1 of n1 (serial 1651, GPU-1) must be replaced: the kernel's line",
        "GPU 1 of n1 no longer has a fault",
    ]
    assert "gpu_fault" not in listed(db, state)
