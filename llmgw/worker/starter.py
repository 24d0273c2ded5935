"""Starts and signals workflows, with the labels that Temporal's web UI shows and searches by."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, ListSearchAttributesRequest
from temporalio.client import Client
from temporalio.common import TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from llmgw.proto.calls import CONTROL_QUEUE
from llmgw.proto.workflows import DOMAIN, KINDS, MODEL, NODE, REVISION, Subject, as_markdown, summary
from llmgw.store.operations import Operation

log = logging.getLogger(__name__)

PATIENCE = timedelta(seconds=10)
OUTAGE = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)
_TYPES = {
    NODE.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD_LIST,
    MODEL.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
    DOMAIN.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD,
}


class Starter:
    """Starts workflows with their labels.

    Search attributes are a convenience, so a Temporal that will not have them holds up no operation.
    """

    def __init__(self) -> None:
        self._may_be_missing = True
        self._complained = False

    async def register_attributes(self, client: Client) -> None:
        """Asks Temporal only at first, and after it has refused them, as one that was emptied does."""
        if not self._may_be_missing:
            return
        service, namespace = client.operator_service, client.namespace
        try:
            known = await service.list_search_attributes(
                ListSearchAttributesRequest(namespace=namespace), timeout=PATIENCE
            )
            if missing := {
                name: type for name, type in _TYPES.items() if name not in known.custom_attributes
            }:
                request = AddSearchAttributesRequest(namespace=namespace, search_attributes=missing)
                await service.add_search_attributes(request, timeout=PATIENCE)
        except RPCError as error:
            if not self._complained:
                log.warning("cannot add the search attributes %s to Temporal: %s", ", ".join(_TYPES), error)
            self._complained = True
        self._may_be_missing = False

    async def signal_with_start(
        self, client: Client, operation: Operation, subject: Subject, name: str, input: Sequence[Any] = ()
    ) -> None:
        async def send(attributes: TypedSearchAttributes) -> None:
            await client.start_workflow(
                operation.kind,
                operation.ref,
                id=operation.id,
                task_queue=CONTROL_QUEUE,
                start_signal=name,
                start_signal_args=input,
                memo={REVISION: KINDS[operation.kind].revision},
                search_attributes=attributes,
                static_summary=summary(operation, subject),
                static_details=as_markdown(f"Started by {operation.author}."),
                rpc_timeout=PATIENCE,
            )

        try:
            await send(subject.search_attributes())
        except RPCError as error:
            if error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            await send(TypedSearchAttributes.empty)
            self._may_be_missing = True
