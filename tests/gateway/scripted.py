"""Backends that share one script: each request, wherever it lands, gets the script's next answer.

An answer is a list of steps. Bytes go out as a chunk of an event stream, `Whole` is a complete answer, an
`Event` is waited for, and `DROP` closes the connection.
"""

import itertools
import json
import select
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from llmgw.proto.routes import EndpointBackend, ReplicaBackend
from tests.support.fake_engine import TcpServer

DROP = object()
HANG = threading.Event()
DONE = b"data: [DONE]\n\n"
_numbers = itertools.count()


@dataclass
class Whole:
    body: object = field(default_factory=dict)
    status: int = 200
    framed: bool = True
    """If not, only the connection's closing ends it."""


@dataclass
class Seen:
    backend: str
    path: str
    headers: dict
    body: dict
    left: bool = False


def event(data, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


def typed(kind, **fields):
    return event({"type": kind, **fields}, kind)


def counts(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def chunk(text=None, *, of="first", finish=None, delta=None, **more):
    """With neither text, delta nor finish, it has no choice."""
    choice = {"index": 0, "delta": delta or ({"content": text} if text else {}), "finish_reason": finish}
    choices = [choice] if text or delta or finish else []
    return event(
        {"id": of, "object": "chat.completion.chunk", "created": len(of), "choices": choices, **more}
    )


def piece(text, *, of="first", finish=None, **more):
    return event({"id": of, "choices": [{"index": 0, "text": text, "finish_reason": finish}], **more})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def whole(self, answer):
        body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        length = b"content-length: %d\r\n" % len(body) if answer.framed else b""
        self.close_connection = not answer.framed
        self.wfile.write(b"HTTP/1.1 %d \r\n%b\r\n%b" % (answer.status, length, body))

    def do_GET(self):
        script = self.server.script
        self.whole(script.listing or Whole({"data": [{"owned_by": script.owner}]}))

    def do_POST(self):
        script = self.server.script
        raw = self.rfile.read(int(self.headers["content-length"]))
        if b'"Hi"' in raw:
            script.probed.append(self.server.name)
            if script.template and len(messages := json.loads(raw).get("messages", ())) > 1:
                self.whole(script.template(messages))
                return
            self.whole(Whole({"usage": counts(1, 1)}, script.probe_status if script.recovered else 503))
            return
        seen = Seen(self.server.name, self.path, dict(self.headers), json.loads(raw))
        script.seen.append(seen)
        try:
            self.play(script.answers.pop(0) if script.answers else [Whole({"usage": counts(1, 1)})])
        except OSError:
            seen.left = True
            raise

    def play(self, steps):
        head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        for step in steps:
            if step is DROP:
                self.close_connection = True
                return
            if isinstance(step, Whole):
                self.whole(step)
                return
            if isinstance(step, bytes):
                self.wfile.write(b"%b%x\r\n%b\r\n" % (head, len(step), step))
                head = b""
                continue
            while not step.is_set():
                if select.select([self.connection], [], [], 0.02)[0]:
                    raise ConnectionResetError
        self.wfile.write(b"0\r\n\r\n")


class Script:
    def __init__(self, site):
        self.site = site
        self.answers, self.seen, self.probed, self._servers = [], [], [], []
        self.owner = "somebody"
        self.listing = None
        """Replaces the list of models."""
        self.recovered = False
        """Whether a probe that asks for a token is answered."""
        self.probe_status = 200
        self.template = None
        """Gives the answer to the messages of a probe of the chat template."""

    def backend(self, engine=None, **fields):
        """With an engine it stands for a replica's runner, and without one for an endpoint."""
        server = TcpServer(("127.0.0.1", 0), _Handler)
        server.script, server.name = self, f"b{next(_numbers)}"
        self._servers.append(server)
        if engine:
            server.socket = self.site.node.server_context().wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        if engine:
            place = {"node": "n1", "host": "127.0.0.1", "port": server.server_port}
            return ReplicaBackend(id=server.name, engine=engine, **place, **fields)
        return EndpointBackend(id=server.name, url=f"http://127.0.0.1:{server.server_port}/v1", **fields)

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()
