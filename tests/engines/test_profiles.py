import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.engines import profiles as module
from llmgw.engines.node_kinds import Hardware, NodeKind, hardware_of
from llmgw.engines.profiles import check_fit, notes_of, options_of, profiles_of
from llmgw.engines.registry import ENGINES
from llmgw.placement.planner import plan
from llmgw.proto.fleet import Fleet, Gpu, Model, Node, Replica
from llmgw.util.errors import Refused
from tests.engines import shapes
from tests.engines.catalogue import MODELS
from tests.engines.shapes import (
    GIB,
    H100,
    H200,
    L4,
    LLAMA_8B,
    LLAMA_70B,
    SMOLLM2_135M,
    alone,
    checkpoint,
    profiles,
    quantised,
    spec_with,
)

SMALL = checkpoint(SMOLLM2_135M | {"max_position_embeddings": 8192}, 0.27, convertible=True)
LLAMA = checkpoint(MODELS["Llama-3.1-8B"], 16.06)
LARGE = checkpoint(LLAMA_70B | {"model_type": "llama"}, 141)
HYBRID = checkpoint(MODELS["Qwen3.5-27B"], 55.6)
GGUF = quantised(LLAMA_8B, 4.9)
ONE_GPU = [{"engine": "vllm", "gpus": 1}]


def split(profile):
    return profile.nodes, profile.gpu_count, "share" if profile.gpu_memory else "whole"


def notes(weights, *kinds, hosts=(), **settings):
    hardware = Hardware(kinds, tuple(size * GIB for size in hosts))
    return "\n".join(notes_of(spec_with(**settings), weights, hardware))


def node(id, gpu_class, memory, count, *, foreign=0, **more):
    return Node(id, gpus=tuple(Gpu(index, gpu_class, memory, foreign) for index in range(count)), **more)


def planned(weights, *nodes, count=1, replicas=(), **settings):
    chosen = profiles_of(spec_with(**settings), weights, hardware_of(nodes))
    return plan(Fleet(nodes, (Model("m", count, chosen),), replicas), 0)


@pytest.mark.parametrize(
    ("weights", "kind", "expected"),
    [
        (LLAMA, L4, (1, 2, "whole")),
        (LLAMA, H100, (1, 1, "share")),
        (checkpoint(LLAMA_70B, 40), H100, (1, 1, "whole")),
        (LARGE, H100, (1, 4, "whole")),
        (HYBRID, H100, (1, 2, "whole")),
        (checkpoint(shapes.DEEPSEEK_V3, 689), H100, (2, 8, "whole")),
        (checkpoint(shapes.DEEPSEEK_V3, 689), H200, (1, 8, "whole")),
        (LARGE, H100._replace(per_node=3), (2, 2, "whole")),
        (quantised(LLAMA_70B, 42.5), H100, (1, 2, "whole")),
    ],
)
def test_a_model_gets_the_fewest_gpus_that_hold_32768_tokens(weights, kind, expected):
    first = profiles(weights, kind)[0]
    assert split(first) == expected
    assert first.context >= 32768


def test_the_context_is_the_models_limit_or_what_fits():
    assert profiles(HYBRID, H100)[0].context == 262144
    assert notes(HYBRID, H100) == ""
    weights = checkpoint(LLAMA_70B, 40)
    (fitted,) = profiles(weights, H100)
    assert 32768 < fitted.context < 131072
    assert profiles(weights, H100, context=fitted.context)[0].gpus == 1
    assert profiles(weights, H100, context=fitted.context + 8192)[0].gpus == 2
    assert "set `context`" in notes(weights, H100)


def test_a_fleet_of_one_small_gpu_gets_what_fits():
    (start,) = planned(LLAMA, node("a", "l4", L4.memory, 1)).start
    assert 16384 < start.profile.context < 32768
    assert start.profile.slots == 32
    assert f"{start.profile.context:,} of the model's 131,072" in notes(LLAMA, alone(L4))
    assert "add GPUs" in notes(LLAMA, alone(L4))


def test_several_nodes_are_used_only_if_they_share_a_fabric():
    def nodes(*fabrics):
        return [node(str(n), "l4", L4.memory, 1, fabrics=frozenset([each])) for n, each in enumerate(fabrics)]

    assert len(planned(LLAMA, *nodes("ib", "ib")).start[0].shards) == 2
    assert len(planned(LLAMA, *nodes("ib", "other")).start[0].shards) == 1
    assert "nodes on one fabric, and the fleet has 1" in notes(LARGE, alone(H100))


def test_gpus_that_hold_less_come_last():
    assert [each.gpu_class for each in profiles(LLAMA, alone(L4), H100)][:2] == ["h100", "l4"]


