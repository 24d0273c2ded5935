"""The policy that lends nodes by demand."""

from dataclasses import replace

import pytest

from llmgw.placement.lending import need, policy
from llmgw.placement.lending.situation import Member, Scaled, Situation
from llmgw.proto.fleet import Claim, Gpu, Model, MustLeave
from llmgw.proto.models import Profile, ReplicaRange
from llmgw.proto.slurm_auto import AutoMemory, AutoSettings
from llmgw.proto.slurm_queue import Queue, Running, SlurmNode, Waiting
from tests.placement.fleets import GIB, draining, fleet, model, node, replica

NOW = 100_000.0
LENT = Member("lent", by_demand=True)
A100S = tuple(Gpu(index, "a100", 80 * GIB) for index in range(2))


def waiting(count=1, gpus=2, first="7", **more):
    return Waiting(count=count, first=first, gpus_per_node=gpus, **more)


def running(where, minutes=10, **more):
    return Running(id=where, nodes=[where], gpus=2, started_at=NOW - 60 * minutes, **more)


def situation(seen, *jobs, members=(), scaled=(), error="", load_known=True, **settings):
    members = {each.id: Member() for each in seen.nodes} | dict(members)
    nodes = [
        replace(each, lent=True, claims=(*each.claims, Claim("slurm")))
        if members[each.id].phase != "llmgw"
        else each
        for each in seen.nodes
    ]
    queue = Queue(
        error=error,
        waiting=[job for job in jobs if isinstance(job, Waiting)],
        running=[job for job in jobs if isinstance(job, Running)],
        nodes={n.id: SlurmNode(gpus={g.gpu_class: len(n.gpus) for g in n.gpus}) for n in nodes},
    )
    scaled = {name: Scaled(peak, 100, 300) for name, peak in dict(scaled).items()}
    seen = replace(seen, nodes=tuple(nodes))
    return Situation(NOW, AutoSettings(**settings), seen, members, queue, scaled, load_known)


def decide(*arguments, **more):
    return policy.decide(situation(*arguments, **more), AutoMemory())


def acts(verdict):
    return [(decision.action, *decision.nodes) for decision in verdict.decisions]


def nodes(*ids, **more):
    return [node(id, **more) for id in ids]


def on(*places):
    """One replica of `m` for each node that is named, on its next GPU."""
    return [replica(f"r{n}", id, (places[:n].count(id),)) for n, id in enumerate(places)]


def test_nothing_is_lent_while_no_job_waits():
    verdict = decide(fleet(nodes("a", "b")))
    assert (acts(verdict), verdict.detail) == ([], "no job waits for a node")


def test_it_lends_as_many_idle_nodes_as_the_jobs_fill():
    verdict = decide(fleet(nodes("a", "b", "c", "d"), [model()], on("a")), waiting(3, gpus=1))
    assert acts(verdict) == [("lend", "b"), ("lend", "c")]
    assert verdict.decisions[0].reason == (
        "job 7 waits for 1 GPU; no replica must leave, and the models keep 1 GPU for their recent peak and 0 spare, "
        "with 5 free"
    )


def test_a_job_that_a_lent_node_has_room_for_draws_no_other():
    assert acts(decide(fleet(nodes("a", "b")), waiting(), members={"a": Member("lending")})) == []


def test_only_a_node_that_the_job_fits_is_lent():
    seen = fleet([node("a"), node("b", A100S), node("cpu", 0)])
    assert acts(decide(seen, waiting(gpu_type="a100"))) == [("lend", "b")]
    assert acts(decide(seen, waiting(gpus=4))) == []
    assert acts(decide(seen, waiting(5000, gpus=0))) == [("lend", "cpu")]


def test_a_job_of_several_nodes_gets_all_or_none_and_does_not_hold_up_the_next():
    seen = fleet(nodes("a", "b", "c"), [model()], on("a"))
    assert acts(decide(seen, waiting(nodes=2))) == [("lend", "b", "c")]
    assert acts(decide(seen, waiting(nodes=3), waiting(first="8"))) == [("lend", "b")]


def test_the_least_used_node_is_emptied_once_none_is_idle():
    seen = fleet(nodes("a", "b", "c", gpus=4), [model(replicas=6)], on(*"aabccc"))
    assert acts(decide(seen, waiting(9, gpus=4))) == [("lend", "b")]


