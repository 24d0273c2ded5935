"""Everything that the converter accepts, checked in real llama.cpp against independent references."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from llmgw.artifacts import conda, weights
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.hub import Hub, HubTree
from llmgw.runner import wordpiece
from tests.artifacts import reference
from tests.artifacts.models import BYTE_LEVEL, added_token, ignore, save_json, save_llama
from tests.artifacts.pinning import on_a_node
from tests.artifacts.serving import SCRIPTS, cosine, encoder, llama_server, logprob_error, originals

pytestmark = pytest.mark.real

CHAT = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "hf:sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Rack 7 draws 17.3 kW; the feed's limit is 20,000 W (since 2019-04-01).",
    "I'M sure they'll say it's fine, but WE'VE checked and I'd wait.",
    "  two spaces,   three\tand a tab\n\n\nthree lines \r\n and a trailing space ",
    "def f(x):\n    return {'a': x**2 // 1234567890}  # note!!!\n",
    "Ça coûte 12 € à Zürich, señor; naïve Ångström.",
    "Привет, мир! Καλημέρα. שלום مرحبا",
    "机架过热了。東京のラック",
    "https://example.org/a_b?c=1&d=%20#e me@example.org $5 <b>~^|</b>",
    "unbelievably antidisestablishmentarian qzxjkvw 🙂",
    "",
]


@pytest.fixture(scope="module")
def downloads(shared_cache):
    return Cache(shared_cache)


@pytest.fixture(scope="module")
def programs(downloads):
    return conda.tool(downloads, ["llama.cpp 9222 cpu*"], ignore) / "bin"


@pytest.fixture
def serve(tmp_path):
    def serve(cache, source, *flags):
        return llama_server(on_a_node(cache, weights.pin(cache, source), tmp_path / "laid-out").entry, *flags)

    return serve


def assert_same_tokens(ask, folder, texts):
    encode = encoder(folder)
    got = {text: ask("/tokenize", content=text, add_special=True)["tokens"] for text in texts}
    assert got == {text: encode(text) for text in texts}


def test_smollm2_tokenizes_predicts_and_chats_like_the_original(downloads, serve, tmp_path):
    with serve(downloads, CHAT) as ask:
        folder = originals(downloads, CHAT, tmp_path / "original")
        assert_same_tokens(ask, folder, [*TEXTS, *SCRIPTS, "<|im_start|>user\nHi<|im_end|>\n"])
        error = logprob_error(ask, *reference.load(folder), encoder(folder)(TEXTS[0] + " The feed"))
        assert error < 0.05
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = ask("/v1/chat/completions", messages=question, temperature=0, max_tokens=200)["choices"]
        assert "Paris" in choice["message"]["content"]
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_minilm_tokenizes_and_embeds_like_the_original(downloads, cache, tmp_path, pooling):
    weights.prepare(downloads, pinned := weights.pin(downloads, EMBED), ignore)
    assert pinned.task == "embed"
    folder = originals(downloads, EMBED, tmp_path / "original")
    if pooling == "cls":
        save_json(folder, {"1_Pooling/config.json": {"pooling_mode_cls_token": True}})
    config, tensors = reference.load(folder)
    encode = encoder(folder)
    holder, source = (downloads, EMBED) if pooling == "mean" else (cache, f"file:{folder}")
    model = on_a_node(holder, weights.pin(holder, source), tmp_path / "laid-out").entry
    in_the_runner = wordpiece.load(model)

    def rewritten(path, **body):
        return json.loads(in_the_runner.rewrite(path, json.dumps(body).encode()))

    texts = [*TEXTS, *SCRIPTS, "a [MASK] b [SEP] c"]
    every_character = [f"a{chr(code)}b {chr(code)}" for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    sweep = [" ".join(every_character[at : at + 4096]) for at in range(0, len(every_character), 4096)]
    assert rewritten("/v1/embeddings", input=texts + sweep)["input"] == list(map(encode, texts + sweep))
    for as_given in ([1, 2], [[1, 2], [3]], None, [], {"a": "b"}):
        assert rewritten("/v1/embeddings", input=as_given, user="u") == {"input": as_given, "user": "u"}
    with llama_server(model, "--embeddings") as ask:
        for text in texts if pooling == "mean" else texts[:5]:
            each = reference.token_embeddings(config, tensors, encode(text))
            (got,) = ask("/v1/embeddings", **rewritten("/v1/embeddings", input=text))["data"]
            assert cosine(got["embedding"], each.mean(0) if pooling == "mean" else each[0]) > 0.9999, text
        # A reranker gets text, in which the engine must then find the same tokens.
        ranked = rewritten("/v1/rerank", query=SCRIPTS[0], documents=texts + sweep)
        respelled = [ranked["query"], *ranked["documents"]]
        for text, sent in zip([SCRIPTS[0], *texts, *sweep], respelled, strict=True):
            assert ask("/tokenize", content=sent, add_special=True)["tokens"] == encode(text)


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
PROMPT = [int(token) for token in np.random.default_rng(1).integers(0, 94, 200)]


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "F16", "shards": 3},
        {"dtype": "BF16", "tie_word_embeddings": True, "head_dim": 32},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": LLAMA_3_ROPE},
        {"rope_theta": None, "rope_parameters": LLAMA_3_ROPE | {"rope_theta": 900.0}},
    ],
    ids=["sharded F16", "tied BF16 with wide heads", "linear RoPE", "llama3 RoPE", "rope_parameters"],
)
def test_a_llama_variant_predicts_like_the_reference(cache, serve, tmp_path, settings):
    folder = save_llama(tmp_path / "model", **settings)
    config, tensors = reference.load(folder)
    with serve(cache, f"file:{folder}") as ask:
        assert logprob_error(ask, config, tensors, PROMPT) < 0.05
        # The comparison can tell one RoPE from another.
        scaled = config.get("rope_parameters") or config.get("rope_scaling")
        theta = scaled.get("rope_theta", config["rope_theta"]) if scaled else 4 * config["rope_theta"]
        other = config | {"rope_scaling": None, "rope_parameters": None, "rope_theta": theta}
        assert logprob_error(ask, other, tensors, PROMPT) > 0.3


@pytest.mark.parametrize(("output", "tolerance"), [("F32", 0.03), ("BF16", 0.2), ("q8_0", 0.3)])
def test_each_output_type_predicts_like_the_reference(
    programs, cache, serve, hub, tmp_path, output, tolerance
):
    # Rows of 80 values are no whole number of Q8_0 blocks.
    folder = save_llama(tmp_path / "model", intermediate_size=80)
    hub.add("org/model", folder)
    with serve(cache, f"hf:org/model:{output}") as ask:
        assert logprob_error(ask, *reference.load(folder), PROMPT) < tolerance


def test_a_model_split_by_llama_cpp_is_pinned_whole_and_loads(programs, cache, serve, tmp_path):
    folder = save_llama(tmp_path / "model")
    (blob,) = weights.prepare(cache, weights.pin(cache, f"file:{folder}"), ignore).blobs
    split = [
        programs / "llama-gguf-split",
        "--split-max-tensors",
        "8",
        cache.path(blob.sha256),
        tmp_path / "m",
    ]
    subprocess.run(split, check=True)
    source = f"file:{tmp_path}/m-00001-of-00003.gguf"
    # Only vLLM and SGLang need these, so they are not read from GGUF.
    unread = {"rotary_size", "tensor_divisor"}
    as_split, original = (weights.pin(cache, each).shape for each in (source, f"file:{folder}"))
    assert as_split.model_dump(exclude=unread) == original.model_dump(exclude=unread)
    with serve(cache, source) as ask:
        assert logprob_error(ask, *reference.load(folder), PROMPT) < 0.05


def test_the_chat_template_file_wins_and_every_end_token_ends_a_turn(cache, serve, tmp_path):
    folder = save_llama(tmp_path / "model")
    save_json(
        folder,
        {
            "tokenizer_config.json": {"chat_template": "old"},
            "generation_config.json": {"eos_token_id": [257, 258]},
        },
    )
    (folder / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    with serve(cache, f"file:{folder}") as ask:
        assert ask("/apply-template", messages=[{"role": "user", "content": "hi"}])["prompt"] == "[hi]"
        for token, ending in ((257, "eos"), (258, "eos"), (40, "limit")):
            answer = ask("/completion", prompt="a", n_predict=3, logit_bias=[[token, 100]])
            assert answer["stop_type"] == ending


def as_in_llama_3(tokenizer):
    words = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    begin, text = {"SpecialToken": {"id": "<|begin|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [begin, text],
        "pair": [begin, text, begin, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|begin|>": {"id": "<|begin|>", "ids": [50257], "tokens": ["<|begin|>"]}},
    }
    # With half the merges gone, many words can be reached only by `ignore_merges`.
    model = tokenizer["model"] | {"ignore_merges": True, "merges": tokenizer["model"]["merges"][:25_000]}
    return tokenizer | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]},
        "post_processor": {"type": "Sequence", "processors": [BYTE_LEVEL, template]},
        "model": model,
    }


@pytest.mark.parametrize("change", [dict, as_in_llama_3], ids=["GPT-2", "Llama 3"])
def test_a_pre_tokenizer_splits_like_the_tokenizers_library(downloads, cache, serve, tmp_path, change):
    saved = Path(downloads.folder("test-inputs"), "gpt2-tokenizer.json")
    if not saved.exists():
        with Hub("openai-community/gpt2", None) as hub:
            save_json(saved.parent, {saved.name: HubTree(hub, cache).json("tokenizer.json")})
    tokenizer = json.loads(saved.read_text())
    tokenizer["added_tokens"] += [
        added_token(50257, "<|begin|>"),
        added_token(50258, "<tool>", special=False),
    ]
    folder = save_llama(tmp_path / "model", tokenizer=change(tokenizer), vocab_size=50304, eos_token_id=50256)
    with serve(cache, f"file:{folder}") as ask:
        assert_same_tokens(ask, folder, [*TEXTS, *SCRIPTS, "a <tool> b<|endoftext|>c"])
