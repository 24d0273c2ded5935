"""Carries intents from the store to their workflows, again and again until each has been seen."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Connection
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from llmgw.proto.calls import CHANGED, CONTROL_QUEUE
from llmgw.store import operations
from llmgw.store.database import Store
from llmgw.store.operations import Operation
from llmgw.util.errors import Unavailable
from llmgw.util.tasks import Pace, pause

log = logging.getLogger(__name__)

POLL_EVERY = 1.0
SIGNAL_AGAIN_AFTER = 10.0
LONGEST_PATIENCE = 80.0
"""The wait doubles up to this: signals for a thousand queued workflows would only lengthen the queue."""
AUDIT_EVERY = 20.0
SHARE = 0.03
"""Of a core, for looking at the store, which every write asks for."""
AT_ONCE = 8
MOST_UNREAD = 12
"""With so many signals unread, new replicas wait. Started all at once, their tasks would time out and be redone."""
_PATIENCE = timedelta(seconds=10)
_OUTAGE = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


class _Sent(NamedTuple):
    generation: int
    at: float
    patience: float

    @property
    def again_at(self) -> float:
        return self.at + self.patience


class Sweep:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._client: Client | None = None
        self._connected = asyncio.Event()
        self._sent: dict[str, _Sent] = {}
        self._pace = Pace(SHARE)
        self._audited_at = -AUDIT_EVERY
        self.temporal_is_away = False

    def use(self, client: Client) -> None:
        self._client = client
        self._connected.set()

    async def run(self) -> None:
        # The server that stored an intent signals it. The others take over what they find when they poll.
        written, failing = self._store.watch(only_own=True), False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connected.wait(), _PATIENCE.total_seconds())
        self.temporal_is_away = not self._connected.is_set()
        await self._connected.wait()
        while True:
            try:
                await self._pass()
                failing = self.temporal_is_away = False
            except (RPCError, Unavailable) as error:
                self.temporal_is_away = isinstance(error, RPCError)
                if not failing:
                    log.warning("operations are held up: %s", error)
                failing = True
                await asyncio.sleep(POLL_EVERY)
            await pause(written, POLL_EVERY)

    def _unseen(self, db: Connection) -> list[Operation]:
        with self._pace.working():
            return operations.unseen(db)

    async def _pass(self) -> None:
        await self._pace.turn()
        now, unseen = time.monotonic(), await self._store.read(self._unseen)
        # A workflow reads the latest generation, so a signal that it has yet to act on covers all later ones.
        self._sent = {
            op.id: sent for op in unseen if (sent := self._sent.get(op.id)) and op.seen < sent.generation
        }
        due = [op for op in unseen if op.id not in self._sent or now > self._sent[op.id].again_at]
        others = [op for op in due if not self._is_new_replica(op)]
        room = max(MOST_UNREAD - len(others) - len(self._lately()), 0)
        await self._signal(others + list(filter(self._is_new_replica, due))[:room])
        if now - self._audited_at > AUDIT_EVERY:
            await self._audit()
            self._audited_at = now

    def _is_new_replica(self, operation: Operation) -> bool:
        return operation.kind == "Replica" and not operation.seen and operation.id not in self._sent

    def _lately(self) -> set[str]:
        """Those with an unread signal that may only be waiting for its turn."""
        return {id for id, sent in self._sent.items() if time.monotonic() - sent.at < SIGNAL_AGAIN_AFTER}

    async def _audit(self) -> None:
        """Starts again what Temporal does not have: its database was lost, or someone terminated a workflow."""
        assert self._client is not None
        wanted, present = await self._store.read(operations.running_ids), set[str]()
        # Not `list_workflows`, which decodes all that Temporal says of each.
        request = ListWorkflowExecutionsRequest(
            namespace=self._client.namespace, query="ExecutionStatus = 'Running'"
        )
        while True:
            page = await self._client.workflow_service.list_workflow_executions(
                request, retry=True, timeout=_PATIENCE
            )
            present.update(each.execution.workflow_id for each in page.executions)
            if not page.next_page_token:
                break
            request.next_page_token = page.next_page_token
        if missing := wanted - present - self._lately():
            lost = [op for op in await self._store.read(operations.running) if op.id in missing]
            await self._signal([op for op in lost if not self._is_new_replica(op)])

    async def _signal(self, due: list[Operation]) -> None:
        for first in range(0, len(due), AT_ONCE):
            await asyncio.gather(*(self._signal_one(operation) for operation in due[first : first + AT_ONCE]))

    async def _signal_one(self, operation: Operation) -> None:
        assert self._client is not None
        try:
            await self._client.start_workflow(
                operation.kind,
                operation.ref,
                id=operation.id,
                task_queue=CONTROL_QUEUE,
                start_signal=CHANGED,
                rpc_timeout=_PATIENCE,
            )
        except RPCError as error:
            if error.status in _OUTAGE:
                raise
            # Raised, it would end every pass here, and hold up all younger operations and the audit.
            log.warning("Temporal refuses %s, which is tried again: %s", operation.id, error)
        earlier = self._sent.get(operation.id)
        patience = min(2 * earlier.patience, LONGEST_PATIENCE) if earlier else SIGNAL_AGAIN_AFTER
        self._sent[operation.id] = _Sent(operation.generation, time.monotonic(), patience)
