"""Sends the node's report every two seconds, or as often as its server asks, and at once when something changes."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

import grpc

from llmgw.agent import revocations
from llmgw.agent.context import AgentContext, pids_of
from llmgw.artifacts.conda import host_platform
from llmgw.clients.channel import dial
from llmgw.clients.renewal import link_failed
from llmgw.host import machine
from llmgw.proto import agent_api
from llmgw.proto.reports import FEATURES, REPORT_EVERY, Health, InstalledEngine, Load, Machine, NodeReport
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.tasks import off_loop, pause

log = logging.getLogger(__name__)

WHILE_LOADING = 0.1
ANSWER_WITHIN = 7.0
FIRST_LOOK = 4.0
"""How long the first report waits for the inventory. Much longer, and a restart would read as silence."""


def observe(context: AgentContext) -> NodeReport:
    config, shards = context.config, context.runners.reports()
    inventory, state = context.inventory, context.inventory.state
    installed = {
        name: InstalledEngine(version=install.version, build=install.build, asked=install.asked)
        for name, install in context.installs.current().items()
        if name not in config.disable_engines
    }
    return NodeReport.model_validate(
        {
            "machine": Machine.model_validate(
                {
                    "release": context.release,
                    "features": FEATURES,
                    "upgradable": context.upgradable,
                    "own_unit": context.own_unit,
                    "runs_script": context.runs_script,
                    "services": machine.services(),
                    "trial": context.trials.report() if context.upgradable else None,
                    "address": context.address(),
                    "platform": host_platform(),
                    "glibc": machine.glibc_version(),
                    "kernel": machine.kernel(),
                    "cpus": machine.cpus(),
                    "memory": machine.total_memory(),
                    "gpus": state.gpus,
                    "driver_version": state.driver,
                    "cuda_version": state.cuda,
                    "labels": config.labels,
                    "base_power": config.base_power,
                    "serve": config.serve,
                    "node_exporter": config.node_exporter,
                    "fabrics": sorted(config.fabrics),
                    "disabled_engines": sorted(set(config.disable_engines)),
                    "machine_id": machine.machine_id(),
                    "boot_id": machine.boot_id(),
                    "setup": context.setup,
                }
            ),
            "load": Load(
                foreign_memory=machine.foreign_memory(pids_of(shards.values()), state.unified),
                gpus=state.loads,
                power=inventory.power,
            ),
            "health": Health(problems=state.problems),
            "engines": installed | inventory.supplied,
            "shards": shards,
            "slurm": context.slurm,
            "slurm_queue": context.slurm_queue,
            "slurm_requeues": context.slurm_requeues,
        }
    )


@dataclass
class Reporter:
    """Streams the node's reports to a server, and moves to the next server when that fails."""

    context: AgentContext
    _failures: int = 0
    _every: float = REPORT_EVERY

    async def run(self) -> None:
        await off_loop(lambda: self.context.inventory.await_first_look(FIRST_LOOK))
        server = self.context.server
        while True:
            try:
                await self._stream(server)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError, LlmgwError, OSError) as error:
                if self._failures % 30 == 0:
                    cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                    log.warning("cannot report to %s: %s", server, str(cause) or "it does not answer")
                server = self.context.servers.after(server)
                link_failed.set()
            self._failures += 1
            await asyncio.sleep(min(0.05 * self._failures, REPORT_EVERY))

    def _patience(self) -> float | None:
        """A server can answer pings and still be stuck. If all are slow, a shorter wait would only add work."""
        known = len(self.context.servers.all)
        return ANSWER_WITHIN * min(1 + self._failures // known, 5) if known > 1 else None

    async def _stream(self, server: str) -> None:
        context = self.context
        stamp, sent, sent_at = context.credentials.stamp(), NodeReport(), 0.0
        clock = asyncio.get_running_loop().time
        async with (
            dial(server, context.credentials) as channel,
            revocations.following(channel, context.credentials.revocations),
        ):
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(agent_api.REPORT)()
            async with asyncio.timeout(self._patience()):
                await call.wait_for_connection()
            context.server = server
            # A new certificate needs a new connection: the agent API checks the one that this was opened with.
            while context.credentials.stamp() == stamp:
                report = await asyncio.to_thread(observe, context)
                changes = report.changes_since(sent)
                if changes.model_fields_set - {"load"} or clock() - sent_at >= self._every - WHILE_LOADING:
                    sent_at = clock()
                    async with asyncio.timeout(self._patience()):
                        await self._send(call, changes)
                    if self._failures or sent.machine is None:
                        log.info("reporting to %s as %s", server, context.config.node)
                        link_failed.clear()
                    sent, self._failures = report, 0
                states = {shard.status and shard.status.state for shard in (report.shards or {}).values()}
                wait = sent_at + self._every - clock()
                await pause(
                    context.changed, min(wait, WHILE_LOADING) if states & {"loading", "backoff"} else wait
                )

    async def _send(self, call: "grpc.aio.StreamStreamCall[bytes, bytes]", changes: NodeReport) -> None:
        # If the call has ended, reading says why.
        with suppress(asyncio.InvalidStateError):
            await call.write(changes.model_dump_json(exclude_none=True).encode())
        if not isinstance(reply := await call.read(), bytes):
            raise Refused("it closed the stream")
        if reply:
            self.context.storage.desired = desired = agent_api.DesiredState.model_validate_json(reply)
            self._every = desired.report_every
            await asyncio.to_thread(self.context.servers.learn, desired.servers)
