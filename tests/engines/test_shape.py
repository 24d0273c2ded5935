import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.artifacts import gguf_shape
from llmgw.artifacts.gguf_header import Header
from llmgw.artifacts.shape import input_limit_of, shape_of
from llmgw.artifacts.tree import LocalTree
from llmgw.engines.memory import kv_bytes
from llmgw.engines.profiles import check_context
from llmgw.proto.models import Profile
from llmgw.util.errors import Refused
from tests.engines.catalogue import MODELS
from tests.engines.shapes import H100, LLAMA_8B, checkpoint, config, profiles, quantised, spec_with

BERT = config(6, 384, 12, 12, 1536, 30522, model_type="bert", max_position_embeddings=512)
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}


@pytest.mark.parametrize(
    ("name", "billions"),
    [("Llama-3.1-8B", 8.03), ("Qwen3.5-122B-A10B", 122), ("DeepSeek-V3", 671), ("Nemotron-3-Super", 120)],
)
def test_the_parameters_are_about_what_the_makers_say(name, billions):
    assert shape_of(MODELS[name]).parameters / 10**9 == pytest.approx(billions, rel=0.03)


def test_mistrals_own_settings_give_the_same_shape():
    params = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "hidden_dim": 14336}
    params |= {"model_type": "any", "vocab_size": 128256, "max_position_embeddings": 131072}
    assert shape_of(params) == shape_of(LLAMA_8B)
    more = {
        "moe": {"num_experts": 8, "num_experts_per_tok": 2},
        "vision_encoder": {"hidden_size": 1024},
        "sliding_window": [None, 4096, 4096, 4096],
        "quantization": {"qformat_weight": "fp8_e4m3"},
    }
    shape = shape_of(params | more)
    assert (shape.experts_used, shape.encoder, shape.window_layers, shape.quantization) == (
        2,
        True,
        24,
        "fp8",
    )
    assert shape.expert_parameters == 32 * 8 * 3 * 4096 * 14336


def test_what_gemma_3_leaves_out_is_filled_in():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    shape = shape_of({"model_type": "gemma3", "text_config": text})
    assert (shape.max_context, shape.kv_heads, shape.head_size, shape.window_layers) == (131072, 4, 256, 29)


def test_nemotrons_feed_forward_layers_keep_nothing():
    listed = {"layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": None}
    shape, one = shape_of(MODELS["Nemotron-3-Nano"] | listed), shape_of(MODELS["Nemotron-3-Nano"])
    assert (shape.layers, shape.layers_without_kv, shape.state_size) == (4, 3, one.state_size // 23)


@pytest.mark.parametrize(
    ("settings", "accepted"),
    [
        ({"max_position_embeddings": 40960} | YARN, 40960),
        ({"max_position_embeddings": 131072} | YARN, 131072),
        ({"seq_length": 8192}, 8192),
        ({"max_sequence_length": 4096}, 4096),
        ({"sliding_window": 4096}, 131072),
    ],
)
def test_the_default_context_is_one_that_the_engines_accept(settings, accepted):
    assert profiles(checkpoint(LLAMA_8B | settings, 16), H100)[0].context == accepted


def test_a_context_that_vllm_would_refuse_is_refused_unless_it_is_told_otherwise():
    weights = checkpoint(LLAMA_8B | {"max_position_embeddings": 40960} | YARN, 16)
    vllm, lifted = (
        Profile(engine="vllm", context=65536),
        spec_with(env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}),
    )
    with pytest.raises(Refused, match="vLLM accepts at most 40960 tokens"):
        check_context(spec_with(), weights, vllm)
    check_context(lifted, weights, vllm)
    check_context(spec_with(), weights, Profile(engine="llamacpp", context=65536))
    for engine in ("vllm", "llamacpp"):
        with pytest.raises(Refused, match="was trained for"):
            check_context(lifted, weights, Profile(engine=engine, context=weights.shape.max_context + 1))


@pytest.mark.parametrize(
    ("file", "settings", "positions", "limit"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 256}, "rope", 256),
        ("tokenizer_config.json", {"model_max_length": 128}, "absolute", 128),
        ("tokenizer_config.json", {"model_max_length": 128}, "rope", 512),
        ("tokenizer_config.json", {"model_max_length": 10**30}, "absolute", 512),
    ],
)
def test_files_beside_the_settings_limit_vllms_input(tmp_path, file, settings, positions, limit):
    (tmp_path / file).write_text(json.dumps(settings))
    bert = BERT | {"position_embedding_type": positions}
    shape = shape_of(bert, input_limit_of(LocalTree("model", {file: tmp_path / file}), bert))
    weights = checkpoint(bert, 0.09, convertible=True).model_copy(update={"shape": shape, "task": "embed"})
    assert {each.engine: each.context for each in profiles(weights, H100)} == {"vllm": limit, "llamacpp": 512}


def test_llama_cpp_embeds_8192_tokens_unless_asked_for_more():
    weights = quantised(config(28, 1024, 16, 8, 3072, 151669), 0.6).model_copy(update={"task": "embed"})
    first = profiles(weights, H100)[0]
    assert first.context == 8192
    assert first.gpu_memory < H100.memory / 4


def gguf(architecture, **more):
    fields = {"embedding_length": 5376, "block_count": 60, "context_length": 4096, "attention.head_count": 32}
    fields |= {f"attention.{name}": value for name, value in more.items()}
    header = Header({f"{architecture}.{name}": value for name, value in fields.items()}, {})
    return gguf_shape.shape_of(header, architecture, "model")


def test_a_gguf_gives_its_sliding_layers():
    gemma = gguf(
        "gemma4",
        sliding_window=1024,
        sliding_window_pattern=([True] * 5 + [False]) * 10,
        head_count_kv=([16] * 5 + [4]) * 10,
        key_length=512,
        key_length_swa=256,
    )
    assert kv_bytes(gemma, 9000) == kv_bytes(shape_of(MODELS["gemma-4-31B"]), 9000)
    assert [gguf(name, sliding_window=128).window_layers for name in ("gpt-oss", "gemma3", "llama")] == [
        30,
        50,
        0,
    ]


ODD = st.sampled_from([None, True, -1, 0, 1, 2**40, 1.5, "x", [], [0], [None, "x"], {}, {"a": []}])


@given(st.sampled_from(sorted(MODELS)), st.data())
def test_settings_of_any_type_give_a_shape_that_can_be_sized_or_none(name, data):
    keys = st.sampled_from([*MODELS[name], "dim", "n_kv_heads", "moe", "block_configs", "attn_type_list"])
    settings = MODELS[name] | data.draw(st.dictionaries(keys, ODD, max_size=4))
    assert all(each.context for each in profiles(checkpoint(settings, 1, convertible=True), H100))
