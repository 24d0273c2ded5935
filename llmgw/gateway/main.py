"""The gateway process."""

import asyncio
import logging
import os
import signal
import socket
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from llmgw.clients.renewal import keep_renewed
from llmgw.config.gateway import GatewaySettings, GatewayTls
from llmgw.gateway import service
from llmgw.gateway.admission import Admission
from llmgw.gateway.app import App
from llmgw.gateway.cache_use import keep_sampling
from llmgw.gateway.carryover import Carryover
from llmgw.gateway.certificate import issued_files, keep_issued_renewed
from llmgw.gateway.feed import Feed
from llmgw.gateway.handover import Handover
from llmgw.gateway.http import HttpServer
from llmgw.gateway.ledger_file import LedgerFile
from llmgw.gateway.ledger_sync import LedgerSync
from llmgw.gateway.limits import Limits
from llmgw.gateway.log_sender import LogSender, LogSpool
from llmgw.gateway.reports import Reporter
from llmgw.gateway.shared import Shared
from llmgw.gateway.spool import Spool
from llmgw.gateway.table import Table
from llmgw.gateway.workers import REPLACED, STOPS, supervise
from llmgw.proto.address import Address
from llmgw.relay.sockets import allow_many_sockets
from llmgw.relay.tls import CurrentContext
from llmgw.security.credentials import Credentials
from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import explain
from llmgw.util.logs import log_to_stderr
from llmgw.util.tasks import first_of

log = logging.getLogger(__name__)

FIRST_TABLE_WITHIN = 30.0
"""For a gateway that replaces another, and has no table on the disk."""


@dataclass(frozen=True)
class Port:
    """What the workers inherit from the gateway's first process."""

    sock: socket.socket
    handover: Handover
    carryover: Carryover
    leader: int
    """That process. It is the supervisor, or the only worker."""
    lifeline: socket.socket | None


def run(
    listen: Address,
    servers: list[str],
    folder: Path,
    limits: Limits | None = None,
    settings: GatewaySettings | None = None,
) -> None:
    """Serves until SIGTERM or a gateway that replaces it, which let open streams finish, or SIGINT, which does not.

    `settings.tls` names files, or is off.
    """
    settings = settings or GatewaySettings()
    limits = limits or Limits.of(settings)
    if not servers:
        raise BadInput("the gateway needs the address of at least one server")
    log_to_stderr()
    allow_many_sockets()
    lifeline = service.fork_gateway() if service.is_service() else None
    try:
        shared = Shared(settings.workers)
    except OSError as error:
        raise Refused(f"cannot set up what the gateway's workers share: {error}") from None
    # The service has one gateway whatever its port. By hand, one folder may serve several ports.
    name = service.NAME if lifeline else f"port-{listen.port}"
    make = partial(Worker, servers, folder, limits, settings, shared, LedgerFile(folder, name))
    # Made here in any case, so that a bad certificate ends the command and not each worker in turn.
    alone = make()
    handover, carryover = Handover(folder, name), Carryover(folder, name, shared)
    with handover.listen(listen) as sock:
        log.info("listening on %s", listen)
        carryover.load_rates()
        port = Port(sock, handover, carryover, os.getpid(), lifeline)
        if settings.workers == 1:
            alone.run(port)
        else:
            supervise(shared, sock, lambda: make().run(port), limits.finish_streams)


