"""Safetensors as vLLM and SGLang get them, and what is read from a model's settings."""

import os

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.artifacts import weights
from llmgw.artifacts.layout import lay_out
from llmgw.artifacts.shape import shape_of
from llmgw.engines.estimate import estimate
from llmgw.engines.memory import kv_bytes
from llmgw.engines.node_kinds import Hardware
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import ServedWeights
from llmgw.util.errors import BadInput, NotFound, Refused
from tests.artifacts.models import LLAMA, ignore, llama_tensors, save_gguf, save_json, save_llama
from tests.artifacts.pinning import examine
from tests.engines import shapes

POOLED = {
    "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}],
    "1_Pooling/config.json": {"pooling_mode": "lasttoken"},
}


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()}


@pytest.mark.parametrize("scheme", ["file", "hf"])
def test_any_architecture_reaches_a_node_as_it_is_with_no_code(cache, hub, tmp_path, scheme):
    folder = save_llama(tmp_path / "model", model_type="qwen3", shards=2)
    save_json(folder, POOLED)
    (folder / "merges.txt").write_text("a b")
    wanted = contents(folder)
    for name in ("modeling.py", "pytorch_model.bin", "training_args.pt", "stray.safetensors"):
        (folder / name).write_text("no")
    hub.add("org/model", folder)
    source = f"file:{folder}" if scheme == "file" else "hf:org/model"
    pinned = weights.pin(cache, source)
    assert pinned == examine(cache, pinned.source)
    node = lay_out(cache, weights.prepare(cache, pinned, ignore, "vllm"), tmp_path / "node").entry
    assert contents(node) == wanted
    with pytest.raises(Refused, match='architecture "qwen3"'):
        weights.prepare(cache, pinned, ignore)


def test_one_pin_serves_both_kinds_of_engine(cache, tmp_path):
    pinned = examine(cache, f"file:{save_llama(tmp_path / 'model')}")
    entries = [weights.prepare(cache, pinned, ignore, engine).entry for engine in ("llamacpp", "sglang")]
    assert entries == ["model.gguf", "."]


def test_a_shared_checkpoint_stays_where_it_is_and_the_node_checks_it(cache, tmp_path):
    folder = save_llama(tmp_path / "model")
    served = weights.prepare(cache, examine(cache, f"shared:{folder}"), ignore, "vllm")
    assert (lay_out(cache, served, tmp_path / "node").entry, served.blobs) == (folder, [])
    (folder / "model.safetensors").write_text("")
    with pytest.raises(BadInput, match="not the file that was applied"):
        lay_out(cache, served, tmp_path / "node")
    (folder / "config.json").unlink()
    with pytest.raises(NotFound, match="not on this node"):
        lay_out(cache, served, tmp_path / "node")


def test_no_file_is_laid_out_beyond_its_folder(cache, tmp_path):
    served = ServedWeights(entry=".", blobs=[cache.put("a", b"x")], places={"a": "../a"})
    with pytest.raises(BadInput, match="not inside"):
        lay_out(cache, served, tmp_path / "node")


@pytest.mark.skipif(os.geteuid() != 0, reason="it gives a link to another user")
def test_a_link_to_another_users_private_file_is_not_copied(cache, tmp_path):
    folder, secret = save_llama(tmp_path / "model"), tmp_path / "secret"
    secret.touch(0o600)
    (folder / "vocab.txt").symlink_to(secret)
    pinned = examine(cache, f"file:{folder}")
    os.lchown(folder / "vocab.txt", 12345, 12345)
    with pytest.raises(BadInput, match="another user's private file"):
        weights.prepare(cache, pinned, ignore, "vllm")


def test_a_checkpoints_size_is_what_the_engine_holds(cache, tmp_path):
    values = sum(tensor.size for tensor in llama_tensors(LLAMA).values())
    for dtype, width, more in (("F32", 2, {}), ("BF16", 2, {}), ("I8", 1, {"quantization_config": {"a": 1}})):
        folder = save_llama(tmp_path / dtype, dtype=dtype, **more)
        assert examine(cache, f"file:{folder}").checkpoint_size == values * width


