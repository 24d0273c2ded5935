"""Backends that fail or hang, and clients that do."""

import itertools
import json
import socket
import threading

import openai
import pytest

from tests.gateway.harness import KEY, Gateway, route, text_of
from tests.gateway.scripted import DONE, DROP, HANG, Script, Whole, chunk
from tests.runner.harness import Site
from tests.support.waiting import until

GOOD = [chunk("b", finish="stop"), DONE]


def request(model="chat", version="1.1", **fields):
    body = json.dumps({"model": model, **fields})
    head = f"POST /v1/chat/completions HTTP/{version}\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def all_of(sock):
    return b"".join(iter(lambda: sock.recv(2**20), b""))


def served_by(gateway, count=4):
    return {gateway.post().raise_for_status().headers["x-llmgw-replica"] for _ in range(count)}


@pytest.mark.parametrize(
    "fault",
    [
        [DROP],
        [chunk("a")[:20], DROP],
        [b": ping\n\n"],
        [Whole(b'{"half', framed=False)],
        *([Whole(b"no", code)] for code in (401, 500, 503)),
    ],
    ids=range(7),
)
def test_a_failure_before_the_first_byte_is_retried_and_left_out_until_a_probe_is_answered(
    gateway, script, fault
):
    gateway.serve(route("chat", script.backend(), script.backend()))
    script.answers += [fault, GOOD]
    assert text_of(gateway.chat(stream=True)) == "b"
    failed, other = (seen.backend for seen in script.seen)
    until(lambda: failed in script.probed)
    assert served_by(gateway) == {other}
    script.recovered = True
    until(lambda: failed in served_by(gateway))


