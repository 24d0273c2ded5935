"""Slurm's notations, and what a look at its queue sums up to. tests/hosts has the same against real Slurm."""

import pytest

from llmgw.proto.slurm_queue import MOST_KINDS
from llmgw.slurm import listings, syntax
from llmgw.slurm.demand import Demand
from llmgw.slurm.listings import SEPARATOR, Asks, Config, JobRow, NodeRow
from llmgw.slurm.queue import PASSED_OVER_AFTER, Look, may_wait_for_nodes

ASKS = Asks(
    *("1", "1", "1", "1", "100M", "*", "OK", "10:00", "cpu=1,mem=100M,node=1"),
    *("gres:gpu:1", "N/A", "N/A", "N/A", "N/A", "N/A", "batch", "", "(null)", "(null)"),
)


def job(number, asks=ASKS, **changes):
    id = str(number)
    fields = (id, "PENDING", id, id, "N/A", "N/A", "5", "0", "N/A", "N/A", "1", "1", "", "ana")
    return JobRow(*fields, "(null)", "Priority", SEPARATOR.join(asks))._replace(**changes)


def node(name, state="idle+drain", reason="llmgw: not lent"):
    return NodeRow(name, "batch", "up", state, "0/0/8/8", "8000", "0", "gpu:2", "gpu:0", "(null)", reason)


def summed_up(jobs, nodes=None, waited=3.0, own=None):
    seen = {each.number: waited for each in jobs if may_wait_for_nodes(each, 0)}
    return Look(0, jobs, nodes or [node("a")], Config(30, True, False), [], {}, seen, own).queue()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gres:gpu:1", {"": 1}),
        ("gres/gpu:a100:2", {"a100": 2}),
        ("gres/gpu=3", {"": 3}),
        ("gres/gpu", {"": 1}),
        ("gres:gpu:a100", {"a100": 1}),
        ("gres/gpu:1g.5gb=2,gres/shard:4", {"1g.5gb": 2}),
        ("gpu:4090:2(IDX:0,2),gpu:t4:0(IDX:N/A)", {"4090": 2, "t4": 0}),
        ("gpu:(null):1(IDX:0)", {"": 1}),
        ("cpu=2,gres/gpumem=5,gres/gpu=2", {"": 2}),
        ("(null)", {}),
    ],
)
def test_gpus_are_read_in_every_spelling(text, expected):
    assert syntax.gpus(text) == expected


def test_the_other_notations():
    assert syntax.hosts("a,r[1-2]n[09-10],b[3,5]") == ["a", "r1n09", "r1n10", "r2n09", "r2n10", "b3", "b5"]
    assert [syntax.array(text) for text in ("N/A", "7", "1,5-20:3%2")] == [(1, None), (1, None), (7, 2)]
    assert syntax.features("a&(b|c)") == [["a", "b"], ["a", "c"]]
    assert syntax.features("a|b&c") == [["a", "c"], ["b", "c"]]
    assert syntax.features("[a*2&b*1]") == syntax.features("[a|b]") == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("limit", "kept_out_of"),
    [("10:00", []), ("1-02:00:01", ["soon"]), ("UNLIMITED", ["soon", "late"]), ("NOT_SET", ["soon", "late"])],
)
def test_a_job_is_kept_out_of_the_reservations_that_its_time_limit_reaches(limit, kept_out_of):
    starts = {"soon": 93600, "late": 93601}
    booked = [listings.Reservation(name, at, frozenset({"a"}), True) for name, at in starts.items()]
    jobs = [job(1, ASKS._replace(time_limit=limit))]
    queue = Look(0, jobs, [node("a")], Config(30, True, False), booked, {}, {"1": 3.0}, None).queue()
    assert queue.waiting[0].kept_out_of == kept_out_of


def test_a_jobs_own_text_spoils_no_other_row():
    forged = "x\n" + SEPARATOR.join(job(9)) + f"{SEPARATOR}#guess\n"
    rows = [
        job(1, ASKS._replace(features=forged)),
        job(2, ASKS._replace(required="n[1-99999999999]")),
        job(3),
    ]
    text = "".join(f"{SEPARATOR.join(row)}{SEPARATOR}#end\n" for row in rows)
    queue = summed_up(listings.jobs(text, "#end"))
    assert (queue.pending, [(kind.first, kind.count) for kind in queue.waiting]) == (3, [("3", 1)])
    with pytest.raises(ValueError, match="no end"):
        listings.jobs(text[:-3], "#end")


def test_alike_jobs_take_the_place_of_the_first_and_the_last_kinds_are_left_out():
    jobs = [job(n, ASKS._replace(totals=f"cpu={n}"), priority=str(n)) for n in range(1, MOST_KINDS + 3)]
    top = jobs[-1]
    later = job(9999, listings.asks(top.asks)._replace(time_limit="20:00"), priority="1")
    queue = summed_up([later, *jobs])
    assert (queue.pending, len(queue.waiting), queue.waiting[-1].first) == (MOST_KINDS + 3, MOST_KINDS, "3")
    assert (queue.waiting[0].first, queue.waiting[0].count) == (top.number, 2)


def test_a_job_that_the_sites_free_node_has_not_taken_for_long_draws_one_of_llmgws():
    nodes = [node("ours"), node("theirs", "mixed", "none")]

    def drawn(waited):
        queue = summed_up([job(1)], nodes, waited, own={"ours"})
        return [match.nodes for match in Demand(queue, []).matches(["ours"])]

    assert (drawn(3), drawn(PASSED_OVER_AFTER + 1)) == ([], [("ours",)])


def drawn_by(jobs, nodes):
    demand, drawn = Demand(summed_up(jobs, nodes), []), []
    while match := next(demand.matches([each.name for each in nodes]), None):
        demand.give(match)
        drawn += match.nodes
    return drawn


@pytest.mark.parametrize(
    ("state", "drawn"), [("up", ["a"]), ("drain", ["a"]), ("down", []), ("inactive", [])]
)
def test_a_job_draws_a_node_in_the_partitions_where_slurm_starts_jobs(state, drawn):
    assert drawn_by([job(1)], [node("a")._replace(partition_state=state)]) == drawn


@pytest.mark.parametrize(
    ("per_gpu", "nodes"),
    [("gres:gpu:4000", 1), ("gres/gpu:4000", 1), ("gres/gpu:5000", 2), ("gres/gpu:9000", 0), ("N/A", 2)],
)
def test_memory_for_each_gpu_is_not_all_of_a_nodes(per_gpu, nodes):
    asks = ASKS._replace(memory="0", totals="cpu=1,node=1", memory_per_gpu=per_gpu)
    assert len(drawn_by([job(1, asks), job(2, asks)], [node("a"), node("b")])) == nodes


@pytest.mark.parametrize("form", ["gpus_per_node", "gpus_per_job", "gpus_per_task"])
def test_a_job_that_names_two_types_of_gpu_draws_only_a_node_with_both(form):
    asks = ASKS._replace(**{"gpus_per_node": "N/A", form: "gres:gpu:a100:1,gres:gpu:t4:1"})
    gpus = {"a": "gpu:a100:2", "b": "gpu:a100:3,gpu:t4:1", "c": "gpu:a100:1,gpu:t4:1", "d": "gpu:t4:4"}
    nodes = [node(name)._replace(gpus=each) for name, each in gpus.items()]
    assert drawn_by([job(number, asks) for number in (1, 2, 3)], nodes) == ["b", "c"]