def test_slots_are_lowered_only_on_nodes_that_cannot_hold_them():
    assert [(each.gpus, each.slots) for each in profiles(HYBRID, alone(H100), alone(H200))] == [
        (1, 256),
        (1, 64),
    ]
    (lowered,) = profiles(HYBRID, alone(H100))
    assert lowered.slots == 64
    assert lowered.context >= 32768
    assert "64 of the usual 256 slots" in notes(HYBRID, alone(H100))
    assert [(each.gpus, each.slots) for each in profiles(HYBRID, H100, slots=32)] == [(1, 32)]


def test_a_small_model_prefers_vllm_then_small_gpus_and_may_fall_to_the_cpu():
    chosen = profiles(SMALL, H100, L4, hosts=[64])
    assert [(each.engine, each.gpu_class, each.context) for each in chosen] == [
        ("vllm", "l4", 8192),
        ("vllm", "h100", 8192),
        ("llamacpp", "l4", 8192),
        ("llamacpp", "h100", 8192),
        ("llamacpp", None, 8192),
        ("llamacpp", None, 4096),
    ]
    assert chosen[-1].memory > SMALL.served_size


def test_only_engines_that_a_node_has_and_the_model_allows_are_chosen():
    typed = checkpoint(SMOLLM2_135M, 0.14, convertible=True, source="hf:org/model:Q8_0")
    for weights, kind in ((SMALL, L4._replace(engines=("llamacpp",))), (typed, L4)):
        assert {each.engine for each in profiles(weights, kind)} == {"llamacpp"}
    assert {each.engine for each in profiles(SMALL, L4, engine="sglang")} == {"sglang"}


def test_a_small_model_whose_limit_outgrows_a_share_gets_as_much_as_the_whole_gpu_holds():
    long = checkpoint(shapes.LLAMA_8B | {"max_position_embeddings": 2**20}, 16.06)
    whole, lesser = profiles_of(spec_with(), long, Hardware((H100,)))
    assert (whole.gpu_memory, lesser.context) == (None, 32_768)
    assert whole.context > 400_000


def test_more_slots_than_the_default_never_leave_a_model_without_the_gpus_that_the_default_takes():
    first, *_, last = profiles_of(spec_with(slots=1024, context=4096), HYBRID, Hardware((H100,)))
    assert (first.slots, last.slots, last.gpu_count) == (1024, 256, 2)
    assert first.gpu_count > 2


def test_larger_gpus_do_not_take_from_a_model_the_smaller_ones_that_run_it_with_fewer_slots():
    kinds = (H100, L4._replace(connected=1))
    first, *_, last = profiles_of(spec_with(), HYBRID, Hardware(kinds))
    assert (first.gpu_class, first.slots, last.gpu_class) == ("h100", 256, "l4")
    assert last.slots < 256


def test_a_model_that_waits_for_its_engine_is_shown_as_it_will_run():
    bare = H100._replace(engines=())
    assert split(profiles_of(spec_with(), HYBRID, Hardware((bare,)))[0]) == (1, 2, "whole")
    assert "waits for vllm" in notes(HYBRID, bare)


def test_small_models_share_a_gpu():
    starts = planned(SMALL, node("a", "h100", H100.memory, 1), count=4).start
    assert [(start.profile.engine, start.shards[0].gpus) for start in starts] == [("vllm", (0,))] * 4


def test_a_gpu_that_others_have_filled_takes_a_small_model_with_a_shorter_context():
    (start,) = planned(LLAMA, node("a", "h100", H100.memory, 1, foreign=50 * GIB)).start
    assert start.profile.context == 32768


def test_a_model_on_the_cpu_takes_at_most_half_of_the_host_and_less_of_a_full_one():
    (roomy,) = planned(GGUF, Node("a", memory=60 * GIB, total_memory=64 * GIB)).start
    assert 28 * GIB < roomy.profile.memory <= 32 * GIB
    assert "set `context` or lower `slots`" in notes(GGUF, hosts=[64])
    (filled,) = planned(GGUF, Node("a", memory=10 * GIB, total_memory=64 * GIB)).start
    assert (filled.profile.context, filled.profile.slots) == (4096, 4)
    (small,) = planned(GGUF, Node("a", memory=7 * GIB)).start
    assert small.profile.slots < 4


def test_what_other_processes_use_changes_no_profile():
    def hardware(used):
        gpus = (Gpu(0, "gb10", foreign_memory=used, unified=True),)
        return hardware_of([Node("a", gpus=gpus, memory=119 * GIB - used, total_memory=119 * GIB)])

    first = profiles_of(spec_with(), SMALL, hardware(GIB))
    misses = module._derived.cache_info().misses
    assert profiles_of(spec_with(), SMALL.model_copy(deep=True), hardware(30 * GIB)) == first
    assert module._derived.cache_info().misses == misses


