"""Deploying, editing, scaling and deleting models."""

from typing import Any

from sqlalchemy import Connection

from llmgw.api.dashboard.forms import Form, Offer
from llmgw.api.dashboard.wording import url
from llmgw.config import yamlfile
from llmgw.control.models import secrets
from llmgw.proto.actions.action import Answer, Dialog
from llmgw.proto.actions.inputs import Input, checked
from llmgw.proto.actions.models import APPLY, DELETE_MODEL, SCALE
from llmgw.proto.models import ModelsFile, ModelSpec
from llmgw.proto.views import ModelChange
from llmgw.store import models
from llmgw.util.errors import BadInput

_NEW_MODEL = [
    Input("name", "Name", "What clients ask for.", "chat", required=True),
    Input("source", "Source", example="hf:ORG/REPO[@REVISION][:QUANT]", required=True),
    Input("replicas", "Replicas", example="1", kind="number", half=True),
    Input("context", "Context", example="what fits", kind="number", half=True),
]
_YAML = Input(
    "yaml",
    "Models",
    "Models that it does not name stay as they are.",
    "models:\n  - name: chat\n    source: hf:ORG/REPO\n    replicas: {min: 1, max: 4}",
    kind="area",
    required=True,
)


def _model(db: Connection, form: Form) -> list[object]:
    if not form["model"]:
        return []
    model = models.require(db, form["model"])
    return [model.created_at, model.version, model.spec.model_dump(mode="json", exclude={"api_key", "env"})]


async def _deploy(form: Form, dry: bool) -> Answer[Any]:
    spec = checked(ModelSpec, {name: form[name] for name in form.values if form[name]})
    earlier = await form.cluster.store.read(models.get, spec.name)
    if earlier and not earlier.deleted:
        # These four fields would silently drop the rest of its settings.
        raise BadInput(f"there is a model {spec.name!r}; choose another name, or use Edit on its page")
    return await form.perform(form.body(models=[spec]), dry=dry)


def _as_yaml(db: Connection, form: Form) -> dict[str, str]:
    if not form["model"]:
        return {}
    spec = secrets.withheld(models.require(db, form["model"]).spec)
    return {"yaml": yamlfile.dump(ModelsFile(models=[spec]))}


async def _apply(form: Form, dry: bool) -> Answer[Any]:
    file = yamlfile.parse(form.values["yaml"].encode(), ModelsFile, name="models.yaml")
    if not file.models:
        raise BadInput("this names no model; list them under `models:`")
    return await form.perform(form.body(models=file.models), dry=dry)


def _page_of(changes: list[ModelChange]) -> str:
    return url("/model", name=changes[0].model) if len(changes) == 1 else url("/models")


OFFERS = [
    Offer(
        APPLY,
        other_dialog=Dialog("/deploy", "Deploy a model", "Deploy", rehearsed=True),
        other_fields=_NEW_MODEL,
        run=_deploy,
        goes_to=_page_of,
        eager=False,
    ),
    Offer(
        APPLY,
        other_fields=[Input("model", fixed=True), _YAML, *APPLY.fields],
        run=_apply,
        subject=_model,
        prefill=_as_yaml,
        goes_to=_page_of,
        eager=False,
    ),
    Offer(SCALE, subject=_model),
    Offer(DELETE_MODEL, subject=_model, goes_to=lambda _: url("/models")),
]
