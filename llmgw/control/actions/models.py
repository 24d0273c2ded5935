"""Applying, scaling, rolling back and deleting models."""

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, decides, implements, writes
from llmgw.control.models import changes, permissions, previews, secrets
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.models import APPLY, DELETE_MODEL, ROLLBACK, SCALE, DeleteModel
from llmgw.proto.models import ModelSpec
from llmgw.proto.views import ApplyRequest, ModelChange, RollbackRequest, ScaleRequest
from llmgw.store import models
from llmgw.store.decisions import Change
from llmgw.util.readable import count


def _summary(call: Invocation, change: ModelChange, more: str = "") -> str:
    source = f" ({change.source})" if change.source else ""
    return f"{change.model}: {'would be ' if call.dry else ''}{change.action}{more}{source}"


def _answer(call: Invocation, change: ModelChange, more: str = "") -> Answer[ModelChange]:
    summary = _summary(call, change, more)
    return Answer(result=change, summary=summary, warnings=change.notes, operations=[change.operation])


def _with_secrets(db: Connection, specs: list[ModelSpec]) -> list[ModelSpec]:
    stored = models.specs(db)
    return [secrets.restored(spec, stored.get(spec.name)) for spec in specs]


@implements(APPLY)
async def apply(call: Invocation, request: ApplyRequest) -> Answer[list[ModelChange]]:
    given, may_run_new_code = request.models, permissions.guard_of_new_code(call.caller)
    request = request.model_copy(update={"models": await call.cluster.store.read(_with_secrets, given)})
    await call.cluster.store.read(permissions.check, call.caller, request)
    edits = await call.cluster.store.read(previews.edits, request.models) if call.dry else []
    applied = await changes.apply(call.cluster, call.author, request, may_run_new_code, call.precondition)
    if request.models != given:
        applied = [secrets.withheld_change(each) for each in applied]
    answer = Answer[list[ModelChange]](
        result=applied,
        summary="\n".join(_summary(call, each) for each in applied)
        or "No model is named, so nothing changes.",
        warnings=[note for each in applied for note in each.notes],
        operations=[id for each in applied for id in (each.operation, each.staging) if id],
        changes=bool(applied),
    )
    if not call.dry:
        return answer
    estimates = [
        line
        for each in applied
        if each.estimate
        for line in previews.estimate_lines(each.model, each.estimate)
    ]
    moves = [move for each in applied for move in each.moves]
    scope = " ".join([answer.summary, *edits])
    return answer.model_copy(update={"details": edits + estimates, "moves": moves, "scope": scope})


@writes(SCALE, moves_replicas=True)
def scale(db: Connection, call: Invocation, request: ScaleRequest) -> Answer[ModelChange]:
    change = changes.scale(db, call.author, request.model, request.replicas)
    return _answer(call, change, f" to {count(request.replicas, 'replica')}")


@decides(ROLLBACK)
def rollback(db: Connection, call: Invocation, request: RollbackRequest) -> Change[Answer[ModelChange]]:
    model = models.require(db, request.model)
    roll_back = changes.prepare_rollback(db, call.config, call.author, request)
    versions = f" from version {model.version} to {model.previous}"
    # The scope keeps a dialog from confirming a second rollback, which would go forward again.
    return lambda db: _answer(call, roll_back(db), versions).model_copy(update={"scope": versions})


@writes(DELETE_MODEL, moves_replicas=True)
def delete(db: Connection, call: Invocation, request: DeleteModel) -> Answer[ModelChange]:
    return _answer(call, changes.delete(db, call.author, request.model))
