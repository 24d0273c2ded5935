"""A model's files are known by their content, and a GGUF model comes with its projector."""

import hashlib

import pytest

from llmgw.artifacts import weights
from llmgw.util.errors import BadInput, NotFound, Refused
from tests.artifacts.models import ignore, save_gguf, save_json, save_llama, save_projector
from tests.artifacts.pinning import examine, names, on_a_node, pin_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4920734016\n"
PAGE = "\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"
DIGEST = hashlib.sha256(b"").hexdigest()


def titled(title):
    return lambda writer: writer.add_name(title)


def save_imatrix(path):
    return save_gguf(path, values=8, edit=lambda writer: writer.add_type("imatrix"))


@pytest.mark.parametrize(
    ("scheme", "name"), [("file", f"sha256-{DIGEST}"), ("shared", DIGEST), ("file", "mmproj-imatrix.gguf")]
)
def test_a_named_gguf_file_may_have_any_name(cache, tmp_path, scheme, name):
    path = save_gguf(tmp_path / "blobs" / name)
    laid_out = on_a_node(cache, examine(cache, f"{scheme}:{path}"), tmp_path / "node")
    assert laid_out.entry.read_bytes() == path.read_bytes()


def test_a_shared_blob_that_the_server_cannot_see_is_left_to_the_nodes(cache, tmp_path):
    assert examine(cache, f"shared:{tmp_path}/sha256-{DIGEST}").format == "gguf"
    with pytest.raises(NotFound, match="cannot see"):
        examine(cache, f"shared:{tmp_path}/Qwen3-8B")


@pytest.mark.parametrize("model", ["m-Q4_K_M-imatrix.gguf", "no-mmproj-Q8_0.gguf", "weights.bin"])
def test_the_headers_tell_a_model_from_what_lies_beside_it(cache, tmp_path, source_of, model):
    folder = save_gguf(tmp_path / "repo" / model).parent
    save_imatrix(folder / ("calibration-Q4_K_M.gguf" if model.endswith(".gguf") else "calibration"))
    (folder / "README.md").write_text("About it")
    assert names(examine(cache, source_of(folder))) == [model]


def test_a_repository_of_many_quantisations_takes_few_requests(cache, hub, tmp_path):
    for quant in (
        "Q2_K",
        "Q3_K_M",
        "Q4_0",
        "Q4_K_M",
        "Q4_K_S",
        "Q5_K_M",
        "Q6_K",
        "Q8_0",
        "UD-Q4_K_XL",
        "BF16",
    ):
        save_gguf(tmp_path / f"repo/m-{quant}.gguf")
    save_imatrix(tmp_path / "repo/imatrix.gguf")
    for quant in ("F32", "BF16", "F16"):
        save_projector(tmp_path / f"repo/mmproj-{quant}.gguf")
    hub.add("org/m", tmp_path / "repo")
    pinned = examine(cache, "hf:org/m")
    assert (names(pinned), pinned.projector.name) == (["m-Q4_K_M.gguf"], "mmproj-F16.gguf")
    # One of the models, the four other files, and then the two chosen ones.
    assert sum(request.to_storage for request in hub.requests) == 7


@pytest.mark.parametrize("projector", ["mmproj-F16.gguf", "eyes.gguf", "vision/m-Q8_0.gguf"])
def test_a_projector_reaches_the_node_with_its_model(cache, tmp_path, source_of, projector):
    model = save_gguf(tmp_path / "repo/m-Q8_0.gguf", values=2**16)
    projector = save_projector(model.parent / projector)
    laid_out = on_a_node(cache, examine(cache, source_of(model.parent)), tmp_path / "node")
    assert laid_out.entry.read_bytes() == model.read_bytes()
    assert laid_out.projector.read_bytes() == projector.read_bytes()
    assert laid_out.projector in laid_out.files


@pytest.mark.parametrize(
    ("projector", "title", "width", "taken"),
    [
        ("mmproj-gemma-4b-f16.gguf", None, 96, True),
        ("gemma-4b.mmproj-Q8_0.gguf", None, 96, True),
        ("mmproj-F16.gguf", "Gemma-4B", 96, True),
        (f"sha256-{DIGEST}", "Gemma 4B", 96, True),
        ("mmproj-F16.gguf", None, 96, False),
        ("mmproj-F16.gguf", "LLaVA", 96, False),
        ("mmproj-llava-f16.gguf", None, 96, False),
        ("mmproj-gemma-4b-f16.gguf", "Gemma 4B", 128, False),
    ],
)
def test_a_named_file_takes_only_a_projector_that_is_surely_its_own(
    cache, tmp_path, projector, title, width, taken
):
    model = save_gguf(tmp_path / "gemma-4b-Q4_K_M.gguf", edit=titled("Gemma 4B"))
    save_projector(tmp_path / projector, width, title)
    found = examine(cache, f"file:{model}").projector
    assert (found and found.name) == (projector if taken else None)


