"""Answers that have to follow a schema, from a model that would otherwise write a sentence."""

from typing import Literal

from pydantic import BaseModel

from tests.clients.official import chat, message, response, whole_and_streamed
from tests.clients.small_models import CHAT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(BaseModel):
    """What the model is asked for."""

    city: Literal["Paris", "Rome"]


PARIS = Capital(city="Paris")


class StructuredOutput:
    """Tests the official clients' `parse`, and the same through their `stream`."""

    @whole_and_streamed
    def test_a_chat_obeys_response_format(self, caller, streamed):
        asked = {"model": CHAT, "messages": QUESTION, "max_tokens": 40, "temperature": 0}
        assert chat(caller, streamed, **asked, response_format=Capital).choices[0].message.parsed == PARIS

    @whole_and_streamed
    def test_a_response_obeys_text_format(self, caller, streamed):
        asked = {"model": CHAT, "input": QUESTION, "max_output_tokens": 40, "temperature": 0}
        assert response(caller, streamed, **asked, text_format=Capital).output_parsed == PARIS

    @whole_and_streamed
    def test_a_message_obeys_output_format(self, caller, streamed):
        asked = {"model": CHAT, "messages": QUESTION, "max_tokens": 40, "extra_body": {"temperature": 0}}
        assert message(caller, streamed, **asked, output_format=Capital).parsed_output == PARIS
