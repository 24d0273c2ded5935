"""What a model's entry changes about its pin: the format, the repository's code and the task."""

import json
import os

import gguf
import pytest

from llmgw.artifacts import suitability, weights
from llmgw.artifacts.cache import key_of
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec, Profile
from llmgw.util.errors import BadInput, Refused, Unavailable
from tests.artifacts import code_cases
from tests.artifacts.models import LLAMA, ignore, save_gguf, save_json, save_llama, save_mistral, save_peft
from tests.artifacts.pinning import examine, names, on_a_node, pin_model, refusal


def both_formats(folder):
    return save_mistral(save_llama(folder, model_type="mistral", architectures=["MistralForCausalLM"]))


def test_mistrals_own_format_reaches_vllm_and_the_others_say_why_not(cache, tmp_path, source_of):
    folder = save_mistral(tmp_path / "repo")
    pinned = examine(cache, source_of(folder))
    assert (pinned.mistral_format, pinned.classes) == (True, ["MistralForCausalLM"])
    shape = pinned.shape
    assert (shape.layers, shape.kv_heads, shape.feed_forward, shape.max_context) == (2, 2, 96, 512)
    entry = on_a_node(cache, pinned, tmp_path / "node", "vllm").entry
    assert {path.name for path in entry.glob("[!.]*")} == {path.name for path in folder.iterdir()}
    assert refusal("vllm", pinned) is None
    assert all("Mistral's own format" in refusal(engine, pinned) for engine in ("sglang", "llamacpp"))


def test_mistrals_own_format_needs_its_tokenizer(cache, tmp_path):
    (save_mistral(tmp_path) / "tekken.json").rename(tmp_path / "tokenizer.model.v3")
    assert "tokenizer.model.v3" in names(examine(cache, f"file:{tmp_path}"))
    (tmp_path / "tokenizer.model.v3").unlink()
    with pytest.raises(BadInput, match=r"no tekken\.json"):
        examine(cache, f"file:{tmp_path}")


@pytest.mark.parametrize(
    ("settings", "tensors"),
    [
        ({}, "consolidated.safetensors"),
        ({"engine": "vllm"}, "consolidated.safetensors"),
        ({"engine": "sglang"}, "model.safetensors"),
        ({"profiles": [{"engine": "vllm"}, {"engine": "sglang"}]}, "model.safetensors"),
        ({"engine": "vllm", "args": ["--config_format=hf"]}, "model.safetensors"),
    ],
)
def test_of_two_formats_only_one_is_taken(cache, tmp_path, settings, tensors):
    pinned = pin_model(cache, f"file:{both_formats(tmp_path / 'repo')}", **settings)
    assert [name for name in names(pinned) if name.endswith(".safetensors")] == [tensors]
    assert ("params.json" in names(pinned)) == pinned.mistral_format == (tensors != "model.safetensors")


def test_what_llamacpp_can_convert_stays_in_transformers_format(cache, tmp_path):
    assert examine(cache, f"file:{save_mistral(save_llama(tmp_path))}").converted_to == "F16"


def test_naming_vllm_takes_safetensors_that_lie_beside_gguf(cache, tmp_path):
    save_gguf(save_llama(tmp_path / "repo") / "m.gguf")
    assert examine(cache, f"file:{tmp_path}/repo").format == "gguf"
    assert pin_model(cache, f"file:{tmp_path}/repo", engine="vllm").format == "safetensors"


def test_code_and_its_files_are_taken_only_with_trust(cache, tmp_path, source_of):
    folder = code_cases.save(tmp_path / "repo", "novel", "NovelForCausalLM", vocabulary="own.tiktoken")
    (folder / "__init__.py").touch()
    for name in ("pytorch_model.bin", "notes.txt", "results.json", "run.sh"):
        (folder / name).write_text("no")
    source, usual = source_of(folder), {"config.json", "model.safetensors", "tokenizer_config.json"}
    assert set(names(examine(cache, source))) == usual
    laid_out = on_a_node(cache, pin_model(cache, source, trust_remote_code=True), tmp_path / "node", "vllm")
    code = {"__init__.py", "configuration.py", "modeling.py", "tokenization.py", "own.tiktoken"}
    assert {path.name for path in laid_out.files if path.is_file()} == usual | code


def test_trust_takes_from_a_working_folder_only_what_the_code_names(cache, tmp_path):
    folder = save_llama(tmp_path / "repo")
    (folder / "modeling.py").write_text("from .layers.own import Layer\nopen('sizes.json')")
    used, private = {"layers/own.py", "sizes.json"}, {"hf_token.txt", "credentials.json", "scripts/deploy.py"}
    for name in used | private:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    assert set(names(examine(cache, f"file:{folder}", code=True))) & (used | private) == used


