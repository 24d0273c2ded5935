"""Operations: the store has their steps, and Temporal has what their activities last said."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from fastapi import APIRouter
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.service import RPCError

from llmgw.api.backend import Backend, TheBackend
from llmgw.api.roles import TheCaller, needs
from llmgw.clients import interrupted
from llmgw.control import operations
from llmgw.proto.files import Transfer
from llmgw.proto.views import OperationView

router = APIRouter(tags=["operations"])


@router.get("/operations", dependencies=needs("viewer"))
async def list_operations(backend: TheBackend) -> list[OperationView]:
    """List the operations."""
    return [_with_outage(backend, view) for view in await backend.cluster.store.read(operations.listing)]


@router.get("/operations/{id:path}", dependencies=needs("viewer"))
async def get_operation(id: str, backend: TheBackend, caller: TheCaller) -> OperationView:
    """Show an operation, with its parts and transfers.

    Poll it until `state` is not `running`.
    """
    view = await backend.cluster.store.read(operations.one, id, logs=caller.may("operator"))
    return await with_activity(backend, view)


def _last_error(pending: PendingActivityInfo) -> str:
    if pending.last_failure.HasField("timeout_failure_info"):
        return interrupted.WHY
    return pending.last_failure.message[:500]


async def with_activity(backend: Backend, view: OperationView) -> OperationView:
    update: dict[str, object] = {
        "parts": await asyncio.gather(*(with_activity(backend, p) for p in view.parts))
    }
    if view.state == "running" and view.kind != "Model":
        # Detail is a bonus: the step still shows when Temporal is slow, or a node's heartbeat is nonsense.
        with suppress(RPCError, ValueError):
            for pending in await _pending(backend, view):
                for payload in pending.heartbeat_details.payloads:
                    if payload.data.startswith(b"{"):
                        update["transfer"] = Transfer.model_validate_json(payload.data)
                if pending.HasField("last_failure"):
                    error = _last_error(pending)
                    update |= {"attempt": pending.attempt, "last_error": error}
                    update["step"] = f"{view.step} (attempt {pending.attempt}, trying again after: {error})"
    return _with_outage(backend, view.model_copy(update=update))


def _with_outage(backend: Backend, view: OperationView) -> OperationView:
    """No workflow can say this itself, and its last step would have the operator look in the wrong place."""
    if view.state != "running" or not backend.cluster.temporal_is_away():
        return view
    return view.model_copy(update={"step": f"{view.step} (waiting for Temporal, which does not answer)"})


async def _pending(backend: Backend, view: OperationView) -> Sequence[PendingActivityInfo]:
    """Heartbeats reach Temporal at most once a second, so asking more often would cost its CPU and show nothing new."""
    key, second = (view.id, view.step), int(time.monotonic())
    if backend.described_in != second:
        backend.described, backend.described_in = {}, second
    described = backend.described
    if key not in described and backend.temporal:
        answer = await backend.temporal.get_workflow_handle(view.id).describe(
            rpc_timeout=timedelta(seconds=1)
        )
        described[key] = answer.raw_description.pending_activities
    return described.get(key, ())
