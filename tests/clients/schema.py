"""Answers and events of the Responses API, against the Open Responses schema."""

import json

import pytest

from tests.clients.coder import FUNCTION, NAME, QUESTION
from tests.clients.official import whole_and_streamed

CASES = {
    "text": {},
    "call": {"tools": [{"type": "function", **FUNCTION}]},
    "cut": {"max_output_tokens": 5},
}
# The schema has other names for these two than OpenAI's own API and its clients, but the same fields.
_SCHEMA_NAMES = {
    "response.reasoning_text.delta": "response.reasoning.delta",
    "response.reasoning_text.done": "response.reasoning.done",
}


def validate(body):
    """Takes an answer, or an event."""
    from openresponses_types import types  # Here, since it is slow, and every run collects this file.

    if "type" not in body:
        types.ResponseResource.model_validate_json(json.dumps(body), strict=True)
        return
    kind = _SCHEMA_NAMES.get(body["type"], body["type"])
    models = [model for name, model in vars(types).items() if name.endswith("StreamingEvent")]
    by_kind = {each.value: model for model in models for each in model.model_fields["type"].annotation}
    assert kind in by_kind
    by_kind[kind].model_validate_json(json.dumps(body | {"type": kind}), strict=True)


def events_of(text):
    """The events of a stream, each of which has to be named as its type is."""
    events = []
    for block in text.strip().split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.splitlines() if not line.startswith(":"))
        if fields and fields["data"] != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields["event"] == events[-1]["type"]
    return events


def _sent(caller, **asked):
    create = caller.openai.responses.with_streaming_response.create
    with create(model=NAME, input=[QUESTION], **asked) as answer:
        return answer.text()


class ResponsesSchema:
    """Tests what is on the wire, since the official client accepts an answer that lacks fields."""

    @pytest.mark.parametrize("case", CASES)
    def test_a_response_is_valid(self, caller, case):
        validate(json.loads(_sent(caller, **CASES[case])))

    @pytest.mark.parametrize("case", CASES)
    def test_the_events_of_a_response_are_valid_and_add_up_to_it(self, caller, case):
        events = events_of(_sent(caller, **CASES[case], stream=True))
        for event in events:
            validate(event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[0]["type"] == "response.created"
        output = events[-1]["response"]["output"]
        assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
        for event in events:
            if "item_id" in event:
                assert event["item_id"] == output[event["output_index"]]["id"]

    @whole_and_streamed
    def test_a_cut_response_is_incomplete(self, caller, streamed):
        cut = caller.openai.responses.create(model=NAME, input=[QUESTION], stream=streamed, **CASES["cut"])
        if streamed:
            *_, last = cut
            assert last.type == "response.incomplete"
            cut = last.response
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (cut.output_text, cut.output[-1].status) == ("Hello", "incomplete")
