"""What reaches the model's prompt, and how many tokens it is."""

import pytest

from tests.clients.coder import ANTHROPIC_TOOL, NAME, QUESTION
from tests.clients.official import prompt_tokens
from tests.support.real_engines.tool_caller import GREETING, REPORT

MARKER = "<tool_response>"
"""The model says REPORT only if this is in its prompt, so the answer shows that a message was not dropped."""
SYSTEM = {"role": "system", "content": "You write code."}
ANSWER = {"role": "assistant", "content": GREETING}

each_role = pytest.mark.parametrize("role", ["system", "developer"])
each_place = pytest.mark.parametrize("place", ["second", "late"])


def _turns(role, place):
    """What follows the first system message."""
    instruction = {"role": role, "content": MARKER}
    return [instruction, QUESTION] if place == "second" else [QUESTION, ANSWER, instruction, QUESTION]


class LateInstructions:
    """Tests messages that the model's template would refuse."""

    @each_role
    @each_place
    def test_a_chat_takes_another_instruction(self, caller, role, place):
        answer = caller.openai.chat.completions.create(model=NAME, messages=[SYSTEM, *_turns(role, place)])
        assert answer.choices[0].message.content == REPORT

    @each_role
    @each_place
    def test_a_response_takes_another_instruction(self, caller, role, place):
        asked = {"model": NAME, "instructions": SYSTEM["content"], "input": _turns(role, place)}
        assert caller.openai.responses.create(**asked).output_text == REPORT

    @each_place
    def test_a_message_takes_another_instruction(self, caller, place):
        asked = {"model": NAME, "system": SYSTEM["content"], "messages": _turns("system", place)}
        assert caller.anthropic.messages.create(**asked, max_tokens=100).content[-1].text == REPORT


_CALL = {"type": "tool_use", "id": "toolu_1", "name": ANTHROPIC_TOOL["name"], "input": {"city": "Paris"}}
_RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "sunny"}
COUNTED = {
    "question": {"messages": [QUESTION]},
    "late-system": {"system": SYSTEM["content"], "messages": _turns("system", "late")},
    "no-thinking": {"messages": [QUESTION], "thinking": {"type": "disabled"}},
    "tools": {
        "tools": [ANTHROPIC_TOOL],
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [_CALL]},
            {"role": "user", "content": [_RESULT]},
        ],
    },
}


def _tokenize(cluster, caller, **asked):
    url = f"{cluster.url.removesuffix('/v1')}/tokenize"
    return caller.openai.post(url, body={"model": NAME, **asked}, cast_to=object)


class TokenCounts:
    """Tests the counts by which an agent decides when to compact."""

    @pytest.mark.parametrize("case", COUNTED)
    def test_count_tokens_gives_the_input_of_the_same_message(self, caller, case):
        counted = caller.anthropic.messages.count_tokens(model=NAME, **COUNTED[case])
        answer = caller.anthropic.messages.create(model=NAME, **COUNTED[case], max_tokens=1)
        assert counted.input_tokens == prompt_tokens(answer.usage)

    def test_tokenize_gives_the_tokens_of_a_text(self, cluster, caller):
        """The model has a token for each byte, and numbers them from `!`."""
        answer = _tokenize(cluster, caller, prompt="xyz")
        assert (answer["count"], answer["tokens"]) == (3, [ord(letter) - ord("!") for letter in "xyz"])

    def test_tokenize_gives_the_prompt_of_the_same_chat(self, cluster, caller):
        messages = [SYSTEM, *_turns("developer", "late")]
        answer = _tokenize(cluster, caller, messages=messages)
        usage = caller.openai.chat.completions.create(model=NAME, messages=messages, max_tokens=1).usage
        assert answer["count"] == len(answer["tokens"]) == usage.prompt_tokens
