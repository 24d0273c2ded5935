"""LoRA adapters: how they reach a node, and which are refused."""

import numpy as np
import pytest

from llmgw.artifacts import suitability, weights, weights_examine
from llmgw.proto.weights import Selection
from llmgw.util.errors import BadInput, NotFound, Refused
from tests.artifacts.models import LLAMA, ignore, save_gguf, save_gguf_adapter, save_llama, save_peft
from tests.artifacts.pinning import examine, on_a_node, pin_model, refusal

LIKE_THE_GGUF = LLAMA | {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 3}


@pytest.fixture
def base(cache, tmp_path):
    return examine(cache, f"file:{save_llama(tmp_path / 'base')}")


@pytest.fixture
def adapt(cache):
    def adapt(base, path):
        adapter = weights_examine.adapter(cache, f"file:{path}", Selection(gguf=base.format == "gguf"))
        return suitability.with_adapters(base, {"sql": adapter})

    return adapt


def test_each_adapter_reaches_the_node_apart_and_its_name_is_no_path(cache, tmp_path, source_of):
    folders = {"org/../sql": save_peft(tmp_path / "a"), "b": save_peft(tmp_path / "b", rank=16, seed=2)}
    (tmp_path / "a/training_args.bin").write_text("no")
    adapters = {name: source_of(folder) for name, folder in folders.items()}
    pinned = pin_model(cache, f"file:{save_llama(tmp_path / 'base')}", adapters=adapters)
    assert [adapter.rank for adapter in pinned.adapters.values()] == [8, 16]
    laid_out = on_a_node(cache, pinned, tmp_path / "node", "vllm")
    for name, folder in folders.items():
        assert "sql" not in str(laid_out.adapters[name])
        for file in ("adapter_config.json", "adapter_model.safetensors"):
            assert (laid_out.adapters[name] / file).read_bytes() == (folder / file).read_bytes()
            assert laid_out.adapters[name] / file in laid_out.files
    assert not list((tmp_path / "node").rglob("*.bin"))


def test_a_source_with_both_formats_gives_the_one_of_the_base(cache, tmp_path, source_of):
    folder = save_peft(tmp_path / "lora", LIKE_THE_GGUF)
    gguf_file = save_gguf_adapter(folder / "lora-F16.gguf", LIKE_THE_GGUF)
    source = source_of(folder)
    pinned = pin_model(cache, f"file:{save_gguf(tmp_path / 'm.gguf')}", adapters={"sql": source})
    assert on_a_node(cache, pinned, tmp_path / "node").adapters["sql"].read_bytes() == gguf_file.read_bytes()
    assert weights_examine.adapter(cache, source, Selection(gguf=False)).format == "safetensors"


def test_the_node_checks_a_shared_adapter_that_the_server_cannot_see(cache, tmp_path):
    path = tmp_path / "later.gguf"
    pinned = pin_model(cache, f"shared:{save_gguf(tmp_path / 'm.gguf')}", adapters={"sql": f"shared:{path}"})
    with pytest.raises(NotFound, match="not on this node"):
        on_a_node(cache, pinned, tmp_path / "node")
    save_gguf_adapter(path, LIKE_THE_GGUF)
    assert on_a_node(cache, pinned, tmp_path / "node").adapters == {"sql": path}


@pytest.mark.parametrize("save", [save_peft, save_gguf_adapter])
@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"hidden_size": 128}, "its hidden size is 128, and the model's is 64"),
        ({"num_hidden_layers": 3}, "it has 3 layers, and the model has 2"),
        ({"num_key_value_heads": 4}, "keys and values is 64, and the model's is 32"),
        ({"intermediate_size": 128}, "feed-forward width is 128, and the model's is 96"),
    ],
)
def test_another_models_adapter_is_refused(tmp_path, base, adapt, save, other, words):
    with pytest.raises(BadInput, match=f"the adapter sql was made for another model: .*{words}"):
        adapt(base, save(tmp_path / "lora", LLAMA | other))


def test_fewer_layers_are_refused_unless_training_left_some_out(cache, tmp_path, adapt):
    base = examine(cache, f"file:{save_llama(tmp_path / 'base', num_hidden_layers=4)}")
    with pytest.raises(BadInput, match="it has 2 layers, and the model has 4"):
        adapt(base, save_peft(tmp_path / "lora"))
    assert adapt(base, save_peft(tmp_path / "lora", layers_to_transform=[0, 1])).adapters["sql"].layers == 2