def test_a_backend_that_died_on_an_api_which_it_lacks_is_not_left_out_for_ever(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.recovered, script.probe_status = True, 501
    script.answers += [[DROP], [DROP]]
    gateway.http.post("/v1/rerank", json={"model": "chat"})
    script.answers.clear()
    until(lambda: script.probed and gateway.post().status_code == 200)


def test_a_replica_that_the_server_cannot_reach_is_used_only_if_the_gateway_can(gateway, script):
    seen, unseen = script.backend("llamacpp"), script.backend("llamacpp")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        gone = seen.model_copy(update={"id": "gone", "port": silent.getsockname()[1]})
        gateway.serve(route("chat", seen, unseen, gone, doubted=[unseen.id, gone.id]))
        # It is probed before any request has been lost to it.
        silent.settimeout(60)
        with silent.accept()[0]:
            until(lambda: served_by(gateway) == {seen.id, unseen.id})


def test_a_request_that_gets_500_everywhere_takes_no_backend_out(gateway, script):
    gateway.serve(route("chat", script.backend(), script.backend(), script.backend()))
    script.answers += [[Whole({"error": {"message": "no images"}}, 500)]] * 2
    with pytest.raises(openai.InternalServerError, match="no images"):
        gateway.chat()
    assert len(served_by(gateway, 6)) == 3


def test_a_client_that_leaves_the_queue_reaches_no_backend(gateway, script):
    gateway.serve(route("queued", script.backend(slots=1)))
    script.answers.append([chunk("a"), go := threading.Event(), *GOOD])
    holder = gateway.chat("queued", stream=True)
    gateway.raw(request("queued")).close()
    assert gateway.counted("queued")[0] == {"aborted": 1}
    assert gateway.counted("queued")[1:] == (0, 0)
    go.set()
    assert text_of(holder) == "ab"
    assert gateway.post("queued").status_code == 200
    assert len(script.seen) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_before_the_first_token_is_counted_for_its_prompt(gateway, script, stream):
    gateway.serve(route(model := f"left-{stream}", script.backend()))
    script.answers.append([HANG])
    with gateway.raw(request(model, stream=stream, messages="x " * 199)):
        until(lambda: script.seen)
    assert gateway.counted(model) == ({"aborted": 1}, 101, 0)
    until(lambda: script.seen[0].left)


def test_pipelined_requests_are_answered_in_order(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.answers += [[Whole({"choices": "<one>"})], GOOD, [Whole({"choices": "<three>"})]]
    with gateway.raw(request() + request(stream=True) + request(pad="x" * 300_000) + b"?\r\n") as sock:
        answers = all_of(sock).split(b"HTTP/1.1 ")[1:5]
    for answer, words in zip(answers, (b"<one>", b"[DONE]", b"<three>", b"invalid_http"), strict=True):
        assert words in answer


def test_a_flood_of_pipelined_requests_is_cut_short(gateway):
    with gateway.raw(b"GET /health HTTP/1.1\r\n\r\n" * 1000) as sock:
        answers = all_of(sock)
    assert (answers.count(b"HTTP/1.1"), answers.count(b"connection: close")) == (32, 1)


def test_a_connection_that_only_lists_models_is_read_for_as_long_as_it_is_used(gateway):
    gateway.serve()
    for _ in range(6):
        assert gateway.http.get("/v1/models", headers={"x-pad": "x" * 30_000}).status_code == 200


def test_an_http_1_0_client_gets_a_stream_without_chunks(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.answers.append([chunk("a"), go := threading.Event(), *GOOD])
    with gateway.raw(request(version="1.0", stream=True)) as sock:
        start = sock.recv(12)
        go.set()
        assert (start + all_of(sock)).partition(b"\r\n\r\n")[2] == chunk("a") + b"".join(GOOD)


def test_a_half_sent_request_and_an_endless_trailer_are_refused(gateway, script):
    gateway.serve(route("chat", script.backend()))
    with gateway.raw(request()[:-3]) as sock:
        sock.shutdown(socket.SHUT_WR)
        assert b"ended before it was whole" in all_of(sock)
    head = request().partition(b"content-length")[0] + b"transfer-encoding: chunked\r\n\r\n"
    with gateway.raw(head + b"1\r\n{\r\n0\r\nx: " + b"y" * 600_000) as sock:
        assert sock.recv(12) == b"HTTP/1.1 431"
    assert not script.seen


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("impatient")) as site, Gateway(site) as gateway:
        gateway.agent_api.start()
        yield gateway.start(first_token=3, idle=0.7, stalled_client=1.5)


@pytest.fixture
def slow(impatient):
    script = Script(impatient.site)
    yield script
    script.close()


def test_the_first_token_and_the_next_have_separate_timeouts(impatient, slow):
    impatient.serve(*(route(name, slow.backend()) for name in "ab"))
    slow.answers += [[chunk(delta={"role": "assistant"}), HANG], [chunk("a"), HANG]]
    reading, stalled = (impatient.chat(name, stream=True) for name in "ab")
    for stream, words in ((stalled, r"nothing for 0\.7 s"), (reading, "no token within 3 s")):
        with pytest.raises(openai.APIError, match=words):
            text_of(stream)
    until(lambda: all(seen.left for seen in slow.seen))


def test_a_hung_backend_delays_nobody_else_and_its_requests_move(impatient, slow):
    impatient.serve(route("chat", *(slow.backend("llamacpp") for _ in range(3))))
    slow.answers.append([HANG])
    with impatient.raw(request()) as waiting:
        until(lambda: slow.seen)
        assert slow.seen[0].backend not in served_by(impatient, 2)
        assert waiting.recv(12) == b"HTTP/1.1 200"
    slow.answers += [[chunk("a"), HANG], GOOD]
    assert text_of(impatient.chat(stream=True)) == "ab"


def test_a_client_that_reads_nothing_is_dropped_and_its_backend_is_not_blamed(impatient, slow):
    impatient.serve(route("deaf", slow.backend()))
    slow.answers.append(itertools.repeat(chunk("x" * 100_000)))
    with impatient.raw(request("deaf", stream=True)):
        assert impatient.counted("deaf")[0] == {"aborted": 1}
    assert impatient.post("deaf").status_code == 200
    assert not slow.probed
