"""Which nodes waiting jobs draw."""

from typing import Any

import pytest

from llmgw.proto.slurm_queue import Queue, Running, SlurmNode, Waiting
from llmgw.slurm.demand import Demand


def node(gpus: int = 4, kind: str = "h100", **more: Any) -> SlurmNode:
    return SlurmNode(gpus={kind: gpus} if gpus else {}, **more)


def job(count: int = 1, first: str = "1", **more: Any) -> Waiting:
    return Waiting(count=count, first=first, **more)


def drawn(nodes: dict[str, SlurmNode], *jobs: Waiting, lent: str = "", **more: Any) -> list[str]:
    """What each first match asks for, until there is none. Nodes have one letter each."""
    demand = Demand(Queue(nodes=nodes, waiting=list(jobs), **more), set(lent))
    given = []
    while match := next(demand.matches(list(nodes)), None):
        demand.give(match)
        given.append("".join(match.nodes))
    return given


ALIKE = {name: node() for name in "abcd"}
MIXED = {
    "a": node(2, "l4", cpus=8, memory_mib=1000, partitions=["small"], features=["amd"]),
    "b": node(4, cpus=16, memory_mib=2000, partitions=["small", "big"], reservations=["class"]),
    "c": node(8, cpus=64, memory_mib=8000, partitions=["big"], features=["ib", "intel"]),
    "d": node(0, cpus=32, memory_mib=4000, partitions=["cpu"]),
}


@pytest.mark.parametrize(
    ("asks", "expected"),
    [
        ({"gpus_per_node": 1}, ["a"]),
        ({"gpus_per_node": 3}, ["b"]),
        ({"gpus_per_node": 9}, []),
        ({"gpus_per_node": 1, "gpu_type": "h100"}, ["b"]),
        ({"gpus_per_node": 1, "gpu_type": "a100"}, []),
        ({"gpus_per_node": 1, "total_cpus": 17}, ["c"]),
        ({"gpus_per_node": 1, "total_memory_mib": 1001}, ["b"]),
        ({"gpus_per_node": 1, "partitions": ["big"]}, ["b"]),
        ({"gpus_per_node": 1, "partitions": ["cpu"]}, []),
        ({"gpus_per_node": 1, "required": ["c"]}, ["c"]),
        ({"gpus_per_node": 1, "required": ["b", "c"]}, ["b"]),
        ({"gpus_per_node": 1, "nodes": 2, "required": ["c"]}, ["ca"]),
        ({"gpus_per_node": 1, "excluded": ["a", "b"]}, ["c"]),
        ({"gpus_per_node": 1, "features": [["amd", "ib"], ["intel", "ib"]]}, ["c"]),
        ({"gpus_per_node": 1, "reservations": ["class"]}, ["b"]),
        ({"gpus_per_node": 3, "kept_out_of": ["class"]}, ["c"]),
        ({"gpus_per_node": 4, "nodes": 2}, ["bc"]),
        ({"gpus_per_node": 4, "nodes": 3}, []),
        ({"gpus_per_node": 1, "nodes": 3, "partitions": ["small", "big"]}, []),
        ({"total_gpus": 6, "most_nodes": 6}, ["ab"]),
        ({"total_gpus": 8, "most_nodes": 8}, ["c"]),
        ({"total_gpus": 6}, ["c"]),
        ({"total_gpus": 12, "most_nodes": 2}, ["cb"]),
        ({"total_gpus": 12, "gpus_per_task": 3, "most_nodes": 4}, []),
        ({}, ["d"]),
        ({"nodes": 2}, []),
        ({"parts": [job(gpus_per_node=8)]}, ["ac"]),
        ({"gpus_per_node": 8, "parts": [job(gpus_per_node=8)]}, []),
    ],
)
def test_a_job_draws_only_nodes_that_it_fits(asks: dict[str, Any], expected: list[str]) -> None:
    assert drawn(MIXED, job(**asks)) == expected


def test_jobs_share_a_node_unless_they_take_it_whole() -> None:
    assert drawn(ALIKE, job(5, gpus_per_node=1)) == ["a", "b"]
    assert drawn(ALIKE, job(3, gpus_per_node=1, exclusive=True)) == ["a", "b", "c"]
    assert drawn(ALIKE, job(gpus_per_node=3), job(gpus_per_node=2), job(3, gpus_per_node=1)) == ["a", "b"]
    assert drawn(ALIKE, job(2, gpus_per_node=2, nodes=2)) == ["ab"]


def test_free_room_on_lent_nodes_takes_jobs_first() -> None:
    running = [Running(id="9", nodes=["b"], gpus=3, started_at=0)]
    assert drawn(ALIKE, job(gpus_per_node=1), lent="b", running=running) == []
    assert drawn(ALIKE, job(2, gpus_per_node=1), lent="b", running=running) == ["a"]
    assert drawn(ALIKE, job(gpus_per_node=1, exclusive=True), lent="b", running=running) == ["a"]
    assert drawn(ALIKE, job(gpus_per_node=4, nodes=3), lent="b") == ["ac"]


def test_the_sites_own_nodes_take_their_share_and_are_never_drawn() -> None:
    nodes = {"s": node(foreign=True, gpus_in_use={"h100": 2}), "a": node(), "b": node()}
    assert drawn(nodes, job(gpus_per_node=2)) == []
    assert drawn(nodes, job(gpus_per_node=3)) == ["a"]
    assert drawn(nodes, job(gpus_per_node=2, nodes=2)) == ["a"]


def test_an_unusable_node_and_an_unread_queue_draw_nothing() -> None:
    assert drawn({"a": node(usable=False), "b": node()}, job(gpus_per_node=1), lent="a") == ["b"]
    assert drawn(ALIKE, job(gpus_per_node=1), error="squeue failed") == []


def test_each_kind_has_its_match_in_slurms_order_among_what_is_offered_now() -> None:
    jobs = [job(first="1", gpus_per_node=4, nodes=3), job(first="2", gpus_per_node=1)]
    demand = Demand(Queue(nodes=ALIKE, waiting=jobs), [])
    assert [(m.job.first, m.nodes) for m in demand.matches(["d", "unknown", "b"])] == [("2", ("d",))]
    assert [m.nodes for m in demand.matches(["d", "b", "a"])] == [("d", "b", "a"), ("d",)]


def test_used_nodes_are_lent_ones_with_a_running_or_a_placed_job() -> None:
    running = [Running(id="9", nodes=["c"], gpus=1, started_at=0)]
    queue = Queue(nodes=ALIKE, waiting=[job(gpus_per_node=4), job(gpus_per_node=1)], running=running)
    assert Demand(queue, "abc").used() == {"a", "c"}
    demand = Demand(queue, "c")
    demand.give(next(demand.matches(["d"])))
    assert demand.used() == {"c", "d"}
