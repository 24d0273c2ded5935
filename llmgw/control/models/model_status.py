"""What state a model and its replicas are in. Derived on each reading, so it cannot go stale."""

import shlex
import time
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.proto.views import ModelState, ModelView, ReplicaState, ReplicaView, ShardView
from llmgw.store import endpoints, models, replicas
from llmgw.store.models import Model
from llmgw.store.parsed import ParseCache
from llmgw.store.replicas import Replica
from llmgw.util.readable import count

OPERATION_PREFIX = "model/"


def operation_id(model: str) -> str:
    return OPERATION_PREFIX + model


def replica_state(replica: Replica) -> ReplicaState:
    if replica.phase in replicas.ACTIVE and not replica.answers:
        return "unreachable"
    return "restarting" if replica.phase == "serving" and not replica.loaded else replica.phase


def replica_view(replica: Replica) -> ReplicaView:
    statuses = [shard.status for shard in replica.shards if shard.status]
    # The rank that gave the replica its cause comes first, also once the stop has changed its state.
    worst = max(
        statuses,
        key=lambda s: (bool(s.detail) and s.detail == replica.detail, s.blame, s.restarts, bool(s.detail)),
        default=None,
    )
    return ReplicaView(
        id=replica.id,
        model=replica.model,
        version=replica.version,
        state=replica_state(replica),
        shards=[
            ShardView(node=s.node, gpus=s.gpus, pid=s.status.pid if s.status and replica.reserved else None)
            for s in replica.shards
        ],
        detail=replica.detail or (worst.detail if worst and not replica.loaded else ""),
        restarts=worst.restarts if worst else 0,
        exit_code=worst.exit_code if worst else None,
        log_tail=worst.log_tail if worst else "",
        created_at=replica.created_at,
    )


_views = ParseCache(replica_view)


def replica_views(db: Connection) -> dict[str, ReplicaView]:
    found = {replica.id: _views.of(replica.id, replica) for replica in replicas.every(db)}
    _views.keep_only(found)
    return found


def serving(own: list[Replica]) -> list[Replica]:
    return [replica for replica in own if replica_state(replica) == "serving"]


def sleeps(model: Model) -> bool:
    """Whether it goes to zero when idle, and comes back for a request."""
    return bool(model.spec.range and model.spec.range.max and not model.spec.wanted)


def why_consent_is_needed(up: int) -> str:
    """For an update of a model that has `up` replicas serving."""
    if up == 1:
        which = "the one replica that serves, so requests would fail while it loads"
    else:
        which = "a replica that serves, which would take it below its keep_serving"
    return f"the new version fits only in place of {which}"


class Condition(NamedTuple):
    """A model's state, and the words that explain it."""

    state: ModelState
    detail: str
    settled: bool
    """Nothing more will happen without a change from outside, so whoever follows the model can stop."""


def model_state(model: Model, own: list[Replica]) -> Condition:
    # A replica that waits for a silent node's word may wait for ever, so no command waits with it.
    cut_off = [replica for replica in own if replica.reserved and not replica.answers]
    own = [replica for replica in own if replica not in cut_off]
    current = [replica for replica in own if replica.version == model.version]
    outdated = [replica for replica in own if replica.version != model.version and replica.reserved]
    failed = [replica for replica in current if replica.phase == "failed"]
    coming = [r for r in current if replica_state(r) in ("pending", "starting", "restarting")]
    leaving = [replica for replica in own if replica.reserved and replica.phase in ("stopping", "failed")]
    up, placement = len(serving(current)), model.placement
    asides = [f"{len(serving(outdated))} of the previous version still serve"] if serving(outdated) else []
    asides += [
        f"{replica.id} waits for {', '.join(replica.nodes)} to be heard from" for replica in cut_off[:3]
    ]
    tally = "; ".join([f"{up} of {model.wanted} replicas serve", *asides])
    under_way: ModelState = "updating" if serving(outdated) else "starting"
    way_back = (
        f"; `{shlex.join(['llmgw', 'ctl', 'rollback', model.name])}` ends the update"
        if model.previous and not up
        else ""
    )

    if model.deleted:
        left = [f"waiting for {count(len(own), 'replica')} to stop" if own else "deleted", *asides]
        return Condition("deleting", "; ".join(left), not own)
    if model.spec.endpoints:
        return Condition("serving", f"routed to {count(len(model.spec.endpoints), 'endpoint')}", True)
    if up >= model.wanted:
        settled = up == model.wanted and not (leaving or outdated) and not (coming and placement is None)
        if outdated and model.wanted:
            return Condition("updating", tally, False)
        if not model.wanted and not settled:
            return Condition("stopping", tally, False)
        if not model.wanted:
            detail = "scaled to zero; a request wakes it" if sleeps(model) else "scaled to zero"
            return Condition("stopped", detail, True)
        return Condition("serving", f"{tally}; {len(leaving)} stopping" if leaving else tally, settled)
    if coming or placement is None:
        return Condition(under_way, tally, False)
    if failed and failed[-1].retry_at and failed[-1].retry_at > time.time():
        return Condition("failed", f"{tally}; {failed[-1].id} failed: {failed[-1].detail}{way_back}", True)
    if placement.waits:
        return Condition(under_way, f"{tally}; waiting for room", False)
    if placement.needs_consent:
        why = why_consent_is_needed(len(serving(own)))
        return Condition("unplaced", f"{tally}; {why}; apply it again with --yes", True)
    if placement.unplaced:
        return Condition(
            "unplaced", f"{tally}; no place for {placement.unplaced}: {placement.why}{way_back}", True
        )
    if failed and not leaving:
        return Condition("failed", f"{tally}; {failed[-1].id} failed: {failed[-1].detail}{way_back}", True)
    return Condition(under_way, tally, False)


def endpoints_down(model: Model, reported: dict[str, dict[str, str]]) -> dict[str, str]:
    """Why, by URL. A gateway's report may be older than the model's list of endpoints."""
    reasons = reported.get(model.name, {})
    return {url: reasons[url] for url in model.spec.endpoints if url in reasons}


def _with_endpoints_down(model: Model, down: dict[str, str]) -> tuple[ModelState, str]:
    up = sum(url not in down for url in model.spec.endpoints)
    reasons = [f"{url}: {why}" for url, why in list(down.items())[:3]]
    detail = "; ".join([f"{up} of {len(model.spec.endpoints)} endpoints answer", *reasons])
    return "serving" if up else "failed", detail


def model_views(db: Connection) -> list[ModelView]:
    by_model = replicas.by_model(db)
    versions = models.current_versions(db)
    reported = endpoints.down(db)
    views = []
    for model in models.every(db):
        state, detail, _ = model_state(model, by_model[model.name])
        if (down := endpoints_down(model, reported)) and not model.deleted:
            state, detail = _with_endpoints_down(model, down)
        weights = versions[model.name].weights
        views.append(
            ModelView(
                name=model.name,
                aliases=model.spec.aliases,
                range=(model.spec.wanted, model.spec.range.max) if model.spec.range else None,
                source=weights.source if weights else None,
                endpoints=model.spec.endpoints,
                endpoints_down=list(down),
                version=model.version,
                state=state,
                replicas=model.wanted,
                serving=len(serving(by_model[model.name])),
                detail=detail,
            )
        )
    return views
