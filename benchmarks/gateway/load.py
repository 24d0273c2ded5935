"""Clients that cost little, and check every answer."""

import asyncio
import itertools
import json
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import httptools
import msgspec

from benchmarks.gateway.tools import cpu_seconds
from benchmarks.gateway.upstream import ANSWER_TOKENS, PROMPT_TOKENS, text

PATIENCE = 240
_PROMPT = "Summarise this report on the cooling of the machine room in a few lines. " * 26
_ANSWER = text(ANSWER_TOKENS)
_numbers = itertools.count()


@dataclass(frozen=True)
class Api:
    path: str
    prompt: str
    limit: str
    last_event: bytes
    text_of: Callable[[dict], str]
    word_of: Callable[[dict], str | None]


CHAT = Api(
    "chat/completions",
    "messages",
    "max_tokens",
    b"[DONE]",
    lambda answer: answer["choices"][0]["message"]["content"],
    lambda event: event["choices"] and event["choices"][0]["delta"].get("content"),
)
RESPONSES = Api(
    "responses",
    "input",
    "max_output_tokens",
    b'"type":"response.',
    lambda answer: answer["output"][0]["content"][0]["text"],
    lambda event: event.get("delta"),
)
MESSAGES = Api(
    "messages",
    "messages",
    "max_tokens",
    b"message_stop",
    lambda answer: answer["content"][0]["text"],
    lambda event: event.get("delta", {}).get("text"),
)


@dataclass
class Target:
    name: str
    port: int
    key: str
    processes: dict
    """Those whose cost is measured, in a list under the name to report it by."""
    model: str = "mock"
    api: Api = CHAT
    share: float = 1.0
    """Of the usual load, for a proxy that could not keep pace with all of it."""
    served: dict = field(default_factory=lambda: {"requests": 0, "prompt_tokens": 0, "completion_tokens": 0})

    def request(self, **fields):
        """About 2 KB. Each prompt is new from its first word, so nothing remembered about another helps."""
        messages = [{"role": "user", "content": f"{next(_numbers)} {_PROMPT}"}]
        body = msgspec.json.encode({"model": self.model, self.api.prompt: messages, **fields})
        return (
            f"POST /v1/{self.api.path} HTTP/1.1\r\nhost: 127.0.0.1:{self.port}\r\n"
            f"authorization: Bearer {self.key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n"
        ).encode() + body

    def count(self, tokens):
        self.served["requests"] += 1
        self.served["prompt_tokens"] += PROMPT_TOKENS
        self.served["completion_tokens"] += tokens


class WrongAnswer(Exception):
    pass


class Client(asyncio.Protocol):
    def __init__(self, target):
        self.target, self.parser = target, httptools.HttpResponseParser(self)
        self.done, self.begun = None, asyncio.Event()

    @classmethod
    async def of(cls, target):
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(target), "127.0.0.1", target.port))[1]

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, _):
        self.begun.set()
        if self.done and not self.done.done():
            self.done.set_exception(WrongAnswer(f"{self.target.name} closed the connection"))

    def close(self):
        if self.done:
            self.done.cancel()
        self.transport.close()

    def data_received(self, data):
        self.reads += 1
        self.parser.feed_data(data)

    def on_body(self, data):
        self.pieces.append(data)
        self.begun.set()

    def on_message_complete(self):
        self.begun.set()
        self.done.set_result(self.parser.get_status_code())

    def send(self, **fields):
        self.pieces, self.reads = [], 0
        self.done = asyncio.get_running_loop().create_future()
        self.transport.write(self.target.request(**fields))

    async def _body(self):
        status, body = await self.done, b"".join(self.pieces)
        if status != 200:
            raise WrongAnswer(f"{self.target.name} answered {status}: {body[:300]}")
        return body

    async def ask(self, **fields):
        self.send(**fields)
        body = await self._body()
        if self.target.api.text_of(msgspec.json.decode(body)) != _ANSWER:
            raise WrongAnswer(f"{self.target.name} changed an answer: {body[:300]}")
        self.target.count(ANSWER_TOKENS)

    async def streamed(self):
        """Waits for the end of a stream, and gives its number of tokens."""
        body = await self._body()
        *events, last = [
            line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data")
        ]
        if self.target.api.last_event not in last or b'"error":{' in body.replace(b" ", b""):
            raise WrongAnswer(f"{self.target.name} cut a stream: {body[-300:]}")
        words = [word for event in events if (word := self.target.api.word_of(json.loads(event)))]
        if not words or "".join(words) != text(len(words)):
            raise WrongAnswer(f"{self.target.name} changed a stream: {''.join(words)[:300]}")
        self.target.count(len(words))
        return len(words)


@asynccontextmanager
async def _clients(target, count):
    """Warm: a connection's first request opens one upstream, which is not what is being measured."""
    clients = [await Client.of(target) for _ in range(max(2, round(count * target.share)))]
    try:
        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*(client.ask() for client in clients))
            yield clients
    finally:
        for client in clients:
            client.close()


def _spent(target, since=None):
    return {
        name: cpu_seconds(each) - (since[name] if since else 0) for name, each in target.processes.items()
    }


async def per_request(target, connections, each):
    """Microseconds of CPU, by process. Each connection sends its next request when it has an answer."""

    async def work(client):
        for _ in range(each):
            await client.ask()

    each = max(10, round(each * target.share))
    async with _clients(target, connections) as clients:
        before = _spent(target)
        await asyncio.gather(*map(work, clients))
        return {name: spent / (len(clients) * each) * 1e6 for name, spent in _spent(target, before).items()}


async def per_chunk(target, streams, tokens):
    """Microseconds of CPU by process, each stream's start and end included; and chunks to a read."""
    async with _clients(target, streams) as clients:
        before = _spent(target)
        for client in clients:
            client.send(stream=True, **{target.api.limit: tokens})
        # Checking takes a while, and would hold up the streams that have not ended.
        await asyncio.wait([client.done for client in clients])
        spent = _spent(target, before)
        if (lengths := {await client.streamed() for client in clients}) != {tokens}:
            raise WrongAnswer(f"{target.name} sent streams of {lengths} tokens, not {tokens}")
        chunks = len(clients) * tokens
        costs = {name: each / chunks * 1e6 for name, each in spent.items()}
        return costs, chunks / sum(client.reads for client in clients)


async def hold_open(target, streams, seconds):
    """Opens streams, 32 at a time, keeps them all flowing for a while, and ends them. Gives what went wrong."""
    clients, turns = [], iter(range(streams))

    async def open_some():
        for _ in turns:
            clients.append(client := await Client.of(target))
            client.send(stream=True, max_tokens=1000, user="held")
            await client.begun.wait()

    try:
        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*(open_some() for _ in range(32)))
            clients.append(last := await Client.of(target))
            await last.ask(user="flow")
            await asyncio.sleep(seconds)
            early = {client for client in clients if client.done.done()}
            clients.append(last := await Client.of(target))
            await last.ask(user="release")
            ends = await asyncio.gather(
                *(client.streamed() for client in clients[:streams]), return_exceptions=True
            )
    finally:
        for client in clients:
            client.close()
    return [
        str(end) if isinstance(end, Exception) else "it ended early"
        for client, end in zip(clients, ends, strict=False)
        if isinstance(end, Exception) or client in early
    ]
