"""The node's half of `MaintainNode`."""

import time
from contextlib import suppress

from llmgw.activities.support import implements, in_thread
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

SEND_OUTPUT_EVERY = 5.0
FIRST_LOOK = 60.0


class Turns:
    """Runs scripts on this node, resets its GPUs, reboots it and checks it."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._scripts = scripts.Scripts(context.config.data_dir, context.config.node)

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
        return await in_thread(lambda tell: self._run_script(order, tell))

    def _run_script(self, order: Order, tell: OnTransfer) -> ScriptEnd:
        context, permit, sent_at = self._context, self._permit(order), time.monotonic()

        def send() -> None:
            output = ScriptOutput(order=order, text=self._scripts.output(permit))
            send_output(context.server, context.credentials, output)

        def beat() -> None:
            nonlocal sent_at
            tell(Transfer(what="running the script"))
            if time.monotonic() - sent_at > SEND_OUTPUT_EVERY:
                # If the node never answers again, this is all that there is to read.
                with suppress(LlmgwError):
                    send()
                sent_at = time.monotonic()

        end = self._scripts.run(permit, beat)
        send()
        return end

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
