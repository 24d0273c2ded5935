"""The parsers that a model gets. tests/real_engines shows that they read what it writes."""

import json

import pytest

from llmgw.engines import chat_template, families
from llmgw.engines.parsers import Parsers
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights
from llmgw.util.errors import BadInput
from tests.engines.chat_models import MODELS, OFF, ON, V3, weights

NAMED = ["vllm", "sglang"]
QWEN = MODELS["Qwen3"].weights
PLAIN = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
DEFAULTS = "--default-chat-template-kwargs"


def choose(name, given, **settings):
    if "args" in settings:
        settings["engine"] = name
    return ENGINES[name].parsers.choose(ModelSpec(name="m", source="hf:any/name", **settings), given)


def line(name, given, args=(), **settings):
    """With the operator's `args` at its end, as the engine gets it."""
    spec, profile = (
        ModelSpec(name="m", source="hf:any/name", **settings),
        Profile(engine=name, args=list(args)),
    )
    return [*ENGINES[name].command.model_args(spec, given, profile, "9.0"), *args]


def values(words, flag):
    return [words[index + 1] for index, word in enumerate(words) if word == flag]


@pytest.mark.parametrize("engine", NAMED)
@pytest.mark.parametrize("name", MODELS)
def test_each_family_gets_its_parsers(engine, name):
    model = MODELS[name]
    tool, reasoning = model.parsers(engine)
    chosen, words = choose(engine, model.weights), line(engine, model.weights)
    assert (chosen.tool, chosen.reasoning) == (tool, reasoning)
    assert (chosen.no_tools is None) == (tool is not None)
    assert values(words, "--tool-call-parser") == ([tool] if tool else [])
    assert values(words, "--reasoning-parser") == ([reasoning] if reasoning else [])
    assert ("--enable-auto-tool-choice" in words) == (engine == "vllm" and tool is not None)


@pytest.mark.parametrize("engine", NAMED)
def test_an_engine_has_a_line_for_every_family_and_knows_each_name(engine):
    catalog = ENGINES[engine].parsers.CATALOG
    assert catalog.by_family.keys() == {*families.BY_NAME, families.UNKNOWN.name}
    tools, reasonings = zip(*catalog.by_family.values(), strict=True)
    assert set(tools) - {None} <= catalog.tool_parsers
    assert {*reasonings, *catalog.assumes_thinking} - {None} <= catalog.reasoning_parsers


@pytest.mark.parametrize(
    "name", ["Qwen3-Coder", "Kimi-K2", "GLM-4.7", "MiniMax-M2", "Gemma-4", "Mistral", "Seed-OSS"]
)
def test_a_template_alone_is_enough(name):
    chosen = choose("vllm", weights("NewForCausalLM", MODELS[name].template))
    assert (chosen.tool, chosen.reasoning) == MODELS[name].parsers("vllm")


@pytest.mark.parametrize(
    ("architecture", "template", "tool", "reasoning"),
    [
        ("Qwen3ForCausalLM", "{{ tools }} <tool_call> <think></think>", "hermes", "qwen3"),
        ("Qwen3_5MoeForConditionalGeneration", "{{ tools }} <tool_call>", "qwen3_coder", "qwen3"),
        ("Glm4MoeForCausalLM", "{{ tools }} <tool_call>", "glm45", "glm45"),
        ("MiniMaxM2ForCausalLM", "{{ tools }}", "minimax_m2", "minimax_m2"),
        ("Qwen2ForCausalLM", "{{ tools }}", "hermes", None),
        ("SeedOssForCausalLM", MODELS["Hermes"].template, "hermes", None),
    ],
)
def test_the_architecture_decides_unless_the_template_says_otherwise(architecture, template, tool, reasoning):
    assert choose("vllm", weights(architecture, template)) == Parsers(tool, reasoning)


@pytest.mark.parametrize(
    ("architecture", "vocabulary", "tool"),
    [("LlamaForCausalLM", 128_256, "llama3_json"), ("DeepseekV3ForCausalLM", 129_280, "deepseek_v3")],
)
def test_a_borrowed_architecture_gets_no_parser_whose_tokens_it_lacks(architecture, vocabulary, tool):
    assert choose("vllm", weights(architecture, "{{ tools }}", vocabulary=vocabulary)).tool == tool
    assert choose("vllm", weights(architecture, "{{ tools }}", vocabulary=49_152)).tool is None


@pytest.mark.parametrize(
    "given",
    [
        weights("Qwen3ForCausalLM", "Is this safe? {{ messages }} assistant\\n<think>\\n\\n</think>\\n\\n"),
        weights("GlmOcrForConditionalGeneration", MODELS["GLM-4.5"].template),
        weights("SmolLM3ForCausalLM", "{% if '/no_think' in system %}{% endif %}" + ON),
    ],
)
def test_a_model_that_may_answer_at_once_gets_no_reasoning_parser(given):
    assert choose("vllm", given).reasoning is None


@pytest.mark.parametrize(
    ("template", "default"),
    [
        (ON, True),
        (OFF, False),
        ("{% if enable_thinking %}<think>{% endif %}", False),
        ("{% if enable_thinking is undefined or enable_thinking is true %}", True),
        ("{% set enable_thinking = enable_thinking if enable_thinking is defined else True %}", True),
        ("{% if not enable_thinking is defined %}\n{% set enable_thinking = false %}{% endif %}" + ON, False),
        (PLAIN, None),
    ],
)
def test_a_templates_default_for_thinking_is_read(template, default):
    assert chat_template.thinks_by_default(template) is default