class Worker:
    """Runs one process of the gateway: its server, and the background tasks that feed it and report for it."""

    def __init__(
        self,
        servers: list[str],
        folder: Path,
        limits: Limits,
        settings: GatewaySettings,
        shared: Shared,
        ledger_file: LedgerFile,
    ) -> None:
        self._servers = servers
        self._limits = limits
        # One worker writes the table and renews the certificate. The others read what it writes.
        self._keeps_files = shared.worker == 0
        self._credentials = credentials = Credentials(folder / "pki")
        try:
            if not credentials.exist():
                raise Refused(
                    f"{credentials.folder} lacks the gateway's certificate; `llmgw server run` makes it"
                )
            context = CurrentContext(credentials, Credentials.client_context, every=0.1)
        except OSError as error:
            raise explain(error, credentials.folder) from None
        table = Table(context, limits)
        self._feed = Feed(table, servers, credentials, folder, saves=self._keeps_files)
        self._admission = admission = Admission(table, settings, shared, limits.any_backend)
        self._reporter = Reporter(
            admission, Spool(folder, shared.worker, shared.workers), servers, credentials
        )
        spool = LogSpool(folder, shared.worker, shared.workers)
        self._log_sender = LogSender(admission.log, spool, servers, credentials)
        admission.meter.source, ledger = ledger_file.source, admission.budgets.ledger
        self._spending = LedgerSync(ledger, ledger_file, servers, credentials, first=self._keeps_files)
        tls = settings.tls if isinstance(settings.tls, GatewayTls) else None
        self._issued = tls if tls == issued_files(folder) else None
        self._table = table
        self._gave_up = False
        self._server = HttpServer(App(table, admission, limits), limits, tls)

    def run(self, port: Port) -> None:
        uvloop.run(self._run(port))
        if self._gave_up:
            raise Refused(
                "no server sent the routes, so the gateway that runs keeps the port; start a server"
            )
        if self._keeps_files:
            self._feed.save()

    async def _run(self, port: Port) -> None:
        loop, server, grace = asyncio.get_running_loop(), self._server, self._limits.finish_streams
        loop.add_signal_handler(signal.SIGTERM, server.stop, grace)
        loop.add_signal_handler(signal.SIGINT, server.stop, 0)
        loop.add_signal_handler(REPLACED, partial(server.stop, grace, replaced=True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*STOPS, signal.SIGCHLD})
        if port.lifeline:
            loop.add_reader(port.lifeline, self._service_stopped, port.lifeline, port.leader)
        self._feed.load()
        self._spending.load()
        self._admission.listen()
        background = [self._feed.follow(), self._reporter.keep_spooling(), self._reporter.keep_sending()]
        background.append(self._log_sender.keep_sending())
        background.append(keep_sampling(self._admission, self._limits.cache_sample))
        background += [self._spending.follow(), self._spending.keep_saved()]
        if self._keeps_files:
            background += [self._feed.keep_saved(), keep_renewed(self._servers, self._credentials)]
            background.append(port.carryover.keep_loading())
            if self._issued:
                background.append(
                    keep_issued_renewed(self._issued.certificate, self._servers, self._credentials)
                )
        # In a group, so that a fault in one ends the process: a gateway that stopped following revokes no key.
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in background]
            await first_of(server.stopped(), self._accept(port))
            port.sock.close()
            served = asyncio.Event()
            if self._keeps_files:
                port.handover.unlock()
                port.carryover.save()
                group.create_task(port.carryover.keep_saving(served))
            await server.finish()
            served.set()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._spending.finish()
            await asyncio.gather(self._reporter.finish(), self._log_sender.finish())

    async def _accept(self, port: Port) -> None:
        """Runs until it is cancelled."""
        await self._await_table(port)
        # A copy, since the event loop closes what it is given.
        await self._server.start(port.sock.dup())
        if self._keeps_files:
            port.handover.take_over()
            if port.lifeline:
                service.notify("READY=1")
            await port.handover.offer(port.sock, port.carryover.save)
            log.info("a new gateway has the port; finishing the open requests")
            _tell_leader(port.leader, REPLACED)
        await asyncio.Event().wait()

    async def _await_table(self, port: Port) -> None:
        """With no table it would refuse requests that the gateway before it can answer."""
        deadline = time.monotonic() + FIRST_TABLE_WITHIN
        # The background tasks get their first turn here, before any request.
        await asyncio.sleep(0)
        # The first worker takes over as soon as it has its own, and answers for the others until they have theirs.
        while not self._table.loaded and (port.handover.predecessor_serves or not self._keeps_files):
            if self._keeps_files and time.monotonic() > deadline:
                self._gave_up = True
                _tell_leader(port.leader, signal.SIGTERM)
                await asyncio.Event().wait()
            await asyncio.sleep(0.02)

    def _service_stopped(self, lifeline: socket.socket, leader: int) -> None:
        asyncio.get_running_loop().remove_reader(lifeline)
        _tell_leader(leader, signal.SIGTERM)


def _tell_leader(leader: int, number: signal.Signals) -> None:
    """An orphan has been told to stop already, and the leader's pid may be another program's by now."""
    if leader in (os.getpid(), os.getppid()):
        os.kill(leader, number)
