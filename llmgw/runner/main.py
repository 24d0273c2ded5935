"""A runner's life, from its lock to its last status."""

import asyncio
import os
import random
import signal
import socket
import time
from pathlib import Path

import uvloop
from pydantic import ValidationError

from llmgw.host.network import listen_in
from llmgw.proto.runner import (
    ENGINE_SOCKET,
    LOCK_FILE,
    LOG_FILE,
    SPEC_FILE,
    STATUS_FILE,
    RunnerSpec,
    RunnerStatus,
)
from llmgw.relay.client import Pool
from llmgw.relay.sockets import allow_many_sockets, tune_for_relaying
from llmgw.runner.leftovers import adopt_orphans, kill_leftover, kill_strays
from llmgw.runner.listener import Listener
from llmgw.runner.log import EngineLog
from llmgw.runner.service import Rewrite, Service
from llmgw.runner.status import StatusFile, read_status
from llmgw.runner.supervisor import Supervisor
from llmgw.runner.watchdog import Traffic
from llmgw.security.credentials import Credentials
from llmgw.util.errors import BadInput, LlmgwError, Refused
from llmgw.util.files import daemon_lock, explain

ENGINE_KEEP_IDLE = 0.1
"""llama.cpp gives each open connection one of a few threads, so an idle one can keep a request waiting."""


def run(folder: Path) -> None:
    folder = folder.absolute()
    try:
        spec = RunnerSpec.model_validate_json((folder / SPEC_FILE).read_bytes())
        credentials = Credentials(spec.pki.absolute())
        if not credentials.exist():
            raise Refused(f"{credentials.folder} lacks the node's certificate; `llmgw node issue` makes one")
        with daemon_lock(folder / LOCK_FILE, f"a runner already runs in {folder}"):
            # The engine's socket is dialled by its relative name, since the whole path may be too long.
            os.chdir(folder)
            allow_many_sockets()
            earlier = read_status(folder / STATUS_FILE)
            if earlier is not None:
                kill_leftover(earlier)
                kill_strays(folder)
            adopt_orphans()
            with _listen(spec, earlier) as sock:
                uvloop.run(_serve(spec, folder, credentials, sock))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        where = ".".join(map(str, problem["loc"]))
        raise BadInput(f"{folder / SPEC_FILE} is not a runner's spec: {where} {problem['msg']}") from None
    except OSError as error:
        raise explain(error, None if error.filename else folder) from None


def _listen(spec: RunnerSpec, earlier: RunnerStatus | None) -> socket.socket:
    # At random, or a new runner would take the port of one that is about to be started again.
    order = random.sample(spec.ports.numbers, len(spec.ports.numbers))
    # On the earlier port, the routes that gateways hold stay good.
    if earlier and earlier.port in spec.ports.numbers:
        order.insert(0, earlier.port)
    return listen_in(spec.host, spec.ports, order)


def _tokeniser(spec: RunnerSpec) -> Rewrite | None:
    """It goes by the command line, so that it also serves a replica whose spec an earlier release wrote."""
    line = spec.command
    if spec.engine != "llamacpp" or "--model" not in line or not {"--embeddings", "--rerank"} & set(line):
        return None
    from llmgw.runner import wordpiece  # Here, so that other runners do not hold it in memory.

    try:
        found = wordpiece.load(Path(spec.workdir, line[line.index("--model") + 1]))
    except (LlmgwError, LookupError):
        return None  # The engine cannot load such a file either, and says why.
    return found.rewrite if found else None


async def _serve(spec: RunnerSpec, folder: Path, credentials: Credentials, sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    hurry: asyncio.Future[None] = loop.create_future()
    loop.add_signal_handler(signal.SIGTERM, _settle, stop)
    loop.add_signal_handler(signal.SIGINT, _settle, stop, hurry)

    first = RunnerStatus(state="loading", runner_pid=os.getpid(), port=sock.getsockname()[1])
    status = StatusFile(folder / STATUS_FILE, first)
    output = EngineLog(folder / LOG_FILE)
    owner = spec.confinement.uid if spec.confinement else None
    engine = Pool(str(Path(spec.workdir, ENGINE_SOCKET)), keep_idle=ENGINE_KEEP_IDLE, owner=owner)
    traffic = Traffic()
    supervisor = Supervisor(spec, folder, status, output, engine, traffic)
    service = Service(spec, status, output, engine, traffic, _tokeniser(spec))
    listener = Listener(service.handle, credentials)
    tune_for_relaying()
    await listener.start(sock)
    try:
        # In a group, so that a fault in the supervisor ends the runner and does not leave it `loading`.
        async with asyncio.TaskGroup() as group:
            supervising = group.create_task(supervisor.run())
            await stop
            supervising.cancel()
        status.update(state="stopping")
        deadline = time.monotonic() + spec.finish_streams
        while not hurry.done() and time.monotonic() < deadline and _busy(traffic, listener):
            await asyncio.sleep(0.02)
    finally:
        # Before the engine is told: it might end an open stream tidily, and the cut would go unnoticed.
        if traffic.in_flight:
            listener.close()
        engine.close()
        await supervisor.stop(hurry)
        listener.close()
    status.update(state="stopped")


def _busy(traffic: Traffic, listener: Listener) -> bool:
    return traffic.in_flight > 0 or listener.undelivered


def _settle(*futures: asyncio.Future[None]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
