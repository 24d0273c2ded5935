"""Listing, certifying and forgetting nodes."""

from collections import defaultdict

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control import installs
from llmgw.control.cluster import Cluster
from llmgw.control.jobs import jobs_in_the_way
from llmgw.control.maintenance import facility, turns
from llmgw.control.rolls import history
from llmgw.control.servers import api_addresses
from llmgw.control.slurm import cluster as slurm
from llmgw.proto.facility import domains_of
from llmgw.proto.maintenance import HOLD
from llmgw.proto.slurm import OWNER as SLURM
from llmgw.proto.slurm import Phase
from llmgw.proto.views import (
    ClaimView,
    GpuView,
    Holder,
    IssuedNode,
    IssueRequest,
    NodeState,
    NodeStatus,
    NodeView,
)
from llmgw.security import keys
from llmgw.security.authority import requested_key
from llmgw.security.identity import Identity, Role
from llmgw.store import (
    certificates,
    claims,
    engine_builds,
    events,
    fault_history,
    labels,
    machines,
    nodes,
    offers,
    replicas,
    restores,
    scripts,
)
from llmgw.store import slurm as stored_slurm
from llmgw.store.parsed import ParseCache
from llmgw.util.errors import Refused

_gpu_views = ParseCache(
    lambda machine: [GpuView.model_validate(gpu, from_attributes=True) for gpu in machine.gpus]
)


def state_of(node: nodes.Node, held: list[claims.Claim], *, busy: bool) -> NodeState:
    if node.presence != "here":
        return node.presence
    if any(claim.effect == "drain" for claim in held):
        return "draining" if busy else "drained"
    return "cordoned" if held else "ready"


def _holder(node: nodes.Node, held: list[claims.Claim]) -> Holder:
    owners = {claim.owner for claim in held}
    if node.presence != "here" or claims.HEALTH in owners:
        return "unhealthy"
    if owners - {SLURM}:
        return "held"
    return "slurm" if owners else "llmgw"


def _status(state: NodeState, holder: Holder, held: list[claims.Claim], phase: Phase | None) -> NodeStatus:
    if state in ("unreachable", "lost"):
        return state
    if holder == "unhealthy":
        return "unhealthy"
    if holder == "slurm":
        return phase if phase in ("lent", "reclaiming") else "lending"
    if state == "cordoned" and any(claim.owner.startswith(HOLD) for claim in held):
        return "held"
    return state


def view(db: Connection, config: ServerConfig, id: str) -> NodeView:
    return _views(db, config, [nodes.require(db, id)])[0]


def views(db: Connection, config: ServerConfig, domain: str | None = None) -> list[NodeView]:
    inside = set(facility.members(db, domain)) if domain else None
    every = nodes.every(db)
    _gpu_views.keep_only({node.id for node in every})
    return _views(db, config, [node for node in every if inside is None or node.id in inside])


def _views(db: Connection, config: ServerConfig, chosen: list[nodes.Node]) -> list[NodeView]:
    hosted = defaultdict(list)
    for replica in replicas.every(db):
        for node_id in replica.nodes if replica.reserved else ():
            hosted[node_id].append(replica.id)
    installing, held, overrides = installs.by_id(db), claims.by_node(db), labels.by_node(db)
    phases = {id: member.phase for id, member in stored_slurm.members(db).items()}

    def view_of(node: nodes.Node) -> NodeView:
        own, in_force = held[node.id], labels.merged(node.machine.labels, overrides[node.id])
        draining = any(claim.effect == "drain" for claim in own)
        busy = bool(hosted[node.id] or (draining and jobs_in_the_way(db, node.id)))
        state, holder = state_of(node, own, busy=busy), _holder(node, own)
        return NodeView(
            id=node.id,
            state=state,
            status=_status(state, holder, own, phases.get(node.id)),
            holder=holder,
            claims=[ClaimView.model_validate(claim.model_dump()) for claim in own],
            labels=in_force,
            domains=list(domains_of(in_force)),
            address=node.machine.address,
            release=node.machine.release,
            kernel=node.machine.kernel,
            driver_version=node.machine.driver_version,
            cuda_version=node.machine.cuda_version,
            cpus=node.machine.cpus,
            memory=node.machine.memory,
            gpus=_gpu_views.of(node.id, node.machine),
            engines=installs.states(config, node, installing),
            fabrics=node.machine.fabrics,
            replicas=hosted[node.id],
            seen_at=node.seen_at,
        )

    return [view_of(node) for node in chosen]


def issue(db: Connection, cluster: Cluster, author: str, request: IssueRequest) -> IssuedNode:
    key, identity = requested_key(request.csr, request.node), Identity(Role.NODE, request.node)
    fingerprint = keys.fingerprint(key)
    if certificates.known(db, fingerprint) and certificates.owner(db, fingerprint) != identity:
        raise Refused("that key is revoked or belongs to another holder; make a new one")
    events.record(db, author, f"issued a certificate for node {request.node}", node=request.node)
    return IssuedNode(
        certificates=cluster.certify(db, identity, key),
        servers=request.servers or api_addresses(db, cluster.config),
    )


def remove(db: Connection, author: str, id: str) -> None:
    """Also for a node that was given a certificate and never reported."""
    identity, node = Identity(Role.NODE, id), nodes.get(db, id)
    if not certificates.holds_any(db, identity):
        nodes.require(db, id)
    if node is not None and node.presence != "lost":
        raise Refused(
            f"{id} is not lost, so its engines may still run; `llmgw node remove {id} --uninstall` drains it and "
            "takes llmgw off it. If it is switched off, wait until `llmgw ctl nodes` shows it lost"
        )
    refuse_while_added(db, id)
    forget(db, author, id)


def refuse_while_added(db: Connection, id: str) -> None:
    if adding := machines.onboarding_of(db, id):
        raise Refused(f"{id} is being added; wait for `llmgw ctl operations {adding}` to end")


def forget(db: Connection, author: str, id: str) -> None:
    slurm.forget_node(db, id)
    certificates.revoke(db, Identity(Role.NODE, id))
    replicas.lose_node(db, id)
    claims.forget(db, id)
    labels.forget(db, id)
    engine_builds.forget(db, id)
    fault_history.forget(db, id)
    machines.forget(db, id)
    nodes.forget(db, id)
    offers.forget(db, id)
    turns.forget_node(db, id)
    history.forget_node(db, id)
    scripts.forget_outputs(db, id)
    restores.forget_node(db, id)
    events.record(db, author, f"removed node {id} and revoked its certificate", node=id)
