"""`InstallEngine`: one engine on one node."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import installs as calls
from llmgw.proto.calls import Ref
from llmgw.proto.installs import InstallIntent, Target, Trial
from llmgw.workflows.operation import Operation, cancellable, reason
from llmgw.workflows.waiting import CHECK_DOWNLOAD_EVERY


@workflow.defn
class InstallEngine(Operation):
    """Downloads an engine to the server, unpacks it on a node, and has the node prove that it runs."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._target: Target | None = None
        self._failure: str | None = None

    @workflow.signal
    def choose(self, *_: Any) -> None:
        self.changed()

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            intent = await self.read(calls.DECIDE_INSTALL)
            target = intent.target
            if target != self._target:
                await self.run_task(None)
                self._target, self._failure = target, None
            await self.run_task(target, self._install(intent, target) if target else None)
            # Done is when the node's report shows the engine, which is what replicas wait for.
            if target and self._failure is None:
                await self.renew_if_long()
                await self.wait()
                continue
            outcome, failed = intent.outcome, intent.failed
            if target:
                outcome, failed = f"installing {target} on {intent.node} failed: {self._failure}", True
            if await self.finish(intent.generation, outcome, failed=failed, cancelled=intent.cancelled):
                return

    async def _install(self, intent: InstallIntent, target: Target) -> None:
        node = intent.node
        try:
            await self.step(f"fetching {target}")
            packages = await self.ask_server_until_done(calls.FETCH_ENGINE, intent, CHECK_DOWNLOAD_EVERY)
            title = f"{target.engine} {packages.version} ({target.build}) on {node}"
            await self.step(f"installing {title}")
            prefix = (await self.on_node(node, calls.INSTALL_ENGINE, packages)).prefix
            await self.step(f"proving {title}")
            trial = Trial(
                target=target, version=packages.version, prefix=prefix, gpu_classes=intent.gpu_classes
            )
            await self.on_node(node, calls.PROVE_ENGINE, trial)
        except ActivityError as error:
            self._failure = reason(error)
