"""Starts the agent process: the Temporal worker on the node's own queue, beside the agent's loops."""

import asyncio
import logging
import os
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Interceptor, PollerBehaviorSimpleMaximum, Worker

from llmgw.activities.node.dispatch import dispatcher
from llmgw.activities.node.engines import Engines
from llmgw.activities.node.gpus import Gpus
from llmgw.activities.node.removal import Removal
from llmgw.activities.node.shards import Shards
from llmgw.activities.node.slurm import Slurm
from llmgw.activities.node.staging import Staging
from llmgw.activities.node.turns import Turns
from llmgw.activities.node.upgrades import Upgrades
from llmgw.agent.context import AgentContext
from llmgw.agent.give_back import keep_giving_back
from llmgw.agent.reports import FIRST_LOOK, Reporter
from llmgw.agent.upkeep import keep_runners, keep_tidy, watch_machine
from llmgw.clients.renewal import keep_renewed
from llmgw.clients.temporal import keep_working
from llmgw.host import command_links
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.calls import node_queue
from llmgw.proto.onboarding import INSTALL_ROOT
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder
from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import daemon_lock, private_dir
from llmgw.util.tasks import first_of, off_loop, wait_for_stop_signal

log = logging.getLogger(__name__)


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
    with daemon_lock(
        private_dir(config.data_dir) / "agent.lock", f"an agent already runs in {config.data_dir}"
    ):
        asyncio.run(_serve(config))


async def _serve(config: AgentConfig) -> None:
    context = AgentContext(config)
    if context.upgradable:
        # An earlier release's `node add` made only one of them.
        command_links.make(INSTALL_ROOT)
    slurm = Slurm(context)
    await slurm.first_look()
    holders = (
        Engines(context),
        Shards(context),
        Staging(context),
        Upgrades(context),
        Removal(context),
        Turns(context),
        Gpus(context),
        slurm,
    )

    def worker(client: Client, notes: Interceptor) -> Worker:
        return Worker(
            client,
            task_queue=node_queue(config.node),
            activities=[dispatcher(config.node, context.release, *holders)],
            interceptors=[notes],
            # One poller a node keeps an idle fleet cheap for Temporal.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
        )

    async def work() -> None:
        # A start that was queued during a restart would find no GPUs before the first look at them.
        await off_loop(lambda: context.inventory.await_first_look(FIRST_LOOK))
        await keep_working(
            worker, config.data_dir / "activities", lambda: context.server, context.credentials, config.node
        )

    await first_of(
        wait_for_stop_signal(),
        watch_machine(context),
        keep_runners(context),
        keep_tidy(context),
        keep_giving_back(context),
        context.files.keep_offering(),
        slurm.watch(),
        work(),
        Reporter(context).run(),
        keep_renewed(context.servers.all, context.credentials),
    )
    log.info("stopped; engines keep running")
    # The Temporal core's threads may be waiting for a server that is gone. Nothing is left to save.
    os._exit(0)
