import pytest

from tests.relay.test_client import on_uvloop
from tests.relay.test_turn import Ending, connected


class Streaming(Ending):
    def on_head(self, exchange):
        exchange.start(200, b"", b"a")


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
@pytest.mark.parametrize(
    "header",
    [b"", b"Connection: keep-alive\r\n", b"Proxy-Connection: keep-alive\r\n", b"Connection: close\r\n"],
)
@on_uvloop
async def test_only_http_1_1_gets_chunks_whatever_it_asks_of_the_connection(version, header):
    async with connected(Streaming(None)) as (reader, writer):
        writer.write(b"GET / HTTP/%b\r\n%b\r\n" % (version, header))
        assert (b"chunked" in await reader.readuntil(b"\r\n\r\n")) == (version == b"1.1")