def test_no_node_is_emptied_whose_replicas_would_have_nowhere_to_go():
    verdict = decide(fleet(nodes("a", "b"), [model(replicas=3, keep_serving=3)], on(*"aab")), waiting())
    assert acts(verdict) == []
    assert verdict.detail == "no more nodes are lent: without b, m would have no room for 1 replica"


def test_a_model_stays_spread():
    seen = fleet([node("a", rack="r1"), node("b", rack="r2")], [model(replicas=2)], on("a", "b"))
    verdict = decide(seen, waiting())
    assert acts(verdict) == []
    assert "all replicas of m would depend on one" in verdict.detail


def test_a_cap_is_kept():
    seen = fleet(nodes("a", "b", rack="r1"), caps={"rack:r1": "2kW"})
    verdict = decide(seen, waiting(2))
    assert acts(verdict) == [("lend", "a")]
    assert "b at full power would break the cap of rack:r1" in verdict.detail


@pytest.mark.parametrize(
    "change", [{"silent": True}, {"claims": (Claim("hold:rack:r1"),)}, {"claims": (Claim("health"),)}]
)
def test_a_node_that_is_out_of_service_is_not_lent(change):
    assert acts(decide(fleet([node("a", **change)]), waiting())) == []


def test_a_node_that_is_off_limits_is_not_lent_and_the_status_says_why():
    verdict = decide(fleet(nodes("a")), waiting(), members={"a": Member(off_limits="it is leaving Slurm")})
    assert verdict.detail == "job 7 fits only nodes that cannot be lent now (a: it is leaving Slurm)"


@pytest.mark.parametrize(("peak", "spare", "lent"), [(1, None, 3), (4, None, 1), (4, 0, 2), (1, 4, 1)])
def test_it_keeps_the_recent_peak_and_the_spare(peak, spare, lent):
    seen = fleet(nodes(*"abcd"), [model()], on("a"))
    assert len(acts(decide(seen, waiting(9), scaled={"m": peak}, spare_gpus=spare))) == lent


def test_a_spare_is_kept_only_of_gpus_that_a_growing_model_can_use():
    seen = fleet([node("a"), node("b", A100S)], [model(profile=Profile(gpus=1, gpu_class="h100"))], on("a"))
    assert acts(decide(seen, waiting(9), scaled={"m": 1}, spare_gpus=3)) == [("lend", "b")]


def test_the_scalers_slack_is_the_spare_and_goes_only_when_its_gpus_are_wanted():
    seen = fleet(nodes(*"abc"), [model(replicas=5)], on(*"aabbc"))
    assert decide(seen, scaled={"m": 3}).shrink == {}
    verdict = decide(seen, waiting(9), scaled={"m": 3})
    assert (acts(verdict), verdict.shrink) == ([("lend", "c")], {"m": 3})


def test_one_models_slack_goes_before_a_job_is_requeued_for_another():
    seen = fleet(nodes("a", "b"), [model(replicas=2), model("other")], on("a", "a"))
    verdict = decide(seen, running("b"), members={"b": LENT}, scaled={"m": 1}, spare_gpus=0)
    assert (acts(verdict), verdict.shrink) == ([], {"m": 1})


def short(replicas, *jobs, members=(), **more):
    """`a` is full, and the others are lent."""
    seen = fleet(nodes(*"abcde"), [model(replicas=replicas)], on("a", "a"))
    return situation(seen, *jobs, members=dict.fromkeys("bcde", LENT) | dict(members), **more)


def recalled(seen, memory=None):
    return "".join(node for _, node in acts(policy.decide(seen, memory or AutoMemory())))


JOBS = running("b", 1, can_requeue=False), running("c", 50), running("d", 5)


@pytest.mark.parametrize(("replicas", "order"), [(2, ""), (3, "e"), (5, "ed"), (7, "edc"), (99, "edcb")])
def test_idle_nodes_come_back_first_then_the_least_work_and_last_what_cannot_be_requeued(replicas, order):
    assert recalled(short(replicas, *JOBS)) == order


def test_a_take_back_says_what_it_costs():
    reasons = [decision.reason for decision in policy.decide(short(9, *JOBS), AutoMemory()).decisions]
    assert reasons[2:] == [
        "m has no room for 7 replicas; it has 1 job to requeue, with 1.7 GPU-hours of work so far",
        "m has no room for 7 replicas; it waits for 1 job that cannot be requeued",
    ]


def test_a_spare_that_is_used_up_is_taken_back_but_waits_for_no_long_job():
    assert recalled(short(2, *JOBS, scaled={"m": 2})) == "e"
    assert recalled(short(2, *JOBS, spare_gpus=8)) == "edc"


