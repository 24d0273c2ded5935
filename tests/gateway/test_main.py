import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from llmgw.gateway.feed import TABLE_FILE
from llmgw.gateway.main import run
from llmgw.proto.address import Address
from llmgw.proto.routes import EndpointBackend
from llmgw.security import keys, tokens
from llmgw.util.errors import Refused
from tests.gateway.harness import KEY, endpoint, free_port, localhost_certificate, route, text_of
from tests.runner.harness import CHAT
from tests.support.fake_engine import recorded, serving_on_loopback
from tests.support.waiting import until


def started(gateway, *routes, **options):
    gateway.agent_api.start()
    gateway.start(**options).serve(*routes)
    return gateway


def test_without_a_table_it_answers_503_until_any_of_its_servers_appears(own_gateway, engine):
    (own_gateway.folder / TABLE_FILE).write_text('{"routes": [')
    gateway = own_gateway.start(servers=[f"127.0.0.1:{free_port()}", own_gateway.agent_api.address])
    assert [gateway.health(), gateway.post().status_code, gateway.http.get("/v1/models").status_code] == [
        503
    ] * 3
    gateway.agent_api.start()
    gateway.serve(route("chat", endpoint(engine)))
    assert [gateway.health(), gateway.post().status_code] == [200, 200]


def test_it_serves_from_disk_while_the_server_is_down_and_follows_it_again_after(own_gateway, engine):
    gateway = started(own_gateway, route("chat", endpoint(engine)))
    file = gateway.folder / TABLE_FILE
    until(lambda: file.exists() and tokens.digest(KEY) in file.read_text())
    assert file.stat().st_mode & 0o777 == 0o600
    gateway.agent_api.stop()
    assert gateway.post().status_code == 200
    gateway.stop(signal.SIGKILL)
    assert gateway.start().post().status_code == 200
    gateway.agent_api.start()
    gateway.serve(route("chat", endpoint(engine)), keys=())
    assert gateway.post().status_code == 401


def test_a_table_that_cannot_be_saved_is_still_served_and_saved_later(own_gateway, engine):
    file = own_gateway.folder / TABLE_FILE
    file.mkdir()
    gateway = started(own_gateway, route("chat", endpoint(engine)))
    until(lambda: "serving from memory" in gateway.output)
    assert gateway.post().status_code == 200
    file.rmdir()
    until(file.is_file)


def test_a_key_or_a_model_is_waited_for_only_while_a_table_is_on_its_way(own_gateway, engine):
    """The wait for a silent server is longer here than any client's patience, so no refusal comes from it."""
    gateway, agent_api = started(own_gateway, newer_table=600), own_gateway.agent_api

    def ask(model, key):
        return gateway.raw(f"GET /v1/models/{model} HTTP/1.1\r\nx-api-key: {key}\r\n\r\n".encode())

    def status(sock):
        with sock:
            return int(sock.recv(12)[9:])

    assert (status(ask("chat", KEY)), status(ask("chat", "new"))) == (404, 401)
    agent_api.publish(route("chat", endpoint(engine)), keys=(KEY, "new"), late=True)
    before = agent_api.questions
    waiting = [ask("chat", KEY), ask("chat", "new"), *(ask("chat", "wrong") for _ in range(50))]
    until(lambda: agent_api.questions > before and gateway.health())
    agent_api.release()
    assert list(map(status, waiting)) == [200, 200, *[401] * 50]
    assert agent_api.questions - before < 5

    agent_api.stop()
    assert (status(ask("other", KEY)), status(ask("chat", "newer"))) == (404, 401)
    agent_api.publish(route("chat", endpoint(engine)), keys=("newer",))
    agent_api.start()
    assert status(ask("chat", "newer")) == 200


def test_an_expired_certificate_is_renewed_and_then_reaches_the_agent_api_and_the_runners(own_gateway):
    expired = own_gateway.site.credentials("gateway", "gateway", life=-60)
    gateway = started(own_gateway, route("chat", own_gateway.site.ready().backend), any_backend=5)
    assert gateway.post().status_code == 200
    assert keys.Holder.of(expired.certificate.read_bytes()).not_after > time.time()


def test_an_https_endpoint_must_have_a_trusted_certificate_for_its_name(own_gateway, tmp_path):
    key, certificate = localhost_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving_on_loopback(tmp_path / "engine", tls) as server:
        routes = [
            route(host, EndpointBackend(id=host, url=f"https://{host}:{server.server_port}/v1"))
            for host in ("localhost", "127.0.0.1")
        ]
        gateway = started(own_gateway, *routes, env={"SSL_CERT_FILE": str(certificate)})
        assert text_of(gateway.chat("localhost", stream=True)) == "t0 t1 t2 "
        with pytest.raises(openai.InternalServerError, match="certificate is not trusted"):
            gateway.chat("127.0.0.1")


def test_sigterm_closes_the_port_and_finishes_open_streams(own_gateway, engine):
    gateway = started(own_gateway, route("chat", endpoint(engine)))
    stream = gateway.chat(stream=True, gate="go")
    gateway.process.terminate()
    until(lambda: gateway.health() is None)
    (engine.folder / "go").touch()
    assert text_of(stream) == "t0 t1 t2 "
    assert gateway.process.wait(30) == 0


@pytest.mark.parametrize(("how", "patience"), [(signal.SIGTERM, 0.1), (signal.SIGINT, 600)])
def test_requests_that_outlast_the_stop_get_an_error(own_gateway, engine, how, patience):
    gateway = started(own_gateway, route("chat", endpoint(engine)), finish_streams=patience)
    stream = gateway.chat(stream=True, gate="never")
    deaf = gateway.chat(stream=True, then="flood", pad=100_000)
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(gateway.post, gate="never")
        until(lambda: len(recorded(engine.folder)) == 3)
        assert gateway.stop(how) == 0
    assert plain.result().status_code == 503
    with pytest.raises(openai.APIError, match="the gateway is stopping"):
        text_of(stream)
    deaf.close()


def test_silent_clients_are_dropped_but_a_quiet_stream_is_not(own_gateway, engine):
    gateway = started(own_gateway, route("chat", endpoint(engine)), client_silence=0.5)
    stream = gateway.chat(stream=True, gate="go")
    head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: 9\r\n\r\n".encode()
    with gateway.raw(b"") as idle, gateway.raw(head[:20]) as in_head, gateway.raw(head + b"{") as in_body:
        assert [sock.recv(12) for sock in (idle, in_head, in_body)] == [b"", b"HTTP/1.1 408", b"HTTP/1.1 408"]
    (engine.folder / "go").touch()
    assert text_of(stream) == "t0 t1 t2 "


def test_a_taken_port_and_a_missing_certificate_are_refused_with_the_fix(own_gateway, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address, servers = Address(*taken.getsockname()), [own_gateway.agent_api.address]
        with pytest.raises(Refused, match=r"already in use.*`listen` in server\.yaml"):
            run(address, servers, own_gateway.folder)
        with pytest.raises(Refused, match="lacks the gateway's certificate"):
            run(address, servers, tmp_path / "empty")
