"""One listener that answers as every simulated node's runners, each under its node's certificate."""

import asyncio
import json
import re
import ssl
from contextlib import suppress
from functools import cache

from llmgw.proto import runner
from llmgw.security.identity import node_tls_name

_COMPLETION = json.dumps(
    {
        "id": "simulated",
        "object": "text_completion",
        "choices": [{"index": 0, "text": "Hello", "finish_reason": "length"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }
).encode()


def _header(head, name):
    found = re.search(rf"(?im)^{name}: *(\S+)", head)
    return found and found[1]


def _response(status, body, more=""):
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n{more}\r\n"
    return head.encode() + body


class Runners:
    def __init__(self):
        self._nodes = {}
        self._context = cache(lambda name: self._nodes[name].credentials.server_context())

    def add(self, node):
        self._nodes[node_tls_name(node.name)] = node

    async def listen(self):
        def choose(connection, name, _):
            connection.context, connection.node = self._context(name), self._nodes[name]

        first = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        first.sni_callback = choose
        first.num_tickets = 0
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=first, backlog=1024)
        return self._server.sockets[0].getsockname()[1]

    def close(self):
        self._server.close()

    async def _serve(self, reader, writer):
        node = writer.get_extra_info("ssl_object").node
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                await reader.readexactly(int(_header(head, "content-length") or 0))
                await node.hang_if_dead()
                shard = node.shards.get(_header(head, runner.REPLICA_HEADER))
                if shard is None:
                    writer.write(_response("503 Stopped", b"{}", f"{runner.RETRY_HEADER}: 1\r\n"))
                elif runner.STATUS_PATH in head:
                    writer.write(_response("200 OK", shard.status.model_dump_json().encode()))
                else:
                    writer.write(_response("200 OK", _COMPLETION))
        writer.close()