@pytest.mark.parametrize("name", ["InternVLChatModel", "Qwen2_5OmniModel", "UltravoxModel"])
def test_a_chat_model_whose_class_ends_in_model_generates(cache, tmp_path, name):
    folder = save_llama(tmp_path / "repo", architectures=[name])
    assert examine(cache, f"file:{folder}").task == "generate"


def test_stray_tensors_beside_numbered_shards_are_left_out(cache, tmp_path):
    folder = save_llama(tmp_path / "repo", shards=2)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "optimizer.safetensors").write_text("no")
    assert "optimizer.safetensors" not in names(examine(cache, f"file:{folder}"))


@pytest.mark.skipif(os.geteuid() != 0, reason="it gives a link to another user")
def test_trust_does_not_copy_another_users_private_file(cache, tmp_path):
    (tmp_path / "secret").touch(0o600)
    link = save_llama(tmp_path / "repo") / "modeling.py"
    link.symlink_to(tmp_path / "secret")
    os.lchown(link, 12345, 12345)
    with pytest.raises(BadInput, match="another user's private file"):
        examine(cache, f"file:{link.parent}", code=True)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("case", code_cases.CASES)
def test_a_model_that_needs_its_code_is_refused_by_the_version_that_is_known(cache, tmp_path, engine, case):
    needs, save = code_cases.CASES[case]
    pinned = examine(cache, f"file:{save(tmp_path)}")
    default = ENGINES[engine].builds.DEFAULT_VERSION
    for versions in (set(), {default}):
        assert ("set `trust_remote_code: true`" in str(refusal(engine, pinned, versions))) == needs
    for versions in ({"unknown"}, {default, "9.0.0"}, {"0.1.0"}):
        assert refusal(engine, pinned, versions) is None
    assert refusal(engine, pinned, trust_remote_code=True) is None


def test_a_model_class_and_a_processor_can_need_code_too(cache, tmp_path):
    folder = code_cases.save(tmp_path, "qwen2", "NovelForCausalLM")
    processor = {"processor_class": "NovelProcessor", "auto_map": {"AutoProcessor": "processing.Novel"}}
    save_json(folder, {"preprocessor_config.json": processor})
    assert "for its model and processor;" in refusal("vllm", examine(cache, f"file:{folder}"))


def test_code_in_another_repository_is_refused_where_it_would_be_run(cache, tmp_path):
    auto_map = {auto: f"org/code--{target}" for auto, target in code_cases.AUTO_MAP.items()}
    novel = examine(cache, f"file:{code_cases.save(tmp_path / 'a', 'novel', 'Novel', auto_map=auto_map)}")
    for trust in (False, True):
        assert "in the repository org/code, and engines run offline" in refusal(
            "vllm", novel, trust_remote_code=trust
        )
    known = examine(
        cache, f"file:{code_cases.save(tmp_path / 'b', 'qwen2', 'Qwen2Model', auto_map=auto_map)}"
    )
    assert refusal("vllm", known) is None
    assert "remove `trust_remote_code`" in refusal("vllm", known, trust_remote_code=True)


@pytest.mark.parametrize(
    ("architecture", "versions", "refused"),
    [
        ("llama", {"7880"}, False),
        ("qwen35", set(), False),
        ("qwen35", {"7880", "9222"}, False),
        ("qwen35", {"7880"}, True),
        ("qwen35", {"7700"}, True),
        ("qwen35", {"8606"}, False),
        ("novel", set(), True),
        ("novel", {"8606", "9222"}, True),
        ("novel", {"9222", "9999"}, False),
        ("novel", {"unknown"}, False),
        ("novel", {"1"}, False),
    ],
)
def test_an_architecture_is_judged_by_the_builds_that_would_run_it(
    cache, tmp_path, architecture, versions, refused
):
    pinned = examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf', architecture=architecture)}")
    assert (f"lacks the architecture {architecture}" in str(refusal("llamacpp", pinned, versions))) == refused


def pooling(kind):
    return lambda writer: writer.add_pooling_type(kind)


def encoder(writer):
    writer.add_causal_attention(False)


def with_task(pinned, task, **settings):
    return suitability.with_task(pinned, ModelSpec(name="m", source=pinned.source, task=task, **settings))


def model_args(engine, pinned):
    spec = ModelSpec(name="m", source=pinned.source)
    return " ".join(ENGINES[engine].command.model_args(spec, pinned, Profile(engine=engine), None))


