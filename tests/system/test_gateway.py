"""The official clients against two real llama.cpp replicas."""

import os
import re
import signal
from operator import mul

import anthropic
import httpx
import openai
import pytest

from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api
from llmgw.proto.routes import RouteTable
from llmgw.proto.runner import REPLICA_HEADER, STATUS_PATH
from llmgw.security.credentials import Credentials
from llmgw.security.identity import node_tls_name
from tests.support.cluster import EMBED, ONE_THREAD, PLAIN_HTTP, Cluster, alive, chat_model
from tests.support.waiting import until

MODEL = "org/chat:v1"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LENGTH = 40
# A model this small is sure of little but a list that it has only to go on with.
DAYS = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, "


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    timings = {"engine_backoff": "0.1s"}
    with Cluster(tmp_path_factory.mktemp("gateway"), shared_cache, timings=timings) as cluster:
        cluster.start(["n1"])
        cluster.apply(
            chat_model(MODEL, replicas=2, aliases=["chat"]),
            {"name": "embed", "source": EMBED, "profiles": ONE_THREAD},
        )
        until(cluster.answers, "the first answer")
        yield cluster


@pytest.fixture
def key(cluster, request):
    return cluster.admin.post("/keys", {"name": request.node.name[5:40].strip("_")})


def used(cluster, key, requests):
    def look():
        rows = [row for row in cluster.get("/usage") if row["key"] == key["name"]]
        return rows and rows[0]["requests"] >= requests and rows[0]

    row = until(look, "the usage")
    return row["model"], row["prompt_tokens"], row["completion_tokens"]