def test_a_large_model_waits_for_a_gpu_unless_the_fleet_has_none():
    large = quantised(LLAMA_70B, 42.5)
    assert planned(large, Node("cpu")).start[0].profile.gpu_count == 0
    for gpus in (node("a", "h100", H100.memory, 1, silent=True), node("a", "l4", L4.memory, 1)):
        result = planned(large, Node("cpu"), gpus)
        assert not result.start
        assert result.unplaced[0].rejections
    assert "no GPU node has" in notes(large, alone(L4))
    assert "gpus: 0" in notes(large, alone(L4))


def test_a_model_stays_off_the_smaller_gpus_of_its_class():
    nodes = node("a", "a100", 40 * GIB, 1), node("b", "a100", 80 * GIB, 1)
    for written in ([], ONE_GPU):
        starts = planned(checkpoint(LLAMA_70B, 50), *nodes, count=2, profiles=written).start
        assert [start.shards[0].node for start in starts] == ["b"]


def test_unified_memory_is_never_taken_whole():
    spark = Node("a", gpus=(Gpu(0, "gb10", unified=True),), memory=110 * GIB, total_memory=119 * GIB)
    (start,) = planned(checkpoint(LLAMA_70B, 72), spark, count=2).start
    assert 72 * 10**9 < start.profile.gpu_memory < spark.memory


def test_a_better_node_does_not_disturb_a_running_replica():
    (start,) = planned(SMALL, Node("cpu")).start
    running = Replica("r", "m", start.version, start.profile, start.shards)
    result = planned(SMALL, Node("cpu"), node("a", "l4", L4.memory, 1), replicas=(running,))
    assert (result.start, result.stop) == ((), ())


@pytest.mark.parametrize(
    ("engine", "args", "per_node", "expected"),
    [
        ("vllm", "--data-parallel-size 8 --enable-expert-parallel", 8, (1, 8)),
        ("vllm", "--data-parallel-size 8 --enable-expert-parallel", 4, (2, 4)),
        ("vllm", "-tp 8", 8, (1, 8)),
        ("vllm", "-tp 2 -pp 2", 8, (1, 4)),
        ("vllm", "--gpu-memory-utilization 0.5", 8, (1, 4)),
        ("sglang", "--tp-size 8 --dp-size 8 --enable-dp-attention", 8, (1, 8)),
    ],
)
def test_derived_profiles_follow_the_models_arguments(engine, args, per_node, expected):
    weights = checkpoint(MODELS["Qwen3.5-35B-A3B"], 72)
    (profile,) = profiles(weights, H100._replace(per_node=per_node), engine=engine, args=args.split())
    assert split(profile) == (*expected, "whole")
    assert profile.args == args.split()


def test_a_written_profile_gets_the_context_that_fits_it():
    def context(weights, **written):
        (profile,) = profiles(weights, H100, hosts=[512], profiles=[written])
        return profile.context

    assert context(LLAMA, engine="vllm") == 131072
    assert context(LLAMA, engine="vllm", gpu_memory="24GiB") == pytest.approx(5 * GIB / 131072, rel=0.1)
    assert 4096 < context(GGUF, memory="16GiB") < context(GGUF, memory="32GiB") < 65536


def test_a_written_profile_joins_the_models_settings_and_its_own_win():
    written = [*ONE_GPU, ONE_GPU[0] | {"context": 2048, "slots": 3, "args": ["--seed", "1"]}]
    first, second = profiles(LLAMA, H100, context=8192, slots=9, args=["--enforce-eager"], profiles=written)
    assert (first.context, first.slots, first.args) == (8192, 9, ["--enforce-eager"])
    assert (second.context, second.slots, second.args) == (2048, 3, ["--enforce-eager", "--seed", "1"])


def test_a_written_profile_becomes_one_for_each_kind_that_differs():
    assert [each.gpu_class for each in profiles(SMALL, H100, L4, profiles=ONE_GPU)] == [None]
    assert [each.gpu_class for each in profiles(LLAMA, H100, L4, profiles=ONE_GPU)] == ["h100", "l4"]
    assert [each.gpu_class for each in profiles(HYBRID, H100, L4, profiles=ONE_GPU)] == ["h100"]


def test_the_dry_run_says_when_a_written_profile_has_too_little():
    assert "profile 1 reserves 1000 B, less than" in notes(SMALL, profiles=[{"memory": 1000}])
    assert "may not divide" in notes(LLAMA, H100, profiles=[{"engine": "vllm", "gpus": 3}])


