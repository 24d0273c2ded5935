"""Every answer leaves one entry, which says what happened and holds nothing that the client wrote."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from llmgw.gateway.log_sender import LogSpool
from llmgw.gateway.request_log import STRANGERS_A_MINUTE
from llmgw.proto import log_batch
from llmgw.proto.log_batch import Entry, LogBatch
from llmgw.proto.traffic import ModelTraffic
from llmgw.security.tokens import digest
from tests.gateway.harness import HELLO, KEY, endpoint, entry, route
from tests.gateway.scripted import DONE, DROP, HANG, Script, Whole, chunk, counts, event
from tests.support.waiting import until

SECRET = HELLO[0]["content"]
USAGE = counts(7, 2) | {"prompt_tokens_details": {"cached_tokens": 5}}
ANSWER = Whole({"choices": [{"message": {"content": SECRET}}], "usage": USAGE})


def logged(gateway, answer):
    id = answer.headers["x-request-id"].removeprefix("req_").encode()
    [found] = until(lambda: [each for each in gateway.agent_api.entries if each.id == id], "the entry")
    assert b"private" not in log_batch.encode(found)
    return found


def test_an_answer_is_logged_under_its_id_with_its_tokens_and_its_wait(gateway, script):
    backend, gate = script.backend("vllm").model_copy(update={"slots": 1}), threading.Event()
    gateway.serve(route("one-slot", backend))
    script.answers += [[gate, ANSWER], [ANSWER]]
    before = time.time()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.post, "one-slot")
        until(lambda: script.seen, "the first request")
        second = pool.submit(gateway.post, "one-slot")
        until(lambda: gateway.agent_api.demand.get("one-slot") == (1, 1), "the second to wait")
        gate.set()
    one, two = logged(gateway, first.result()), logged(gateway, second.result())
    assert (one.key, one.model, one.api, one.replica) == (
        digest(KEY),
        "one-slot",
        b"/chat/completions",
        backend.id,
    )
    assert (one.status, one.error, one.prompt_tokens, one.completion_tokens, one.cached_tokens) == (
        200,
        "",
        7,
        2,
        5,
    )
    assert before <= log_batch.arrival_of(one.id) <= log_batch.arrival_of(two.id) <= time.time()
    assert 0 == one.queue < two.queue < two.first_token <= two.total

    gateway.counted("one-slot", 2)
    batches = gateway.agent_api.batches.values()
    pace = ModelTraffic().plus(*(each.models.get("one-slot", ModelTraffic()) for each in batches)).pace
    assert (pace.served, pace.cached_share, pace.queue_seconds) == (2, 5 / 7, two.queue)
    assert pace.engine_seconds == pytest.approx(one.total + two.total - two.queue)


def test_refusals_are_logged_by_their_code_alone(gateway, script):
    gateway.serve(route("chat", script.backend("vllm")), keys=[KEY, entry("narrow", models=["other"])])
    script.answers += [[Whole({"error": {"message": SECRET, "code": SECRET}}, 400)]]
    http, body = gateway.http, {"model": "chat", "messages": HELLO}
    answers = [
        gateway.post(),
        gateway.post(SECRET),
        http.post("/v1/messages", content=SECRET),
        http.post("/v1/completions", json=body, headers={"authorization": "Bearer narrow"}),
        http.get(f"/{SECRET}"),
        http.get(f"/v1/models/{SECRET}"),
        http.get("/v1/models"),
        http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {SECRET}"}),
    ]
    found = [logged(gateway, answer) for answer in answers]
    assert [each.status for each in found] == [answer.status_code for answer in answers]
    assert [(each.error, each.model, each.api) for each in found] == [
        ("backend_error", "chat", b"/chat/completions"),
        ("model_not_found", "", b"/chat/completions"),
        ("invalid_json", "", b"/messages"),
        ("model_not_allowed", "chat", b"/completions"),
        ("unknown_url", "", b""),
        ("model_not_found", "", b"/models"),
        ("", "", b"/models"),
        ("invalid_api_key", "", b"/chat/completions"),
    ]
    assert [each.stranger for each in found] == [False] * 7 + [True]


def test_a_key_that_has_ended_is_a_stranger_whatever_it_is_refused_for(gateway):
    gateway.serve(keys=[KEY, entry("ended", expires_at=1)])
    answers = [
        gateway.http.get("/none", headers={"x-api-key": key, "authorization": ""}) for key in (KEY, "ended")
    ]
    assert [logged(gateway, answer).stranger for answer in answers] == [False, True]


def test_retries_continued_streams_cut_ones_and_aborts_are_told_apart(gateway, script):
    def serve(count):
        backends = [script.backend("llamacpp") for _ in range(count)]
        gateway.serve(route("chat", *backends))

    serve(2)
    script.answers += [[Whole(SECRET.encode(), 500)], [ANSWER]]
    retried = gateway.post()
    serve(2)
    script.answers += [[chunk("a"), DROP], [chunk("b", finish="stop"), DONE]]
    continued = gateway.post(stream=True)
    serve(1)
    script.answers += [[chunk("a"), event({"error": {"message": SECRET, "code": 500}})]]
    cut = gateway.post(stream=True)
    serve(1)
    script.answers += [[chunk("a"), HANG]]
    body = {"model": "chat", "messages": HELLO, "stream": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as left:
        next(left.iter_raw())

    found = [logged(gateway, answer) for answer in (retried, continued, cut, left)]
    assert [(each.status, each.error, each.retries, each.continued) for each in found] == [
        (200, "", 1, False),
        (200, "", 0, True),
        (502, "backend_failed", 0, False),
        (499, "client_left", 0, False),
    ]
    failed, _, why = found[0].failure.partition(": ")
    assert failed != found[0].replica
    assert why == "it answered 500"
    assert cut.status_code == 200


def test_usage_is_reported_while_the_log_hangs(gateway, engine):
    gateway.serve(route("hung-log", endpoint(engine)))
    with gateway.agent_api.log_turn:
        for count in (1, 2):
            answer = gateway.post("hung-log")
            assert gateway.counted("hung-log", count)[0] == {"ok": count}
    until(
        lambda: answer.headers["x-request-id"][4:].encode() in {each.id for each in gateway.agent_api.entries}
    )


def test_entries_outlast_a_dead_server_and_a_restart_and_strangers_are_bounded(own_gateway, engine):
    gateway, server = own_gateway, own_gateway.agent_api
    server.start()
    gateway.start().serve(route("chat", endpoint(engine)))
    server.stop()
    answer = gateway.post()
    gateway.stop()
    server.start()
    gateway.start()
    assert logged(gateway, answer).status == 200

    since, sent = time.time(), STRANGERS_A_MINUTE + 5
    with gateway.raw(b"") as sock:
        for _ in range(sent):
            sock.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
            assert b" 401 " in sock.recv(4096)
    assert logged(gateway, gateway.post()).status == 200
    kept = [each for each in server.entries if each.stranger and log_batch.arrival_of(each.id) > since]
    until(lambda: sum(gap.requests for gap in server.gaps) == sent - len(kept), "the count of the others")
    assert 0 < len(kept) <= STRANGERS_A_MINUTE


@pytest.mark.parametrize("disk", [True, False])
def test_a_full_spool_counts_what_it_drops(tmp_path, disk):
    spool = LogSpool(tmp_path if disk else tmp_path / "missing", most=2**18)
    for second in range(1, 101):
        id = b"%024x" % (second * 10**9 << 32)
        spool.keep([LogBatch([Entry("k" * 64, "chat", id)] * 50, []), *spool.gaps()])
    batches, more = spool.gaps(), True
    while more:
        pending = spool.oldest()
        spool.remove(pending)
        batches, more = batches + pending.batches, pending.more
    kept = [log_batch.arrival_of(each.id) for batch in batches for each in batch.entries]
    gaps = [gap for batch in batches for gap in batch.gaps]
    assert len(kept) + sum(gap.requests for gap in gaps) == 5000
    assert (min(gap.since for gap in gaps), max(gap.until for gap in gaps) + 1, max(kept)) == (
        1,
        min(kept),
        100,
    )


METRICS = b"""# HELP vllm:kv_cache_usage_perc KV-cache usage.
vllm:kv_cache_usage_perc{engine="0",model_name="a} 1"} 2.5e-05
vllm:kv_cache_usage_perc{engine="1",model_name="a} 1"} 0.75
sglang:token_usage_total 1.0
sglang:token_usage{tp_rank="0"} 0.25
"""


def test_the_caches_of_a_busy_model_are_sampled_where_the_engine_has_a_gauge(own_gateway):
    gateway = own_gateway
    gateway.agent_api.start()
    with closing(Script(gateway.site)) as script:
        engines, script.listing = ("vllm", "sglang", "llamacpp"), Whole(METRICS)
        routes = [route(name, script.backend(name)) for name in engines]
        gateway.start(cache_sample=0.05).serve(*routes, route("idle", script.backend("vllm")))
        script.answers += [[gate := threading.Event(), ANSWER]] * 3

        def peaks():
            models = [
                each for batch in list(gateway.agent_api.batches.values()) for each in batch.models.items()
            ]
            return {name: each.pace.cache_peak for name, each in models if each.pace.cache_samples}

        with ThreadPoolExecutor() as pool:
            answers = pool.map(gateway.post, engines)
            try:
                until(lambda: len(peaks()) >= 2, "the samples")
            finally:
                gate.set()
        assert [each.status_code for each in answers] == [200] * 3
        assert peaks() == {"vllm": 0.75, "sglang": 0.25}
