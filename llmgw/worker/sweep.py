"""Carries intents from the store to their workflows, again and again until each has been seen."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection
from temporalio.api.common.v1 import Memo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from llmgw.proto import rolls
from llmgw.proto.calls import CHANGED
from llmgw.proto.workflows import KINDS, REVISION, Subject, subject_of
from llmgw.store import operations, replicas, signals
from llmgw.store.database import Store
from llmgw.store.operations import Operation
from llmgw.store.signals import Signal
from llmgw.util.errors import Unavailable
from llmgw.util.tasks import Throttle, pause
from llmgw.worker.starter import OUTAGE, PATIENCE, Starter

log = logging.getLogger(__name__)

POLL_EVERY = 1.0
SIGNAL_AGAIN_AFTER = 10.0
LONGEST_PATIENCE = 80.0
"""The wait doubles up to this: signals for a thousand queued workflows would only lengthen the queue."""
AUDIT_EVERY = 20.0
LISTED_PER_SECOND = 10
_RUNNING = "ExecutionStatus = 'Running'"
SHARE = 0.03
"""Of a core, for looking at the store, which every write asks for."""
AT_ONCE = 8
MOST_UNREAD = 12
"""With so many signals unread, new replicas wait. Started all at once, their tasks would time out and be redone."""


class _Sent(NamedTuple):
    """A signal that its workflow has yet to acknowledge."""

    generation: int
    at: float
    patience: float

    @property
    def again_at(self) -> float:
        return self.at + self.patience


class Sweep:
    """Signals each workflow whose intent has changed, and starts those that Temporal lacks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._client: Client | None = None
        self._connected = asyncio.Event()
        self._sent: dict[str, _Sent] = {}
        self._refused: dict[str, float] = {}
        """When Temporal last refused an operation's commands."""
        self._starter = Starter()
        self._pace = Throttle(SHARE)
        self._audited_at = self._listed_at = -math.inf
        self._has_audited = False
        self.temporal_is_away = False

    def use(self, client: Client) -> None:
        self._client = client
        self._connected.set()

    async def run(self) -> None:
        # The server that stored an intent signals it. The others take over what they find when they poll.
        written, failing = self._store.watch(only_own=True), False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connected.wait(), PATIENCE.total_seconds())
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

    def _unseen(self, db: Connection) -> tuple[list[Operation], list[Signal]]:
        with self._pace.working():
            return operations.unseen(db), signals.waiting(db)

    async def _pass(self) -> None:
        await self._pace.turn()
        assert self._client is not None
        now = time.monotonic()
        audit_is_due = now - self._audited_at > AUDIT_EVERY
        if audit_is_due:
            await self._starter.register_attributes(self._client)
        if not self._has_audited:
            # Before any signal, which would have an earlier release's run replayed by this one's code. A Temporal
            # that cannot list its runs must still get the signals.
            with suppress(RPCError):
                await self._audit(only_outdated=True)
            self._has_audited = True
        unseen, commands = await self._store.read(self._unseen)
        # A workflow reads the latest generation, so a signal that it has yet to act on covers all later ones.
        self._sent = {
            op.id: sent for op in unseen if (sent := self._sent.get(op.id)) and op.seen < sent.generation
        }
        if commands:
            await self._deliver(commands)
        due = [op for op in unseen if op.id not in self._sent or now > self._sent[op.id].again_at]
        others = [op for op in due if not self._is_new_replica(op)]
        room = max(MOST_UNREAD - len(others) - len(self._lately()), 0)
        await self._signal(others + list(filter(self._is_new_replica, due))[:room])
        if audit_is_due:
            if await self._may_lack_any(now):
                await self._audit()
                self._listed_at = now
            self._audited_at = now

    async def _may_lack_any(self, now: float) -> bool:
        """Listing thousands of runs costs far more than counting them, so a large fleet is listed less often."""
        assert self._client is not None
        wanted = len(await self._store.read(operations.running_ids))
        if now - self._listed_at > wanted / LISTED_PER_SECOND:
            return True
        return (await self._client.count_workflows(_RUNNING, rpc_timeout=PATIENCE)).count != wanted

    def _is_new_replica(self, operation: Operation) -> bool:
        return operation.kind == "Replica" and not operation.seen and operation.id not in self._sent

    def _lately(self) -> set[str]:
        """Those with an unread signal that may only be waiting for its turn."""
        return {id for id, sent in self._sent.items() if time.monotonic() - sent.at < SIGNAL_AGAIN_AFTER}

    async def _deliver(self, waiting: list[Signal]) -> None:
        """Sends the stored commands. A crash can have one sent twice, which only has the store read again."""
        self._refused = {
            id: at for id, at in self._refused.items() if time.monotonic() - at < SIGNAL_AGAIN_AFTER
        }
        by_operation = defaultdict(list)
        for signal in waiting:
            if signal.operation not in self._refused:
                by_operation[signal.operation].append(signal)
        if by_operation:
            await self._signal(await self._store.read(operations.among, by_operation.keys()), by_operation)
            sent = [signal for signal in waiting if signal.operation not in self._refused]
            await self._store.write(signals.delivered, sent)

    async def _audit(self, *, only_outdated: bool = False) -> None:
        """Starts again what Temporal does not have: its database was lost, or someone terminated a workflow."""
        assert self._client is not None
        wanted, present, outdated = await self._store.read(operations.running_ids), set[str](), set[str]()
        # Not `list_workflows`, which decodes all that Temporal says of each.
        request = ListWorkflowExecutionsRequest(namespace=self._client.namespace, query=_RUNNING)
        while True:
            page = await self._client.workflow_service.list_workflow_executions(
                request, retry=True, timeout=PATIENCE
            )
            for run in page.executions:
                present.add(id := run.execution.workflow_id)
                if id in wanted and is_outdated(run.type.name, run.memo):
                    await self._terminate(id, run.execution.run_id)
                    outdated.add(id)
            if not page.next_page_token:
                break
            request.next_page_token = page.next_page_token
        if missing := outdated if only_outdated else (wanted - present - self._lately()) | outdated:
            lost = [op for op in await self._store.read(operations.running) if op.id in missing]
            await self._signal([op for op in lost if not self._is_new_replica(op)])

    async def _terminate(self, id: str, run_id: str) -> None:
        assert self._client is not None
        try:
            await self._client.get_workflow_handle(id, run_id=run_id).terminate(
                reason="this release of llmgw starts it again from the store", rpc_timeout=PATIENCE
            )
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise

    async def _signal(self, due: list[Operation], commands: Mapping[str, list[Signal]] | None = None) -> None:
        subjects = await self._store.read(_subjects, due) if due else {}
        for first in range(0, len(due), AT_ONCE):
            await asyncio.gather(
                *(
                    self._signal_one(each, subjects[each.id], commands[each.id] if commands else [])
                    for each in due[first : first + AT_ONCE]
                )
            )

    async def _signal_one(self, operation: Operation, subject: Subject, commands: list[Signal]) -> None:
        assert self._client is not None
        client, earlier = self._client, self._sent.get(operation.id)
        try:
            if commands:
                for each in commands:
                    await self._starter.signal_with_start(client, operation, subject, each.name, [each.input])
            elif _is_new_to_its_parent(operation, subject) and earlier is None:
                await client.get_workflow_handle(operation.id).signal(CHANGED, rpc_timeout=PATIENCE)
            else:
                await self._starter.signal_with_start(client, operation, subject, CHANGED)
        except RPCError as error:
            if error.status in OUTAGE:
                raise
            # Raised, it would end every pass here, and hold up all younger operations and the audit.
            if commands:
                self._refused[operation.id] = time.monotonic()
            if error.status != RPCStatusCode.NOT_FOUND:
                log.warning("Temporal refuses %s, which is tried again: %s", operation.id, error)
        patience = (
            min(2 * earlier.patience, LONGEST_PATIENCE) if earlier and not commands else SIGNAL_AGAIN_AFTER
        )
        self._sent[operation.id] = _Sent(operation.generation, time.monotonic(), patience)


def is_outdated(kind: str, memo: Memo) -> bool:
    """Whether a run was started by a release whose workflow took other steps, so that it cannot be replayed."""
    if kind not in KINDS or not KINDS[kind].revision:
        return False
    written = memo.fields[REVISION].data if REVISION in memo.fields else b"0"
    return written.isdigit() and int(written) < KINDS[kind].revision


def _is_new_to_its_parent(operation: Operation, subject: Subject) -> bool:
    """A hold starts its drains, and a roll its turns. The sweep does so only if they have not by its next try."""
    queued = operation.step == operations.QUEUED and operation.seen < operation.generation
    of_a_hold = operation.kind == "DrainNode" and bool(subject.domain)
    return queued and (of_a_hold or (operation.kind, subject.name) == ("MaintainNode", rolls.OWNER))


def _subjects(db: Connection, due: list[Operation]) -> dict[str, Subject]:
    found = {}
    for operation in due:
        found[operation.id] = subject_of(operation)
        if operation.kind == "Replica" and (replica := replicas.get(db, operation.subject)):
            found[operation.id] = Subject(nodes=tuple(replica.nodes), model=replica.model)
    return found
