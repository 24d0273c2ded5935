"""The node's half of `node upgrade`."""

import logging
from contextlib import suppress

from llmgw.activities.support import implements, in_thread
from llmgw.agent.context import AgentContext
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.proto import upgrades as calls
from llmgw.proto.files import OnTransfer
from llmgw.proto.upgrades import Release, Switch, Verdict
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.files import exclusive
from llmgw.util.tasks import off_loop

log = logging.getLogger(__name__)


class Upgrades:
    """Unpacks a release on this node, and begins and confirms its trial."""

    def __init__(self, context: AgentContext) -> None:
        self._context, self._trials = context, context.trials

    @implements(calls.COPY_RELEASE)
    async def copy_release(self, release: Release) -> None:
        await in_thread(lambda tell: self._copy(release, tell))

    def _copy(self, release: Release, on_transfer: OnTransfer) -> None:
        context, releases, blob = self._context, self._trials.releases, release.blob
        if not context.upgradable:
            raise Refused("`llmgw node add` did not install its agent")
        beat = Meter(f"unpacking {release.name}", None, on_transfer).beat
        with (
            exclusive(context.config.data_dir / "release.lock", beat),
            context.storage.fetching([blob.sha256]),
        ):
            if releases.has(release.name):
                return
            context.fetch([blob], blob.name, on_transfer)
            try:
                releases.need_space(release.unpacked_size)
                with_heartbeats(lambda: releases.unpack(context.cache.path(blob.sha256), release.name), beat)
            finally:
                if not context.config.cache_dir:
                    context.cache.path(blob.sha256).unlink(missing_ok=True)

    @implements(calls.TRY_RELEASE, give_up_after=6)
    async def try_release(self, switch: Switch) -> None:
        await in_thread(lambda tell: self._copy(switch.release, tell))
        name, setup = switch.release.name, self._context.setup
        await off_loop(lambda: self._trials.arm(switch.attempt, name, switch.patience, setup))

    @implements(calls.KEEP_RELEASE)
    async def keep_release(self, verdict: Verdict) -> None:
        await off_loop(lambda: self._trials.keep(verdict.attempt))
        self._context.changed.set()
        # The release is kept whatever happens here. The agent tidies again every minute.
        with suppress(LlmgwError, OSError):
            for name in await off_loop(lambda: self._trials.tidy(0)):
                log.info("removed the release %s", name)
