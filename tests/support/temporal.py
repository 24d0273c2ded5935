"""A Temporal server of its own on loopback, and a front that asks for a client certificate or a key."""

import asyncio
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import grpc
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from llmgw.artifacts.cache import Cache
from llmgw.security.authority import Authority
from llmgw.security.identity import SERVER_NAME
from llmgw.server.embedded import process
from tests.support.cluster import free_port
from tests.support.pki import credentials_for
from tests.support.waiting import until

NAMESPACE = "llmgw"
API_KEY = "key-for-temporal"
DESCRIBE = "/temporal.api.workflowservice.v1.WorkflowService/DescribeNamespace"
_DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]


class Temporal:
    """The development server. It keeps its workflows in `folder`, across `kill` and `start`."""

    def __init__(self, folder, cache, *, own_session=False, dynamic=None):
        self._dynamic = dynamic or {}
        self.folder, self._own_session = Path(folder), own_session
        self.folder.mkdir(parents=True, exist_ok=True)
        self._program = process.fetch(Cache(cache), lambda _: None)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.settings = {"address": self.address, "namespace": NAMESPACE}
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        flags = ["--ip", "127.0.0.1", "--port", str(self.port), "--headless", "--namespace", NAMESPACE]
        flags += [
            "--db-filename",
            "temporal.db",
            "--sqlite-pragma",
            "journal_mode=WAL",
            "--log-level",
            "error",
        ]
        for kind in ("Read", "Write"):
            flags += ["--dynamic-config-value", f"matching.numTaskqueue{kind}Partitions=1"]
        # As docs/guides/production.md asks.
        for setting in ('frontend.keepAliveTime="4s"', 'frontend.keepAliveTimeout="5s"'):
            flags += ["--dynamic-config-value", setting]
        for name, value in self._dynamic.items():
            flags += ["--dynamic-config-value", f"{name}={value}"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [self._program, "server", "start-dev", *flags],
                cwd=self.folder,
                env={"HOME": str(self.folder), "TEMPORAL_NOTIFY_ON_NEW_VERSION": "false"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=self._own_session,
            )
        until(self._answers, "Temporal")

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(grpc.RpcError), grpc.insecure_channel(self.address, _DIRECT) as channel:
            request = DescribeNamespaceRequest(namespace=NAMESPACE).SerializeToString()
            return channel.unary_unary(DESCRIBE)(request, timeout=5)

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Front(grpc.GenericRpcHandler):
    """Stands in for a cluster's own TLS and keys, which the development server lacks. `settings` gets past it."""

    def __init__(self, folder, temporal, *, certificate=True, api_key=API_KEY):
        self.authority = Authority(Path(folder) / "authority")
        self._own = credentials_for(self.authority, Path(folder) / "front", "server", "temporal")
        self.client = credentials_for(self.authority, Path(folder) / "client", "gateway", "llmgw")
        self._temporal, self._certificate, self._api_key = temporal, certificate, api_key
        tls = {"ca": str(self.client.authority), "server_name": SERVER_NAME}
        tls |= {"cert": str(self.client.certificate), "key": str(self.client.key)} if certificate else {}
        self.settings = {"address": f"127.0.0.1:{free_port()}", "namespace": NAMESPACE, "tls": tls}
        self.settings |= {"api_key": api_key} if api_key else {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self):
        pair = (self._own.key.read_bytes(), self._own.certificate.read_bytes())
        tls = grpc.ssl_server_credentials([pair], self._own.authority.read_bytes(), self._certificate)
        self._channel = grpc.aio.insecure_channel(self._temporal.address, _DIRECT)
        self._server = grpc.aio.server(handlers=[self], options=[("grpc.http2.max_ping_strikes", 0)])
        self._server.add_secure_port(self.settings["address"], tls)
        await self._server.start()

    async def _stop(self):
        await self._server.stop(None)
        await self._channel.close()

    def service(self, details):
        async def forward(request, context):
            headers = dict(context.invocation_metadata())
            if self._api_key and headers.pop("authorization", None) != f"Bearer {self._api_key}":
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Request unauthorized")
            try:
                return await self._channel.unary_unary(details.method)(
                    request, timeout=context.time_remaining(), metadata=tuple(headers.items())
                )
            except grpc.aio.AioRpcError as error:
                await context.abort(
                    error.code(), error.details() or "", tuple(error.trailing_metadata() or ())
                )

        return grpc.unary_unary_rpc_method_handler(forward)
