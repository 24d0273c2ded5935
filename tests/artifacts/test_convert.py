"""What the converter refuses, and how much memory it takes."""

import json
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmgw.artifacts import weights
from llmgw.artifacts.convert.conversion import Conversion
from llmgw.artifacts.tree import LocalTree
from llmgw.util.errors import Refused
from tests.artifacts import models
from tests.artifacts.models import LLAMA, added_token, byte_tokenizer, save_json, save_llama
from tests.artifacts.pinning import examine


def refusal(cache, folder):
    with pytest.raises(Refused) as raised:
        weights.prepare(cache, examine(cache, f"file:{folder}"), models.ignore)
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen3"}, 'architecture "qwen3"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, 'RoPE scaling "yarn"'),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, 'RoPE scaling "dynamic"'),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 3}}, 'RoPE setting "mscale"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "relu"}, '"relu"'),
        ({"quantization_config": {"quant_method": "awq"}}, '"awq"'),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, 'tensor "model.layers.1.'),
        ({"intermediate_size": 32}, "gate_proj.weight has the shape [96, 64]"),
        ({"vocab_size": 258}, 'token "<|turn|>"'),
    ],
)
def test_a_setting_that_is_unchecked_or_untrue_is_refused_by_name(cache, tmp_path, change, named):
    save_json(save_llama(tmp_path), {"config.json": LLAMA | change})
    assert named in refusal(cache, tmp_path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": {"type": "Unigram"}}, '"Unigram"'),
        ({"model": {"type": "BPE", "byte_fallback": True}}, '"SentencePiece"'),
        ({"model": {"type": "BPE", "ignore_merges": True}}, "ignore_merges"),
        ({"normalizer": {"type": "NFC"}}, '"NFC"'),
        ({"pre_tokenizer": {"type": "Metaspace"}}, '"Metaspace"'),
        ({"pre_tokenizer": models.BYTE_LEVEL | {"add_prefix_space": True}}, '"add_prefix_space": true'),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"added_tokens": [added_token(257, "<mask>", lstrip=True)]}, 'lstrip, "<mask>"'),
    ],
)
def test_an_unchecked_tokenizer_is_refused_by_name(cache, tmp_path, change, named):
    assert named in refusal(cache, save_llama(tmp_path, tokenizer=byte_tokenizer() | change))


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({}, '"lowercase": false'),
        ({"modules.json": modules("Transformer", "Pooling", "LayerNorm")}, '"LayerNorm"'),
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, '"Dense/model.safetensors"'),
        ({"Pooling/config.json": {"pooling_mode_max_tokens": True}}, '"max_tokens"'),
        ({"Pooling/config.json": {"pooling_mode": ["mean", "cls"]}}, '["mean", "cls"]'),
    ],
)
def test_an_unchecked_bert_is_refused_by_name(cache, tmp_path, change, named):
    cased = {"model": {"type": "WordPiece"}, "normalizer": {"type": "BertNormalizer", "lowercase": False}}
    save_llama(tmp_path, model_type="bert", architectures=["BertModel"], tokenizer=cased)
    pooled = {
        "modules.json": modules("Transformer", "Pooling"),
        "Pooling/config.json": {"pooling_mode": "cls"},
    }
    save_json(tmp_path, pooled | change)
    assert named in refusal(cache, tmp_path)


def test_quantised_tensors_are_refused(cache, tmp_path):
    assert 'tensor type "I8"' in refusal(cache, save_llama(tmp_path, dtype="I8"))


def test_shards_must_be_whole_and_inside_the_folder(cache, tmp_path):
    folder = save_llama(tmp_path / "model", shards=2)
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} is cut short" in refusal(cache, folder)
    save_llama(tmp_path)
    save_json(folder, {"model.safetensors.index.json": {"weight_map": {"x": "../model.safetensors"}}})
    assert '"../model.safetensors", which is missing' in refusal(cache, folder)


def test_a_value_too_large_for_f16_is_refused_and_leaves_no_file(cache, tmp_path):
    tensors = models.llama_tensors(LLAMA)
    tensors["lm_head.weight"][3, 3] = 1e6
    pinned = examine(cache, f"file:{save_llama(tmp_path / 'model', tensors=tensors)}")
    with pytest.raises(Refused, match="too large for F16"):
        weights.prepare(cache, pinned, models.ignore)
    assert not any(path.stat().st_size for path in cache.root.rglob("*") if path.is_file())


def test_no_tensor_is_held_whole(tmp_path):
    config = LLAMA | {"intermediate_size": 2**18, "num_hidden_layers": 1}
    shapes = models.llama_tensors(LLAMA | {"num_hidden_layers": 1})
    tensors = {n: np.ones([2**18 if d == 96 else d for d in t.shape], np.float32) for n, t in shapes.items()}
    folder = save_llama(tmp_path / "model", tensors=tensors, dtype="F16", **config)
    with LocalTree.of_folder("model", folder) as tree:
        conversion, written = Conversion(tree, "F16"), []
        tracemalloc.start()
        try:
            conversion.write(folder / "out.gguf", written.append)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    for large in ("model.safetensors", "out.gguf"):
        (folder / large).unlink()
    assert sum(written) == conversion.size
    assert peak < 2**18 * 64 * 2


JUNK = st.sampled_from(
    [None, True, -1, 0, 1.5, 10**400, "x", [], [[]], [None], {}, {"type": []}, {"type": "x"}]
)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_junk_in_any_setting_is_refused_at_the_pin_or_converts(tmp_path, data):
    files = {
        "config.json": LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        "tokenizer.json": byte_tokenizer(),
        "tokenizer_config.json": {"eos_token": {"content": "<|end|>"}, "chat_template": "{{ messages }}"},
    }
    holder = files = json.loads(json.dumps(files))
    while True:
        key = data.draw(st.sampled_from(list(holder if isinstance(holder, dict) else range(len(holder)))))
        if not isinstance(holder[key], dict | list) or (holder is not files and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = data.draw(JUNK)
    if not (tmp_path / "model.safetensors").exists():
        save_llama(tmp_path)
    save_json(tmp_path, files)
    with LocalTree.of_folder("model", tmp_path) as tree:
        with suppress(Refused):
            examine(None, f"file:{tmp_path}")
        conversion, written = None, []
        with suppress(Refused):
            conversion = Conversion(tree, "F16")
        if conversion:
            conversion.write(tmp_path / "out", written.append)
            assert sum(written) == conversion.size
