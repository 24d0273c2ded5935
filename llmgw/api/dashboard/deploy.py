"""Deploying, changing, scaling, rolling back and deleting models."""

import json
import shlex
from collections.abc import Iterator

from sqlalchemy import Connection

from llmgw.api.dashboard.forms import Dialog, Field, Form, Result, action
from llmgw.api.dashboard.pages import page_router
from llmgw.api.dashboard.wording import url
from llmgw.api.deploying import apply_as
from llmgw.config import yamlfile
from llmgw.control.models import changes as models
from llmgw.control.planning import insight
from llmgw.proto.models import ModelsFile, ModelSpec
from llmgw.proto.views import ApplyRequest, ModelChange, RollbackRequest, ScaleRequest
from llmgw.store import models as stored
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, NeedsConsent
from llmgw.util.readable import count, format_size

router = page_router()

KEPT = "(unchanged)"
"""Stands for an endpoint's key or a value of `env`, which no page shows."""
_MODEL = Field("model", kind="hidden")
_CONSENT = Field("may_interrupt", "Stop a model's only replica if its new version fits nowhere else", "check")
_TICK = "Tick the box to accept that"


def _needs(change: ModelChange) -> Iterator[str]:
    if change.estimate:
        for entry in change.estimate.profiles:
            way = entry.profile
            on = count(way.gpu_count, f"{way.gpu_class or ''} GPU".strip()) if way.gpu_count else "the CPU"
            nodes = f" of each of {way.nodes} nodes" * (way.nodes > 1)
            need = (
                f", taking {format_size(entry.need.total)}{' a GPU' * bool(way.gpu_count)}"
                if entry.need
                else ""
            )
            yield f"{change.model} can run with {way.engine} on {on}{nodes}{need}."
            yield f"It takes {entry.context:,} tokens there, and starts as: {shlex.join(entry.command)}"
        yield from change.estimate.notes


def _edits(db: Connection, specs: list[ModelSpec]) -> list[str]:
    """Against what is stored now, so that a form which was opened long ago undoes nothing unseen."""
    found = []
    for spec in specs:
        if (earlier := stored.get(db, spec.name)) is None or earlier.deleted:
            continue
        was, new = (each.model_dump(mode="json", exclude_defaults=True) for each in (earlier.spec, spec))
        for key in (key for key in was | new if was.get(key) != new.get(key)):
            old, then = (
                json.dumps(each[key], ensure_ascii=False) if key in each else "the default"
                for each in (was, new)
            )
            values = "" if key in ("api_key", "env") else f" from {old} to {then}"
            found.append(f"{spec.name}: {key} changes{values}.")
    return found


async def _apply(form: Form, specs: list[ModelSpec]) -> Result:
    if not specs:
        raise BadInput("this names no model; list them under `models:`")
    request = form.body(ApplyRequest, "stage", "may_interrupt", models=specs, dry_run=form.dry)
    edits = await form.cluster.store.read(_edits, specs)
    try:
        changes = await apply_as(form.cluster, form.caller, request, form.refuse_if_stale)
    except NeedsConsent as error:
        raise NeedsConsent(f"{error}. {_TICK}") from None
    words = " ".join(f"{each.model} {'would be' if form.dry else 'is'} {each.action}." for each in changes)
    return Result(
        words,
        notes=[*edits, *(line for change in changes for line in _needs(change))],
        warnings=[note for change in changes for note in change.notes],
        moves=[move for change in changes for move in change.moves],
        goes_to=url("/model", name=changes[0].model) if len(changes) == 1 else url("/models"),
        scope=" ".join([words, *edits, *(change.source or "" for change in changes)]),
    )


_DEPLOY = Dialog(
    "Deploy a model",
    "Deploy",
    [
        Field("name", "Name", hint="What clients ask for.", example="chat", required=True),
        Field("source", "Source", example="hf:ORG/REPO[@REVISION][:QUANT]", required=True),
        Field("replicas", "Replicas", "number", example="1", half=True),
        Field("context", "Context", "number", example="what fits", half=True),
    ],
    rehearsed=True,
    eager=False,
)


@action(router, "/deploy", "operator", _DEPLOY)
async def deploy(form: Form) -> Result:
    spec = form.body(ModelSpec, "name", "source", "replicas", "context")
    earlier = await form.cluster.store.read(stored.get, spec.name)
    if earlier and not earlier.deleted:
        # These four fields would silently drop the rest of its settings.
        raise BadInput(f"there is a model {spec.name!r}; choose another name, or use Edit on its page")
    return await _apply(form, [spec])


