"""The `openai` and `anthropic` packages, through the helpers that put a stream together and run tools."""

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.clients.coder import ANTHROPIC_TOOL, NAME, QUESTION, weather_tool
from tests.support.real_engines.tool_caller import ARGUMENTS, GREETING, REPORT, THOUGHT, TOOL

whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Weather(BaseModel):
    """Tells the weather."""

    city: str


TYPED_TOOL = openai.pydantic_function_tool(Weather, name=TOOL)


def chat(caller, streamed, **asked):
    if not streamed:
        return caller.openai.chat.completions.parse(**asked)
    with caller.openai.chat.completions.stream(**asked) as stream:
        return stream.get_final_completion()


def response(caller, streamed, **asked):
    if not streamed:
        return caller.openai.responses.parse(**asked)
    with caller.openai.responses.stream(**asked) as stream:
        return stream.get_final_response()


def message(caller, streamed, **asked):
    if not streamed:
        return caller.anthropic.messages.parse(**asked)
    with caller.anthropic.messages.stream(**asked) as stream:
        return stream.get_final_message()


class OpenAiChat:
    """Tests `client.chat.completions`."""

    @whole_and_streamed
    def test_a_chat_calls_a_typed_tool_and_reads_its_result(self, caller, streamed):
        asked = {"model": NAME, "tools": [TYPED_TOOL]}
        (first,) = chat(caller, streamed, **asked, messages=[QUESTION]).choices
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(**ARGUMENTS))
        result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
        (second,) = chat(caller, streamed, **asked, messages=[QUESTION, first.message, result]).choices
        assert (second.finish_reason, second.message.content) == ("stop", REPORT)

    def test_an_answer_has_a_request_id_of_its_own(self, caller):
        asked = {"model": NAME, "messages": [QUESTION]}
        first, second = (caller.openai.chat.completions.create(**asked)._request_id for _ in range(2))
        assert first and second and first != second


class OpenAiResponses:
    """Tests `client.responses`."""

    @whole_and_streamed
    def test_a_response_calls_a_typed_tool_and_reads_its_result(self, caller, streamed):
        asked = {"model": NAME, "tools": [TYPED_TOOL]}
        first = response(caller, streamed, **asked, input=[QUESTION])
        assert [item.type for item in first.output] == ["reasoning", "function_call"]
        call = first.output[-1]
        assert (call.name, call.parsed_arguments) == (TOOL, Weather(**ARGUMENTS))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        second = response(caller, streamed, **asked, input=[QUESTION, *first.output, result])
        assert (second.status, second.output_text) == ("completed", REPORT)

    def test_the_deltas_of_a_response_add_up_to_its_text(self, caller):
        with caller.openai.responses.stream(model=NAME, input="Hi") as stream:
            deltas = [event for event in stream if event.type == "response.output_text.delta"]
            final = stream.get_final_response()
        assert len(deltas) > 1
        assert "".join(each.delta for each in deltas) == deltas[-1].snapshot == final.output_text == GREETING
        thought = final.output[0]
        assert [part.text for part in thought.content or thought.summary] == [THOUGHT]

    @pytest.mark.parametrize("form", ["plain", "items"])
    def test_a_response_takes_a_second_turn(self, caller, form):
        first = caller.openai.responses.create(model=NAME, input=[QUESTION])
        turn = first.output if form == "items" else [{"role": "assistant", "content": first.output_text}]
        second = caller.openai.responses.create(model=NAME, input=[QUESTION, *turn, QUESTION])
        assert second.output_text == GREETING
        assert second.usage.input_tokens > first.usage.input_tokens + len(QUESTION["content"])

    def test_a_previous_response_is_refused_by_name(self, caller):
        first = caller.openai.responses.create(model=NAME, input="Hi")
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            caller.openai.responses.create(model=NAME, input="And then?", previous_response_id=first.id)


class AnthropicClient:
    """Tests `client.messages`."""

    @whole_and_streamed
    def test_a_message_calls_a_tool_and_reads_its_result(self, caller, streamed):
        asked = {"model": NAME, "tools": [ANTHROPIC_TOOL], "max_tokens": 2000}
        asked["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        first = message(caller, streamed, **asked, messages=[QUESTION])
        thought, call = first.content
        assert (thought.thinking, call.name, call.input) == (THOUGHT, TOOL, ARGUMENTS)
        assert first.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
        turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = message(caller, streamed, **asked, messages=[QUESTION, *turns])
        assert (second.stop_reason, second.content[-1].text) == ("end_turn", REPORT)

    @whole_and_streamed
    def test_the_tool_runner_runs_a_function(self, caller, streamed):
        function, cities = weather_tool()
        runner = caller.anthropic.beta.messages.tool_runner(
            model=NAME,
            messages=[QUESTION],
            tools=[anthropic.beta_tool(function)],
            max_tokens=100,
            max_iterations=3,
            stream=streamed,
        )
        assert runner.until_done().content[-1].text == REPORT
        assert cities == [ARGUMENTS["city"]]

    def test_a_streamed_message_has_the_text_and_the_usage_of_a_whole_one(self, caller):
        asked = {"model": NAME, "messages": [QUESTION], "max_tokens": 100}
        whole = caller.anthropic.messages.create(**asked)
        with caller.anthropic.messages.stream(**asked) as stream:
            assert "".join(stream.text_stream) == GREETING
            streamed = stream.get_final_message()
        assert prompt_tokens(streamed.usage) == prompt_tokens(whole.usage) > len(QUESTION["content"])
        assert streamed.usage.output_tokens == whole.usage.output_tokens > 0

    @whole_and_streamed
    def test_a_cut_message_says_so(self, caller, streamed):
        asked = {"model": NAME, "messages": [QUESTION], "thinking": {"type": "adaptive"}}
        cut = message(caller, streamed, **asked, max_tokens=5)
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 5)
        assert cut.content[-1].text == "Hello"


def prompt_tokens(usage):
    """A message's `input_tokens` leave out those that the engine had in its cache."""
    return (
        usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    )
