"""apply, scale, rollback and delete."""

import time
from collections.abc import Callable

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control import installs
from llmgw.control.cluster import Cluster
from llmgw.control.models.checking import Checked, check_all
from llmgw.control.models.model_status import operation_id, serving, why_consent_is_needed
from llmgw.control.planning import fleet, insight
from llmgw.engines import checks
from llmgw.engines.estimate import as_launched
from llmgw.engines.fitting import SHORT_CONTEXT
from llmgw.engines.node_kinds import Hardware
from llmgw.engines.profiles import profiles_of
from llmgw.placement import dry_run
from llmgw.proto.insight import Move
from llmgw.proto.models import ModelSpec, check_unique
from llmgw.proto.staging import stage_ref
from llmgw.proto.views import ApplyRequest, ModelChange, RollbackRequest
from llmgw.proto.weights import SourceFile, Weights
from llmgw.store import decisions, events, models, operations, replica_failures, replicas
from llmgw.store.decisions import Change
from llmgw.util.errors import NeedsConsent, Refused


def prepare_all(
    db: Connection,
    config: ServerConfig,
    author: str,
    request: ApplyRequest,
    checked: Checked,
    on_new_code: Callable[[str], None],
) -> Change[list[ModelChange]]:
    """Only the options of `request` count."""
    specs = [spec for spec, _, _ in checked.models]
    for spec, weights, _ in checked.models:
        if spec.trust_remote_code and weights and _code_of(weights) != _stored_code(db, spec.name):
            on_new_code(spec.name)
    _check_names(db, specs)
    stores = [
        prepare_model(db, author, spec, weights, request.may_interrupt, checked.hardware)
        for spec, weights, _ in checked.models
    ]
    retry_installs = installs.prepare_retry(db, config)

    def store_all(db: Connection) -> list[ModelChange]:
        changes = []
        for (spec, weights, estimated), store in zip(checked.models, stores, strict=True):
            change, staging = store(db), None
            if request.stage and weights:
                staging = stage_ref(spec.name).id
                operations.request(db, stage_ref(spec.name), author)
                events.record(db, author, f"staging the weights of {spec.name}", model=spec.name)
            notes = [*change.notes, *checked.warnings[spec.name]]
            changes.append(
                change.model_copy(update={"estimate": estimated, "staging": staging, "notes": notes})
            )
        retry_installs(db)
        return changes

    if not request.dry_run:
        _check_consent(db, config, specs, store_all)
    return store_all


async def apply(
    cluster: Cluster,
    author: str,
    request: ApplyRequest,
    on_new_code: Callable[[str], None] = lambda _: None,
    precondition: Change[None] = lambda _: None,
) -> list[ModelChange]:
    """All of the models are stored, or none is. Models that are not named are left alone.

    `on_new_code` is given the name of a model whose repository's own code is not what was last applied, as when its
    branch has moved. It raises to refuse that. So may `precondition`, which runs in the transaction that stores them.
    """
    checked = await check_all(cluster, request.models)

    def prepare(db: Connection) -> Change[list[ModelChange]]:
        store_all = prepare_all(db, cluster.config, author, request, checked, on_new_code)

        def change(db: Connection) -> list[ModelChange]:
            precondition(db)
            return store_all(db)

        return change

    if not request.dry_run:
        return await decisions.commit(cluster.store, prepare)
    changes, moves = await insight.prepared_with_moves(cluster, prepare, dry=True)
    by_model: dict[str, list[Move]] = {change.model: [] for change in changes}
    for move in moves if changes else ():
        # What happens to other models, such as being preempted, is shown with the first.
        by_model.get(move.model, by_model[changes[0].model]).append(move)
    return [change.model_copy(update={"moves": by_model[change.model]}) for change in changes]


def _code_of(weights: Weights | None) -> list[SourceFile]:
    """With the settings, which say which of the code is run."""
    return [file for file in weights.files if file.name.endswith((".py", ".json"))] if weights else []


def _stored_code(db: Connection, name: str) -> list[SourceFile]:
    model = models.get(db, name)
    return _code_of(models.version(db, name, model.version).weights if model else None)


def _check_names(db: Connection, specs: list[ModelSpec]) -> None:
    """As they will be once all of `specs` are stored, so that one file can move an alias from a model to another."""
    after = models.specs(db) | {spec.name: spec for spec in specs}
    try:
        check_unique([after[name] for name in sorted(after)])
    except ValueError as error:
        raise Refused(f"{error}. Nothing was changed; `llmgw ctl models` lists those in use") from None


def _check_consent(
    db: Connection, config: ServerConfig, specs: list[ModelSpec], change: Change[list[ModelChange]]
) -> None:
    """Refuses a change to these models whose new version fits only in place of a replica that must serve."""
    up = {spec.name: len(serving(replicas.of_model(db, spec.name))) for spec in specs}
    tight = {spec.name for spec in specs if 0 < up[spec.name] <= max(1, spec.keep_serving)}
    if not tight:
        return
    changes, after = fleet.rehearse(db, config, change)
    tight &= {each.model for each in changes if each.action in ("updated", "rolled back")}
    for move in dry_run.moves(after, time.time()) if tight else ():
        if move.action == "blocked" and move.model in tight:
            why = why_consent_is_needed(up[move.model])
            raise NeedsConsent(f"model {move.model}: {why}. Nothing was changed")


