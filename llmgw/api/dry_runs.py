"""Dry runs of the commands whose own routes take no `dry_run`. Each takes its command's body."""

from collections.abc import Callable

from fastapi import APIRouter
from sqlalchemy import Connection

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.control.access import keys
from llmgw.control.cluster import Cluster
from llmgw.control.jobs import observed_state
from llmgw.control.maintenance import claims, facility
from llmgw.control.models import changes
from llmgw.control.nodes import labels, membership
from llmgw.control.planning import insight
from llmgw.control.slurm import handover
from llmgw.proto.base import Message
from llmgw.proto.insight import Move
from llmgw.proto.keys import Allowance
from llmgw.proto.maintenance import LabelRequest, ReleaseRequest
from llmgw.proto.slurm import ReclaimRequest
from llmgw.proto.views import CordonRequest, NodeView, ScaleRequest

router = APIRouter(prefix="/dry-run", tags=["dry runs"], dependencies=needs("operator"))


class DryRun(Message):
    notes: list[str]
    moves: list[Move]


async def _tried(cluster: Cluster, change: Callable[[Connection], list[str]]) -> DryRun:
    notes, moves = await insight.with_moves(cluster, change, dry=True)
    return DryRun(notes=notes, moves=moves)


def _state(node: NodeView) -> str:
    owners = ", ".join(claim.owner for claim in node.claims)
    return f"{node.id} would be {node.state}" + (f", for {owners}" if owners else "")


@router.post("/nodes/{id}/cordon")
async def try_cordon(id: str, request: CordonRequest, cluster: TheCluster, author: Author) -> DryRun:
    """Say what cordoning a node would do."""

    def change(db: Connection) -> list[str]:
        claims.cordon(db, author, id, request.reason)
        return [_state(membership.view(db, cluster.config, id))]

    return await _tried(cluster, change)


@router.post("/nodes/{id}/uncordon")
async def try_uncordon(id: str, cluster: TheCluster, author: Author) -> DryRun:
    """Say what ending a node's cordon or drain would do."""

    def change(db: Connection) -> list[str]:
        claims.uncordon(db, author, id)
        return [_state(membership.view(db, cluster.config, id))]

    return await _tried(cluster, change)


@router.post("/nodes/{id}/labels")
async def try_labels(id: str, request: LabelRequest, cluster: TheCluster, author: Author) -> DryRun:
    """Say what changing a node's labels would do. It may move the node into a hold, or out of one."""

    def change(db: Connection) -> list[str]:
        membership.view(db, cluster.config, id)
        notes = labels.prepare(db, author, [id], request)(db)[0].notes
        after = membership.view(db, cluster.config, id)
        return [*notes, f"{id} would lie in {', '.join(after.domains) or 'no domain'}", _state(after)]

    return await _tried(cluster, change)


@router.post("/facility/release")
async def try_release(request: ReleaseRequest, cluster: TheCluster, author: Author) -> DryRun:
    """Say what ending a hold would do."""

    def change(db: Connection) -> list[str]:
        out = facility.release(db, author, request.domain).still_out
        return [f"{node} would stay out of service, for {', '.join(by)}" for node, by in out.items()]

    return await _tried(cluster, change)


@router.post("/slurm/reclaim")
async def try_reclaim(request: ReclaimRequest, cluster: TheCluster, author: Author) -> DryRun:
    """Say what taking nodes back from Slurm would do."""

    def outlook(db: Connection, id: str) -> str:
        if not handover.require(db, id).may_have_jobs:
            return f"{id} has no Slurm job to wait for"
        jobs = observed_state(db, id).jobs
        return f"{id} would come back after its last job; running now: {'unknown' if jobs is None else jobs}"

    def change(db: Connection) -> list[str]:
        notes = [outlook(db, id) for id in dict.fromkeys(request.nodes)]
        handover.reclaim(db, author, request)
        return notes + ["Jobs that are left at the deadline would be requeued"] * (
            request.deadline is not None
        )

    return await _tried(cluster, change)


@router.post("/scale")
async def try_scale(request: ScaleRequest, cluster: TheCluster, author: Author) -> DryRun:
    """Say what scaling a model would do."""
    return await _tried(cluster, lambda db: changes.scale(db, author, request.model, request.replicas).notes)


@router.post("/key-allowances", dependencies=needs("admin"))
async def try_allowance(request: Allowance, cluster: TheCluster) -> DryRun:
    """Say which keys an allowance would cut down."""
    notes = await cluster.store.read(keys.preview_allowance, request)
    return DryRun(notes=notes or ["No key would be cut."], moves=[])
