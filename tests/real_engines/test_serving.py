"""The official clients against real models on the real engines, through the gateway."""

import json
import os
import shutil
import signal

import anthropic
import httpx
import numpy as np
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from tests.artifacts import reference
from tests.clients import suites
from tests.support.cluster import CHAT, EMBED, PLAIN_HTTP, alive
from tests.support.real_engines import checkpoints
from tests.support.real_engines.node import assert_closed, processes_of, serve
from tests.support.waiting import until

# SGLang would read what follows a colon as an adapter's name.
MODEL = "org/chat:v1"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# A model this small is sure of little but a list that it has only to go on with.
DAYS = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 3 + "Monday"
LENGTH = 40


@pytest.fixture(scope="module", autouse=True)
def models(cluster, engine, tmp_path_factory):
    embed = EMBED
    if engine == "sglang":
        # It takes only a BERT model's first token, so it gets a copy whose settings ask for that.
        copy = shutil.copytree(checkpoints.download(EMBED), tmp_path_factory.mktemp("embed") / "first-token")
        (copy / "1_Pooling/config.json").unlink()
        (copy / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
        embed = f"file:{copy}"
    serve(
        cluster,
        {"name": MODEL, "source": CHAT, "engine": engine, "context": 1024, "replicas": 2},
        {"name": "embed", "source": embed, "engine": engine},
        {"name": "rerank", "source": checkpoints.RERANKER, "engine": engine},
    )


def text_of(chunks):
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return "".join(
        choice.delta.content or "" if hasattr(choice, "delta") else choice.text for choice in choices
    )


def test_a_chat_is_answered_whole_and_as_a_stream_whose_usage_is_counted_but_not_shown(caller):
    asked = {"model": MODEL, "messages": QUESTION, "max_tokens": 10, "temperature": 0}
    whole = caller.openai.chat.completions.create(**asked)
    chunks = list(caller.openai.chat.completions.create(**asked, stream=True))
    assert "Paris" in whole.choices[0].message.content
    assert text_of(chunks) == whole.choices[0].message.content
    assert all(chunk.choices and not chunk.usage for chunk in chunks)
    assert caller.usage(2) == (2 * whole.usage.prompt_tokens, 2 * whole.usage.completion_tokens)


def test_a_completion_is_answered_whole_and_as_a_stream(caller):
    asked = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 6, "temperature": 0}
    whole = caller.openai.completions.create(**asked)
    chunks = list(
        caller.openai.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    )
    assert "Paris" in whole.choices[0].text
    assert text_of(chunks) == whole.choices[0].text
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert caller.usage(2) == (2 * 5, 2 * 6)


def test_a_response_is_answered_whole_and_as_a_stream(caller):
    asked = {"model": MODEL, "input": QUESTION[0]["content"], "max_output_tokens": 30, "temperature": 0}
    whole = caller.openai.responses.create(**asked)
    with caller.openai.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    assert "Paris" in whole.output_text
    assert streamed.output_text == whole.output_text
    assert caller.usage(2) == (2 * whole.usage.input_tokens, 2 * whole.usage.output_tokens)


def test_a_message_is_answered_whole_and_as_a_stream(caller):
    asked = {"model": MODEL, "messages": QUESTION, "max_tokens": 10, "extra_body": {"temperature": 0}}
    whole = caller.anthropic.messages.create(**asked)
    with caller.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    assert "Paris" in whole.content[0].text
    assert streamed.content[0].text == whole.content[0].text
    prompt = whole.usage.input_tokens + (whole.usage.cache_read_input_tokens or 0)
    assert caller.usage(2) == (2 * prompt, 2 * whole.usage.output_tokens)


def test_a_prompt_longer_than_the_context_is_the_callers_error_in_each_api(caller):
    long = [{"role": "user", "content": "a b " * 600}]
    with pytest.raises(openai.BadRequestError, match="1024"):
        caller.openai.chat.completions.create(model=MODEL, messages=long)
    with pytest.raises(openai.BadRequestError, match="1024"):
        caller.openai.chat.completions.create(model=MODEL, messages=long, stream=True)
    with pytest.raises(openai.BadRequestError, match="1024"):
        caller.openai.responses.create(model=MODEL, input=long)
    with pytest.raises(anthropic.BadRequestError, match="1024"):
        caller.anthropic.messages.create(model=MODEL, messages=long, max_tokens=1)


def test_a_stream_that_the_client_leaves_is_counted_as_far_as_it_got(cluster, caller):
    asked = {"model": MODEL, "messages": QUESTION, "extra_body": {"ignore_eos": True}}
    prompt = cluster.client().chat.completions.create(**asked, max_tokens=1).usage.prompt_tokens
    with caller.openai.chat.completions.create(**asked, max_tokens=900, stream=True) as stream:
        for _ in range(6):
            next(stream)
    counted_prompt, made = caller.usage(1)
    assert counted_prompt == prompt
    assert 5 <= made < 900


def test_embeddings_are_near_for_texts_of_one_meaning(caller):
    texts = ["A cat sits on the mat.", "A kitten rests on a rug.", "File your tax return by April."]
    answer = caller.openai.embeddings.create(model="embed", input=texts)
    cat, kitten, tax = (np.array(each.embedding) for each in answer.data)
    assert cat @ kitten > cat @ tax + 0.2
    assert caller.usage(1) == (answer.usage.prompt_tokens, 0)


