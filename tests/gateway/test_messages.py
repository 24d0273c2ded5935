"""A chat's answer as a Message, read by the official client, whole and as a stream."""

import json

import anthropic
import httpx2
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from llmgw.gateway.translation.messages import PIECES_A_PING, MessagesTranslation
from llmgw.gateway.translation.reader import Reader
from llmgw.relay.errors import ApiError
from tests.gateway.claude_code_replay import TOOLS, result, use

QUESTION = {"role": "user", "content": "Hi"}
ASKED = {"model": "m", "max_tokens": 100, "messages": [QUESTION]}
THINKS = {"thinking": {"type": "adaptive"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def call(arguments, id="a", name="Read"):
    return {"id": id, "function": {"name": name, "arguments": arguments}}


class Backend:
    """Gives one chat answer through the translation. A stream has a chunk for each character."""

    def __init__(self, reason="stop", *, usage=None, stop=None, **message):
        self.message, self.ending = message, {"finish_reason": reason, "stop_reason": stop}
        self.usage = {"prompt_tokens": 30, "completion_tokens": 7} | (usage or {})
        self.chats, self.events = [], []
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer))
        self.client = anthropic.Anthropic(
            base_url="http://localhost", api_key="k", max_retries=0, http_client=http
        )

    def _deltas(self):
        for name in ("reasoning_content", "content", "refusal"):
            yield from ({name: letter} for letter in self.message.get(name, ""))
        for index, each in enumerate(self.message.get("tool_calls", ())):
            yield {"tool_calls": [call("", each["id"], each["function"]["name"]) | {"index": index}]}
            for letter in each["function"]["arguments"]:
                yield {"tool_calls": [{"index": index, "function": {"arguments": letter}}]}

    def _stream(self, reader):
        chunks = [{"choices": [{"delta": delta}]} for delta in self._deltas()]
        chunks.append({"choices": [{"delta": {}, **self.ending}], "usage": self.usage})
        try:
            for payload in [*map(json.dumps, chunks), "[DONE]"]:
                yield reader.events(f"data: {payload}\n\n".encode(), 0, 0)
        except ApiError as error:
            yield reader.error_event(error)

    def _answer(self, request):
        translation = MessagesTranslation(request.content)
        self.chats.append(translation.chat)
        reader = Reader(translation)
        if translation.chat.get("stream"):
            stream = b"".join(self._stream(reader))
            self.events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]
            return httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})
        answer = {"choices": [{"message": self.message, **self.ending}], "usage": self.usage}
        try:
            whole = reader.whole(json.dumps(answer).encode(), 0)
        except ApiError as error:
            return httpx2.Response(error.status, content=error.anthropic_body())
        Message.model_validate_json(whole)
        return httpx2.Response(200, content=whole, headers={"content-type": "application/json"})

    def whole(self, **fields):
        send = self.client.messages.parse if "output_format" in fields else self.client.messages.create
        return send(**ASKED | fields)

    def streamed(self, **fields):
        with self.client.messages.stream(**ASKED | fields) as stream:
            message = stream.get_final_message()
        for event in self.events:
            if event["type"] != "ping":
                EVENT.validate_python(event)
        return message


@pytest.fixture(params=[Backend.whole, Backend.streamed], ids=["whole", "streamed"])
def ask(request):
    return request.param


def kinds(message):
    return [block.type for block in message.content]


def test_an_answer_has_its_thinking_text_and_calls_in_order(ask):
    calls = [call('{"file_path": "é"}'), call("", "b", "Bash")]
    message = ask(
        Backend(reasoning_content="Hm, so", content=" I read.", tool_calls=calls), **THINKS, tools=TOOLS
    )
    thought, said, first, second = message.content
    assert (thought.thinking, bool(thought.signature), said.text) == ("Hm, so", True, " I read.")
    assert (first.id, first.name, first.input) == ("a", "Read", {"file_path": "é"})
    assert (second.id, second.name, second.input) == ("b", "Bash", {})
    assert (message.model, message.stop_reason) == ("m", "tool_use")


