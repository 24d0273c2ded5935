import json
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from llmgw.proto.routes import EndpointBackend
from tests.gateway.harness import KEY, endpoint, free_port, route, text_of
from tests.runner.harness import CHAT
from tests.support.fake_engine import recorded
from tests.support.waiting import until


@pytest.fixture(scope="module")
def pair(gateway):
    runners = [gateway.site.prepare(name).start() for name in ("a", "b")]
    for runner in runners:
        runner.reaches("ready")
    return runners


def served_by(gateway, count):
    answers = [gateway.post().raise_for_status() for _ in range(count)]
    return Counter(answer.headers["x-llmgw-replica"] for answer in answers)


def send_raw(gateway, **fields):
    body = json.dumps({"model": "chat", **fields})
    return gateway.raw(
        f"POST {CHAT} HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )


def test_ties_rotate_and_a_busy_replica_is_passed_over_even_across_tables(gateway, pair):
    both = route("chat", *(runner.backend for runner in pair))
    gateway.serve(both)
    assert served_by(gateway, 6) == {"a": 3, "b": 3}
    with gateway.chat(stream=True, gate="never") as held:
        gateway.serve(both)
        (other,) = {"a", "b"} - {held.response.headers["x-llmgw-replica"]}
        assert served_by(gateway, 4) == {other: 4}
    until(lambda: len(served_by(gateway, 2)) == 2)


@pytest.mark.parametrize("stale", ["port", "id", "node"])
def test_a_stale_route_is_harmless(gateway, pair, stale):
    wrong = {"port": free_port(), "id": "gone", "node": "impostor"}[stale]
    gateway.serve(route("chat", pair[0].backend.model_copy(update={stale: wrong}), pair[1].backend))
    before = recorded(pair[0].folder)
    assert served_by(gateway, 4) == {"b": 4}
    assert recorded(pair[0].folder) == before


def test_with_no_backend_the_client_is_told_why_and_when_to_retry(gateway):
    closed = EndpointBackend(id="e", url=f"http://127.0.0.1:{free_port()}/v1")
    unusable = EndpointBackend(id="bad", url="http://127.0.0.1:99999/v1")
    gateway.serve(route("chat", why_empty="its weights are downloading"), route("down", closed, unusable))
    for model, words in (("chat", "weights are downloading"), ("down", "cannot connect")):
        with pytest.raises(openai.InternalServerError, match=words) as caught:
            gateway.chat(model)
        assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "2")


def test_a_rolling_update_loses_no_request_even_when_the_table_is_late(own_gateway):
    gateway, done, answers = own_gateway, threading.Event(), []
    gateway.agent_api.start()
    gateway.start(any_backend=30)
    old = gateway.site.ready("v0")
    gateway.serve(route("chat", old.backend))

    def ask():
        while not done.is_set():
            stream = gateway.chat(stream=True)
            assert text_of(stream) == "t0 t1 t2 "
            answers.append(stream.response.headers["x-llmgw-replica"])

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask) for _ in range(4)]
        try:
            for name in ("v1", "v2"):
                new = gateway.site.ready(name)
                old.process.terminate()
                assert old.process.wait(30) == 0
                gateway.serve(route("chat", new.backend))
                until(lambda name=name: name in answers or all(asker.done() for asker in askers))
                old = new
        finally:
            done.set()
    for asker in askers:
        asker.result()
    assert set(answers) == {"v0", "v1", "v2"}


@pytest.mark.parametrize("then", ["drop", "quit"])
def test_a_stream_that_ends_early_gives_its_whole_events_and_then_an_error(gateway, pair, then):
    gateway.serve(route("chat", pair[0].backend))
    stream = gateway.chat(stream=True, then=then)
    assert next(stream).choices[0].delta.content == "t0 "
    with pytest.raises(openai.APIError, match="backend a failed before its answer was complete"):
        next(stream)


@pytest.mark.parametrize("victim", ["pid", "runner_pid"])
def test_killing_an_engine_or_a_runner_in_mid_stream_gives_an_error_event(gateway, victim):
    runner = gateway.site.ready(victim.replace("_", "-"))
    gateway.serve(route("chat", runner.backend))
    stream = gateway.chat(stream=True, gate="never")
    next(stream)
    os.kill(getattr(runner.status, victim), signal.SIGKILL)
    with pytest.raises(openai.APIError, match="failed before its answer was complete"):
        next(stream)


def test_a_request_that_breaks_backends_is_tried_only_twice(gateway, engine):
    gateway.serve(route("chat", *(endpoint(engine, name) for name in "xyz")))
    assert gateway.post(then="drop").status_code == 502
    assert len(recorded(engine.folder)) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_closes_the_engines_connection(gateway, pair, stream):
    gateway.serve(route("chat", pair[0].backend))
    folder = pair[0].folder
    asked, left = len(recorded(folder)), len(recorded(folder, "left"))
    with send_raw(gateway, stream=stream, fake={"gate": "never"}):
        until(lambda: len(recorded(folder)) > asked)
        assert len(recorded(folder, "left")) == left
    until(lambda: len(recorded(folder, "left")) > left, "the engine to be left", timeout=10)


def test_a_client_that_does_not_read_stops_the_engine_from_writing(gateway, pair):
    gateway.serve(route("chat", pair[1].backend))
    engine = psutil.Process(pair[1].status.pid)
    left = len(recorded(pair[1].folder, "left"))

    def at_rest():
        before = engine.cpu_times()
        time.sleep(0.5)
        return before == engine.cpu_times()

    with send_raw(gateway, stream=True, fake={"then": "flood", "pad": 10_000}) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        until(at_rest, "the engine to block", timeout=10)
        assert served_by(gateway, 1) == {"b": 1}
        # More than the buffers on the way can hold, so the engine must have been let go again.
        received = 0
        while received < 64 * 2**20:
            received += len(data := sock.recv(2**20))
            assert data
    until(lambda: len(recorded(pair[1].folder, "left")) > left, "the engine to be left", timeout=10)


def test_an_endpoint_gets_its_own_key_model_and_path(gateway, engine):
    url = f"http://127.0.0.1:{engine.server_port}/team/openai"
    gateway.serve(route("chat", EndpointBackend(id="e1", url=url, api_key="theirs", model="gpt-x")))
    assert text_of(gateway.chat(stream=True)) == "t0 t1 t2 "
    (seen,) = recorded(engine.folder)
    assert seen["path"] == "/team/openai/chat/completions"
    assert seen["headers"]["authorization"] == "Bearer theirs"
    assert json.loads(seen["body"])["model"] == "gpt-x"
    assert KEY not in str(seen)


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ({"status": 400, "text": '{"error": {"message": "too long"}}'}, 400, "too long"),
        ({"status": 429, "text": "<h1>slow down</h1>", "headers": {"retry-after": "9"}}, 429, "slow down"),
        ({"status": 401, "text": "bad key theirs"}, 502, "api_key"),
        ({"status": 308}, 502, "redirect"),
    ],
)
def test_a_backends_errors_reach_the_client_in_openais_shape(gateway, engine, script, status, words):
    gateway.serve(route("chat", endpoint(engine, api_key="theirs")))
    response = gateway.post(**script)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert "theirs" not in response.text
    assert response.headers.get("retry-after") == script.get("headers", {}).get("retry-after")
    assert response.headers["x-llmgw-replica"] == "e1"