def test_a_node_of_no_use_to_the_model_stays_lent():
    seen = fleet([node("a", A100S), node("b")], [model(profile=Profile(gpus=1, gpu_class="h100"))])
    assert acts(decide(seen, running("b"), members={"a": LENT, "b": LENT})) == [("recall", "b")]


def test_nothing_is_taken_back_for_a_model_that_no_node_fits():
    seen = fleet(nodes("a", "b"), [model(profile=Profile(gpus=8))])
    assert acts(decide(seen, running("a"), waiting(), members={"a": LENT})) == [("lend", "b")]


def test_a_replica_of_several_nodes_gets_them_together():
    seen = fleet(nodes(*"abc", fabrics=frozenset({"ib"})), [model(profile=Profile(gpus=2, nodes=2))])
    assert acts(decide(seen, members=dict.fromkeys("abc", LENT))) == [("recall", "a"), ("recall", "b")]


def test_a_drain_and_an_update_get_room():
    drained = fleet([draining("a"), node("b")], [model()], on("a"))
    updated = fleet(nodes("a", "b"), [model(replicas=2, version=2)], on("a", "a"))
    for seen in drained, updated:
        assert acts(decide(seen, running("b"), members={"b": LENT})) == [("recall", "b")]


def test_what_a_job_holds_does_not_hide_a_lent_nodes_room():
    busy = node("a", tuple(Gpu(i, "h100", 80 * GIB, foreign_memory=70 * GIB) for i in range(2)), memory=GIB)
    seen = fleet([replace(busy, total_memory=64 * GIB)], [model(profile=Profile(gpus=1, memory="8GiB"))])
    assert acts(decide(seen, running("a"), members={"a": LENT})) == [("recall", "a")]


def test_a_node_that_an_operator_or_a_schedule_lent_is_left_alone():
    assert recalled(short(99, members=dict.fromkeys("bcd", Member("lent")))) == "e"


def test_a_node_on_its_way_back_counts_until_it_is_late():
    seen = short(3, *JOBS, running("e"), members={"e": Member("reclaiming", True, has_notice=True)})
    assert recalled(seen, AutoMemory(recalled_at={"e": NOW - 200})) == ""
    assert recalled(seen, AutoMemory(recalled_at={"e": NOW - 300})) == "d"


def test_no_more_nodes_wait_for_their_jobs_than_the_models_need():
    jobs = [running(id, can_requeue=False, ends_by=NOW + 1000 - n) for n, id in enumerate("bcde")]
    assert recalled(short(3, *jobs)) == "e"
    assert recalled(short(3, *jobs, members={"e": Member("reclaiming", True, has_notice=True)})) == ""


@pytest.mark.parametrize("unknown", [{"error": "no answer"}, {"load_known": False}])
def test_an_unknown_demand_changes_nothing_but_a_replica_still_gets_its_room(unknown):
    seen = fleet(nodes(*"abc"), [model(replicas=2)], on("a", "a"))
    memory = AutoMemory(idle_since={"b": NOW - 9999})
    verdict = policy.decide(
        situation(seen, waiting(9), members={"b": LENT}, scaled={"m": 1}, **unknown), memory
    )
    assert (acts(verdict), verdict.shrink, verdict.memory.idle_since) == ([], {}, {})
    assert recalled(short(2, scaled={"m": 2}, **unknown)) == ""
    assert len(recalled(short(3, scaled={"m": 3}, **unknown))) == 1


def test_while_the_controller_is_down_no_more_nodes_are_recalled_than_the_models_need():
    seen = short(3, members={"b": Member("reclaiming", True, has_notice=True)}, error="no answer")
    assert recalled(seen, AutoMemory(recalled_at={"b": NOW - 9999})) == ""


def test_jobs_beside_one_that_cannot_be_requeued_get_notice_only_once_that_has_ended():
    seen, long = fleet(nodes("a"), [model()]), running("a", can_requeue=False)
    assert acts(decide(seen, long, running("a"), members={"a": LENT})) == [("return", "a")]
    closed = {"a": Member("reclaiming", by_demand=True)}
    assert acts(decide(seen, long, running("a"), members=closed)) == []
    assert acts(decide(seen, running("a"), members=closed)) == [("recall", "a")]


