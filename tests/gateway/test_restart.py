"""A gateway that is started while another runs on the same folder and port."""

import signal
import ssl
from contextlib import closing

import psutil
import pytest

from llmgw.gateway.handover import Handover
from llmgw.proto.address import Address
from llmgw.util.errors import Refused
from tests.gateway.harness import KEY, endpoint, entry, free_port, localhost_certificate, route
from tests.gateway.restarts import Client
from tests.support.waiting import until

TOOK_OVER = "a new gateway has the port"


@pytest.fixture
def replace(own_gateway):
    """Starts another gateway, and gives the process that it replaced."""
    earlier = []

    def replace(*, wait=True, **settings):
        earlier.append(own_gateway.process)
        before = own_gateway.output.count(TOOK_OVER)
        own_gateway.start(settings=settings)
        until(lambda: not wait or own_gateway.output.count(TOOK_OVER) > before, "the handover")
        return earlier[-1]

    yield replace
    for process in earlier:
        process.send_signal(signal.SIGINT)
        process.wait(60)


def serving(gateway, engine, keys=(KEY,), **settings):
    gateway.agent_api.start()
    gateway.start(settings=settings).serve(route("chat", endpoint(engine)), keys=keys)
    gateway.http.headers["connection"] = "close"
    gateway.health()
    return Client("127.0.0.1", gateway.port, KEY)


def test_restarts_under_load_lose_no_request_and_count_each_once(own_gateway, engine, replace):
    client = serving(own_gateway, engine)
    with client.load() as outcomes, client.long_stream(engine.folder, "first"):
        first = replace(workers=2)
        with client.long_stream(engine.folder, "second"):
            second = replace()
            assert client.status() == 200
            assert (first.poll(), second.poll()) == (None, None)
    assert (first.wait(60), second.wait(60)) == (0, 0)
    requests = len(outcomes) + 3
    assert own_gateway.counted("chat", requests)[0] == {"ok": requests}


def test_an_idle_connection_is_answered_once_more_and_knows_of_revocations(own_gateway, engine, replace):
    client = serving(own_gateway, engine)
    with closing(client.connect()) as idle, closing(client.connect()) as unused:
        assert client.status(idle) == 200
        unused.connect()
        old = replace()
        with client.begin(unused) as answer:
            assert (answer.status, answer.getheader("connection")) == (200, "close")
        own_gateway.serve(route("chat", endpoint(engine)), keys=())
        until(lambda: client.status() == 401)
        with client.begin(idle) as answer:
            assert (answer.status, answer.getheader("connection")) == (401, "close")
    assert old.wait(60) == 0


def test_a_handshake_that_began_before_the_restart_is_finished(own_gateway, engine, replace, tmp_path):
    key, certificate = localhost_certificate(tmp_path)
    tls, trust = (
        {"certificate": str(certificate), "key": str(key)},
        ssl.create_default_context(cafile=certificate),
    )
    serving(own_gateway, engine)
    own_gateway.health = lambda: True
    replace(tls=tls)
    with own_gateway.raw(b"") as slow:
        old = replace(tls=tls)
        with trust.wrap_socket(slow, server_hostname="localhost") as secured:
            secured.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert secured.recv(12) == b"HTTP/1.1 200"
    assert old.wait(60) == 0


def test_a_keys_limits_hold_across_a_restart(own_gateway, engine, replace):
    serving(own_gateway, engine, keys=(entry("one", concurrent=1), entry("few", rpm=1)), workers=2)
    one, few = (Client("127.0.0.1", own_gateway.port, key) for key in ("one", "few"))
    with one.long_stream(engine.folder, "go"):
        assert few.status() == 200
        replace()
        assert (one.status(), few.status()) == (429, 429)
    until(lambda: one.status() == 200, "the old stream to count no more")


def test_the_old_gateway_serves_until_the_new_one_has_a_table(own_gateway, engine, replace):
    client = serving(own_gateway, engine)
    table = own_gateway.folder / "routes.json"
    until(table.exists)
    own_gateway.agent_api.stop()
    table.unlink()
    with client.load():
        old = replace(wait=False)
        until(lambda: own_gateway.output.count("listening on") == 2, "the second gateway")
        own_gateway.process.kill()
        until(lambda: "a new gateway did not start" in own_gateway.output)
        replace(wait=False)
        until(lambda: own_gateway.output.count("listening on") == 3, "the third gateway")
        assert TOOK_OVER not in own_gateway.output
        own_gateway.agent_api.start()
        assert old.wait(90) == 0


def test_a_worker_with_no_table_leaves_the_connections_to_the_first(own_gateway, engine):
    own_gateway.start(settings={"workers": 2})
    until(lambda: own_gateway.output.count("no routes from") == 2, "both workers")
    first = min(psutil.Process(own_gateway.process.pid).children(), key=lambda each: each.pid)
    first.suspend()
    try:
        with own_gateway.raw(b"GET /health HTTP/1.1\r\n\r\n") as asked:
            own_gateway.agent_api.start()
            own_gateway.agent_api.publish(route("chat", endpoint(engine)))
            assert asked.recv(12) == b"HTTP/1.1 200"
    finally:
        first.resume()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_gateway_takes_the_port_of_one_that_is_finishing_its_streams(own_gateway, engine, replace, workers):
    client = serving(own_gateway, engine, workers=workers)
    with client.long_stream(engine.folder, "go"):
        own_gateway.process.terminate()
        until(lambda: own_gateway.health() is None)
        old = replace(wait=False)
        assert (client.status(), old.poll()) == (200, None)
    assert old.wait(60) == 0


def test_only_the_same_folder_gets_the_port_and_it_may_change_its_address(own_gateway, engine, tmp_path):
    client = serving(own_gateway, engine)
    name, port = f"port-{own_gateway.port}", own_gateway.port
    assert (own_gateway.folder / f"{name}.sock").stat().st_mode & 0o777 == 0o600
    with pytest.raises(Refused, match="already in use"):
        Handover(tmp_path, name).listen(Address("127.0.0.1", port))
    moved = Address("127.0.0.2", free_port())
    with Handover(own_gateway.folder, name).listen(moved) as sock:
        assert sock.getsockname() == moved
    assert client.status() == 200
