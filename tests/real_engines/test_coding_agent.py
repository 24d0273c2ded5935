"""The main job: two lines of YAML serve a coding agent. llmgw derives the parsers, and the engine runs them."""

import json

import openai
import psutil
import pytest

from tests.clients import suites
from tests.clients.coder import write_checkpoint
from tests.support.real_engines import tool_caller
from tests.support.real_engines.node import assert_closed, serve
from tests.support.real_engines.tool_caller import (
    ADAPTED,
    ARGUMENTS,
    CONTEXT,
    GREETING,
    REPORT,
    THOUGHT,
    TOOL,
)

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": TOOL, "description": "Tells the weather.", "parameters": SCHEMA}
# What coding agents ask for on every turn.
MAX_TOKENS = 32000
ADAPTER = "base:pirate"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return f"file:{write_checkpoint(tmp_path_factory.mktemp('checkpoint') / 'coder')}"


@pytest.fixture(scope="module")
def coder(cluster, engine, source):
    model = {"name": "coder", "source": source}
    if engine != "vllm":
        model["engine"] = engine
    serve(cluster, model)
    return "coder"


def reasoning_of(message):
    return message.model_extra.get("reasoning") or message.model_extra.get("reasoning_content") or ""


def test_an_answer_streams_with_its_reasoning_apart(caller, coder):
    stream = caller.openai.chat.completions.create(model=coder, messages=[QUESTION], stream=True)
    deltas = [choice.delta for chunk in stream for choice in chunk.choices]
    assert "".join(delta.content or "" for delta in deltas) == GREETING
    assert "".join(map(reasoning_of, deltas)) == THOUGHT


@pytest.mark.parametrize("streamed", [False, True])
def test_a_chat_calls_a_tool_and_reads_its_result(caller, coder, streamed):
    def ask(*messages):
        asked = {"model": coder, "messages": messages, "max_tokens": MAX_TOKENS}
        asked |= {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "auto"}
        if not streamed:
            return caller.openai.chat.completions.create(**asked).choices[0]
        with caller.openai.chat.completions.stream(**asked) as stream:
            return stream.get_final_completion().choices[0]

    first = ask(QUESTION)
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (TOOL, ARGUMENTS)
    assert first.finish_reason == "tool_calls"
    assert not first.message.content
    turn = first.message.model_dump(include={"role", "tool_calls"}, exclude_none=True)
    second = ask(QUESTION, turn, {"role": "tool", "tool_call_id": call.id, "content": "sunny"})
    assert (second.message.content, second.finish_reason) == (REPORT, "stop")


def test_a_streamed_message_calls_a_tool_and_reads_its_result(caller, coder):
    def ask(*messages):
        tools = [{"name": TOOL, "description": FUNCTION["description"], "input_schema": SCHEMA}]
        asked = {"model": coder, "messages": messages, "tools": tools, "max_tokens": MAX_TOKENS}
        with caller.anthropic.messages.stream(**asked, system="You write code.") as stream:
            return stream.get_final_message()

    first = ask(QUESTION)
    call = first.content[-1]
    assert (first.stop_reason, call.type, call.name, call.input) == ("tool_use", "tool_use", TOOL, ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    second = ask(
        QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
    )
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", REPORT)


def test_a_streamed_response_calls_a_tool_and_reads_its_result(caller, coder):
    def ask(*items):
        asked = {"model": coder, "input": items, "tools": [{"type": "function", **FUNCTION}], "store": False}
        *_, last = caller.openai.responses.create(**asked, instructions="You write code.", stream=True)
        assert last.type == "response.completed"
        return last.response

    first = ask(QUESTION)
    call = first.output[-1]
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", TOOL, ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    second = ask(QUESTION, *(item.model_dump(exclude_none=True) for item in first.output), result)
    assert second.output_text == REPORT


def test_the_context_is_the_models_own_limit(caller, coder):
    """Each letter is a token of this model."""
    messages = [{"role": "user", "content": "x" * CONTEXT}]
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
        caller.openai.chat.completions.create(model=coder, messages=messages)


def test_a_seed_is_refused_by_the_engine_that_would_ignore_it(caller, coder, engine):
    def ask(**more):
        return caller.openai.chat.completions.create(model=coder, messages=[QUESTION], seed=7, **more)

    assert ask(temperature=0).choices[0].message.content == GREETING
    if engine == "sglang":
        with pytest.raises(openai.BadRequestError, match="--enable-deterministic-inference"):
            ask()
    else:
        assert ask().choices[0].message.content == GREETING


@pytest.mark.parametrize(
    "engine", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True, scope="module"
)
def test_thinking_keeps_to_its_budget(caller, coder):
    thinking = {"type": "enabled", "budget_tokens": 1}
    answer = caller.anthropic.messages.create(
        model=coder, messages=[QUESTION], max_tokens=50, thinking=thinking
    )
    assert [answer.content[0].thinking, answer.content[1].text] == ["Let me", GREETING]


@suites.on_each_engine
class TestClients(suites.WithCoder):
    """Runs the real clients' tests of tools, streams and prompts."""


@pytest.fixture(scope="module")
def tuned(cluster, engine, source, tmp_path_factory):
    adapter = tool_caller.write_adapter(tmp_path_factory.mktemp("adapter") / "pirate")
    model = {
        "name": "base",
        "source": source,
        "engine": engine,
        "adapters": {ADAPTER: f"file:{adapter}"},
    }
    serve(cluster, model | {"env": {"NCCL_DEBUG": "INFO"}})
    return "base"


def test_an_adapter_answers_to_its_own_name_and_leaves_the_base_model_as_it_was(caller, tuned):
    def ask(model):
        return (
            caller.openai.chat.completions.create(model=model, messages=[QUESTION]).choices[0].message.content
        )

    # In this order, the last would be wrong if it found the adapter's work in the prefix cache.
    assert [ask(ADAPTER), ask(tuned)] == [ADAPTED, GREETING]
    assert ADAPTER in [model.id for model in caller.openai.models.list()]
    message = caller.anthropic.messages.create(model=ADAPTER, messages=[QUESTION], max_tokens=20)
    assert message.content[-1].text == ADAPTED


def test_a_response_is_made_with_the_adapter_that_it_names(caller, tuned):
    assert caller.openai.responses.create(model=ADAPTER, input=[QUESTION]).output_text == ADAPTED


def test_env_reaches_the_engine(cluster, tuned):
    assert psutil.Process(cluster.engine_pid(tuned)).environ()["NCCL_DEBUG"] == "INFO"


@pytest.mark.long
def test_data_parallel_copies_start_in_one_replica_and_answer(cluster, engine, caller, source):
    model = {"name": "copies", "source": source, "engine": engine}
    model["profiles"] = [{"gpus": 2, "args": ["--data-parallel-size", "2"]}]
    if engine == "sglang":
        model["env"] = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}  # On the CPU, it needs a core for each rank.
    serve(cluster, model)
    answers = [caller.openai.chat.completions.create(model="copies", messages=[QUESTION]) for _ in range(4)]
    assert {answer.choices[0].message.content for answer in answers} == {GREETING}
    assert_closed(cluster.replicas("copies")[0])
