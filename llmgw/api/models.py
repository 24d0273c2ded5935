"""Models, their replicas and their logs."""

from typing import Any

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.deploying import apply_as
from llmgw.api.roles import TheCaller, needs
from llmgw.control.models import changes, logs, model_status
from llmgw.proto.views import (
    ApplyRequest,
    LogsRequest,
    ModelChange,
    ModelView,
    ReplicaLog,
    ReplicaView,
    RollbackRequest,
    ScaleRequest,
)
from llmgw.store import decisions, replicas

router = APIRouter(tags=["models"])

_CONSENT: dict[int | str, dict[str, Any]] = {
    428: {"description": "It would interrupt service. Send it again with `may_interrupt` to agree."}
}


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


@router.post("/apply", dependencies=needs("operator"), responses=_CONSENT)
async def apply(request: ApplyRequest, cluster: TheCluster, caller: TheCaller) -> list[ModelChange]:
    """Create or change models, or show what that would do.

    Only an admin may set `args`, `env`, `trust_remote_code`, `endpoints`, or a `file:` or `shared:` source.
    """
    return await apply_as(cluster, caller, request)


@router.post("/scale", dependencies=needs("operator"))
async def scale(request: ScaleRequest, cluster: TheCluster, author: Author) -> ModelChange:
    """Set a model's number of replicas."""
    return await cluster.store.write(changes.scale, author, request.model, request.replicas)


@router.post("/rollback", dependencies=needs("operator"), responses=_CONSENT)
async def rollback(request: RollbackRequest, cluster: TheCluster, author: Author) -> ModelChange:
    """Return a model to its previous version."""
    return await decisions.commit(cluster.store, changes.prepare_rollback, cluster.config, author, request)


@router.delete("/models/{name:path}", dependencies=needs("operator"))
async def delete_model(name: str, cluster: TheCluster, author: Author) -> ModelChange:
    """Delete a model, and stop its replicas."""
    return await cluster.store.write(changes.delete, author, name)


@router.post("/logs", dependencies=needs("operator"))
async def read_logs(request: LogsRequest, cluster: TheCluster) -> list[ReplicaLog]:
    """Read engines' logs, from given offsets."""
    return await logs.read(cluster, request)
