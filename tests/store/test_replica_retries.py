import time

from llmgw.proto import fleet
from llmgw.proto.models import Profile
from llmgw.store import events, replica_failures, replicas


def test_a_replica_that_loses_a_rank_comes_back_at_once_and_then_ever_later(db):
    start = fleet.Start("m", 1, Profile(engine="vllm", nodes=2), (fleet.Shard("a"), fleet.Shard("b")))
    waits = []
    for _ in range(4):
        replicas.route(db, id := replicas.reserve(db, start))
        replica_failures.fail(db, id, "rank 1 died", 600)
        waits.append(round((replicas.get(db, id).retry_at - time.time()) / 600))
    assert waits == [0, 1, 2, 3]


def test_an_event_that_only_reads_like_a_failure_lengthens_no_wait(db):
    start = fleet.Start("m", 1, Profile(engine="vllm", nodes=2), (fleet.Shard("a"), fleet.Shard("b")))
    events.record(db, "llmgw", "replica r1 was to be stopped, and that failed: no answer", model="m")
    replicas.route(db, id := replicas.reserve(db, start))
    replica_failures.fail(db, id, "rank 1 died", 600)
    assert replicas.get(db, id).retry_at <= time.time()


def test_nodes_that_confirm_their_stop_are_freed_but_the_last_keeps_the_reservation(db):
    start = fleet.Start("m", 1, Profile(engine="vllm", nodes=2), (fleet.Shard("a"), fleet.Shard("b")))
    replica_failures.fail(db, id := replicas.reserve(db, start), "rank 1 died", 600)
    for node in "ab":
        replicas.release_shard(db, id, node)
    assert [len(replicas.on_node(db, node)) for node in "ab"] == [0, 1]
