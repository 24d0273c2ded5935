"""Reads and writes wait for the end of the loop's turn. None may be lost, reordered or left waiting."""

import asyncio
import socket
from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest

from llmgw.relay.bounds import Bounds
from llmgw.relay.server import Server
from llmgw.relay.turn import SMALL, TOGETHER, Inlet, Outlet
from tests.relay.test_client import on_uvloop
from tests.support.waiting import eventually


def transport(write):
    return Mock(write=write, is_closing=lambda: False)


@on_uvloop
async def test_the_writes_of_a_turn_go_out_at_its_end_in_their_order():
    sent = []
    first, second = Outlet(transport(sent.append)), Outlet(transport(sent.append))
    for _ in range(2):
        first.write(b"a")
        second.write(b"b")
        assert sent == []
        await asyncio.sleep(0)
        assert sent == [b"a", b"b"]
        sent.clear()


@pytest.mark.parametrize("writes", [[b"a", b"b"], [bytes(SMALL + 1)], [b"a", bytes(SMALL + 1)]], ids=range(3))
@on_uvloop
async def test_no_more_than_one_small_write_is_held(writes):
    sent = []
    outlet = Outlet(transport(sent.append))
    for data in writes:
        outlet.write(data)
    assert sent == [b"".join(writes)]
    await asyncio.sleep(0)
    assert len(sent) == 1


@on_uvloop
async def test_a_write_that_another_causes_goes_out_too():
    sent = []
    second = Outlet(transport(sent.append))
    Outlet(transport(second.write)).write(b"a")
    await asyncio.sleep(0)
    assert sent == [b"a"]


@on_uvloop
async def test_a_write_that_fails_ends_only_its_own_connection():
    sent, broken = [], transport(Mock(side_effect=RuntimeError))
    Outlet(broken).write(b"a")
    sound = Outlet(transport(sent.append))
    for data in (b"b", b"c"):
        sound.write(data)
        await asyncio.sleep(0)
    assert (sent, broken.abort.call_count) == ([b"b", b"c"], 1)


class Echo(Inlet):
    def __init__(self, happened):
        super().__init__()
        self.happened, self.outlet = happened, Outlet(transport(lambda data: happened.append(("sent", data))))

    def on_data(self, data):
        self.happened.append(("handled", data.decode()))
        self.outlet.write(data)

    def abort(self):
        self.happened.append("aborted")


@on_uvloop
async def test_a_turn_handles_all_its_reads_before_it_writes_and_a_fault_ends_only_its_own_connection():
    happened = []
    for data in (b"a", b"\xff", b"b"):
        Echo(happened).data_received(data)
    assert happened == []
    await asyncio.sleep(0)
    assert happened == [("handled", "a"), "aborted", ("handled", "b"), ("sent", b"a"), ("sent", b"b")]


@pytest.mark.parametrize("reads", [["a", "b"], ["c" * (SMALL + 1)]], ids=range(2))
@on_uvloop
async def test_no_more_than_one_small_read_is_held(reads):
    echo = Echo(happened := [])
    for text in reads:
        echo.data_received(text.encode())
    assert happened[0] == ("handled", "".join(reads))


class Stepping(Echo):
    """Takes a step for each byte that it reads, and fails at one that is no text."""

    def on_data(self, data):
        self.happened.append(data[:1].decode())
        if data[1:]:
            self.turn.then(self, self.on_data, data[1:])


@on_uvloop
async def test_the_reads_of_a_turn_take_each_step_together_and_a_fault_ends_only_its_own():
    happened = []
    for data in (b"abc", b"1\xff3", b"xyz"):
        Stepping(happened).data_received(data)
    asyncio.get_running_loop().call_soon(happened.append, "another callback")
    await asyncio.sleep(0)
    assert happened == ["a", "1", "x", "b", "aborted", "y", "c", "z", "another callback"]


@on_uvloop
async def test_only_so_many_reads_are_between_their_steps_at_once():
    happened = []
    for _ in range(TOGETHER + 1):
        Stepping(happened).data_received(b"ab")
    await asyncio.sleep(0)
    assert "".join(happened) == "a" * TOGETHER + "b" * TOGETHER + "ab"


@on_uvloop
async def test_a_read_that_is_taken_early_goes_through_all_its_steps_at_once():
    inlet = Stepping(happened := [])
    inlet.data_received(b"abc")
    inlet.take_unread()
    assert happened == ["a", "b", "c"]


class Ending(Server):
    """Answers, and ends the connection in the same turn."""

    def __init__(self, end):
        super().__init__(
            Bounds(head=1024, body=1024, all_bodies=2**20, silence=60, keep_alive=60, stalled=60)
        )
        self._end = end

    def on_head(self, exchange):
        exchange.reply(200, b"", b"last words")
        self._end(exchange.caller)

    def refuse(self, exchange, error):
        exchange.reply(error.status, b"", b"last words")


@asynccontextmanager
async def connected(server):
    sock = socket.create_server(("127.0.0.1", 0))
    address = sock.getsockname()
    await server.listen(sock, None)
    reader, writer = await asyncio.open_connection(*address)
    try:
        yield reader, writer
    finally:
        writer.close()
        server.close()


@pytest.mark.parametrize("stop", [Server.stop_listening, Server.close])
@on_uvloop
async def test_a_server_that_stops_first_sends_what_it_has_written(stop):
    async with connected(Ending(lambda caller: stop(caller.server))) as (reader, writer):
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        assert (await reader.read()).endswith(b"last words")


@on_uvloop
async def test_a_request_that_was_read_just_before_a_stop_is_answered():
    async with connected(server := Ending(lambda _: None)) as (reader, _):
        await eventually(lambda: server.callers)
        next(iter(server.callers)).data_received(b"GET / HTTP/1.1\r\n\r\n")
        server.stop_listening()
        assert (await reader.read()).endswith(b"last words")


@pytest.mark.parametrize("half", [b"GET / HT", b"GET / HTTP/1.1\r\nnot a header\r\n"])
@on_uvloop
async def test_a_caller_that_has_closed_its_half_still_gets_its_refusal(half):
    async with connected(Ending(None)) as (reader, writer):
        writer.write(half)
        writer.write_eof()
        answer = await reader.read()
        assert answer.startswith(b"HTTP/1.1 400") and answer.endswith(b"last words")
