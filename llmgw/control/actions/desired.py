"""Applying a cluster file."""

from collections import Counter

from llmgw.control.actions.invocation import Invocation, implements
from llmgw.control.actions.propagation import once_gateways_have
from llmgw.control.desired import applying
from llmgw.control.models import previews
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.desired import APPLY_FILE
from llmgw.proto.desired import ApplyFile, Edit
from llmgw.proto.views import ModelChange
from llmgw.store import routes


def _summary(call: Invocation, edits: list[Edit]) -> str:
    if not edits:
        return "Nothing changes."
    counts = Counter(edit.action for edit in edits)
    words = (
        "Would add {:,}, change {:,} and remove {:,}."
        if call.dry
        else "Added {:,}, changed {:,} and removed {:,}."
    )
    return words.format(counts["created"], counts["updated"], counts["deleted"])


@implements(APPLY_FILE)
async def apply_file(call: Invocation, request: ApplyFile) -> Answer[list[ModelChange | Edit]]:
    outcome, details = await applying.apply(call.cluster, call.caller, request), []
    for edit in outcome.edits:
        details.append(f"{applying.SIGNS[edit.action]} {edit.what}")
        details += [f"    {line}" for line in edit.fields if call.dry]
    for change in outcome.models:
        if call.dry and change.estimate:
            details += previews.estimate_lines(change.model, change.estimate)
    answer = Answer[list[ModelChange | Edit]](
        result=[*outcome.models, *outcome.edits],
        summary=_summary(call, outcome.edits),
        details=details,
        warnings=outcome.warnings,
        moves=outcome.moves,
        operations=outcome.operations,
        changes=bool(outcome.edits),
    )
    if call.dry or not outcome.changes_access:
        return answer
    return await once_gateways_have(call, await call.cluster.store.read(routes.revision), answer)