def test_a_vision_towers_own_sizes_do_not_count(tmp_path, base, adapt):
    tower = "base_model.model.model.vision_tower.layers.20.self_attn.q_proj"
    extra = {f"{tower}.lora_A.weight": np.ones((8, 32)), f"{tower}.lora_B.weight": np.ones((32, 8))}
    assert adapt(base, save_peft(tmp_path / "lora", extra=extra)).adapters["sql"].hidden_size == 64


def test_what_is_no_usable_adapter_is_refused_with_the_cause(tmp_path, base, adapt):
    with pytest.raises(Refused, match='type "IA3"'):
        adapt(base, save_peft(tmp_path / "ia3", peft_type="IA3"))
    with pytest.raises(BadInput, match="its architecture is qwen2, and the model's is llama"):
        adapt(base, save_gguf_adapter(tmp_path / "qwen.gguf", architecture="qwen2"))
    for whole_model in (tmp_path / "base", save_gguf(tmp_path / "m.gguf")):
        with pytest.raises(BadInput, match="whole model goes in `source`"):
            adapt(base, whole_model)
    folder = save_peft(tmp_path / "pickled")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(Refused, match="no pickles"):
        adapt(base, folder)


def test_a_refusal_names_the_adapter(cache, tmp_path, base):
    with pytest.raises(NotFound, match=r"the adapter sql: .* does not exist"):
        pin_model(cache, base.source, adapters={"sql": f"file:{tmp_path}/nothing"})
    with pytest.raises(BadInput, match="models that generate text"):
        pin_model(cache, base.source, task="embed", adapters={"sql": f"file:{save_peft(tmp_path / 'lora')}"})


def test_an_adapter_given_as_the_source_is_sent_to_adapters(cache, tmp_path):
    gguf_file = save_gguf_adapter(tmp_path / "gguf/lora.gguf")
    for path in (save_peft(tmp_path / "peft"), gguf_file, gguf_file.parent):
        with pytest.raises(Refused, match="list it under `adapters`"):
            examine(cache, f"file:{path}")


@pytest.mark.parametrize(
    ("settings", "refusing"),
    [
        ({}, ""),
        ({"target_modules": "all-linear", "init_lora_weights": "gaussian"}, ""),
        ({"use_rslora": True}, "sglang"),
        ({"target_modules": r".*\.q_proj"}, "sglang"),
        ({"alpha_pattern": {"q_proj": 4}}, "sglang llamacpp"),
        ({"use_dora": True}, "vllm sglang llamacpp"),
        ({"modules_to_save": ["lm_head"]}, "vllm sglang llamacpp"),
        ({"init_lora_weights": "pissa"}, "vllm sglang llamacpp"),
    ],
)
def test_an_engine_refuses_what_it_would_not_apply(tmp_path, base, adapt, settings, refusing):
    pinned = adapt(base, save_peft(tmp_path / "lora", **settings))
    reasons = {engine: refusal(engine, pinned) for engine in ("vllm", "sglang", "llamacpp")}
    assert [engine for engine, why in reasons.items() if why] == refusing.split()
    assert all("the adapter sql" in why for why in reasons.values() if why)
    assert refusal("vllm", pinned, {"0.32.0", "9.0.0"}) is None


def test_only_llamacpp_takes_a_gguf_adapter_and_only_a_llamas_is_converted(cache, tmp_path, base, adapt):
    pinned = adapt(base, save_gguf_adapter(tmp_path / "lora.gguf"))
    assert refusal("llamacpp", pinned) is None
    assert "the adapter sql is GGUF" in refusal("vllm", pinned)
    with pytest.raises(Refused, match="is GGUF"):
        weights.prepare(cache, pinned, ignore, "vllm")
    qwen = examine(cache, f"file:{save_gguf(tmp_path / 'qwen.gguf', architecture='qwen2')}")
    with pytest.raises(Refused, match="needs the adapter sql as GGUF"):
        adapt(qwen, save_peft(tmp_path / "peft", LIKE_THE_GGUF))
