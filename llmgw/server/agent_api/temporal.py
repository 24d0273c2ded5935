"""Forwards Temporal calls: all of a server's, and those of a node that concern its own tasks."""

import asyncio
import hmac
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from temporalio.api.enums.v1 import TaskQueueKind, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from llmgw.proto.calls import NAMESPACE, node_queue
from llmgw.security.identity import Role
from llmgw.server.agent_api.guard import Context, Guard
from llmgw.server.agent_api.temporal_link import RELAYED, TemporalLink
from llmgw.util.errors import Unavailable

PREFIX = "/temporal.api."
_WORKFLOW_SERVICE = f"{PREFIX}workflowservice.v1.WorkflowService/"
_POLL = f"{_WORKFLOW_SERVICE}Poll"
_HOLD_POLLS_FOR = 30
_ANSWERS: dict[str, Any] = {
    "RecordActivityTaskHeartbeat": api.RecordActivityTaskHeartbeatRequest,
    "RespondActivityTaskCompleted": api.RespondActivityTaskCompletedRequest,
    "RespondActivityTaskFailed": api.RespondActivityTaskFailedRequest,
    "RespondActivityTaskCanceled": api.RespondActivityTaskCanceledRequest,
}
_ANSWER_FIELDS = {"result", "details", "failure", "last_heartbeat_details"}
_HEADERS = {"client-name", "client-version", "supported-server-versions", "supported-features"}
_SEAL = 32
_DENIED = grpc.StatusCode.PERMISSION_DENIED


class TemporalProxy:
    """Forwards calls to Temporal, and confines each node to its own task queue."""

    def __init__(self, link: TemporalLink, guard: Guard, secret: bytes) -> None:
        self._link = link
        self._guard = guard
        self._secret = secret

    async def call(self, method: str, request: bytes, context: Context) -> bytes:
        role, name = (await self._guard.admit(context, Role.SERVER, Role.NODE)).identity
        if method.startswith(_POLL) and await self._held_back(name if role == Role.NODE else ""):
            return b""
        if role == Role.SERVER:
            return await self._forward(method, request, context)
        try:
            return await self._for_node(name, method, request, context)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request cannot be read")

    async def _held_back(self, node: str) -> bool:
        """While a restore waits, a poll finds no task, whatever Temporal has queued."""
        for waited in range(_HOLD_POLLS_FOR):
            if not self._guard.held.covers(node):
                return waited > 0
            await asyncio.sleep(1)
        return True

    async def _for_node(self, node: str, method: str, request: bytes, context: Context) -> bytes:
        """Each request is built afresh, so a field that a later Temporal adds is never the node's to set."""
        name = method.removeprefix(_WORKFLOW_SERVICE)
        if name == "GetSystemInfo":
            return await self._forward(method, b"", context)
        if name == "DescribeNamespace":
            describe = api.DescribeNamespaceRequest(namespace=self._link.namespace)
            return await self._forward(method, describe.SerializeToString(), context)
        if name == "PollActivityTaskQueue":
            return await self._poll(
                node, method, api.PollActivityTaskQueueRequest.FromString(request), context
            )
        if name == "ShutdownWorker":
            shutdown = api.ShutdownWorkerRequest(
                namespace=self._link.namespace,
                identity=node,
                worker_instance_key=f"{node}/{api.ShutdownWorkerRequest.FromString(request).worker_instance_key}",
                task_queue=node_queue(node),
                task_queue_types=[TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY],
            )
            return await self._forward(method, shutdown.SerializeToString(), context)
        if name not in _ANSWERS:
            await context.abort(_DENIED, "a node may only take and answer its own tasks")
        given = _ANSWERS[name].FromString(request)
        seal, token = given.task_token[:_SEAL], given.task_token[_SEAL:]
        if not hmac.compare_digest(seal, self._seal(node, token)):
            await context.abort(_DENIED, f"that task was not given to {node}")
        kept = {field.name: value for field, value in given.ListFields() if field.name in _ANSWER_FIELDS}
        answer = _ANSWERS[name](namespace=self._link.namespace, identity=node, task_token=token, **kept)
        return await self._forward(method, answer.SerializeToString(), context)

    async def _poll(
        self, node: str, method: str, given: api.PollActivityTaskQueueRequest, context: Context
    ) -> bytes:
        # A node always names NAMESPACE, so that it need not know which the cluster uses.
        if (given.namespace, given.task_queue.name) != (NAMESPACE, node_queue(node)):
            await context.abort(_DENIED, f"{node} may poll only {node_queue(node)}")
        poll = api.PollActivityTaskQueueRequest(
            namespace=self._link.namespace,
            identity=node,
            task_queue=TaskQueue(name=node_queue(node), kind=TaskQueueKind.TASK_QUEUE_KIND_NORMAL),
            worker_instance_key=f"{node}/{given.worker_instance_key}",
        )
        task = api.PollActivityTaskQueueResponse.FromString(
            await self._forward(method, poll.SerializeToString(), context)
        )
        if task.task_token:
            # A poll lasts a minute, in which the certificate may have been revoked.
            await self._guard.admit(context, Role.NODE)
            task.task_token = self._seal(node, task.task_token) + task.task_token
        return task.SerializeToString()

    def _seal(self, node: str, token: bytes) -> bytes:
        """Temporal's task tokens are unsigned and name no queue, so anyone could write another node's."""
        return hmac.digest(self._secret, node.encode() + b"\0" + token, "sha256")

    async def _forward(self, method: str, request: bytes, context: Context) -> bytes:
        given = dict(context.invocation_metadata() or ())
        headers = tuple((key, str(value)) for key, value in given.items() if key in _HEADERS)
        try:
            reply = await self._link.call(
                method, request, headers, context.time_remaining(), relayed=RELAYED in given
            )
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except grpc.aio.AioRpcError as error:
            details = tuple(
                item for item in error.trailing_metadata() or () if item[0] == "grpc-status-details-bin"
            )
            await context.abort(error.code(), error.details() or "", details)
        return reply