@pytest.mark.parametrize(
    ("architecture", "files", "task"),
    [
        ("Qwen3ForCausalLM", {}, "generate"),
        ("GPT2LMHeadModel", {}, "generate"),
        ("Gemma3ForConditionalGeneration", {}, "generate"),
        ("Qwen3ForCausalLM", POOLED, "embed"),
        ("XLMRobertaModel", {}, "embed"),
        ("XLMRobertaForSequenceClassification", {}, "rerank"),
    ],
)
def test_the_task_is_read_from_the_settings(cache, tmp_path, architecture, files, task):
    save_json(save_llama(tmp_path, architectures=[architecture]), files)
    assert examine(cache, f"file:{tmp_path}").task == task


def test_a_bert_reranker_is_not_converted(cache, tmp_path):
    save_llama(tmp_path, model_type="bert", architectures=["BertForSequenceClassification"])
    assert "wrong scores" in examine(cache, f"file:{tmp_path}").unconvertible


@pytest.mark.parametrize(
    "edit",
    [
        lambda writer: writer.add_pooling_type(gguf.PoolingType.RANK),
        lambda writer: writer.add_tensor("cls.output.weight", np.ones(8, np.float32)),
    ],
)
def test_a_gguf_reranker_is_recognised(cache, tmp_path, edit):
    assert examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf', edit=edit)}").task == "rerank"


@pytest.mark.parametrize(
    ("settings", "header"),
    [
        (
            shapes.DEEPSEEK_V3,
            {"block_count": 61, "attention.head_count_kv": 1, "attention.key_length": 576}
            | {"attention.value_length": 512, "attention.key_length_mla": 192},
        ),
        (
            shapes.QWEN35_9B,
            {"block_count": 32, "attention.head_count_kv": 4, "attention.key_length": 256}
            | {"full_attention_interval": 4, "ssm.inner_size": 4096, "ssm.state_size": 128}
            | {"ssm.group_count": 16, "ssm.conv_kernel": 4},
        ),
    ],
    ids=["MLA", "hybrid"],
)
def test_a_gguf_header_gives_the_same_cache_as_the_settings(cache, tmp_path, settings, header):
    def edit(writer):
        for key, value in header.items():
            writer.kv_data[0].pop(f"llama.{key}", None)
            writer.add_uint32(f"llama.{key}", value)

    shape = examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf', edit=edit)}").shape
    assert kv_bytes(shape, 1000) == kv_bytes(shape_of(settings), 1000)


KEYS = [*shapes.QWEN35_9B, *shapes.DEEPSEEK_V3, "layer_types", "rope_scaling", "text_config", "state_size"]
JUNK = [None, True, -1, 0, 1, 2**31 - 1, 1.5, 10**400, "x", [], [[]], {}, {"type": "yarn", "factor": "x"}]


@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(JUNK), max_size=4))
def test_junk_in_the_settings_never_breaks_an_estimate(junk):
    pinned = shapes.checkpoint(shapes.QWEN35_9B | junk, 18, convertible=True)
    found = estimate(ModelSpec(name="m", source=pinned.source), pinned, Hardware((shapes.H100,)))
    assert all(entry.need is None or entry.need.total > 0 for entry in found.profiles)


def test_the_files_beside_config_json_give_the_quantization_and_the_longest_input(cache, tmp_path):
    folder = save_llama(tmp_path / "model")
    beside = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    save_json(folder, POOLED | beside | {"sentence_bert_config.json": {"max_seq_length": 32}})
    pinned = examine(cache, f"file:{folder}")
    assert pinned.shape.quantization == "nvfp4"
    spec = ModelSpec(name="m", source=pinned.source, engine="vllm")
    assert estimate(spec, pinned, Hardware((shapes.H100,))).context == 32