async def _as_yaml(form: Form) -> dict[str, str]:
    if not form["model"]:
        return {}
    spec = (await form.cluster.store.read(stored.require, form["model"])).spec
    hidden = spec.model_copy(
        update={"api_key": KEPT if spec.api_key else None, "env": dict.fromkeys(spec.env, KEPT)}
    )
    return {"yaml": yamlfile.dump(ModelsFile(models=[hidden]))}


def _model(db: Connection, form: Form) -> list[object]:
    if not form["model"]:
        return []
    model = stored.require(db, form["model"])
    return [model.created_at, model.version, model.spec.model_dump(mode="json", exclude={"api_key", "env"})]


_APPLY = Dialog(
    "Apply models.yaml",
    "Apply",
    [
        _MODEL,
        Field(
            "yaml",
            "Models",
            "area",
            hint="Models that it does not name stay as they are.",
            example="models:\n  - name: chat\n    source: hf:ORG/REPO\n    replicas: {min: 1, max: 4}",
            required=True,
        ),
        Field("stage", "Also copy the weights to every node that could run it", "check"),
        _CONSENT,
    ],
    rehearsed=True,
    eager=False,
    subject=_model,
)


def _with_secrets(db: Connection, spec: ModelSpec) -> ModelSpec:
    if KEPT not in (spec.api_key, *spec.env.values()):
        return spec
    earlier, env = stored.require(db, spec.name).spec, dict(spec.env)
    for name, value in spec.env.items():
        if value == KEPT:
            if name not in earlier.env:
                raise BadInput(f"model {spec.name} has no {name} in its `env` to keep; give it a value")
            env[name] = earlier.env[name]
    api_key = earlier.api_key if spec.api_key == KEPT else spec.api_key
    return spec.model_copy(update={"api_key": api_key, "env": env})


@action(router, "/apply", "operator", _APPLY, _as_yaml)
async def apply(form: Form) -> Result:
    file = yamlfile.parse(form.values["yaml"].encode(), ModelsFile, name="models.yaml")
    return await _apply(form, [await form.cluster.store.read(_with_secrets, spec) for spec in file.models])


@action(
    router,
    "/scale",
    "operator",
    Dialog(
        "Scale {model}",
        "Scale",
        [_MODEL, Field("replicas", "Replicas", "number", required=True)],
        rehearsed=True,
        subject=_model,
    ),
)
async def scale(form: Form) -> Result:
    request = form.body(ScaleRequest, "model", "replicas")
    change, moves = await insight.with_moves(
        form.cluster,
        form.guarded(lambda db: models.scale(db, form.caller.login, request.model, request.replicas)),
        dry=form.dry,
    )
    words = f"{'Scales' if form.dry else 'Scaled'} {request.model} to {count(request.replicas, 'replica')}."
    return Result(words, warnings=change.notes, moves=moves)


@action(
    router,
    "/rollback",
    "operator",
    Dialog(
        "Roll {model} back",
        "Roll back",
        [_MODEL, _CONSENT],
        about="It returns to the last other version that served.",
        rehearsed=True,
    ),
)
async def rollback(form: Form) -> Result:
    request = form.body(RollbackRequest, "model", "may_interrupt")

    def prepare(db: Connection) -> Change[tuple[str, ModelChange]]:
        model = stored.require(db, request.model)
        try:
            roll_back = models.prepare_rollback(db, form.cluster.config, form.caller.login, request)
        except NeedsConsent as error:
            raise NeedsConsent(f"{error}. {_TICK}") from None
        return lambda db: (f"from version {model.version} to {model.previous}", roll_back(db))

    (versions, change), moves = await insight.prepared_with_moves(form.cluster, prepare, dry=form.dry)
    source = f", of {change.source}" if change.source else ""
    words = f"{'Rolls' if form.dry else 'Rolled'} {request.model} back {versions}{source}."
    # A second rollback would go forward again.
    return Result(words, moves=moves, scope=versions)


@action(
    router,
    "/delete-model",
    "operator",
    Dialog(
        "Delete {model}",
        "Delete",
        [_MODEL],
        about="Its replicas stop, and clients lose it.",
        harmful=True,
        subject=_model,
    ),
)
async def delete(form: Form) -> Result:
    await form.write(models.delete, form.caller.login, form["model"])
    return Result(f"Deleted {form['model']}.", goes_to=url("/models"))