def test_each_block_of_a_stream_ends_before_the_next_starts():
    backend = Backend(reasoning_content="H", content="AB", tool_calls=[call("{}")])
    backend.streamed(**THINKS, tools=TOOLS)
    told = [
        (event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in backend.events
    ]
    start, stop = "content_block_start", "content_block_stop"
    assert told == [
        ("message_start", None),
        *[(kind, 0) for kind in (start, "thinking_delta", "signature_delta", stop)],
        *[(kind, 1) for kind in (start, "text_delta", "text_delta", stop)],
        *[(kind, 2) for kind in (start, "input_json_delta", stop)],
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_input_tokens_leave_out_the_cached_ones(ask):
    details = {
        "prompt_tokens_details": {"cached_tokens": 24},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    usage = ask(Backend(content="A", usage=details)).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (6, 24, 7)
    assert usage.output_tokens_details.thinking_tokens == 3


@pytest.mark.parametrize(
    ("answer", "reason", "sequence"),
    [
        ({}, "end_turn", None),
        ({"reason": "length"}, "max_tokens", None),
        ({"reason": "content_filter"}, "refusal", None),
        ({"refusal": "No"}, "refusal", None),
        ({"stop": "END"}, "stop_sequence", "END"),
        ({"stop": "<|im_end|>"}, "end_turn", None),
    ],
)
def test_a_message_says_why_it_ended(ask, answer, reason, sequence):
    message = ask(Backend(content="A", **answer), stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_thinking_that_was_not_asked_for_is_not_shown(ask):
    assert kinds(ask(Backend(reasoning_content="Hm", content="A"))) == ["text"]


def test_omitted_thinking_is_not_shown_but_reaches_the_next_turn(ask):
    backend = Backend(reasoning_content="Hm, é", content="A")
    first = ask(backend, thinking={"type": "adaptive", "display": "omitted"})
    assert first.content[0].thinking == ""
    ask(backend, messages=[QUESTION, {"role": "assistant", "content": first.content}, QUESTION])
    assert backend.chats[1]["messages"][1]["reasoning_content"] == "Hm, é"


PREFILLED = [QUESTION, {"role": "assistant", "content": "One,"}]


@pytest.mark.parametrize("thought", ["", "Hm"])
def test_a_whole_answer_does_not_repeat_the_prefill(thought):
    blocks = [{"type": "thinking", "thinking": thought, "signature": "s"}, {"type": "text", "text": "One,"}]
    backend = Backend(reasoning_content=f"{thought}\n", content="One, two")
    message = backend.whole(messages=[QUESTION, {"role": "assistant", "content": blocks}])
    assert [block.text for block in message.content] == [" two"]


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_what_follows_a_prefill_is_text(ask, field):
    assert ask(Backend(**{field: " two"}), messages=PREFILLED).content[0].text == " two"


def test_a_demanded_call_is_the_first_block(ask):
    backend = Backend(content="Sure.", tool_calls=[call("{}")])
    assert kinds(ask(backend, tools=TOOLS, tool_choice={"type": "tool", "name": "Read"})) == ["tool_use"]


def test_white_space_is_a_block_only_when_it_is_the_answer(ask):
    backend = Backend(reasoning_content="\n", content="\n\n", tool_calls=[call("{}")])
    assert kinds(ask(backend, **THINKS, tools=TOOLS)) == ["tool_use"]
    assert ask(Backend(content="\n")).content[0].text == "\n"


def test_the_helpers_parse_a_structured_answer(ask):
    class City(pydantic.BaseModel):
        name: str

    backend = Backend(content='{"name": "Paris"}')
    assert ask(backend, output_format=City).parsed_output == City(name="Paris")
    assert backend.chats[0]["response_format"]["json_schema"]["schema"]["required"] == ["name"]


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ('{"file_path": "/et', {"reason": "length"}),
        ("", {"reason": "length"}),
        ('{"file_path": "/et"}', {"reason": "length"}),
        ('{"file_path": "/et"}', {"reason": "tool_calls", "usage": {"completion_tokens": 100}}),
    ],
)
def test_a_cut_call_is_left_out_even_if_the_engine_closed_its_json(ask, arguments, ending):
    message = ask(Backend(tool_calls=[call("{}"), call(arguments, "b")], **ending), tools=TOOLS)
    assert ([block.id for block in message.content], message.stop_reason) == (["a"], "max_tokens")


@pytest.mark.parametrize(
    "bad", [*(call(each, "b") for each in ('{"a": ', "[1]", "null", "{}{}")), call("{}", "b", "")]
)
def test_a_malformed_call_fails_the_answer_before_any_call_is_given(ask, bad):
    backend = Backend(tool_calls=[call("{}"), bad])
    with pytest.raises(anthropic.APIStatusError, match="the model wrote a tool call"):
        ask(backend, tools=TOOLS)
    assert [event["type"] for event in backend.events] in ([], ["message_start", "error"])


def test_an_engine_that_ignores_a_demanded_call_fails_the_answer(ask):
    with pytest.raises(anthropic.APIStatusError, match="`tool_choice` demands"):
        ask(Backend(content="A"), tools=TOOLS, tool_choice={"type": "any"})


def test_only_one_call_is_given_when_parallel_ones_are_disabled(ask):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = ask(Backend(tool_calls=[call("{}"), call("{}", "b")]), tools=TOOLS, tool_choice=choice)
    assert [block.id for block in message.content] == ["a"]


def test_a_call_never_repeats_an_id_of_the_conversation(ask):
    earlier = [
        {"role": "assistant", "content": [use("a", "Read")]},
        {"role": "user", "content": [result("a", "A")]},
    ]
    message = ask(Backend(tool_calls=[call("{}")]), tools=TOOLS, messages=[QUESTION, *earlier])
    assert message.content[0].id.startswith("toolu_")


@pytest.mark.parametrize(
    "answer", [{"reasoning_content": "x" * 80}, {"tool_calls": [call("{" + " " * 78 + "}")]}]
)
def test_a_stream_pings_while_it_holds_pieces_back(answer):
    backend = Backend(**answer)
    backend.streamed(tools=TOOLS)
    assert backend.events.count({"type": "ping"}) == 80 // PIECES_A_PING


def test_a_request_that_only_warms_the_cache_gets_no_content(ask):
    message = ask(Backend("length", content="A"), max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
