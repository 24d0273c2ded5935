"""Second and late instructions, under chat templates that keep, drop or refuse them."""

import asyncio
import json

import pytest

from llmgw.gateway import system_messages, template_probe
from llmgw.gateway.backends import Backend
from llmgw.gateway.system_messages import may_have_a_late_one
from tests.gateway.harness import HELLO, route
from tests.gateway.scripted import Whole, counts
from tests.gateway.test_translating import completion, refusal

LATE = [("system", "a"), ("user", "b"), ("assistant", "c"), ("system", "d"), ("user", "e")]
FOLDED = [("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d\n\ne")]


def showing(is_shown):
    """A template that shows the messages for whose place and role `is_shown` holds."""

    def answer(messages):
        shown = [each["content"] for place, each in enumerate(messages) if is_shown(place, each["role"])]
        return Whole({"usage": counts(len("".join(shown)), 1)})

    return answer


KEEPS_ALL = showing(lambda place, role: True)
TEMPLATES = {
    "first only": showing(lambda place, role: place == 0 or role in ("user", "assistant")),
    "last only": showing(lambda place, role: place > 1),
    "refuses": lambda _: refusal("System message must be at the beginning.", 500),
    "busy": lambda _: refusal("Try later.", 503),
}


def messages_of(said):
    return [{"role": role, "content": content} for role, content in said]


def sent(gateway, script, said, path="/v1/chat/completions", field="messages"):
    script.answers.append([completion()])
    gateway.http.post(path, json={"model": "chat", field: messages_of(said)}).raise_for_status()
    return [(each["role"], each["content"]) for each in script.seen[-1].body["messages"]]


@pytest.mark.parametrize("engine", ["vllm", None])
@pytest.mark.parametrize("template", TEMPLATES)
def test_an_instruction_that_might_be_lost_joins_the_users_turn(gateway, script, engine, template):
    script.template = TEMPLATES[template]
    gateway.serve(route("chat", script.backend(engine), apis=None if engine else ["chat"]))
    assert sent(gateway, script, LATE) == sent(gateway, script, LATE, "/v1/responses", "input") == FOLDED
    assert sent(gateway, script, [("system", "a"), ("system", "b"), ("user", "c")]) == [
        ("system", "a\n\nb"),
        ("user", "c"),
    ]


@pytest.mark.parametrize("engine", ["vllm", None])
def test_a_template_that_keeps_them_gets_them_unchanged_and_is_probed_once(gateway, script, engine):
    script.template = KEEPS_ALL
    gateway.serve(route("chat", script.backend(engine)))
    assert (sent(gateway, script, LATE[:2]), script.probed) == (LATE[:2], [])
    assert sent(gateway, script, LATE) == sent(gateway, script, LATE) == LATE
    assert len(script.probed) == 4


async def test_requests_share_the_probe_of_a_slow_backend_and_do_not_wait_for_its_end(monkeypatch):
    answer, probes = asyncio.Event(), []

    async def keeps_all(*_):
        probes.append(asyncio.current_task())
        return await answer.wait()

    monkeypatch.setattr(template_probe, "_keeps_all", keeps_all)
    monkeypatch.setattr(system_messages, "with_none_late", lambda _: "folded")
    backend = Backend("b", None, None, is_replica=True)
    for _ in range(2):
        fitting = (template_probe.fitted(backend, "m", "as sent", 0.01) for _ in range(20))
        assert set(await asyncio.gather(*fitting)) == {"folded"}
    answer.set()
    await probes[0]
    assert (await template_probe.fitted(backend, "m", "as sent", 0.01), len(probes)) == ("as sent", 1)


def test_a_backend_that_was_busy_is_probed_again(gateway, script):
    script.template = TEMPLATES["busy"]
    gateway.serve(route("chat", script.backend("vllm")))
    assert sent(gateway, script, LATE) == FOLDED
    script.template = KEEPS_ALL
    assert sent(gateway, script, LATE) == LATE


@pytest.mark.parametrize(
    ("template", "role"),
    [
        (KEEPS_ALL, "developer"),
        (lambda _: refusal("Use max_completion_tokens."), "developer"),
        (showing(lambda place, role: role != "developer"), "system"),
    ],
    ids=["keeps", "will not tell", "drops"],
)
def test_an_endpoint_gets_a_developer_message_unless_it_would_drop_it(gateway, script, template, role):
    script.template = template
    gateway.serve(route("chat", script.backend()))
    assert sent(gateway, script, [("developer", "a"), ("user", "b")]) == [(role, "a"), ("user", "b")]


def test_the_backend_that_takes_over_is_probed_too(gateway, script):
    script.template = lambda messages: (KEEPS_ALL if not script.seen else TEMPLATES["first only"])(messages)
    gateway.serve(route("chat", script.backend("vllm"), script.backend("vllm")))
    script.answers.append([refusal("Stopping.", 503)])
    assert sent(gateway, script, LATE) == FOLDED
    assert script.seen[0].body["messages"] == messages_of(LATE)


def test_tokens_are_counted_of_the_chat_as_it_would_be_sent(gateway, script):
    script.template = TEMPLATES["first only"]
    gateway.serve(route("chat", script.backend("vllm")))
    script.answers.append([Whole({"tokens": [1]})])
    gateway.http.post("/tokenize", json={"model": "chat", "messages": messages_of(LATE)}).raise_for_status()
    assert script.seen[0].body["messages"] == messages_of(FOLDED)


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 4}, {"sort_keys": True}])
def test_a_late_one_is_found_however_the_json_is_written(style):
    def found(messages):
        return may_have_a_late_one(json.dumps({"messages": messages}, **style).encode())

    first = messages_of(LATE[:1])
    assert (found(HELLO), found(first + HELLO)) == (False, False)
    assert (found(HELLO + first), found(first + first)) == (True, True)
