"""The machine's half of Slurm's workflows, and the watch that it keeps in between."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import grpc
from pydantic import ValidationError
from temporalio import activity

from llmgw.activities.support import Patience, Waiting, implements, in_thread
from llmgw.agent.context import AgentContext
from llmgw.agent.slurm.requeues import Requeues
from llmgw.clients.channel import call_once
from llmgw.proto import agent_api
from llmgw.proto import slurm_calls as calls
from llmgw.proto.calls import Ref
from llmgw.proto.files import OnTransfer, Transfer
from llmgw.proto.slurm_node import DesiredSetup, DesiredState, SlurmReport
from llmgw.util.errors import LlmgwError, Unavailable
from llmgw.util.tasks import first_of, off_loop

if TYPE_CHECKING:
    from llmgw.activities.node.slurm_machine import SlurmMachine

log = logging.getLogger(__name__)

WATCH_EVERY = 1.0
ATTEMPTS = 6
"""They span about 15 seconds. The workflow tries again after that, but the machine then shows its error."""


def _sendable(report: SlurmReport) -> SlurmReport:
    """The agent API refuses a whole report for one bad field, and the node would then count as silent."""
    try:
        return SlurmReport.model_validate(report.model_dump())
    except ValidationError as error:
        return SlurmReport(error=f"its report on Slurm cannot be sent: {error}"[:2000])


class Slurm:
    """A node's Slurm activities, and the loop that keeps its report and its desired state between them."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._looking = asyncio.Lock()
        self._loaded: SlurmMachine | None = None

    def _machine(self) -> "SlurmMachine":
        """Loaded on first use, so that a node without Slurm pays nothing for it."""
        if self._loaded is None:
            from llmgw.activities.node.slurm_machine import SlurmMachine

            self._loaded = SlurmMachine(self._context)
        return self._loaded

    def _fetch_setup(self) -> DesiredSetup | None:
        try:
            reply = call_once(self._context.server, self._context.credentials, agent_api.SLURM, b"", 30)
        except grpc.RpcError as error:
            # Not "not in Slurm": that would stop the daemons and lock the users.
            raise Unavailable(f"cannot get Slurm's settings from the server: {error.details()}") from None
        return None if reply == agent_api.NOT_IN_SLURM else DesiredSetup.model_validate_json(reply)

    @implements(calls.CONVERGE_SLURM, give_up_after=ATTEMPTS)
    async def converge_slurm(self, _: Ref) -> None:
        machine, last = self._machine(), activity.info().attempt >= ATTEMPTS
        try:
            await in_thread(lambda tell: machine.converge(self._fetch_setup, tell, last))
        finally:
            await self._look()

    @implements(calls.APPLY_STATE)
    async def apply_state(self, desired: DesiredState) -> None:
        """Once the ledger has it, `watch` carries on without this activity, as it must for a job of days."""
        machine, patience = self._machine(), Patience()

        def tick(tell: OnTransfer) -> None:
            tell(Transfer(what="Slurm"))
            if patience.is_over():
                raise Waiting("Slurm")

        try:
            await in_thread(lambda tell: machine.apply(desired, self._fetch_setup, lambda: tick(tell)))
        finally:
            await self._look()

    async def _look(self) -> None:
        # One at a time, or a slow look could put an older report over a newer one.
        async with self._looking:
            report = _sendable(await off_loop(self._machine().observe))
            context, queue = self._context, self._machine().queue_reader.latest()
            requeues = await off_loop(Requeues(context.config.data_dir).total)
            if (report, queue, requeues) != (context.slurm, context.slurm_queue, context.slurm_requeues):
                context.slurm, context.slurm_queue, context.slurm_requeues = report, queue, requeues
                context.changed.set()

    async def first_look(self) -> None:
        """Before the first report, which must say whether Slurm has the node."""
        if (self._context.config.data_dir / "slurm").exists():
            with suppress(LlmgwError, OSError):
                await self._look()

    async def watch(self) -> None:
        """Needs no server: a node that is not lent stays drained while the control plane is down."""
        # Apart, because a controller that hangs holds up the keeping, and must not hold up the report.
        await first_of(
            self._repeat(lambda: off_loop(self._machine().keep)),
            self._repeat(lambda: off_loop(self._machine().keep_access)),
            self._repeat(lambda: off_loop(self._machine().queue_reader.keep)),
            self._repeat(lambda: off_loop(self._machine().job_accounts.keep)),
            self._repeat(self._look),
        )

    async def _repeat(self, job: Callable[[], Awaitable[None]]) -> None:
        complaint = None
        while True:
            await asyncio.sleep(WATCH_EVERY)
            try:
                if self._loaded is not None:
                    await job()
                complaint = None
            except (LlmgwError, OSError) as error:
                if complaint != str(error):
                    log.warning("cannot look after Slurm: %s", complaint := str(error))
