"""The node's half of `MaintainNode`."""

import asyncio
import time
from contextlib import suppress

from llmgw.activities.support import Patience, Waiting, implements, in_thread
from llmgw.agent.context import AgentContext
from llmgw.agent.maintenance import scripts
from llmgw.agent.maintenance.reset import reset_sick_gpus
from llmgw.clients.turns import ask_permit, send_output
from llmgw.host import machine, own_unit
from llmgw.proto import turns as calls
from llmgw.proto.files import OnTransfer, Transfer
from llmgw.proto.turns import (
    Checked,
    CheckOrder,
    Order,
    Permit,
    PermitRequest,
    ResetEnd,
    ScriptEnd,
    ScriptOutput,
)
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.tasks import off_loop

LOOK_EVERY = 0.5
SEND_OUTPUT_EVERY = 5.0
FIRST_LOOK = 60.0


class Turns:
    """Runs scripts on this node, resets its GPUs, reboots it and checks it."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._scripts = scripts.Scripts(context.config.data_dir, context.config.node)
        self._following: asyncio.Task[None] | None = None

    def _permit(self, order: Order) -> Permit:
        """The node has the last word, even on a step that the store says is due."""
        own_unit.require()
        context = self._context
        jobs = context.slurm.tenancy.jobs if context.slurm and context.slurm.tenancy else 0
        if context.runners.ledger.read().replicas or jobs:
            raise Refused(f"{context.config.node} still has a replica or a job")
        request = PermitRequest(order=order, boot_id=machine.boot_id())
        return ask_permit(context.server, context.credentials, request)

    @implements(calls.RUN_SCRIPT)
    async def run_script(self, order: Order) -> ScriptEnd:
        permit = await off_loop(lambda: self._permit(order))
        try:
            return await in_thread(lambda tell: self._run_script(order, permit, tell))
        except Waiting:
            if self._following:
                self._following.cancel()
            self._following = asyncio.create_task(self._follow(order, permit))
            raise

    def _run_script(self, order: Order, permit: Permit, tell: OnTransfer) -> ScriptEnd:
        patience = Patience()

        def beat() -> None:
            tell(Transfer(what="running the script"))
            if patience.is_over() and scripts.is_running():
                raise Waiting("the script")

        end = self._scripts.run(permit, beat)
        self._send_output(order, permit)
        return end

    def _send_output(self, order: Order, permit: Permit) -> None:
        output = ScriptOutput(order=order, text=self._scripts.output(permit))
        send_output(self._context.server, self._context.credentials, output)

    async def _follow(self, order: Order, permit: Permit) -> None:
        """Has the reports say that a script runs, for as long as one does. It starts none."""
        context, send_at = self._context, 0.0
        context.runs_script = True
        context.changed.set()
        with suppress(LlmgwError, OSError):
            while await off_loop(scripts.is_running):
                if time.monotonic() >= send_at:
                    # If the node never answers again, this is all that there is to read.
                    with suppress(LlmgwError):
                        await off_loop(lambda: self._send_output(order, permit))
                    send_at = time.monotonic() + SEND_OUTPUT_EVERY
                await asyncio.sleep(LOOK_EVERY)
        context.runs_script = False
        context.changed.set()

    @implements(calls.RESET_GPUS)
    async def reset_gpus(self, order: Order) -> ResetEnd:
        return await in_thread(lambda _: self._reset_gpus(order))

    def _reset_gpus(self, order: Order) -> ResetEnd:
        self._permit(order)
        return ResetEnd(reboot_because=reset_sick_gpus(self._context.inventory.gpus))

    @implements(calls.REBOOT)
    async def reboot(self, order: Order) -> None:
        await in_thread(lambda _: self._reboot(order))

    def _reboot(self, order: Order) -> None:
        if self._permit(order).rebooted:
            return
        if scripts.is_running():
            raise Unavailable(f"waiting for the script of an earlier turn, in {scripts.UNIT}")
        own_unit.reboot()

    @implements(calls.CHECK_NODE)
    async def check_node(self, order: CheckOrder) -> Checked:
        return await in_thread(lambda tell: self._check(order, tell))

    def _check(self, order: CheckOrder, tell: OnTransfer) -> Checked:
        if self._context.own_unit and scripts.is_running():
            return Checked(problems=[f"the script of an earlier turn still runs, in {scripts.UNIT}"])
        # Not before it is needed, since it loads the whole doctor.
        from llmgw.agent.maintenance.check import check

        self._context.inventory.await_first_look(FIRST_LOOK)
        return check(self._context, order.gpus, tell)
