"""What a client is told when it asks more of a model than the model can do."""

import anthropic
import openai
import pytest

from tests.clients.coder import ANTHROPIC_TOOL, FUNCTION
from tests.clients.official import chat, message, response, whole_and_streamed
from tests.clients.small_models import CHAT, CONTEXT, EMBED, TOO_LONG

LONG = [{"role": "user", "content": TOO_LONG}]
SHORT = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
# What coding agents ask for on every turn.
MAX_TOKENS = 32000


class Overflows:
    """Tests the codes and words by which agents know that they have to compact."""

    @whole_and_streamed
    @pytest.mark.parametrize(("ask", "field"), [(chat, "messages"), (response, "input")])
    def test_an_overflow_has_openais_code(self, caller, streamed, ask, field):
        with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as refused:
            ask(caller, streamed, model=CHAT, **{field: LONG})
        assert refused.value.code == "context_length_exceeded"

    @whole_and_streamed
    def test_an_overflow_has_anthropics_words(self, caller, streamed):
        words = rf"prompt is too long: \d+ tokens > {CONTEXT} maximum"
        with pytest.raises(anthropic.BadRequestError, match=words) as refused:
            message(caller, streamed, model=CHAT, messages=LONG, max_tokens=100)
        assert refused.value.body["error"]["type"] == "invalid_request_error"

    @pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
    def test_a_chat_may_ask_for_more_tokens_than_fit(self, caller, field):
        answer = chat(caller, True, model=CHAT, messages=SHORT, temperature=0, **{field: MAX_TOKENS})
        assert "Paris" in answer.choices[0].message.content

    def test_a_response_may_ask_for_more_tokens_than_fit(self, caller):
        answer = response(caller, True, model=CHAT, input=SHORT, temperature=0, max_output_tokens=MAX_TOKENS)
        assert "Paris" in answer.output_text

    def test_a_message_may_ask_for_more_tokens_than_fit(self, caller):
        asked = {"model": CHAT, "messages": SHORT, "extra_body": {"temperature": 0}}
        assert "Paris" in message(caller, True, **asked, max_tokens=MAX_TOKENS).content[0].text

    def test_an_embedding_takes_max_model_len_tokens_and_refuses_more(self, caller, request):
        limit = caller.openai.models.retrieve(EMBED).max_model_len
        if request.node.get_closest_marker("sglang"):
            limit -= 7  # It keeps these back.
        longest = "a " * (limit - 2)  # The model puts a token on each side.
        assert caller.openai.embeddings.create(model=EMBED, input=longest).usage.prompt_tokens == limit
        with pytest.raises(openai.BadRequestError, match=f"{limit}|{limit + 1}"):
            caller.openai.embeddings.create(model=EMBED, input=["A cat.", f"{longest}a"])


class Tasks:
    """Tests that a client can learn what a model is for, and is told when it asks for something else."""

    def test_the_list_of_models_has_their_tasks_and_contexts(self, caller):
        models = {model.id: model for model in caller.openai.models.list()}
        assert (models[CHAT].task, models[CHAT].max_model_len) == ("generate", CONTEXT)
        assert models[EMBED].task == "embed"

    def test_a_chat_with_an_embedding_model_is_refused_in_each_api(self, caller):
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            caller.openai.chat.completions.create(model=EMBED, messages=SHORT)
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            caller.openai.responses.create(model=EMBED, input=SHORT)
        with pytest.raises(anthropic.BadRequestError, match="/v1/embeddings"):
            caller.anthropic.messages.create(model=EMBED, messages=SHORT, max_tokens=1)

    def test_tools_for_a_model_that_cannot_call_them_are_refused_in_each_api(self, caller):
        with pytest.raises(openai.BadRequestError, match="call tools"):
            tools = [{"type": "function", "function": FUNCTION}]
            caller.openai.chat.completions.create(model=CHAT, messages=SHORT, tools=tools, max_tokens=1)
        with pytest.raises(openai.BadRequestError, match="call tools"):
            tools = [{"type": "function", **FUNCTION}]
            caller.openai.responses.create(model=CHAT, input=SHORT, tools=tools, max_output_tokens=1)
        with pytest.raises(anthropic.BadRequestError, match="call tools"):
            caller.anthropic.messages.create(model=CHAT, messages=SHORT, tools=[ANTHROPIC_TOOL], max_tokens=1)