def test_an_embedding_does_not_depend_on_the_texts_before_it(caller):
    """A prefix cache would change it, since an encoder's first tokens attend to its last."""

    def embed(text):
        return caller.openai.embeddings.create(model="embed", input=text).data[0].embedding

    first = embed("On Sunday we went to the river bank.")
    embed("On Sunday we went to the river to fish.")
    assert embed("On Sunday we went to the river bank.") == pytest.approx(first, abs=1e-5)


def test_an_embedding_is_pooled_as_the_models_settings_say_or_the_model_is_refused(cluster, engine, caller):
    if engine == "sglang":
        refused = cluster.apply({"name": "mean", "source": EMBED, "engine": engine}, status=1)
        assert "made with mean pooling" in refused.stderr
    text, folder = "A cat sits on the mat.", checkpoints.download(EMBED)
    definition = json.loads((folder / "tokenizer.json").read_text()) | {"padding": None, "truncation": None}
    tokens = list(Tokenizer.from_str(json.dumps(definition)).compile().encode(text).ids)
    each = reference.token_embeddings(*reference.load(folder), tokens)
    wanted = each[0] if engine == "sglang" else each.mean(axis=0)
    answer = caller.openai.embeddings.create(model="embed", input=text)
    assert np.array(answer.data[0].embedding) @ wanted / np.linalg.norm(wanted) == pytest.approx(1, abs=1e-3)


def test_a_reranker_puts_the_answer_first(caller):
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "France borders on Spain."]
    asked = {"model": "rerank", "query": QUESTION[0]["content"], "documents": documents}
    answer = caller.openai.post("/rerank", body=asked, cast_to=object)
    assert [each["index"] for each in answer["results"]] == [1, 2, 0]
    assert answer["results"][0]["document"]["text"] == documents[1]
    scores = [each["relevance_score"] for each in answer["results"]]
    assert scores == sorted(scores, reverse=True)
    assert answer["usage"]["total_tokens"] > 30
    assert caller.usage(1) == (answer["usage"]["total_tokens"], 0)


def test_an_engine_runs_without_root_and_no_other_process_reaches_a_port_of_it(cluster):
    for replica in cluster.get("/replicas"):
        assert all(process.uids().real != 0 for process in processes_of(replica))
        assert_closed(replica)


@suites.on_each_engine
class TestClients(suites.WithSmallModels):
    """Runs the real clients' tests of schemas, limits and embeddings."""


def both_replicas(cluster):
    """Their engines' pids, once the gateway uses both."""
    create = cluster.client().completions.with_raw_response.create

    def look():
        asked = {create(model=MODEL, prompt="Hi", max_tokens=1).headers["x-llmgw-replica"] for _ in range(2)}
        pids = {replica["id"]: replica["shards"][0]["pid"] for replica in cluster.replicas(MODEL)}
        return len(asked) == 2 and all(pid and alive(pid) for pid in pids.values()) and pids

    return until(look, "both replicas", 600)


def continued(cluster):
    metrics = httpx.get(f"{cluster.admin_url}/metrics", **PLAIN_HTTP).text
    return sum(
        float(line.split()[-1]) for line in metrics.splitlines() if line.startswith("llmgw_continued_streams")
    )


def scheduler_of(pid):
    """The child that runs the model, which is the process that a fault of the GPU ends."""
    return max(psutil.Process(pid).children(recursive=True), key=lambda child: child.memory_info().rss).pid


@pytest.mark.parametrize(
    ("api", "victim"), [("completions", "server"), pytest.param("chat", "scheduler", marks=pytest.mark.long)]
)
def test_a_client_reads_one_whole_answer_across_kill_9_of_its_engine(cluster, caller, api, victim):
    asked = {"model": MODEL, "max_tokens": LENGTH, "temperature": 0, "extra_body": {"ignore_eos": True}}
    if api == "chat":
        create = caller.openai.chat.completions.create
        asked["messages"] = [{"role": "user", "content": f"Repeat this: {DAYS}"}]
    else:
        create = caller.openai.completions.create
        asked["prompt"] = DAYS
    asked |= {"stream": True, "stream_options": {"include_usage": True}}
    uncut, pids = list(create(**asked)), both_replicas(cluster)
    before = continued(cluster)
    stream = create(**asked)
    pid = pids[stream.response.headers["x-llmgw-replica"]]
    pid = scheduler_of(pid) if victim == "scheduler" else pid
    chunks = [next(stream) for _ in range(4)]
    os.kill(pid, signal.SIGKILL)
    chunks += stream

    assert text_of(chunks) == text_of(uncut)
    assert len({chunk.id for chunk in chunks}) == 1
    endings = [choice.finish_reason for chunk in chunks for choice in chunk.choices]
    assert [ending for ending in endings if ending] == ["length"]
    prompt = uncut[-1].usage.prompt_tokens
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (prompt, LENGTH)
    assert caller.usage(2) == (2 * prompt, 2 * LENGTH)
    until(lambda: continued(cluster) == before + 1, "the count of continued streams")
