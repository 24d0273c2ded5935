"""What llmgw says of a checkpoint's files at `apply`, against what the real engines do with them."""

import tomllib
from importlib.resources import files

import pytest

from llmgw.artifacts.cache import Cache
from llmgw.engines.known_models import TABLE
from tests.artifacts import code_cases, known_models
from tests.artifacts.models import save_mistral
from tests.artifacts.pinning import examine, on_a_node, refusal
from tests.support.real_engines.node import cluster_with, serve


@pytest.fixture(scope="module")
def asked(engine, tmp_path_factory):
    """Each case's pin, and what the engine says of the files that a node gets without trust."""
    root = tmp_path_factory.mktemp("code")
    cache, pins, folders = Cache(root / "cache"), {}, []
    for number, (case, (_, save)) in enumerate(code_cases.CASES.items()):
        pins[case] = examine(cache, f"file:{save(root / f'source-{number}')}")
        folders.append(on_a_node(cache, pins[case], root / f"node-{number}", engine).entry)
    return pins, known_models.of_python_engine(engine, folders)


def test_the_table_of_known_models_is_current(engine, asked):
    table = tomllib.loads(files(f"llmgw.engines.{engine}").joinpath(TABLE).read_text())
    _, real = asked
    advice = "run python -m tests.artifacts.known_models"
    assert table["version"] == real["version"], advice
    # An engine does not fix its version of Transformers, and a newer one knows more.
    for key, names in real["names"].items():
        assert set(table["names"][key]) <= set(names), advice
        assert table["names"][key] == names or table["transformers"] != real["transformers"], advice


def test_a_model_is_refused_exactly_when_the_engine_cannot_read_it_without_its_code(engine, asked):
    pins, real = asked
    failures = dict(zip(pins, real["failures"], strict=True))
    refused = {case for case, pinned in pins.items() if refusal(engine, pinned)}
    assert refused == {case for case, failure in failures.items() if failure}, failures


OWN_CONFIG = """
from transformers import LlamaConfig


class Config(LlamaConfig):
    model_type = "novel"
"""


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_serves_mistrals_own_format_and_a_model_with_code_of_its_own(tmp_path):
    mistral = save_mistral(tmp_path / "mistral")
    novel = code_cases.save(
        tmp_path / "novel", "novel", "LlamaForCausalLM", auto_map={"AutoConfig": "configuration.Config"}
    )
    (novel / "configuration.py").write_text(OWN_CONFIG)
    with cluster_with("vllm", tmp_path) as cluster:
        serve(
            cluster,
            {"name": "mistral", "source": f"file:{mistral}"},
            {"name": "novel", "source": f"file:{novel}", "engine": "vllm", "trust_remote_code": True},
        )
        limits = {"max_tokens": 3, "extra_body": {"ignore_eos": True}}
        chat = cluster.client().chat.completions.create(
            model="mistral", messages=[{"role": "user", "content": "Hi"}], **limits
        )
        # The start of the text, [INST], a token for each byte, and [/INST].
        assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (5, 3)
        text = cluster.client().completions.create(model="novel", prompt="ab", **limits)
        assert text.usage.completion_tokens == 3
