"""The agent process."""

import asyncio
import logging
import os
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from llmgw.activities.client import keep_working
from llmgw.activities.node.dispatch import dispatcher
from llmgw.activities.node.engines import Engines
from llmgw.activities.node.removal import Removal
from llmgw.activities.node.shards import Shards
from llmgw.activities.node.site import Site
from llmgw.activities.node.slurm import Slurm
from llmgw.activities.node.staging import Staging
from llmgw.activities.node.upgrades import Upgrades
from llmgw.agent.give_back import keep_giving_back
from llmgw.agent.reports import FIRST_LOOK, Reporter
from llmgw.host.files import private_dir, sole_user
from llmgw.host.tasks import first_of, off_loop, told_to_stop
from llmgw.proto.calls import node_queue
from llmgw.proto.config import AgentConfig
from llmgw.proto.errors import BadInput, LlmgwError, Refused
from llmgw.proto.reports import REPORT_EVERY
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder
from llmgw.uplink.renewal import keep_renewed

log = logging.getLogger(__name__)

TIDY_EVERY = 60.0
FRESH_RELEASE = 3600.0
"""One that came this recently may be waiting for its trial."""


def run(config: AgentConfig) -> None:
    # The engines' user must be able to read what is installed. What is private says so itself.
    os.umask(0o022)
    credentials = Credentials(config.pki_dir)
    if not credentials.exist():
        raise Refused(
            f"{credentials.folder} holds no certificate; get one with `llmgw node issue {config.node}`"
        )
    holder = Holder.of(credentials.certificate.read_bytes()).identity
    if holder != Identity(Role.NODE, config.node):
        raise BadInput(
            f"agent.yaml says `node: {config.node}`, but the certificate is for {holder.role} {holder.name}; "
            f"correct `node`, or get a certificate with `llmgw node issue {config.node}`"
        )
    with sole_user(
        private_dir(config.data_dir) / "agent.lock", f"an agent already runs in {config.data_dir}"
    ):
        asyncio.run(_serve(config))


async def _serve(config: AgentConfig) -> None:
    site = Site(config)
    slurm = Slurm(site)
    await slurm.first_look()
    holders = (Engines(site), Shards(site), Staging(site), Upgrades(site), Removal(site), slurm)

    def worker(client: Client) -> Worker:
        return Worker(
            client,
            task_queue=node_queue(config.node),
            activities=[dispatcher(config.node, site.release, *holders)],
            # One poller a node keeps an idle fleet cheap for Temporal.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
        )

    async def work() -> None:
        # A start that was queued during a restart would find no GPUs before the first look at them.
        await off_loop(lambda: site.inventory.await_first_look(FIRST_LOOK))
        await keep_working(worker, lambda: site.server, site.credentials, config.node)

    await first_of(
        told_to_stop(),
        _watch_machine(site),
        _keep_runners(site),
        _keep_tidy(site),
        keep_giving_back(site),
        slurm.watch(),
        work(),
        Reporter(site).run(),
        keep_renewed(site.servers.all, site.credentials),
    )
    log.info("stopped; engines keep running")
    # The Temporal core's threads may be waiting for a server that is gone. Nothing is left to save.
    os._exit(0)


async def _watch_machine(site: Site) -> None:
    """A watcher's error ends the agent, which would otherwise go on reporting what it last saw as healthy."""
    try:
        await asyncio.gather(*map(asyncio.wrap_future, site.inventory.start()))
    finally:
        site.inventory.stop()


async def _keep_tidy(site: Site) -> None:
    while True:
        await asyncio.sleep(TIDY_EVERY)
        try:
            await off_loop(site.storage.tidy)
            if site.upgradable:
                await off_loop(lambda: site.trials.tidy(FRESH_RELEASE))
        except (LlmgwError, OSError, ValueError) as error:
            log.warning("cannot clean up the disk: %s", error)


async def _keep_runners(site: Site) -> None:
    """Needs no server: a rebooted node serves again while the control plane is down."""
    complaint = None
    while True:
        try:
            if await asyncio.to_thread(site.runners.missing):
                await off_loop(lambda: site.runners.revive(site.address()))
                site.changed.set()
            complaint = None
        except (LlmgwError, OSError) as error:
            if complaint != str(error):
                log.warning("cannot look after the runners: %s", complaint := str(error))
        await asyncio.sleep(REPORT_EVERY)