def test_anthropics_client_asks_streams_and_is_counted(cluster, key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    url = cluster.url.removesuffix("/v1")
    client = anthropic.Anthropic(base_url=url, api_key=key["key"], max_retries=0, http_client=http)
    assert client.models.retrieve(MODEL).id == MODEL
    asked = {"model": "chat", "messages": QUESTION, "max_tokens": 10, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**asked)
    with client.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    assert "Paris" in whole.content[0].text
    assert "Paris" in streamed.content[0].text
    prompt = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    made = whole.usage.output_tokens + streamed.usage.output_tokens
    assert used(cluster, key, 2) == (MODEL, 2 * prompt, made)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        client.messages.create(**asked | {"messages": [{"role": "user", "content": "a b " * 600}]})
    assert caught.value.body["type"] == "error"


def test_openais_client_gets_responses_and_an_unasked_usage_is_counted_but_not_shown(cluster, key):
    client = cluster.client(key["key"])
    asked = {"model": MODEL, "input": QUESTION[0]["content"], "max_output_tokens": 10, "temperature": 0}
    whole = client.responses.create(**asked)
    *events, last = client.responses.create(**asked, stream=True)
    assert "Paris" in whole.output_text
    assert "Paris" in "".join(event.delta for event in events if event.type == "response.output_text.delta")
    chunks = list(client.chat.completions.create(model=MODEL, messages=QUESTION, max_tokens=3, stream=True))
    assert all(chunk.choices and not chunk.usage and not chunk.model_extra for chunk in chunks)
    made = whole.usage.output_tokens + last.response.usage.output_tokens + 3
    assert used(cluster, key, 3) == (MODEL, 3 * whole.usage.input_tokens, made)


def test_an_aborted_stream_is_counted_as_far_as_it_got(cluster, key):
    create = cluster.client(key["key"]).chat.completions.create
    asked = {"model": MODEL, "messages": QUESTION, "extra_body": {"ignore_eos": True}}
    prompt = cluster.client().chat.completions.create(**asked, max_tokens=1).usage.prompt_tokens
    with create(**asked, max_tokens=900, stream=True) as stream:
        for _ in range(6):
            next(stream)
    _, counted_prompt, made = used(cluster, key, 1)
    assert counted_prompt == prompt
    assert 5 <= made < 900


def test_embeddings_come_in_order_and_are_counted(cluster, key):
    texts = ["a cat", "a kitten", "a tax return"]
    answer = cluster.client(key["key"]).embeddings.create(model="embed", input=texts)
    cat, kitten, tax = (each.embedding for each in answer.data)
    assert sum(map(mul, cat, kitten)) > sum(map(mul, cat, tax))
    assert used(cluster, key, 1) == ("embed", answer.usage.prompt_tokens, 0)


def test_a_key_is_known_as_soon_as_the_server_has_answered(cluster):
    gateway = Credentials(cluster.folder / "gateway" / "pki")
    with dial_blocking(cluster.agent_api, gateway) as channel:
        revisions = []
        for number in range(3):
            client = cluster.client(cluster.admin.post("/keys", {"name": f"new-{number}"})["key"])
            assert client.models.retrieve("chat").id == "chat"
            revisions.append(int(channel.unary_unary(agent_api.REVISION)(b"")))
        table = RouteTable.model_validate_json(next(channel.unary_stream(agent_api.ROUTES)(b"")))
    assert revisions == sorted(set(revisions))
    assert table.revision > revisions[-2]
    with pytest.raises(openai.NotFoundError, match="did you mean chat"):
        client.models.retrieve("chta")


def test_each_turn_of_a_chat_finds_the_one_before_in_its_replicas_cache(cluster):
    create = cluster.client().chat.completions.create
    chats = [[{"role": "system", "content": f"{name} is who you are."}] for name in ("Ann", "Bo", "Cy", "Di")]
    before = [0] * len(chats)
    # In this order, round robin would send every second turn to the other replica.
    for number in (0, 1, 2, 3, 1, 0, 3, 2):
        chats[number].append({"role": "user", "content": "Name a colour of the sea and of the sky."})
        answer = create(model="chat", messages=chats[number], max_tokens=1)
        chats[number].append({"role": "assistant", "content": "Blue."})
        assert answer.usage.prompt_tokens_details.cached_tokens >= before[number]
        before[number] = answer.usage.prompt_tokens


def both_replicas(cluster):
    """Their engines' pids, once the gateway uses both."""
    create = cluster.client().completions.with_raw_response.create

    def look():
        asked = {create(model="chat", prompt="Hi", max_tokens=1).headers["x-llmgw-replica"] for _ in range(2)}
        pids = {replica["id"]: replica["shards"][0]["pid"] for replica in cluster.replicas(MODEL)}
        return len(asked) == 2 and all(pid and alive(pid) for pid in pids.values()) and pids

    return until(look, "both replicas")


def test_a_completion_survives_kill_9_of_its_engine(cluster, key):
    asked = {"model": "chat", "prompt": DAYS * 3 + "Monday", "max_tokens": LENGTH, "temperature": 0}
    asked["extra_body"] = {"ignore_eos": True}
    uncut, pids = cluster.client().completions.create(**asked), both_replicas(cluster)
    stream = cluster.client(key["key"]).completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    chunks = [next(stream) for _ in range(4)]
    os.kill(pids[stream.response.headers["x-llmgw-replica"]], signal.SIGKILL)
    chunks += stream

    choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    assert "".join(choice.text for choice in choices) == uncut.choices[0].text
    assert len({chunk.id for chunk in chunks}) == 1
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (uncut.usage.prompt_tokens, LENGTH)
    assert used(cluster, key, 1) == (MODEL, uncut.usage.prompt_tokens, LENGTH)
    # An uncut stream would have llama.cpp's timings here.
    assert not chunks[-1].model_extra


def test_a_client_reads_one_whole_answer_across_kill_9_of_its_engine(cluster, key):
    messages = [
        {"role": "user", "content": "List the days."},
        {"role": "assistant", "content": DAYS * 3 + "Monday"},
    ]
    asked = {"model": "chat", "messages": messages, "max_tokens": LENGTH, "temperature": 0}
    uncut = cluster.client().chat.completions.create(**asked, extra_body={"ignore_eos": True})
    pids = both_replicas(cluster)
    stream = cluster.client(key["key"]).chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
    )
    chunks = [next(stream) for _ in range(4)]
    os.kill(pids[stream.response.headers["x-llmgw-replica"]], signal.SIGKILL)
    *chunks, last = [*chunks, *stream]

    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    # Unstreamed, llama.cpp repeats what it was given of the answer.
    assert messages[-1]["content"] + text == uncut.choices[0].message.content
    assert {chunk.id for chunk in chunks} == {last.id}
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == [
        "length"
    ]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (uncut.usage.prompt_tokens, LENGTH)
    assert used(cluster, key, 1) == (MODEL, uncut.usage.prompt_tokens, LENGTH)
    # An uncut stream would have llama.cpp's timings here.
    assert not last.model_extra
    assert "Wednesday" not in cluster.output("gateway")


