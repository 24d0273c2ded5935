"""Models, their replicas and their logs."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import TheCaller, needs
from llmgw.control.models import logs, model_status
from llmgw.proto.views import (
    LogsRequest,
    ModelView,
    ReplicaLog,
    ReplicaView,
)
from llmgw.store import replicas

router = APIRouter(tags=["models"])


@router.get("/models", dependencies=needs("viewer"))
async def list_models(cluster: TheCluster) -> list[ModelView]:
    """List the models."""
    return await cluster.store.read(model_status.model_views)


@router.get("/replicas", dependencies=needs("viewer"))
async def list_replicas(cluster: TheCluster, caller: TheCaller) -> list[ReplicaView]:
    """List the replicas.

    `log_tail` is empty for a viewer.
    """
    views = [model_status.replica_view(replica) for replica in await cluster.store.read(replicas.every)]
    # An engine's log can hold its arguments and people's prompts.
    return views if caller.may("operator") else [view.model_copy(update={"log_tail": ""}) for view in views]


@router.post("/logs", dependencies=needs("operator"))
async def read_logs(request: LogsRequest, cluster: TheCluster) -> list[ReplicaLog]:
    """Read engines' logs, from given offsets."""
    return await logs.read(cluster, request)
