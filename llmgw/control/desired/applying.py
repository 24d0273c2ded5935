"""Applying a cluster file. All is decided on a copy of the store, and then made in one transaction."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.control.desired import access, facility, models, slurm
from llmgw.control.desired.draft import MOST_ONE_BY_ONE, Draft
from llmgw.control.maintenance import power
from llmgw.control.models import checking
from llmgw.control.planning import fleet
from llmgw.placement import dry_run
from llmgw.proto.accounts import Caller
from llmgw.proto.desired import ApplyFile, Edit
from llmgw.proto.insight import Move
from llmgw.proto.views import ModelChange
from llmgw.store import decisions, events, scratch
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, Refused
from llmgw.util.readable import count, few

MOST_REASONS = 20
SIGNS = {"created": "+", "updated": "~", "deleted": "-"}


@dataclass
class Outcome:
    """What applying a file has done, or would do."""

    edits: list[Edit]
    """The models' too."""
    models: list[ModelChange]
    warnings: list[str]
    operations: list[str]
    changes_access: bool
    moves: list[Move] | None
    """Only in a dry run."""


class _NothingToWrite(Exception):
    """Leaves `decisions.commit` before its write, which would raise the revision."""


async def apply(cluster: Cluster, caller: Caller, request: ApplyFile) -> Outcome:
    if not request.sections:
        raise BadInput("the file has no section, such as `models`; `llmgw ctl get` prints a whole one")
    selection = await cluster.store.read(models.select, caller, request)
    checked = await checking.check_all(cluster, selection.to_store, selection.pins)

    def prepare(db: Connection) -> Change[Outcome]:
        with scratch.copy_of(db, with_access=True) as copy:
            draft = Draft(copy, cluster.config, caller, request, waiting=list(selection.waiting))
            outcome = _decide(draft, selection, checked)
        if request.dry_run or not draft.edits:
            raise _NothingToWrite(outcome)

        def write(db: Connection) -> Outcome:
            for change in draft.changes:
                change(db)
            listed = few([f"{SIGNS[edit.action]}{edit.what}" for edit in draft.edits], 20)
            events.record(
                db, caller.login, f"applied a file with {count(len(draft.edits), 'change')}: {listed}"
            )
            return outcome

        return write

    try:
        return await decisions.commit(cluster.store, prepare)
    except _NothingToWrite as nothing:
        outcome: Outcome = nothing.args[0]
        return outcome


def _decide(draft: Draft, selection: models.Selection, checked: checking.Checked) -> Outcome:
    """A section comes after those that it names, or whose changes make room for it."""
    request, made = draft.request, list(selection.unchanged)
    if request.labels is not None:
        facility.apply_labels(draft, request.labels)
    if request.power_budgets is not None:
        facility.apply_power_budgets(draft, request.power_budgets)
    concerns_power = bool(draft.edits)
    if request.models is not None and request.prune:
        made += models.prune(draft)
    if selection.to_store:
        made += models.store(draft, selection, checked)
    if request.slurm is not None:
        slurm.apply_settings(draft, request.slurm)
    if request.schedules is not None:
        slurm.apply_schedules(draft, request.schedules)
    edits_before = len(draft.edits)
    access.apply(draft)
    changes_access = len(draft.edits) > edits_before
    _check_whole(draft)
    moves = None
    if concerns_power or (draft.request.dry_run and draft.edits):
        after = fleet.snapshot(draft.db, draft.config)
        draft.warnings += power.warnings(after, after.facility.budgets) if concerns_power else []
        moves = dry_run.moves(after, time.time()) if draft.request.dry_run else None
    made.sort(key=lambda each: each.model)
    return Outcome(draft.edits, made, draft.warnings, list(draft.operations), changes_access, moves)


def _check_whole(draft: Draft) -> None:
    request, waiting = draft.request, draft.waiting
    if draft.is_full:
        waiting.insert(
            0,
            f"the file has over {MOST_ONE_BY_ONE:,} changes to groups, allowances and returning accounts, "
            "which is the most at a time",
        )
    if waiting and not request.partial:
        more = [f"and {len(waiting) - MOST_REASONS} more"] if waiting[MOST_REASONS:] else []
        listed = "".join(f"\n  {why}" for why in waiting[:MOST_REASONS] + more)
        raise Refused(
            f"nothing was changed, since some of the file cannot be applied yet; --partial applies the rest:{listed}"
        )
    draft.warnings += [f"Left out for now: {why}." for why in waiting]
    if request.confirmed is not None:
        removed = {edit.what for edit in draft.edits if edit.action == "deleted"}
        if unasked := sorted(removed - set(request.confirmed)):
            raise Refused(
                f"nothing was changed, since this would now also remove {few(unasked)}; apply the file again"
            )
