"""apply, scale, rollback and delete."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.artifacts import weights as sources
from llmgw.commands import fleet, insight, installs
from llmgw.commands.cluster import Cluster
from llmgw.commands.model_status import NEEDS_CONSENT, operation_id, serving
from llmgw.engines.node_kinds import NodeKind, hardware_of
from llmgw.engines.profiles import check_context, check_engines, check_profiles, estimate
from llmgw.placement import dry_run
from llmgw.proto.config import ServerConfig
from llmgw.proto.errors import BadInput, NeedsConsent, Refused
from llmgw.proto.models import ModelSpec, check_unique
from llmgw.proto.staging import stage_ref
from llmgw.proto.views import ApplyRequest, ModelChange, RollbackRequest
from llmgw.proto.weights import Weights
from llmgw.store import events, models, operations, replicas


async def apply(cluster: Cluster, author: str, request: ApplyRequest) -> list[ModelChange]:
    """All of the models are stored, or none is. Models that are not named are left alone."""
    hardware = hardware_of((await cluster.store.read(fleet.snapshot, cluster.config)).nodes)
    pinned = [(spec, await asyncio.to_thread(_pin, cluster, spec, hardware.gpus)) for spec in request.models]

    def store_all(db: Connection) -> list[ModelChange]:
        changes = [store_model(db, author, spec, weights, request.may_interrupt) for spec, weights in pinned]
        _check_aliases(db)
        installs.retry(db, cluster.config)
        for place, (spec, weights) in enumerate(pinned):
            if weights:
                changes[place] = changes[place].model_copy(
                    update={"estimate": estimate(spec, weights, hardware)}
                )
            if request.stage and weights:
                operations.request(db, stage_ref(spec.name), author)
                events.record(db, author, f"staging the weights of {spec.name}", model=spec.name)
                changes[place] = changes[place].model_copy(update={"staging": stage_ref(spec.name).id})
        if not request.dry_run:
            _check_consent(db, cluster.config, changes)
        return changes

    if not request.dry_run:
        return await cluster.store.write(store_all)
    changes, moves = await insight.with_moves(cluster, store_all, dry=True)
    # What happens to other models, such as being preempted, is shown with the first.
    named = {change.model for change in changes}
    return [
        change.model_copy(
            update={
                "moves": [m for m in moves if m.model == change.model or (m.model not in named and not place)]
            }
        )
        for place, change in enumerate(changes)
    ]


def _check_aliases(db: Connection) -> None:
    """After all of a file is stored, so that one file can move an alias from a model to another."""
    try:
        check_unique([model.spec for model in models.every(db) if not model.deleted])
    except ValueError as error:
        raise Refused(f"{error}. Nothing was changed; `llmgw ctl models` lists those in use") from None


def _check_consent(db: Connection, config: ServerConfig, changes: list[ModelChange]) -> None:
    updated = {change.model for change in changes if change.action in ("updated", "rolled back")}
    if alone := {name for name in updated if len(serving(replicas.of_model(db, name))) == 1}:
        for move in dry_run.moves(fleet.snapshot(db, config), time.time()):
            if move.action == "blocked" and move.model in alone:
                raise NeedsConsent(f"model {move.model}: {NEEDS_CONSENT}. Nothing was changed")


def _pin(cluster: Cluster, spec: ModelSpec, gpus: tuple[NodeKind, ...]) -> Weights | None:
    if spec.endpoints:
        return None
    try:
        if spec.source is None:
            raise BadInput("it needs a `source`, such as hf:ORG/REPO")
        check_profiles(spec)
        weights = sources.pin(cluster.cache, spec.source)
        check_engines(spec, weights, gpus)
        check_context(spec, weights)
    except Refused as error:
        error.args = (f"model {spec.name}: {error}",)
        raise
    return weights


def store_model(
    db: Connection, author: str, spec: ModelSpec, weights: Weights | None, may_interrupt: bool = False
) -> ModelChange:
    earlier = models.get(db, spec.name)
    same_engine = earlier is not None and models.version(db, spec.name, earlier.version).runs_like(
        spec, weights
    )
    change = ModelChange(
        model=spec.name,
        action="updated",
        source=weights and weights.source,
        operation=operation_id(spec.name),
    )
    if earlier is None or earlier.deleted:
        change = change.model_copy(update={"action": "created"})
    elif same_engine and earlier.spec == spec:
        change = change.model_copy(update={"action": "unchanged"})
    elif same_engine and earlier.spec.model_copy(update={"replicas": spec.replicas}) == spec:
        change = change.model_copy(update={"action": "scaled"})
    # Applying the earlier file again is a rollback: the replicas that still run it are right as they are.
    known = [number for number in (earlier.version, earlier.previous) if number] if earlier else []
    same = [number for number in known if models.version(db, spec.name, number).runs_like(spec, weights)]
    version = same[0] if same else models.add_version(db, spec, weights)
    # Also when nothing changed: applying again is how an operator retries a failed model at once.
    models.save(db, spec, version, author, may_interrupt=may_interrupt)
    replicas.dismiss_failures(db, spec.name)
    # Not the endpoints or the engine's arguments, which may hold secrets.
    facts = f"version {version}" + (f", {weights.source}, replicas {spec.wanted}" if weights else "")
    did = "reapplied" if change.action == "unchanged" else change.action
    events.record(db, author, f"{did} model {spec.name} ({facts})", model=spec.name)
    return change


def scale(db: Connection, author: str, name: str, count: int) -> ModelChange:
    model = models.require(db, name)
    if model.spec.endpoints:
        raise Refused(
            f"{name} is served by `endpoints` that llmgw does not run; change those and apply it again"
        )
    models.save(db, model.spec.model_copy(update={"replicas": count}), model.version, author)
    replicas.dismiss_failures(db, name)
    fixed = "; it no longer scales on load" if model.spec.range else ""
    events.record(db, author, f"scaled model {name} from {model.wanted} to {count}{fixed}", model=name)
    notes = [f"{name} no longer scales on load; apply its file again to undo that."] if fixed else []
    return ModelChange(model=name, action="scaled", notes=notes, operation=operation_id(name))


def rollback(db: Connection, config: ServerConfig, author: str, request: RollbackRequest) -> ModelChange:
    """Returns to the last other version that served. Its replicas, priority and names stay."""
    model, name = models.require(db, request.model), request.model
    if model.previous is None:
        raise Refused(f"no earlier version of {name} has served here; change it with `llmgw ctl apply`")
    good = models.version(db, name, model.previous)
    kept = {
        "replicas": model.spec.replicas,
        "aliases": model.spec.aliases,
        "slots": model.spec.slots,
        "priority": model.spec.priority,
        "keep_serving": model.spec.keep_serving,
    }
    models.save(
        db, good.spec.model_copy(update=kept), good.version, author, may_interrupt=request.may_interrupt
    )
    replicas.dismiss_failures(db, name)
    events.record(
        db, author, f"rolled model {name} back from version {model.version} to {good.version}", model=name
    )
    source = good.weights.source if good.weights else None
    change = ModelChange(model=name, action="rolled back", source=source, operation=operation_id(name))
    _check_consent(db, config, [change])
    return change


def delete(db: Connection, author: str, name: str) -> ModelChange:
    model = models.require(db, name)
    models.save(db, model.spec, model.version, author, deleted=True)
    replicas.dismiss_failures(db, name)
    operations.wake(db, stage_ref(name))
    events.record(db, author, f"deleted model {name}", model=name)
    return ModelChange(model=name, action="deleted", operation=operation_id(name))
