"""Reading all that the checks look at."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection

from llmgw.control import operations
from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import domains, locations
from llmgw.control.models import model_status
from llmgw.control.nodes import membership
from llmgw.control.restore import waiting
from llmgw.control.slurm import status as slurm_status
from llmgw.control.sso import deadlines
from llmgw.control.usage import budgets
from llmgw.proto.budgets import BudgetStatus
from llmgw.proto.facility import Clash
from llmgw.proto.files import Blob
from llmgw.proto.maintenance import DomainView
from llmgw.proto.restore import RestoreView
from llmgw.proto.traffic import Load, ModelTraffic, OutdatedGateway
from llmgw.proto.turns import Turn
from llmgw.proto.views import ModelView, NodeView, OperationView
from llmgw.security.identity import Role
from llmgw.store import (
    certificates,
    claims,
    demand,
    fault_history,
    gateways,
    holds,
    identities,
    lost_files,
    models,
    notifications,
    replicas,
    servers,
    traffic,
    turns,
)
from llmgw.store.claims import Claim
from llmgw.store.identities import Reminder
from llmgw.store.replicas import Replica
from llmgw.util.readable import naturally

RECENT = 300.0
"""How far back failed requests count."""
RETIRED_AFTER = 7 * 86400.0
"""Servers and gateways are never removed, so one whose certificate ended this long ago is taken to be gone."""
_TOLD_ELSEWHERE = ("InstallEngine", "Replica", "DrainNode", "HoldDomain", "MaintainNode")
"""Their nodes, models and domains say whether anything is still wrong."""


@dataclass(frozen=True)
class Snapshot:
    """The cluster at one moment. The checks are pure functions of it."""

    now: float
    nodes: list[NodeView]
    claims: dict[str, list[Claim]]
    """By node."""
    turns: dict[str, Turn]
    """Those under way, by node."""
    domains: list[DomainView]
    relabelled: dict[str, list[str]]
    """By held domain, the nodes that have left it by their labels alone."""
    clashes: list[Clash]
    models: list[ModelView]
    have_served: set[str]
    keep_serving: dict[str, int]
    replicas: dict[str, list[Replica]]
    """By model."""
    blocked: list[Replica]
    """Those that hold a drain up until an operator acts."""
    unrepaired: dict[str, str]
    """By sick node, why `health.repair` leaves it alone."""
    lost_files: dict[str, list[Blob]]
    """Only copies, by their source."""
    load: Load
    outdated_gateways: list[OutdatedGateway]
    recent_traffic: ModelTraffic
    group_budgets: list[BudgetStatus]
    slurm_errors: dict[str, str]
    slurm_unconfined_by: list[str]
    slurm_queue_error: str
    operations: list[OperationView]
    restore: RestoreView
    temporal_is_away: bool
    certificates: dict[str, dict[str, float]]
    """When each ends that someone depends on, by role and holder."""
    certificate_life: float
    authority_ends: float
    failing_receivers: dict[str, str]
    issuer_trouble: str
    refused_in_a_wave: list[str]
    of_other_issuers: list[str]
    not_reminded: list[Reminder]


def read(db: Connection, cluster: Cluster) -> Snapshot:
    now, nodes = time.time(), membership.views(db, cluster.config)
    model_views, by_model = model_status.model_views(db), replicas.by_model(db)
    sso = cluster.config.sso
    return Snapshot(
        now=now,
        nodes=sorted(nodes, key=lambda node: naturally(node.id)),
        claims=dict(claims.by_node(db)),
        turns={turn.node: turn for turn in turns.all_under_way(db)},
        domains=domains.listing(db, cluster, nodes),
        relabelled={hold.domain: hold.relabelled or [] for hold in holds.every(db)},
        clashes=locations.stored_clashes(db),
        models=model_views,
        have_served=models.that_have_served(db),
        keep_serving={model.name: model.spec.keep_serving for model in models.every(db)},
        replicas={model.name: by_model[model.name] for model in model_views},
        blocked=replicas.blocked(db),
        unrepaired=_unrepaired(db) if cluster.config.health.repair else {},
        lost_files=lost_files.by_source(db),
        load=demand.present(db, now),
        outdated_gateways=gateways.outdated(db, now),
        recent_traffic=ModelTraffic().plus(*traffic.series(db, None, now - RECENT, points=5)),
        group_budgets=budgets.of_groups(db),
        slurm_errors=slurm_status.errors(db),
        slurm_unconfined_by=slurm_status.spoil_confinement(db),
        slurm_queue_error=slurm_status.why_lending_is_blind(db),
        operations=operations.listing(db, but=_TOLD_ELSEWHERE),
        restore=waiting.view(db),
        temporal_is_away=cluster.temporal_is_away(),
        certificates=_certificates(db, cluster, {node.id for node in nodes}, now),
        certificate_life=cluster.config.timings.certificate_life,
        authority_ends=cluster.authority.expires_at,
        failing_receivers=notifications.failing(db, at_least=3, now=now),
        issuer_trouble=cluster.issuer_trouble(),
        refused_in_a_wave=deadlines.in_a_wave(db, sso) if sso else [],
        of_other_issuers=identities.of_other_issuers(db, sso.issuers if sso else []),
        not_reminded=identities.to_remind(db),
    )


def _unrepaired(db: Connection) -> dict[str, str]:
    return {node: each.unrepaired for node, each in fault_history.every(db).items() if each.unrepaired}


def _certificates(
    db: Connection, cluster: Cluster, joined: set[str], now: float
) -> dict[str, dict[str, float]]:
    # A retired server leaves the list a day before its certificate would be called late.
    listed = {server.name[:63] for server in servers.every(db)}
    found: dict[str, dict[str, float]] = {}
    for role, name, ends in certificates.expiries(db):
        if role == Role.SERVER and cluster.store.shared and name not in listed:
            continue
        if name in joined if role == Role.NODE else ends > now - RETIRED_AFTER:
            found.setdefault(role, {})[name] = ends
    return found