@pytest.mark.parametrize("engine", NAMED)
def test_the_templates_default_is_stated_where_the_parser_assumes_the_other(engine):
    def stated(name, *args):
        return list(map(json.loads, values(line(engine, MODELS[name].weights, args), DEFAULTS)))

    assert stated("Qwen3.5") == []
    assert stated("Qwen3.5-small") == [{"enable_thinking": False}]
    assert stated("Laguna") == [{"enable_thinking": True}]
    assert stated("Qwen3.5-small", DEFAULTS, '{"enable_thinking": true}') == [{"enable_thinking": True}]


def test_other_defaults_in_args_cost_the_reasoning_parser_and_not_the_answer():
    small = MODELS["Qwen3.5-small"].weights
    assert choose("vllm", small, args=[DEFAULTS, '{"style": "short"}']).reasoning is None
    assert choose("vllm", small, args=[DEFAULTS, '{"enable_thinking": true}']).reasoning == "qwen3"


def test_vllm_is_told_to_write_the_prompts_of_a_model_without_a_template():
    given = MODELS["DeepSeek-V3.2"].weights
    assert values(line("vllm", given), "--tokenizer-mode") == ["deepseek_v32"]
    assert values(line("vllm", given, ["--tokenizer-mode", "hf"]), "--tokenizer-mode") == ["hf"]


def test_mistrals_own_format_needs_no_template():
    given = Weights(source="hf:any/name", format="safetensors", mistral_format=True)
    assert choose("vllm", given) == Parsers("mistral")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("given", "why"),
    [
        (weights("Qwen3ForCausalLM", None), "has no chat template"),
        (weights("LlamaForCausalLM", PLAIN), "knows no tools"),
        (weights("DeepseekV3ForCausalLM", PLAIN + V3), "does not show it the tools"),
        (weights("LlamaForCausalLM", PLAIN + V3), "distilled"),
    ],
)
def test_it_says_why_a_model_cannot_call_tools(engine, given, why):
    assert why in choose(engine, given).no_tools


def test_an_unknown_format_asks_for_a_parser_and_takes_it():
    given = weights("NewForCausalLM", "{{ tools }}")
    assert "name one with `tool_parser`" in choose("vllm", given).no_tools
    assert choose("vllm", given, tool_parser="xlam") == Parsers("xlam")


def test_a_template_in_args_is_trusted_to_show_the_tools():
    given = weights("DeepseekV3ForCausalLM", PLAIN + V3)
    assert choose("vllm", given, args=["--chat-template", "/t.jinja"]) == Parsers("deepseek_v3")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "change", [{"task": "embed"}, {"task": "rerank"}, {"classes": [], "chat_template": None}], ids=str
)
def test_pooling_models_and_weights_of_the_last_release_get_nothing(engine, change):
    given = weights("Qwen3ForCausalLM", QWEN.chat_template, "qwen3").model_copy(update=change)
    assert choose(engine, given) == Parsers()
    assert not [word for word in line(engine, given) if "pars" in word or "tool" in word]


@pytest.mark.parametrize("engine", NAMED)
def test_none_turns_one_parser_off(engine):
    words = line(engine, QWEN, tool_parser="none")
    assert not [word for word in words if "tool" in word]
    assert values(words, "--reasoning-parser") == ["qwen3"]
    assert "`tool_parser` is none" in choose(engine, QWEN, tool_parser="none").no_tools
    words = line(engine, QWEN, tool_parser="pythonic", reasoning_parser="none")
    assert (values(words, "--tool-call-parser"), values(words, "--reasoning-parser")) == (["pythonic"], [])


@pytest.mark.parametrize(
    ("engine", "setting", "name", "said"),
    [
        ("vllm", "tool_parser", "hermez", "did you mean hermes.*`--tool-call-parser hermez` in `args`"),
        (
            "sglang",
            "reasoning_parser",
            "deepseek_r1",
            "did you mean deepseek-r1.*`--reasoning-parser deepseek_r1`",
        ),
    ],
)
def test_a_name_that_the_engine_lacks_is_refused(engine, setting, name, said):
    with pytest.raises(BadInput, match=said):
        choose(engine, QWEN, **{setting: name})


@pytest.mark.parametrize("auto", [[], ["--enable-auto-tool-choice"]])
def test_a_parser_in_args_is_the_only_one(auto):
    args = ["--tool_call_parser=mine", "--reasoning-parser", "also_mine", *auto]
    words = line("vllm", QWEN, args)
    assert [word for word in words if "parser" in word] == args[:2]
    assert words.count("--enable-auto-tool-choice") == 1
    assert choose("vllm", QWEN, args=args) == Parsers("mine", "also_mine")
    assert choose("vllm", QWEN, profiles=[Profile(engine="vllm", args=args)]) == Parsers("mine", "also_mine")


def test_llamacpp_builds_its_own_parser():
    assert choose("llamacpp", QWEN) == Parsers("auto", "auto")
    assert choose("llamacpp", MODELS["Qwen2.5"].weights) == Parsers("auto")
    assert choose("llamacpp", QWEN, reasoning_parser="none") == Parsers("auto")
    assert values(line("llamacpp", QWEN, reasoning_parser="none"), "--reasoning-format") == ["none"]
    assert "--skip-chat-parsing" in line("llamacpp", QWEN, tool_parser="none")
    assert choose("llamacpp", QWEN, tool_parser="none").reasoning is None


def test_llamacpp_refuses_another_engines_name_only_if_the_model_names_it():
    assert line("llamacpp", QWEN, tool_parser="hermes", reasoning_parser="qwen3") == line("llamacpp", QWEN)
    with pytest.raises(BadInput, match="remove the line"):
        choose("llamacpp", QWEN, tool_parser="hermes", engine="llamacpp")
