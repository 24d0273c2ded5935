"""The section `models`. An entry that is as it is stored is left alone, and a source that is unchanged stays pinned."""

from dataclasses import dataclass, field

from sqlalchemy import Connection

from llmgw.control.desired.draft import Draft, edit_of, fields_of
from llmgw.control.models import changes, checking, permissions, secrets
from llmgw.control.models.model_status import operation_id
from llmgw.engines import checks
from llmgw.proto.accounts import Caller
from llmgw.proto.desired import ApplyFile, Edit
from llmgw.proto.models import ModelSpec
from llmgw.proto.views import ApplyRequest, ModelChange
from llmgw.proto.weights import Weights
from llmgw.store import models
from llmgw.util.errors import Refused


@dataclass
class Selection:
    """The file's models, compared with the stored ones before their sources are read, which can take long."""

    earlier: dict[str, ModelSpec]
    to_store: list[ModelSpec] = field(default_factory=list)
    pins: dict[str, Weights] = field(default_factory=dict)
    """Of those that keep the weights which they have."""
    unchanged: list[ModelChange] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)


def _same_files(spec: ModelSpec, earlier: ModelSpec) -> bool:
    """An engine's settings have a say in which of a source's files are taken."""
    first, second = ((each.source, each.adapters, each.engine_settings) for each in (spec, earlier))
    return first == second


def select(db: Connection, caller: Caller, request: ApplyFile) -> Selection:
    found, versions = Selection(models.specs(db)), models.current_versions(db)
    for given in request.models or ():
        earlier = found.earlier.get(given.name)
        try:
            spec = checks.tidied(secrets.restored(given, earlier))
        except secrets.NotStored as error:
            found.waiting.append(str(error))
            continue
        if earlier and not request.refresh:
            earlier, weights = checks.tidied(earlier), versions[spec.name].weights
            if spec == earlier and not (request.stage and weights):
                source, operation = weights.source if weights else None, operation_id(spec.name)
                found.unchanged.append(
                    ModelChange(model=spec.name, action="unchanged", source=source, operation=operation)
                )
                continue
            if weights and _same_files(spec, earlier):
                found.pins[spec.name] = weights
        found.to_store.append(spec)
    permissions.check(db, caller, ApplyRequest(models=found.to_store))
    return found


def _edit(spec: ModelSpec, earlier: ModelSpec | None, change: ModelChange, was: str | None) -> Edit:
    """`was` is the source that it was pinned to."""
    before, after = (
        fields_of(secrets.withheld(earlier)) if earlier else None,
        fields_of(secrets.withheld(spec)),
    )
    if before is None:
        del after["name"]
    edit = edit_of(f"model {spec.name}", before, after)
    # A secret in these lines may be new, which the file's word for it would deny.
    lines = [line.replace(secrets.KEPT, "(secret)") for line in edit.fields]
    if earlier and before:
        old, new = fields_of(checks.tidied(earlier)), fields_of(spec)
        lines += [
            f"{key}: a secret changes"
            for key in after
            if before.get(key) == after[key] and old[key] != new[key]
        ]
        if was != change.source:
            lines.append(f"weights: {was or '(not set)'} -> {change.source or '(not set)'}")
    return edit.model_copy(update={"fields": lines or ["applied again"]})


def prune(draft: Draft) -> list[ModelChange]:
    named, deleted = {spec.name for spec in draft.request.models or ()}, []
    for name in sorted(models.names(draft.db) - named):
        with draft.editing(Edit(what=f"model {name}", action="deleted"), "operator"):
            deleted.append(draft.run(changes.delete, name))
            draft.follow(operation_id(name))
    return deleted


def store(draft: Draft, selection: Selection, checked: checking.Checked) -> list[ModelChange]:
    def check_unchanged(db: Connection) -> None:
        """The secrets, the pins and the caller's rights were all taken from the models as they were."""
        for spec in selection.to_store:
            now = models.get(db, spec.name)
            if (now.spec if now and not now.deleted else None) != selection.earlier.get(spec.name):
                raise Refused(
                    f"model {spec.name} has just been changed by someone else; apply the file again"
                )

    request = draft.request
    pinned = {
        name: each.weights.source for name, each in models.current_versions(draft.db).items() if each.weights
    }
    options = ApplyRequest(
        models=[], dry_run=request.dry_run, stage=request.stage, may_interrupt=request.may_interrupt
    )
    draft.do(check_unchanged)
    on_new_code = permissions.guard_of_new_code(draft.caller)
    made = draft.do(changes.prepare_all(draft.db, draft.config, draft.author, options, checked, on_new_code))
    for spec, change in zip(selection.to_store, made, strict=True):
        draft.add(_edit(spec, selection.earlier.get(spec.name), change, pinned.get(spec.name)), "operator")
        draft.warnings += change.notes
        draft.follow(change.operation, change.staging)
    return [secrets.withheld_change(change) for change in made]