def test_no_replica_is_moved_from_a_gpu_to_a_cpu():
    either = Model("m", 1, (Profile(gpus=1), Profile(gpus=0)))
    assert acts(decide(fleet([node("a"), node("cpu", 0)], [either], on("a")), waiting())) == []


def test_each_growing_model_keeps_a_spare_that_it_can_use():
    models = [
        model(profile=Profile(gpus=1, gpu_class="h100")),
        model("o", 0, Profile(gpus=1, gpu_class="a100")),
    ]
    seen = fleet([*nodes("a", "b", gpus=1), node("c", A100S), node("d", A100S)], models, on("a"))
    assert acts(decide(seen, waiting(9, gpus=1), scaled={"m": 1, "o": 0})) == [("lend", "c")]


def test_many_nodes_that_are_refused_alike_do_not_hide_one_that_is_not():
    capped = nodes(*(f"a{n}" for n in range(50)), rack="r1")
    assert acts(decide(fleet([*capped, node("z", rack="r2")], caps={"rack:r1": "1kW"}), waiting())) == [
        ("lend", "z")
    ]


def test_a_restart_gets_room():
    marked = [replace(each, must_leave=MustLeave("it is restarted")) for each in on("a", "a")]
    seen = fleet(nodes("a", "b"), [model(replicas=2)], marked)
    assert acts(decide(seen, running("b"), members={"b": LENT})) == [("recall", "b")]
    assert acts(decide(seen, waiting())) == []


def test_a_node_that_never_opens_gives_way_to_another():
    seen = situation(fleet(nodes("a", "b")), waiting(), members={"a": Member("lending", by_demand=True)})
    *_, back = over_time(seen, 0, 120, memory=AutoMemory(lent_for={"a": "7"}))
    (again,) = over_time(situation(fleet(nodes("a", "b")), waiting()), 121, memory=back.memory)
    assert (acts(back), acts(again)) == ([("return", "a")], [("lend", "b")])


def over_time(seen, *offsets, memory=None):
    memory, verdicts = memory or AutoMemory(), []
    for offset in offsets:
        verdicts.append(policy.decide(replace(seen, now=NOW + offset), memory))
        memory = verdicts[-1].memory
    return verdicts


def test_a_node_that_stays_idle_comes_back():
    seen = situation(fleet(nodes("a", "b")), running("b"), members={"a": LENT, "b": LENT})
    assert list(map(acts, over_time(seen, 0, 119, 120))) == [[], [], [("return", "a")]]


def test_a_job_that_never_starts_is_passed_over_for_longer_each_time():
    free = situation(fleet(nodes("a")), waiting())
    lent = situation(fleet(nodes("a")), waiting(), members={"a": LENT})
    memory, now = AutoMemory(), 0
    for pause in 600, 1200, 2400:
        (lend,) = over_time(free, now, memory=memory)
        *_, back = verdicts = over_time(lent, now, now + 599, now + 600, memory=lend.memory)
        assert list(map(acts, [lend, *verdicts])) == [[("lend", "a")], [], [], [("return", "a")]]
        now += 600 + pause
        (early,) = over_time(free, now - 1, memory=back.memory)
        assert acts(early) == []
        memory = early.memory


def test_a_lend_that_cannot_finish_is_called_off_and_not_tried_again_at_once():
    seen = fleet(nodes("a", "b"), [model()], on("a"))
    others = {"b": Member(off_limits="no")}
    stuck = decide(seen, waiting(), members=others | {"a": Member("lending", True, stuck="it failed")})
    assert acts(stuck) == [("return", "a")]
    again = over_time(situation(seen, waiting(), members=others), 599, 600, memory=stuck.memory)
    assert list(map(acts, again)) == [[], [("lend", "a")]]


def test_no_lend_follows_a_take_back_at_once():
    memory = policy.decide(short(3), AutoMemory()).memory
    calm = situation(fleet(nodes("a", "b"), [model()], on("a")), waiting(), scaled={"m": 1})
    assert list(map(acts, over_time(calm, 299, 300, memory=memory))) == [[], [("lend", "b")]]


def test_a_peak_lasts_three_times_down_after():
    limits, peaks = ReplicaRange(max=9), []
    for now, replicas in (0, 2), (60, 7), (120, 4), (180, 4), (240, 1):
        peaks = need.with_peak(peaks, replicas, limits, now)
    assert [need.highest(peaks, limits, now) for now in (959, 960, 1080, 1140)] == [7, 4, 1, 0]
    assert need.highest(peaks, limits, -86400) == 0