@pytest.mark.parametrize(
    ("edit", "flag"),
    [(None, "--pooling last"), (encoder, "--pooling mean"), (pooling(gguf.PoolingType.CLS), None)],
)
def test_llamacpp_is_told_how_to_pool_only_where_the_file_does_not_say(cache, tmp_path, edit, flag):
    pinned = with_task(examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf', edit=edit)}"), "embed")
    line = model_args("llamacpp", pinned)
    assert flag in line if flag else "--pooling" not in line


@pytest.mark.parametrize(
    ("edit", "task", "words"),
    [
        (None, "rerank", "no scoring head"),
        (encoder, "generate", "an encoder's"),
        (pooling(gguf.PoolingType.RANK), "embed", "a reranker's"),
    ],
)
def test_a_task_that_the_weights_cannot_do_is_refused(cache, tmp_path, edit, task, words):
    with pytest.raises(BadInput, match=f"`task` is {task}, but .*{words}"):
        with_task(examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf', edit=edit)}"), task)


def test_an_unseen_file_has_the_task_that_it_is_given(cache, tmp_path):
    assert pin_model(cache, f"shared:{tmp_path}/m.gguf", task="rerank").task == "rerank"


def test_a_causal_checkpoint_takes_other_tasks(cache, tmp_path):
    causal = examine(cache, f"file:{save_llama(tmp_path)}")
    with pytest.raises(BadInput, match="no scoring head"):
        with_task(causal, "rerank")
    scoring = with_task(causal, "rerank", engine="vllm", args=["--hf-overrides", "{}"])
    assert (refusal("vllm", scoring), "scoring head" in refusal("llamacpp", scoring)) == (None, True)

    steps = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    save_json(tmp_path, {"modules.json": steps, "1_Pooling/config.json": {"pooling_mode_mean_tokens": True}})
    pooled = examine(cache, f"file:{tmp_path}")
    assert "--pooling mean" in model_args("llamacpp", pooled)
    assert "--runner generate" in model_args("vllm", with_task(pooled, "generate"))


def as_the_last_release_left_it(cache, pinned):
    """Replaces the cache's pins by one that has only what release 0.1.0 wrote."""
    for note in (cache.root / "notes/pins").iterdir():
        note.unlink()
    kept = {"source", "format", "files", "task", "shape", "served_size", "converted_to", "unconvertible"}
    old = pinned.model_dump(include=kept | {"checkpoint_size"})
    cache.keep_note("pins", key_of("org/model", "main", None, 2), json.dumps(old).encode())


@pytest.mark.parametrize("outage", ["offline", "closed"])
@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
def test_the_last_releases_pin_serves_a_site_with_no_hub(cache, hub, tmp_path, monkeypatch, engine, outage):
    template = "{% if tools %}{% endif %}"
    if engine == "vllm":
        save_json(save_llama(tmp_path / "repo"), {"tokenizer_config.json": {"chat_template": template}})
    else:
        save_gguf(tmp_path / "repo/m.gguf", edit=lambda writer: writer.add_chat_template(template))
    hub.add("org/model", tmp_path / "repo")
    pinned = weights.pin(cache, "hf:org/model")
    served = weights.prepare(cache, pinned, ignore, engine)
    as_the_last_release_left_it(cache, pinned)
    hub.close()
    if outage == "offline":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    again = pin_model(cache, "hf:org/model", engine=engine)
    assert (again, again.chat_template) == (pinned, template)
    assert weights.prepare(cache, again, ignore, engine) == served


def test_offline_a_pin_serves_another_engine_but_does_not_stand_in_for_code(
    cache, hub, tmp_path, monkeypatch
):
    hub.add("org/model", code_cases.save(tmp_path / "repo", "qwen2", "Qwen2ForCausalLM"))
    hub.add("org/lora", save_peft(tmp_path / "lora", LLAMA | {"head_dim": 64}))
    adapters = {"sql": "hf:org/lora"}
    pinned = pin_model(cache, "hf:org/model", adapters=adapters)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pin_model(cache, "hf:org/model", engine="sglang", adapters=adapters) == pinned
    with pytest.raises(Refused, match="not in the cache"):
        pin_model(cache, "hf:org/model", trust_remote_code=True)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    as_the_last_release_left_it(cache, pinned)
    hub.outage = 503
    with pytest.raises(Unavailable):
        pin_model(cache, "hf:org/model", trust_remote_code=True)


@pytest.mark.parametrize(("mode", "refused"), [("mean", True), ("lasttoken", False)])
def test_sglang_is_refused_a_model_that_it_would_pool_wrongly(cache, tmp_path, mode, refused):
    folder = save_llama(tmp_path / "repo")
    step = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}
    save_json(folder, {"modules.json": [step], "1_Pooling/config.json": {"pooling_mode": mode}})
    pinned = examine(cache, f"file:{folder}")
    assert ("wrong vectors" in str(refusal("sglang", pinned))) == refused
    assert refusal("vllm", pinned) is None