def test_a_named_files_own_projector_is_copied_and_anothers_broken_one_is_ignored(cache, tmp_path):
    model = save_gguf(tmp_path / "in/m-Q8_0.gguf")
    own = save_projector(tmp_path / "in/mmproj-m-F16.gguf")
    other = save_projector(tmp_path / "in/mmproj-other-F16.gguf")
    other.write_bytes(other.read_bytes()[:-100])
    laid_out = on_a_node(cache, examine(cache, f"file:{model}"), tmp_path / "node")
    assert laid_out.projector.read_bytes() == own.read_bytes()
    own.unlink()
    assert examine(cache, f"file:{model}").projector is None


def test_each_model_of_a_repository_gets_its_own_projector(cache, hub, tmp_path):
    for name in "ab":
        save_gguf(tmp_path / f"repo/{name}-Q8_0.gguf")
        save_projector(tmp_path / f"repo/mmproj-{name}-F16.gguf")
    hub.add("org/m", tmp_path / "repo")
    assert examine(cache, "hf:org/m:b-Q8_0").projector.name == "mmproj-b-F16.gguf"


@pytest.mark.parametrize(
    "settings", [{"engine": "llamacpp", "args": "--no-mmproj --threads 2"}, {"task": "embed"}]
)
def test_a_projector_that_would_not_be_used_is_not_taken(cache, tmp_path, settings):
    save_projector(save_gguf(tmp_path / "repo/m.gguf").with_name("mmproj.gguf"))
    assert pin_model(cache, f"file:{tmp_path}/repo", **settings).projector is None


@pytest.mark.parametrize("name", ["model.fp16.safetensors", "weights.safetensors"])
def test_safetensors_may_have_another_name(cache, tmp_path, source_of, name):
    folder = save_llama(tmp_path / "repo")
    (folder / "model.safetensors").rename(folder / name)
    pinned = examine(cache, source_of(folder))
    assert (names(pinned), pinned.converted_to) == (["config.json", *sorted([name, "tokenizer.json"])], "F16")


def test_safetensors_without_their_suffix_get_it_on_the_node(cache, tmp_path):
    folder = save_llama(tmp_path / "repo")
    tensors = (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    pinned = examine(cache, f"file:{folder}")
    (found,) = on_a_node(cache, pinned, tmp_path / "node", "vllm").entry.glob("*.safetensors")
    assert found.read_bytes() == tensors.read_bytes()
    assert weights.prepare(cache, pinned, ignore).entry == "model.gguf"
    with pytest.raises(BadInput, match=r"add \.safetensors"):
        examine(cache, f"shared:{folder}")


def test_shards_need_no_index_but_must_all_be_there(cache, tmp_path, source_of):
    folder = save_llama(tmp_path / "repo", shards=3)
    (folder / "model.safetensors.index.json").unlink()
    assert len([name for name in names(examine(cache, source_of(folder))) if "-of-" in name]) == 3
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(BadInput, match="only 2 of the 3 shards"):
        examine(cache, source_of(folder))


@pytest.mark.parametrize(("content", "words"), [(POINTER, "a Git LFS pointer"), (PAGE, "an HTML page")])
@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors", "tokenizer.json", "tokenizer.model"])
def test_a_download_that_went_wrong_is_called_what_it_is(cache, tmp_path, name, content, words):
    folder = save_llama(tmp_path / "repo")
    (folder / name).write_text(content)
    for path in (folder, folder / name):
        with pytest.raises(BadInput, match=f"{name}.* is {words}"):
            examine(cache, f"file:{path}")


def test_pickles_and_lone_tensors_are_refused_with_the_cause(cache, tmp_path):
    with pytest.raises(BadInput, match="name the folder"):
        examine(cache, f"file:{save_llama(tmp_path)}/model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\x03\x04" + bytes(100))
    with pytest.raises(Refused, match=r"only in pickles such as pytorch_model\.bin"):
        examine(cache, f"file:{tmp_path}")


TOOLS, PLAIN = "{% if tools %}T{% endif %}", "{% if x %}P{% endif %}"


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": TOOLS}},
        {"tokenizer_config.json": {"chat_template": {"default": PLAIN, "tool_use": TOOLS}}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": TOOLS}, 3]}},
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "default", "template": PLAIN},
                    {"name": "tool_use", "template": TOOLS},
                ]
            }
        },
        {"chat_template.json": {"chat_template": TOOLS}},
        {"chat_template.jinja": TOOLS, "tokenizer_config.json": {"chat_template": PLAIN}},
        {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": TOOLS},
    ],
)
def test_the_template_for_tools_is_found_wherever_it_is_kept(cache, tmp_path, files):
    save_json(save_llama(tmp_path, model_type="qwen3"), files)
    for name in files:
        if name.endswith(".jinja"):
            (tmp_path / name).write_text(files[name])
    pinned = examine(cache, f"file:{tmp_path}")
    assert (pinned.chat_template, pinned.classes) == (TOOLS, ["LlamaForCausalLM"])
    assert set(files) <= set(names(pinned))


def test_a_gguf_template_is_the_one_for_tools_and_is_bounded(cache, tmp_path):
    templates = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": TOOLS * 10_000}]
    path = save_gguf(tmp_path / "m.gguf", edit=lambda writer: writer.add_chat_template(templates))
    assert examine(cache, f"file:{path}").chat_template == (TOOLS * 10_000)[: 2**16]
