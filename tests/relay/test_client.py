import asyncio
import inspect
import socket
from contextlib import asynccontextmanager, suppress

import pytest
import uvloop

from llmgw.proto.address import Address
from llmgw.relay.client import Pool, Tls
from llmgw.relay.errors import Broken, Unreachable
from llmgw.security.authority import Authority
from llmgw.security.identity import node_tls_name
from tests.support.pki import credentials_for
from tests.support.waiting import eventually

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def on_uvloop(test):
    """The loop that the product runs on, whose transports differ from asyncio's."""

    def run(*args, **kwargs):
        uvloop.run(test(*args, **kwargs))

    run.__signature__ = inspect.signature(test)
    return run


@asynccontextmanager
async def upstream(*answers, server_tls=None, close=False, **options):
    """Each connection gives `answers` in turn, and closes on the request after the last."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            for answer in answers:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(answer)
                await writer.drain()
            if not close:
                await reader.readuntil(b"\r\n\r\n")
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=server_tls)
    pool = Pool(Address(*server.sockets[0].getsockname()), **options)
    try:
        yield pool, connections
    finally:
        pool.close()
        server.close()


async def fetch(pool):
    with await pool.request(b"GET", b"/") as response:
        return await response.read_up_to(2**30)


@on_uvloop
async def test_a_connection_is_used_again_and_a_stale_one_fails_no_request():
    async with upstream(OK, OK) as (pool, connections):
        assert [await fetch(pool) for _ in range(6)] == [b"ok"] * 6
        assert len(connections) == 3


@on_uvloop
async def test_what_an_idle_connection_has_just_read_is_not_taken_for_the_next_answer():
    async with upstream(OK, OK) as (pool, connections):
        await fetch(pool)
        pool._idle[0].data_received(b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n")
        assert (await fetch(pool), len(connections)) == (b"ok", 2)


@on_uvloop
async def test_a_request_whose_answer_had_begun_is_not_sent_twice():
    async with upstream(OK, b"HTTP/1.1 20", close=True) as (pool, connections):
        await fetch(pool)
        with pytest.raises(Broken):
            await fetch(pool)
        assert len(connections) == 1


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        CHUNKED + b"1\r\no\r\n1\r\nk\r\n0\r\nx-trailer: y\r\n\r\n",
        OK + b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n",
    ],
)
@on_uvloop
async def test_every_framing_gives_the_same_body(answer):
    async with upstream(answer, close=True) as (pool, _):
        assert [await fetch(pool), await fetch(pool)] == [b"ok", b"ok"]


@pytest.mark.parametrize(
    "answer",
    [b"", OK[:-1], CHUNKED + b"2\r\nok\r\n", b"SSH-2.0\r\n", b"HTTP/1.1 200 OK\r\nx: " + b"y" * 200_000],
    ids=range(5),
)
@on_uvloop
async def test_a_cut_or_garbled_answer_is_never_taken_for_a_whole_one(answer):
    async with upstream(answer, close=True) as (pool, _):
        with pytest.raises(Broken):
            await fetch(pool)


@on_uvloop
async def test_leaving_early_closes_the_connection_but_leaving_late_spares_its_next_user():
    async with upstream(OK, CHUNKED + b"2\r\nok\r\n") as (pool, connections):
        first = await pool.request(b"GET", b"/")
        with await pool.request(b"GET", b"/") as second:
            first.close()
            assert await second.read() == b"ok"
            connections[0].write(b"4\r\nmore\r\n")
            assert await second.read() == b"more"
        await eventually(connections[0].is_closing)


@on_uvloop
async def test_a_request_that_an_upstream_died_of_is_not_reported_as_unsent():
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)
        await reader.readuntil(b"\r\n\r\n")
        server.close()
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    pool = Pool(Address(*server.sockets[0].getsockname()))
    await fetch(pool)
    with pytest.raises(Broken):
        await fetch(pool)


@on_uvloop
async def test_idle_connections_are_closed():
    async with upstream(OK, OK, keep_idle=0.01) as (pool, connections):
        await fetch(pool)
        await eventually(connections[0].is_closing)


@on_uvloop
async def test_a_closed_port_a_missing_socket_and_a_silent_handshake_are_unreachable(tmp_path):
    context = credentials_for(Authority(tmp_path), tmp_path / "g", "gateway", "g").client_context()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = Address(*silent.getsockname())
        with pytest.raises(Unreachable, match="no connection within"):
            await fetch(Pool(address, tls=Tls(lambda: context, "x"), connect_timeout=0.05))
    for target in (address, str(tmp_path / "none.sock")):
        with pytest.raises(Unreachable, match="cannot connect"):
            await fetch(Pool(target))


@on_uvloop
async def test_a_slow_reader_holds_the_upstream_back_and_still_gets_the_end_of_a_tls_answer(tmp_path):
    authority = Authority(tmp_path)
    node = credentials_for(authority, tmp_path / "n", "node", "n1").server_context()
    context = credentials_for(authority, tmp_path / "g", "gateway", "g").client_context()
    size = 24 * 2**20
    answer = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (size, bytes(size))
    tls = Tls(lambda: context, node_tls_name("n1"))
    async with upstream(answer, close=True, server_tls=node, tls=tls) as (pool, _):
        sizes = []
        with await pool.request(b"GET", b"/") as response:
            while data := await response.read():
                sizes.append(len(data))
                # Turns of the loop, in which a client without back-pressure would take in everything.
                for _ in range(200):
                    await asyncio.sleep(0)
        assert sum(sizes) == size
        assert max(sizes) < 2**20


@on_uvloop
async def test_a_burst_shakes_hands_a_few_at_a_time_and_fails_together_if_nobody_answers(tmp_path):
    authority = Authority(tmp_path)
    node = credentials_for(authority, tmp_path / "n", "node", "n1").server_context()
    context = credentials_for(authority, tmp_path / "g", "gateway", "g").client_context()

    async def burst(pool):
        tasks = [asyncio.create_task(fetch(pool)) for _ in range(12)]
        return await asyncio.gather(*tasks, return_exceptions=True)

    accepted = []
    silent = await asyncio.start_server(lambda _, writer: accepted.append(writer), "127.0.0.1", 0)
    tls = Tls(lambda: context, node_tls_name("n1"), handshakes=3)
    answers = asyncio.create_task(
        burst(Pool(Address(*silent.sockets[0].getsockname()), tls=tls, connect_timeout=60))
    )
    await eventually(lambda: len(accepted) == 3)
    for writer in accepted:
        writer.close()
    assert {type(answer) for answer in await answers} == {Unreachable}
    assert len(accepted) == 3
    silent.close()
    async with upstream(OK, server_tls=node, tls=tls, connect_timeout=60) as (pool, _):
        assert await burst(pool) == [b"ok"] * 12


def test_a_header_cannot_smuggle_another():
    with pytest.raises(ValueError, match="printable ASCII"):
        Pool("x.sock", headers={"authorization": "key\r\nx-evil: 1"})