def _runs_alike(
    version: models.Version, spec: ModelSpec, weights: Weights | None, hardware: Hardware
) -> bool:
    """Whether replicas of that version are right for `spec` too."""
    earlier = checks.tidied(version.spec).engine_settings
    limit = weights.shape.max_context if weights and weights.shape else SHORT_CONTEXT
    if spec.context is None and earlier["context"] == limit:
        # They already have all that the default could give them.
        earlier["context"] = None
    if earlier != spec.engine_settings:
        return False
    if version.weights is None or weights is None or version.weights == weights:
        return version.weights == weights
    # A later release may read more from the same files. That matters only if it changes how they are run.
    return version.weights.content == weights.content and all(
        as_launched(spec, version.weights, profile, None) == as_launched(spec, weights, profile, None)
        for profile in profiles_of(spec, weights, hardware)
    )


def _reusable_versions(db: Connection, name: str) -> list[models.Version]:
    """Applying the earlier file again is a rollback: the replicas that still run it are right as they are."""
    model = models.get(db, name)
    return [models.version(db, name, n) for n in (model.version, model.previous) if n] if model else []


def prepare_model(
    db: Connection,
    author: str,
    spec: ModelSpec,
    weights: Weights | None,
    may_interrupt: bool = False,
    hardware: Hardware | None = None,
) -> Change[ModelChange]:
    alike = {
        each.version: each.spec
        for each in _reusable_versions(db, spec.name)
        if _runs_alike(each, spec, weights, hardware or Hardware())
    }

    def store(db: Connection) -> ModelChange:
        # The model may have been deleted since, and a version forgotten or its `env` erased.
        same = (each for each in _reusable_versions(db, spec.name) if alike.get(each.version) == each.spec)
        return _store_model(db, author, spec, weights, may_interrupt, next(same, None))

    return store


def _store_model(
    db: Connection,
    author: str,
    spec: ModelSpec,
    weights: Weights | None,
    may_interrupt: bool,
    same: models.Version | None,
) -> ModelChange:
    """`same` is a stored version whose replicas are right for `spec`."""
    earlier = models.get(db, spec.name)
    same_engine = earlier is not None and same is not None and same.version == earlier.version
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
    if same is None:
        version = models.add_version(db, spec, weights)
    else:
        version = same.version
        if weights and weights != same.weights:
            models.set_weights(db, spec.name, version, weights)
    # Also when nothing changed: applying again is how an operator retries a failed model at once.
    models.save(db, spec, version, author, may_interrupt=may_interrupt)
    replica_failures.dismiss_failures(db, spec.name)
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
    replica_failures.dismiss_failures(db, name)
    fixed = "; it no longer scales on load" if model.spec.range else ""
    events.record(db, author, f"scaled model {name} from {model.wanted} to {count}{fixed}", model=name)
    notes = [f"{name} no longer scales on load; apply its file again to undo that."] if fixed else []
    return ModelChange(model=name, action="scaled", notes=notes, operation=operation_id(name))


def _rolled_back(db: Connection, model: models.Model) -> tuple[models.Version, ModelSpec]:
    if model.previous is None:
        raise Refused(f"no earlier version of {model.name} has served here; change it with `llmgw ctl apply`")
    good = models.version(db, model.name, model.previous)
    kept = ("replicas", "aliases", "slots", "priority", "keep_serving")
    return good, good.spec.model_copy(update={name: getattr(model.spec, name) for name in kept})


def prepare_rollback(
    db: Connection, config: ServerConfig, author: str, request: RollbackRequest
) -> Change[ModelChange]:
    """Returns to the last other version that served. Its replicas, priority and names stay."""
    name = request.model

    def roll_back(db: Connection) -> ModelChange:
        model = models.require(db, name)
        good, spec = _rolled_back(db, model)
        models.save(db, spec, good.version, author, may_interrupt=request.may_interrupt)
        replica_failures.dismiss_failures(db, name)
        what = f"rolled model {name} back from version {model.version} to {good.version}"
        events.record(db, author, what, model=name)
        source = good.weights.source if good.weights else None
        return ModelChange(model=name, action="rolled back", source=source, operation=operation_id(name))

    _, spec = _rolled_back(db, models.require(db, name))
    _check_names(db, [spec])
    _check_consent(db, config, [spec], lambda db: [roll_back(db)])
    return roll_back


def delete(db: Connection, author: str, name: str) -> ModelChange:
    model = models.require(db, name)
    models.save(db, model.spec, model.version, author, deleted=True)
    replica_failures.dismiss_failures(db, name)
    events.record(db, author, f"deleted model {name}", model=name)
    return ModelChange(model=name, action="deleted", operation=operation_id(name))
