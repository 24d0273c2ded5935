"""What the gateway refuses by itself, and what it tells a client of its request and its limits."""

import json

import pytest

from llmgw.gateway.body import Body
from llmgw.gateway.prefixes import chain_of
from tests.gateway.harness import HELLO, KEY, entry, route
from tests.gateway.scripted import DONE, Whole, chunk, counts

TOOL = {"type": "function", "function": {"name": "f"}}
VECTORS = Whole({"data": [[0.5]], "usage": counts(1, 0)})


@pytest.mark.parametrize("given", [[1, 2], [[1], [2]], ["a]\\", [2]], [-1]])
def test_token_ids_are_refused_unless_the_model_opts_in(gateway, script, given):
    gateway.serve(route("plain", script.backend()), route("opted", script.backend(), token_ids=True))
    refused = gateway.http.post("/v1/embeddings", json={"model": "plain", "input": given})
    assert (refused.status_code, "check_embedding_ctx_length=False" in refused.text) == (400, True)
    for model, input in (("opted", given), ("plain", "[1, 2]"), ("plain", ["1", '", [2']), ("plain", [])):
        script.answers.append([VECTORS])
        assert gateway.http.post("/v1/embeddings", json={"model": model, "input": input}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", {"model": "embedder", "messages": HELLO}, "call it at /v1/embeddings"),
        (
            "messages",
            {"model": "plain", "messages": HELLO, "thread": {"type": "create"}},
            "thread_unsupported_request",
        ),
        (
            "chat/completions",
            {"model": "plain", "messages": HELLO, "functions": [{}]},
            "send them as `tools`",
        ),
        ("messages", {"model": "embedder", "messages": HELLO}, "call it at /v1/embeddings"),
        (
            "chat/completions",
            {"model": "plain", "messages": HELLO, "tools": [TOOL]},
            "cannot call tools: why",
        ),
        (
            "responses",
            {"model": "plain", "input": "x", "tools": [{"type": "function", "name": "f"}]},
            "cannot call",
        ),
        ("responses", {"model": "plain", "input": "x", "previous_response_id": "r"}, "stores no prompts"),
    ],
)
def test_what_a_model_cannot_do_is_a_400_that_says_so(gateway, script, path, body, words):
    gateway.serve(
        route("embedder", script.backend("vllm"), task="embed"),
        route("plain", script.backend("vllm", no_tools="why")),
    )
    refused = gateway.http.post(f"/v1/{path}", json=body)
    assert (refused.status_code, words in refused.text, script.seen) == (400, True, [])


@pytest.mark.parametrize(
    ("no_seed", "more", "status"),
    [("why", {}, 400), ("why", {"temperature": 0}, 200), ("why", {"seed": None}, 200), ("", {}, 200)],
)
def test_a_seed_that_would_be_ignored_is_refused(gateway, script, no_seed, more, status):
    gateway.serve(route("plain", script.backend("sglang", no_seed=no_seed)))
    body = {"model": "plain", "messages": HELLO, "seed": 7, **more}
    assert gateway.http.post("/v1/chat/completions", json=body).status_code == status


@pytest.mark.parametrize("more", [{"tools": []}, {"tools": None}, {"tools": [TOOL], "tool_choice": "none"}])
def test_a_model_with_no_tools_takes_a_request_that_asks_for_no_call(gateway, script, more):
    gateway.serve(route("plain", script.backend("vllm", no_tools="why")))
    assert gateway.http.post(
        "/v1/chat/completions", json={"model": "plain", "messages": HELLO, **more}
    ).is_success


def test_models_have_their_task_and_context_or_null(gateway, script):
    gateway.serve(route("a", task="embed", context=512), route("b", script.backend()))
    listed = gateway.http.get("/v1/models").json()["data"]
    assert [(each["task"], each["max_model_len"]) for each in listed] == [("embed", 512), (None, None)]


def test_every_answer_has_an_id_of_its_own(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.answers.append([chunk("a", finish="stop"), DONE])
    answers = [gateway.post(stream=True), gateway.post(), gateway.post("missing")]
    answers += [gateway.http.get(path) for path in ("/health", "/nowhere", "/v1/models")]
    answers.append(gateway.http.get("/v1/models", headers={"x-long": "x" * 2**17}))
    assert len({each.headers["x-request-id"] for each in answers}) == len(answers)


@pytest.mark.parametrize("stream", [False, True])
def test_limits_are_told_and_cached_tokens_use_none_up(gateway, script, stream):
    key, name = f"{KEY}-{stream}", f"cached-{stream}"
    gateway.serve(route(name, script.backend("vllm")), keys=[KEY, entry(key, rpm=2, tpm=10_000)])
    usage = counts(9000, 5) | {"prompt_tokens_details": {"cached_tokens": 8900}}
    steps = [chunk("a", finish="stop"), chunk(usage=usage), DONE] if stream else [Whole({"usage": usage})]
    script.answers += [steps, steps]

    def ask():
        body = {"model": name, "messages": HELLO, "max_tokens": 10, "stream": stream}
        return gateway.http.post(
            "/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"}
        )

    first, second, third = ask(), ask(), ask()
    assert [each.headers["x-ratelimit-remaining-requests"] for each in (first, second, third)] == [
        "1",
        "0",
        "0",
    ]
    assert (third.status_code, third.headers["x-ratelimit-limit-tokens"]) == (429, "10000")
    assert int(third.headers["x-ratelimit-remaining-tokens"]) == 10_000 - 2 * 105
    gateway.counted(name, 3)
    uses = [use for batch in gateway.agent_api.batches.values() for use in batch.usage if use.model == name]
    assert sum(use.cached_tokens for use in uses) == 2 * 8900


def test_what_does_not_reach_the_prompt_does_not_change_its_prefix():
    def turn(number, *texts):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"}
        messages = [{"role": "user", "content": [{"type": "text", "text": text * 200}]} for text in texts]
        messages[-1]["content"][0]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
        return chain_of(
            Body(json.dumps({"model": "m", "system": [billing], "messages": messages}).encode()), 1
        )

    assert turn(11111, "a")[0] in turn(22222, "a", "b")
    assert turn(11111, "a")[0] not in turn(11111, "c", "b")


def test_requests_with_one_prompt_cache_key_stay_on_one_replica(gateway, script):
    gateway.serve(route("keyed", *(script.backend("vllm") for _ in range(3))))

    def replicas(**more):
        bodies = (
            {"model": "keyed", "messages": [{"role": "user", "content": f"q{n}"}], **more} for n in range(6)
        )
        return {
            gateway.http.post("/v1/chat/completions", json=body).headers["x-llmgw-replica"] for body in bodies
        }

    assert (len(replicas(prompt_cache_key="session")), len(replicas(prompt_cache_key=None))) == (1, 3)
