"""Workers reach Temporal through the agent API, with the certificate that they hold."""

import asyncio
import logging
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path

from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import KeepAliveConfig, RetryConfig, TLSConfig
from temporalio.worker import Interceptor, Worker

from llmgw.clients.channel import CONNECT_TIMEOUT_MS, PING_EVERY_MS, PING_TIMEOUT_MS
from llmgw.clients.interrupted import Interrupted
from llmgw.proto.calls import NAMESPACE
from llmgw.security.credentials import Credentials
from llmgw.security.identity import SERVER_NAME

log = logging.getLogger(__name__)

# The SDK warns whenever an activity ends just as it is cancelled, and Python remembers each text that it shows.
warnings.filterwarnings("ignore", "Cannot find activity to cancel", module=r"temporalio\.")


@cache
def _runtime() -> Runtime:
    # The core's warnings are one per retried poll. An outage is logged once, by whoever notices it.
    quiet = TelemetryConfig(
        logging=LoggingConfig(filter=TelemetryFilter(core_level="ERROR", other_level="ERROR"))
    )
    # Worker heartbeats would cost a call per node and minute, and the agent API does not let nodes make them.
    return Runtime(telemetry=quiet, worker_heartbeat_interval=None)


async def connect(
    server: Callable[[], str], credentials: Credentials, identity: str, namespace: str = NAMESPACE
) -> Client:
    """Tries until it succeeds."""
    failures = 0
    while True:
        try:
            connecting = Client.connect(
                server(),
                namespace=namespace,
                identity=identity,
                data_converter=pydantic_data_converter,
                runtime=_runtime(),
                retry_config=RetryConfig(max_interval_millis=2000),
                # A poll that waits at a frozen server would keep the node from polling another.
                keep_alive_config=KeepAliveConfig(PING_EVERY_MS, PING_TIMEOUT_MS),
                tls=TLSConfig(
                    server_root_ca_cert=credentials.authority.read_bytes(),
                    domain=SERVER_NAME,
                    client_cert=credentials.certificate.read_bytes(),
                    client_private_key=credentials.key.read_bytes(),
                ),
            )
            return await asyncio.wait_for(connecting, CONNECT_TIMEOUT_MS / 1000)
        except (RuntimeError, TimeoutError) as error:
            failures += 1
            if failures % 100 == 30:
                log.warning("cannot reach Temporal through %s: %s", server(), str(error) or "no answer")
            await asyncio.sleep(min(0.05 * failures, 2))


async def keep_working(
    make_worker: Callable[[Client, Interceptor], Worker],
    folder: Path,
    server: Callable[[], str],
    credentials: Credentials,
    identity: str,
    on_client: Callable[[Client], None] = lambda _: None,
    namespace: str = NAMESPACE,
) -> None:
    """Runs a worker for ever. A new certificate takes effect with no activity interrupted.

    `folder` is the worker's own, for its notes of what it runs.
    """
    retiring: set[asyncio.Task[None]] = set()
    interrupted = Interrupted(folder)
    while True:
        left = interrupted.left()
        stamp = credentials.stamp()
        client = await connect(server, credentials, identity, namespace)
        on_client(client)
        retiring.add(task := asyncio.create_task(interrupted.fail(client, left)))
        task.add_done_callback(retiring.discard)
        worker, address = make_worker(client, interrupted), client.service_client.config.target_host
        running = asyncio.create_task(worker.run())
        try:
            while not (await asyncio.wait([running], timeout=0.5))[0]:
                if (server(), credentials.stamp()) != (address, stamp):
                    stamp = credentials.stamp()
                    worker.client = client = await connect(server, credentials, identity, namespace)
                    on_client(client)
                    if client.service_client.config.target_host != address:
                        break
            else:
                log.warning("the Temporal worker stopped, and starts again: %s", running.exception())
                await asyncio.sleep(1)
                continue
        except BaseException:
            if not running.done():
                # Bounded, because a shutdown waits for polls, and those wait for a server that may be gone.
                await asyncio.wait([asyncio.create_task(worker.shutdown())], timeout=2)
            raise
        # Another server needs another worker: this one's poll may be reconnecting to a frozen server, which
        # never times out. Its activities are tried again, and go on from where they were.
        retiring.add(task := asyncio.create_task(_retire(worker, running)))
        task.add_done_callback(retiring.discard)


async def _retire(worker: Worker, running: "asyncio.Task[None]") -> None:
    await asyncio.gather(worker.shutdown(), running, return_exceptions=True)
