"""A LoRA adapter is called by its own name, on the replicas of its model."""

import openai
import pytest

from tests.gateway.harness import HELLO, KEY, entry, route, text_of
from tests.gateway.scripted import DONE, DROP, chunk

ANSWER = [chunk("a", finish="stop"), DONE]
BOTH = ("legal", "sql")


def scales(*each):
    return [{"id": number, "scale": scale} for number, scale in enumerate(each)]


def ask(gateway, model, client=None):
    return text_of(
        (client or gateway.client).chat.completions.create(model=model, messages=HELLO, stream=True)
    )


@pytest.mark.parametrize(
    ("engine", "chosen_by", "none"),
    [
        ("vllm", {"model": "sql"}, {}),
        ("sglang", {"model": "chat:adapter1"}, {}),
        ("llamacpp", {"model": "chat", "lora": scales(0, 1)}, {"lora": scales(0, 0)}),
    ],
)
def test_each_engine_is_told_the_adapter_in_its_own_way_also_after_a_cut(
    gateway, script, engine, chosen_by, none
):
    gateway.serve(route("chat", *(script.backend(engine, adapters=BOTH) for _ in "ab"), adapters=BOTH))
    script.answers += [[chunk("a"), DROP], ANSWER, ANSWER]
    assert (ask(gateway, "sql"), ask(gateway, "chat")) == ("aa", "a")
    chosen = [{key: seen.body[key] for key in ("model", "lora") if key in seen.body} for seen in script.seen]
    assert chosen == [chosen_by, chosen_by, {"model": "chat"} | none]


def test_during_an_update_only_a_replica_that_has_the_adapter_is_asked(gateway, script):
    old, new = script.backend("llamacpp"), script.backend("llamacpp", adapters=("sql",))
    gateway.serve(route("chat", old, new, adapters=["sql"]))
    script.answers += [ANSWER] * 4
    for _ in range(4):
        ask(gateway, "sql")
    assert {seen.backend for seen in script.seen} == {new.id}


def test_an_adapter_that_no_replica_has_yet_is_named(gateway, script):
    gateway.serve(route("chat", script.backend("vllm"), adapters=["sql"]))
    with pytest.raises(openai.InternalServerError, match="has loaded the adapter 'sql' yet"):
        ask(gateway, "sql")


def test_an_api_whose_own_route_ignores_adapters_gets_them_as_a_chat(gateway, script):
    gateway.serve(route("chat", script.backend("llamacpp", adapters=BOTH), adapters=BOTH))
    script.answers.append(ANSWER)
    list(gateway.anthropic.messages.create(model="sql", messages=HELLO, max_tokens=9, stream=True))
    assert (script.seen[0].path, script.seen[0].body["lora"]) == ("/v1/chat/completions", scales(0, 1))


@pytest.mark.parametrize(("allowed", "listed"), [("chat", ["chat", *BOTH]), ("sql", ["sql"])])
def test_a_key_for_a_model_has_its_adapters_and_a_key_for_an_adapter_has_no_more(
    gateway, script, allowed, listed
):
    chat = route("chat", script.backend("vllm", adapters=BOTH), adapters=BOTH)
    gateway.serve(chat, keys=[entry(KEY, models=[allowed])])
    assert [model.id for model in gateway.client.models.list()] == listed
