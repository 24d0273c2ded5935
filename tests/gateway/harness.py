"""A real gateway process, and a stand-in for the agent API that feeds it."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import anthropic
import grpc
import httpx
import openai
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from llmgw.engines.registry import DIALECTS
from llmgw.proto import agent_api, log_batch
from llmgw.proto.routes import EndpointBackend, KeyEntry, Route, RouteTable
from llmgw.proto.traffic import TrafficReport
from llmgw.security import tokens
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder, load_key, new_key
from tests.support.waiting import until

KEY = "sk-the-clients-key"
HELLO = [{"role": "user", "content": "a private prompt"}]

PROGRAM = """
import json, sys
from dataclasses import replace
from pathlib import Path
from llmgw.gateway.limits import Limits
from llmgw.gateway.main import run
from llmgw.proto.address import Address
from llmgw.config.gateway import GatewaySettings
port, servers, folder, limits, given = json.loads(sys.argv[1])
settings = GatewaySettings(**given)
run(Address("127.0.0.1", port), servers, Path(folder), replace(Limits.of(settings), **limits), settings)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def route(model, *backends, **fields):
    endpoints = [backend for backend in backends if isinstance(backend, EndpointBackend)]
    replicas = [backend for backend in backends if backend not in endpoints]
    return Route(model=model, created=7, replicas=replicas, endpoints=endpoints, **fields)


def entry(key, **fields):
    return KeyEntry(name="key", sha256=tokens.digest(key), **fields)


def endpoint(server, name="e1", **fields):
    return EndpointBackend(id=name, url=f"http://127.0.0.1:{server.server_port}/v1", **fields)


def localhost_certificate(folder):
    pem = new_key()
    key, now = load_key(pem), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    (folder / "key.pem").write_bytes(pem)
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return folder / "key.pem", folder / "certificate.pem"


class AgentApi:
    def __init__(self, site):
        self.site = site
        self.address = f"127.0.0.1:{free_port()}"
        self.table = self.held_back = None
        self.revision = self.questions = 0
        self.changed = threading.Condition()
        self.server = None
        self.batches = {}
        self.demand = {}
        self.entries = []
        self.gaps = []
        self.log_turn = threading.Lock()
        """While a test holds it, the request log gets no answer."""

    def start(self):
        handlers = {
            "Routes": grpc.unary_stream_rpc_method_handler(self._routes),
            "Revision": grpc.unary_unary_rpc_method_handler(self._revision),
            "Traffic": grpc.unary_unary_rpc_method_handler(self._traffic),
            "RequestLog": grpc.unary_unary_rpc_method_handler(self._request_log),
            "Renew": grpc.unary_unary_rpc_method_handler(self._renew),
        }
        own = self.site.server
        pair = (own.key.read_bytes(), own.certificate.read_bytes())
        self.server = grpc.server(
            ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(agent_api.SERVICE, handlers)]
        )
        tls = grpc.ssl_server_credentials([pair], own.authority.read_bytes(), require_client_auth=True)
        self.server.add_secure_port(self.address, tls)
        self.server.start()

    def stop(self):
        if self.server:
            self.server.stop(0).wait()

    def publish(self, *routes, keys=(KEY,), late=False):
        """A late table counts as stored, but is sent only at `release`."""
        entries = [key if isinstance(key, KeyEntry) else entry(key) for key in keys]
        self.revision += 1
        table = RouteTable(revision=self.revision, routes=list(routes), keys=entries, dialects=DIALECTS)
        self.held_back = table.model_dump_json().encode()
        if not late:
            self.release()

    def release(self):
        with self.changed:
            self.table = self.held_back
            self.changed.notify_all()

    def _revision(self, *_):
        self.questions += 1
        return b"%d" % self.revision

    def _routes(self, _, context):
        sent = None
        while context.is_active():
            with self.changed:
                if self.table is sent:
                    self.changed.wait(0.05)
            if (table := self.table) is not sent:
                yield (sent := table)

    def _traffic(self, report, _):
        report = TrafficReport.model_validate_json(report)
        self.demand = {model: (each.in_flight, each.queued) for model, each in report.demand.items()}
        for batch in report.batches:
            self.batches[batch.sender, batch.number] = batch
        return b"{}"

    def _request_log(self, body, _):
        with self.log_turn:
            batch = log_batch.decode(body)
        self.entries += batch.entries
        self.gaps += batch.gaps
        return b""

    def _renew(self, _, context):
        key = Holder.of(context.auth_context()["x509_pem_cert"][0]).key
        return (
            self.site.authority.issue(Identity(Role.GATEWAY, "gateway"), key, 3600).model_dump_json().encode()
        )


class Gateway:
    def __init__(self, site):
        self.site = site
        self.agent_api = AgentApi(site)
        self.folder = site.gateway.folder.parent
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=30)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=30,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url,
            api_key=KEY,
            max_retries=0,
            timeout=30,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )
        self._marks = itertools.count()

    def start(self, env=None, servers=None, settings=None, **limits):
        # Every test runs behind a proxy that does not exist.
        proxy = f"http://127.0.0.1:{free_port()}"
        names = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        env = {**os.environ, **dict.fromkeys(names, proxy), "no_proxy": "", "NO_PROXY": "", **(env or {})}
        limits = {"newer_table": 0.1, "any_backend": 0.3, **limits}
        arguments = json.dumps(
            [self.port, servers or [self.agent_api.address], str(self.folder), limits, settings or {}]
        )
        with (self.folder / "output").open("ab") as output:
            command = [sys.executable, "-c", PROGRAM, arguments]
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        until(lambda: self.process.poll() is not None or self.health(), "the gateway")
        assert self.process.poll() is None, self.output
        return self

    def health(self):
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    @property
    def output(self):
        return (self.folder / "output").read_text() if self.process else ""

    def serve(self, *routes, keys=(KEY,)):
        """Publishes a table, and waits until the gateway has it."""
        mark = f"mark-{next(self._marks)}"
        self.agent_api.publish(*routes, keys=(*keys, mark))
        headers = {"authorization": f"Bearer {mark}"}
        until(lambda: self.http.get("/v1/models", headers=headers).status_code == 200, "the table")

    def chat(self, model="chat", stream=False, **fake):
        create = self.client.chat.completions.create
        return create(model=model, messages=HELLO, stream=stream, extra_body={"fake": fake})

    def post(self, model="chat", stream=False, **fake):
        body = {"model": model, "messages": HELLO, "stream": stream, "fake": fake}
        return self.http.post("/v1/chat/completions", json=body)

    def counted(self, model, requests=1):
        """The outcomes and the tokens that it reports for a model, once it has reported that many requests."""

        def look():
            parts = [
                batch.models[model]
                for batch in list(self.agent_api.batches.values())
                if model in batch.models
            ]
            outcomes = sum((Counter(part.requests) for part in parts), Counter())
            sums = sum(part.prompt_tokens for part in parts), sum(part.completion_tokens for part in parts)
            return outcomes.total() >= requests and (dict(outcomes), *sums)

        return until(look, "the usage")

    def raw(self, data):
        sock = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        sock.sendall(data)
        return sock

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self.anthropic.close()
        if self.process:
            self.stop()
        self.agent_api.stop()
        for never in ("Traceback", KEY, HELLO[0]["content"]):
            assert never not in self.output, self.output


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
