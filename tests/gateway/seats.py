"""Workers' admission in one process, on a clock that the test can move."""

import asyncio
import copy
import json

from llmgw.config.gateway import GatewaySettings
from llmgw.gateway.admission import Admission
from llmgw.gateway.body import Body, parse_body
from llmgw.gateway.limits import Limits
from llmgw.gateway.shared import Shared
from llmgw.gateway.table import Key, Table
from llmgw.proto.routes import EndpointBackend, KeyEntry, Route, RouteTable


class Clock:
    def __init__(self, monkeypatch):
        self.now = 1_000_000.5
        self._readings = 0
        for module in ("admission", "queue", "shared"):
            monkeypatch.setattr(f"llmgw.gateway.{module}.time", self)

    def monotonic(self):
        return self.now

    def monotonic_ns(self):
        self._readings += 1
        return int(self.now * 1e9) + self._readings


def key(name="a", **limits):
    return KeyEntry(name=name, sha256=f"digest-{name}", **limits)


def chat(*names, slots=0, model="chat", **fields):
    endpoints = [EndpointBackend(id=name, url="http://127.0.0.1:9/v1", slots=slots) for name in names]
    return Route(model=model, created=1, endpoints=endpoints, **fields)


def body(*texts, **fields):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return json.dumps({"model": "chat", **fields, "messages": messages}).encode()


class Seats:
    """Nothing here connects to a backend."""

    def __init__(self, route, *keys, workers=1, **settings):
        self.shared = Shared(workers)
        self.workers = []
        for number in range(workers):
            own = copy.copy(self.shared)
            own.worker = number
            self.workers.append(Admission(Table(None, Limits()), GatewaySettings(**settings), own))
            self.workers[-1].listen()
        self.keys = keys or (key(),)
        self.publish(route)

    def publish(self, *routes, keys=None):
        for worker in self.workers:
            worker.table.replace(RouteTable(routes=list(routes), keys=self.keys if keys is None else keys))

    def admit(self, key=None, body=b'{"model": "chat"}', worker=0, model="chat"):
        admission = self.workers[worker]
        body = body if isinstance(body, Body) else parse_body(body)
        return admission.admit(Key(key or self.keys[0]), admission.table.models[model], body)

    def hold(self, **request):
        """A request that is at a backend, and that backend's name."""
        ticket = self.admit(**request)
        return ticket, ticket.take().name

    def ask(self, **request):
        """The name of the backend that answered a whole request."""
        ticket, name = self.hold(**request)
        ticket.first_token()
        ticket.close("ok", 1, 1)
        return name

    async def queue(self, avoid=(), **request):
        ticket = self.admit(**request)
        assert ticket.take(avoid) is None
        task = asyncio.create_task(ticket.wait(avoid))
        task.ticket = ticket
        await settle()
        return task

    def backend(self, name, worker=0):
        return next(each for each in self.workers[worker].table.backends if each.name == name)

    async def review(self):
        self.workers[0].review()
        await settle()


async def settle():
    """Enough turns of the loop for workers to wake each other."""
    for _ in range(12):
        await asyncio.sleep(0)