def test_runners_refuse_a_revoked_gateway_also_with_no_agent_and_no_server(cluster, tmp_path):
    cluster.run("server", "issue-gateway", "edge", "--out", tmp_path / "edge")
    edge = Credentials(tmp_path / "edge" / "gateway" / "pki")
    with dial_blocking(cluster.agent_api, edge) as channel:
        table = RouteTable.model_validate_json(next(channel.unary_stream(agent_api.ROUTES)(b"")))
    runner = table.routes[0].replicas[0]
    url, headers = f"https://{runner.host}:{runner.port}{STATUS_PATH}", {REPLICA_HEADER: runner.id}
    with httpx.Client(verify=edge.client_context(), headers=headers, trust_env=False) as http:

        def status():
            return http.get(url, extensions={"sni_hostname": node_tls_name("n1")}).status_code

        assert status() == 200
        cluster.run("server", "revoke-gateway", "edge")
        until(lambda: status() == 403)
        cluster.kill("server", signal.SIGTERM)
        cluster.kill("n1")
        assert (status(), bool(cluster.answers())) == (403, True)
    cluster.start_server()
    cluster.start_agent("n1")


def test_a_request_is_found_by_its_id_and_the_models_page_says_where_the_time_went(cluster, key):
    def ask(**more):
        body = {"model": "chat", "messages": QUESTION, "max_tokens": 5, **more}
        headers = {"x-api-key": key["key"]}
        return httpx.post(f"{cluster.url}/chat/completions", json=body, headers=headers, **PLAIN_HTTP)

    # Of three, one goes to a replica that has had the prompt.
    again = max((ask() for _ in range(3)), key=lambda each: each.json()["timings"]["cache_n"])
    too_long = ask(messages=[{"role": "user", "content": DAYS * 100}])
    id, usage = again.headers["x-request-id"], again.json()["usage"]
    until(lambda: cluster.admin.get("/requests", id=too_long.headers["x-request-id"]), "the log")
    [row] = cluster.ctl("requests", "--id", id)
    assert (row["key"], row["model"], row["replica"]) == (key["name"], MODEL, again.headers[REPLICA_HEADER])
    assert (row["prompt_tokens"], row["completion_tokens"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )
    assert row["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert row["queue_ms"] < row["first_token_ms"] <= row["total_ms"]
    [refused] = cluster.admin.get("/requests", key=key["name"], failed="true")
    assert (refused["status"], refused["error"]) == (400, "context_length_exceeded")

    used(cluster, key, 3)
    headers = {"authorization": f"Bearer {(cluster.folder / 'admin.token').read_text().strip()}"}
    page = httpx.get(
        f"{cluster.admin_url}/admin/model", params={"name": MODEL}, headers=headers, **PLAIN_HTTP
    )
    assert "of their time in the" in page.text
    assert re.search(r"Prompt cached</dt><dd>[1-9][0-9]?%", page.text)