@pytest.mark.parametrize(
    ("weights", "kinds", "written", "words"),
    [
        (LARGE, (L4, H100), {}, r"at least 129.4 GiB .* 73.3 GiB .*\(h100, 79.6 GiB\); give it more `gpus`"),
        (LARGE, (L4, H200), {"gpus": 4, "gpu_class": "L4"}, r"at least 32.3 GiB .*\(l4,"),
        (LLAMA, (L4,), {"context": 131072}, "16 GiB for the KV cache of 131,072 tokens.*lower or remove"),
        (LLAMA, (), {"gpu_memory": "8GiB"}, "its `gpu_memory` is 8 GiB"),
        (LARGE, (H100,), {"engine": "sglang"}, "SGLang can use 79.6 GiB"),
        (quantised(LLAMA_70B, 42.5), (L4,), {"engine": "llamacpp"}, "llama.cpp can use 22.5 GiB"),
    ],
)
def test_a_written_profile_that_cannot_fit_is_refused(weights, kinds, written, words):
    with pytest.raises(Refused, match=f"profile 1 needs.*{words}"):
        check_fit(spec_with(profiles=[ONE_GPU[0] | written]), weights, Hardware(kinds))


@pytest.mark.parametrize(
    ("weights", "kinds", "written"),
    [
        (LARGE, (), {}),
        (LARGE, (L4,), {"gpu_class": "b300"}),
        (LARGE, (L4,), {"gpus": 8}),
        (LARGE, (L4, H100._replace(memory=0)), {}),
        (LARGE, (H100,), {"gpus": 2}),
        (LARGE, (H100,), {"args": ["--quantization", "fp8"]}),
        (LARGE, (H100,), {"args": ["--cpu_offload_gb=80"]}),
        (LLAMA, (L4,), {"context": 40960}),
        (LLAMA, (L4,), {"context": 65536, "args": ["--kv-cache-dtype", "fp8"]}),
        (checkpoint(LLAMA_8B, 16.06), (L4,), {"context": 131072}),
        (quantised(LLAMA_70B, 42.5), (L4,), {"engine": "llamacpp", "args": ["-ngl", "20"]}),
    ],
)
def test_a_written_profile_that_might_fit_is_taken(weights, kinds, written):
    spec = spec_with(profiles=[ONE_GPU[0] | written])
    check_fit(spec, weights, Hardware(kinds))
    assert profiles_of(spec, weights, Hardware(kinds))


@pytest.mark.parametrize(
    ("kind", "foreign", "written", "is_free"),
    [
        (H100, 5, {}, True),
        (H100, 6, {}, False),
        (H100, 5, {"gpus": 2}, False),
        (H100, 5, {"args": ["--gpu-memory-utilization", "0.95"]}, False),
        (H100, 7, {"engine": "llamacpp"}, True),
        (L4, 1, {}, True),
        (L4, 1.5, {}, False),
        (L4, 12, {"gpu_memory": "10GiB"}, True),
        (L4, 12.375, {"gpu_memory": "10GiB"}, False),
    ],
)
def test_a_gpu_is_free_only_if_the_engine_would_find_enough_of_it(kind, foreign, written, is_free):
    host = node("a", kind.gpu_class, kind.memory, 2, foreign=int(foreign * GIB))
    assert bool(planned(SMALL, host, profiles=[ONE_GPU[0] | written]).start) == is_free


KINDS = st.builds(
    NodeKind,
    st.sampled_from(["", "a", "b"]),
    st.sampled_from([0, 8 * GIB, 24 * GIB, 80 * GIB]),
    st.integers(1, 8),
    st.booleans(),
    connected=st.integers(1, 3),
)


@given(
    st.sampled_from(sorted(MODELS)),
    st.floats(0.1, 300),
    st.lists(KINDS, max_size=3),
    st.sampled_from([None, *sorted(ENGINES)]),
    st.sampled_from([None, 512, 40000]),
)
def test_derived_profiles_are_complete_can_be_launched_and_fit(name, gigabytes, kinds, engine, context):
    spec, weights = (
        spec_with(engine=engine, context=context),
        checkpoint(MODELS[name], gigabytes, convertible=True),
    )
    hardware = Hardware(tuple(kinds), (64 * GIB,))
    options = options_of(spec, weights, hardware)
    assert options
    assert all(notes_of(spec, weights, hardware))
    for profile, kind, need in options:
        ENGINES[profile.engine].command.check(spec, profile)
        assert profile.slots
        assert 0 < profile.context <= weights.shape.max_context
        assert context in (None, profile.context)
        assert profile.engine == "llamacpp" or weights.shape.heads % profile.gpu_count == 0
        if kind:
            assert need.total <= (profile.gpu_memory or kind.memory) <= kind.memory
