"""Sends the node's report every two seconds, and at once when something changes."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

import grpc

from llmgw.activities.node.site import Site, pids_of
from llmgw.agent import revocations
from llmgw.artifacts.conda import host_platform
from llmgw.host import machine
from llmgw.host.tasks import off_loop, pause
from llmgw.proto import door
from llmgw.proto.errors import LlmgwError, Refused
from llmgw.proto.reports import FEATURES, REPORT_EVERY, Health, InstalledEngine, Load, Machine, NodeReport
from llmgw.uplink.channel import dial
from llmgw.uplink.renewal import link_failed

log = logging.getLogger(__name__)

WHILE_LOADING = 0.1
ANSWER_WITHIN = 7.0
FIRST_LOOK = 4.0
"""How long the first report waits for the inventory. Much longer, and a restart would read as silence."""


def observe(site: Site) -> NodeReport:
    config, shards = site.config, site.runners.reports()
    inventory, state = site.inventory, site.inventory.state
    installed = {
        name: InstalledEngine(version=install.version, build=install.build, asked=install.asked)
        for name, install in site.installs.current().items()
        if name not in config.disable_engines
    }
    return NodeReport.model_validate(
        {
            "machine": Machine.model_validate(
                {
                    "release": site.release,
                    "features": FEATURES,
                    "upgradable": site.upgradable,
                    "trial": site.trials.report() if site.upgradable else None,
                    "address": site.address(),
                    "platform": host_platform(),
                    "glibc": machine.glibc_version(),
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
                    "setup": site.setup,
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
            "slurm": site.slurm,
        }
    )


@dataclass
class Reporter:
    site: Site
    _failures: int = 0

    async def run(self) -> None:
        await off_loop(lambda: self.site.inventory.await_first_look(FIRST_LOOK))
        server = self.site.server
        while True:
            try:
                await self._stream(server)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError, LlmgwError, OSError) as error:
                if self._failures % 30 == 0:
                    cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                    log.warning("cannot report to %s: %s", server, str(cause) or "it does not answer")
                server = self.site.servers.after(server)
                link_failed.set()
            self._failures += 1
            await asyncio.sleep(min(0.05 * self._failures, REPORT_EVERY))

    def _patience(self) -> float | None:
        """A server can answer pings and still be stuck. If all are slow, a shorter wait would only add work."""
        known = len(self.site.servers.all)
        return ANSWER_WITHIN * min(1 + self._failures // known, 5) if known > 1 else None

    async def _stream(self, server: str) -> None:
        site = self.site
        stamp, sent, sent_at = site.credentials.stamp(), NodeReport(), 0.0
        clock = asyncio.get_running_loop().time
        async with (
            dial(server, site.credentials) as channel,
            revocations.following(channel, site.credentials.revocations),
        ):
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(door.REPORT)()
            async with asyncio.timeout(self._patience()):
                await call.wait_for_connection()
            site.server = server
            # A new certificate needs a new connection: the door checks the one that this was opened with.
            while site.credentials.stamp() == stamp:
                report = await asyncio.to_thread(observe, site)
                changes = report.changes_since(sent)
                if changes.model_fields_set - {"load"} or clock() - sent_at >= REPORT_EVERY - WHILE_LOADING:
                    sent_at = clock()
                    async with asyncio.timeout(self._patience()):
                        await self._send(call, changes)
                    if self._failures or sent.machine is None:
                        log.info("reporting to %s as %s", server, site.config.node)
                        link_failed.clear()
                    sent, self._failures = report, 0
                states = {shard.status and shard.status.state for shard in (report.shards or {}).values()}
                wait = sent_at + REPORT_EVERY - clock()
                await pause(
                    site.changed, min(wait, WHILE_LOADING) if states & {"loading", "backoff"} else wait
                )

    async def _send(self, call: "grpc.aio.StreamStreamCall[bytes, bytes]", changes: NodeReport) -> None:
        # If the call has ended, reading says why.
        with suppress(asyncio.InvalidStateError):
            await call.write(changes.model_dump_json(exclude_none=True).encode())
        if not isinstance(reply := await call.read(), bytes):
            raise Refused("it closed the stream")
        if reply:
            self.site.storage.orders = orders = door.Orders.model_validate_json(reply)
            await asyncio.to_thread(self.site.servers.learn, orders.servers)
