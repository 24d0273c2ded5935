"""The queue and the count of requeues, from nodes' reports to the server's view of them."""

import time

import pytest

from llmgw.control.slurm import cluster, queue
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.reports import NodeReport
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.slurm_queue import Queue, Running, SlurmNode, Waiting
from llmgw.store import nodes, slurm
from tests.support.charges import add_gpu_node, add_member, gpu_seconds, meter
from tests.support.stored import add_node


@pytest.fixture(autouse=True)
def site(db):
    for name in ("a", "b"):
        add_node(db, name)
    assert queue.read(db).error == "Slurm is not enabled"
    cluster.enable(db, "test", EnableRequest(controller="a", all_nodes=True, existing=True))
    slurm.configure(db, names={"b": "gpu-2"})
    nodes.heard(db, dict.fromkeys("ab", time.time()), {})
    for name in ("a", "b"):
        cluster.follow_report(db, name, SlurmReport(key_number=0), first=False)


def report(db, node, first=False, **sections):
    queue.follow_report(db, node, NodeReport(**sections), first=first)


def test_slurms_names_become_node_ids_and_a_sites_node_never_passes_for_one_of_llmgws(db):
    assert ClusterSnapshot.read(db).desired_setup("a").own_nodes == ["a", "gpu-2"]
    part = Waiting(count=1, first="", excluded=["gpu-2"])
    sent = Queue(
        nodes={"gpu-2": SlurmNode(), "b": SlurmNode(foreign=True)},
        running=[Running(id="1", nodes=["gpu-2", "b"], gpus=1, started_at=1)],
        waiting=[Waiting(count=1, first="2", required=["b"], parts=[part])],
    )
    report(db, "a", slurm_queue=sent)
    found = queue.read(db)
    assert list(found.nodes) == found.running[0].nodes == ["b", "slurm:b"]
    assert (found.waiting[0].required, found.waiting[0].parts[0].excluded) == (["slurm:b"], ["b"])


def test_jobs_are_charged_to_their_users_groups_for_as_long_as_the_queue_is_read(db):
    add_gpu_node(db, "b", [100] * 4)
    add_member(db, "ana", "bio")
    slurm.save(db, slurm.member(db, "b"), "test", phase="lent")
    jobs = [
        Running(id=user, user=user, nodes=["gpu-2"], gpus=gpus, started_at=1)
        for user, gpus in (("ana", 2), ("guest", 1))
    ]
    now = time.time()
    report(db, "a", slurm_queue=Queue(running=jobs))
    meter(db, now - 20, now - 10)
    report(db, "a", slurm_queue=Queue(error="no answer"))
    meter(db, now)
    assert gpu_seconds(db) == {"bio": 20, "(no group)": 10, "(idle)": 10, "(unobserved)": 40}
    assert gpu_seconds(db, by="account", key="(slurm)") == {"ana": 20, "guest": 10}


def test_a_queue_that_is_unread_or_old_says_why(db, monkeypatch):
    report(db, "b", slurm_queue=Queue(pending=5))
    assert queue.read(db) == Queue(error="a has yet to read the queue")
    report(db, "a", slurm_queue=Queue(error="no answer"))
    assert queue.read(db).error == "a cannot read the queue: no answer"
    report(db, "a", slurm_queue=Queue(pending=1))
    report(db, "a")
    assert queue.read(db) == Queue(pending=1)
    report(db, "a", first=True)
    assert queue.read(db).error == "a has yet to read the queue"
    report(db, "a", slurm_queue=Queue(pending=1))
    monkeypatch.setattr(queue, "SILENT_AFTER", -1)
    assert queue.read(db) == Queue(error="a, which reads the queue, is silent")


def test_the_total_of_requeues_rises_through_repeats_and_a_reinstall(db):
    totals = []
    for node, reported in [("a", 3), ("a", 3), ("b", 1), ("a", 4), ("a", 0), ("a", 4), ("a", 2)]:
        report(db, node, slurm_requeues=reported)
        totals.append(queue.requeues(db))
    assert totals == [3, 3, 4, 5, 5, 9, 11]
