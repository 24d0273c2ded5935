"""What the agent does on its own clock: watches the machine, revives runners and frees the disk."""

import asyncio
import logging

from llmgw.agent.context import AgentContext
from llmgw.proto.reports import REPORT_EVERY
from llmgw.util.errors import LlmgwError
from llmgw.util.tasks import off_loop

log = logging.getLogger(__name__)

TIDY_EVERY = 60.0
FRESH_RELEASE = 3600.0
"""One that came this recently may be waiting for its trial."""


async def watch_machine(context: AgentContext) -> None:
    """A watcher's error ends the agent, which would otherwise go on reporting what it last saw as healthy."""
    loop = asyncio.get_running_loop()
    context.inventory.gpus.on_change = lambda: loop.call_soon_threadsafe(context.changed.set)
    try:
        await asyncio.gather(*map(asyncio.wrap_future, context.inventory.start()))
    finally:
        context.inventory.stop()


async def keep_tidy(context: AgentContext) -> None:
    while True:
        await asyncio.sleep(TIDY_EVERY)
        try:
            await off_loop(context.storage.tidy)
            if context.upgradable:
                await off_loop(lambda: context.trials.tidy(FRESH_RELEASE))
        except (LlmgwError, OSError, ValueError) as error:
            log.warning("cannot clean up the disk: %s", error)


async def keep_runners(context: AgentContext) -> None:
    """Needs no server: a rebooted node serves again while the control plane is down."""
    complaint = None
    while True:
        try:
            if await asyncio.to_thread(context.runners.missing):
                await off_loop(lambda: context.runners.revive(context.address(), context.runner_ports))
                context.changed.set()
            complaint = None
        except (LlmgwError, OSError) as error:
            if complaint != str(error):
                log.warning("cannot look after the runners: %s", complaint := str(error))
        await asyncio.sleep(REPORT_EVERY)
