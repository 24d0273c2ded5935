"""`HoldDomain`: drains each node of a held domain, says when it is safe to power off, and waits for the release."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError, WorkflowAlreadyStartedError

from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import HOLD, READ_HOLD, drain_ref
from llmgw.proto.workflows import DOMAIN, KINDS, REVISION, subject_of, summary
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable

AT_ONCE = 500
"""Temporal fails a workflow that has 2,000 children pending. So many fill a history, and the next run has none."""


@workflow.defn
class HoldDomain(Commanded):
    """Keeps a domain out of service until it is released, with a `DrainNode` child for each node.

    Each drain records its end in the store and outlives its parent, so the hold can renew at any time.
    """

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._drains: dict[str, asyncio.Task[None]] = {}

    @workflow.signal
    def hold(self, request: Any = None, *_: Any) -> None:
        """Takes `{"reason": "…", "drain": true}`, and optionally `grace` and `deadline`."""
        self.command("hold", request)

    @workflow.signal
    def release(self, request: Any = None, *_: Any) -> None:
        """As `llmgw ctl facility release`."""
        self.command("release", request)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            hold = await self.refresh(READ_HOLD)
            # Also a node that has joined the domain since, or that has brought a replica back.
            nodes = [node for node in hold.to_drain if node not in self._drains]
            await asyncio.gather(*(self._drain(node) for node in nodes[:AT_ONCE]))
            if await self.end_or_wait(hold):
                return

    async def _drain(self, node: str) -> None:
        drain = drain_ref(node, HOLD + self.ref.subject)
        subject = subject_of(drain)
        # Where Temporal does not know the attributes, they would fail this workflow's task for ever.
        searchable = bool(workflow.info().typed_search_attributes.get(DOMAIN))
        with suppress(WorkflowAlreadyStartedError):
            child = await workflow.start_child_workflow(
                drain.kind,
                drain,
                id=drain.id,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
                memo={REVISION: KINDS[drain.kind].revision},
                search_attributes=subject.search_attributes() if searchable else None,
                static_summary=summary(drain, subject),
            )
            self._drains[node] = asyncio.create_task(self._follow(node, child))

    async def _follow(self, node: str, child: Awaitable[None]) -> None:
        # The sweep starts again a drain that someone has terminated.
        with suppress(ChildWorkflowError):
            await child
        del self._drains[node]
        self.stale = True
