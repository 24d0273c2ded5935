"""The real engines' parsers read what a made-up model of each family writes."""

import json
from itertools import pairwise

import pytest

from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec, Profile
from tests.engines.chat_models import ANSWER, ARGUMENTS, MODELS, THOUGHT
from tests.support.real_engines.arguments import SCRIPTS, refusals
from tests.support.real_engines.cpu import run_script

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def readable(engine):
    """Without gpt-oss, whose parser in vLLM works on the tokens of a vocabulary that it downloads."""
    return {name: model for name, model in MODELS.items() if name != "gpt-oss" and any(model.parsers(engine))}


@pytest.fixture(scope="module")
def answered(engine):
    cases = {}
    for name, model in readable(engine).items():
        spec = ModelSpec(name="m", source="hf:any/name")
        flags = dict(pairwise(ENGINES[engine].parsers.args(spec, model.weights, Profile(engine=engine))))
        cases[name] = {
            "tool": flags.get("--tool-call-parser"),
            "reasoning": flags.get("--reasoning-parser"),
            "defaults": json.loads(flags.get("--default-chat-template-kwargs", "{}")),
            "template": model.template,
            "outputs": [model.thought + ending for ending in (model.answer, model.call) if ending],
        }
    if engine == "sglang":  # It decodes these two tokens with a space between them.
        cases["Intern-S1"]["outputs"][1] = cases["Intern-S1"]["outputs"][1].replace(
            "|><|plugin", "|> <|plugin"
        )
    return run_script(engine, SCRIPTS / f"{engine}_parsers.py", {"cases": cases, "tools": TOOLS})


def test_llmgw_knows_the_names_of_the_engines_parsers(engine, answered):
    parsers = ENGINES[engine].parsers
    assert set(answered["tool"]) == parsers.TOOL_PARSERS
    assert set(answered["reasoning"]) == parsers.REASONING_PARSERS


def test_the_derived_parsers_part_reasoning_answer_and_call(engine, answered):
    wrong = {}
    for name, model in readable(engine).items():
        thought = THOUGHT if model.thought else ""
        expected = [[thought, ANSWER, []]]
        if model.call:
            expected.append([thought, "", [["weather", json.loads(ARGUMENTS)]]])
        if answered["results"][name] != expected:
            wrong[name] = answered["results"][name]
    assert not wrong, json.dumps(wrong, ensure_ascii=False)


def test_the_engine_takes_the_flags_of_every_family(engine):
    start = ["vllm", "serve", "/absent"] if engine == "vllm" else ["python", "--model-path", "/absent"]
    spec, profile = ModelSpec(name="m", source="hf:any/name"), Profile(engine=engine)
    commands = [
        start + ENGINES[engine].parsers.args(spec, model.weights, profile) for model in MODELS.values()
    ]
    assert refusals(engine, commands) == [None] * len(MODELS)
