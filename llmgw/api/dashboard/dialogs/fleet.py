"""Releases, labels, removed nodes, schedules and restores."""

import shlex
from typing import Any

from sqlalchemy import Connection

from llmgw.api.dashboard.forms import Form, Offer
from llmgw.api.dashboard.wording import url
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.cluster import CONFIRM_RESTORE
from llmgw.proto.actions.inputs import Input
from llmgw.proto.actions.maintenance import LABEL, RELEASE, label_changes
from llmgw.proto.actions.nodes import REMOVE_NODE
from llmgw.proto.actions.slurm import DELETE_SCHEDULE, SET_SCHEDULE
from llmgw.slurm import windows
from llmgw.store import holds, slurm
from llmgw.util.errors import BadInput, NotFound

_CHANGES = Input(
    "labels",
    "Changes",
    "key=value sets a label and key- removes one; quote a value with spaces.",
    "llmgw.io/rack=r1 team=nlp",
    required=True,
)


def _hold(db: Connection, form: Form) -> list[object]:
    """An old dialog must not end a hold that someone has placed since."""
    held = holds.get(db, form["domain"])
    return [held.model_dump(mode="json", exclude={"relabelled"})] if held else []


async def _label(form: Form, dry: bool) -> Answer[Any]:
    try:
        words = shlex.split(form["labels"])
    except ValueError:
        raise BadInput("a quote is not closed; write a value with spaces as key='two words'") from None
    return await form.perform(form.body(**label_changes(words)), dry=dry)


def _schedule(db: Connection, name: str) -> float | None:
    found = slurm.schedules(db).get(name)
    return found.set_at if found else None


def _schedule_as_it_is(db: Connection, form: Form) -> dict[str, str]:
    if not form["was"]:
        return {}
    found = slurm.schedules(db).get(form["was"])
    if found is None:
        raise NotFound(f"there is no schedule {form['was'][:80]!r}")
    return {
        "name": found.name,
        "nodes": " ".join(found.nodes),
        "days": windows.days_in_words(found.window),
        "zone": found.window.zone,
        "opens": windows.time_in_words(found.window.opens),
        "closes": windows.time_in_words(found.window.closes),
        "lead": f"{found.lead:.12g}s",
        "grace": "" if found.grace is None else f"{found.grace:.12g}s",
        "force": "on" if found.force else "",
    }


OFFERS = [
    Offer(RELEASE, subject=_hold),
    Offer(LABEL, other_fields=[*LABEL.fields, _CHANGES], run=_label),
    Offer(
        REMOVE_NODE,
        other_fields=[Input("node", fixed=True)],
        run=lambda form, dry: form.perform(form.body(id=form["node"]), dry=dry),
        goes_to=lambda _: url(),
    ),
    Offer(
        SET_SCHEDULE,
        other_fields=[Input("was", fixed=True), *SET_SCHEDULE.fields],
        run=lambda form, dry: form.perform(form.body(replaces=form["was"]), dry=dry),
        subject=lambda db, form: _schedule(db, form["was"]),
        prefill=_schedule_as_it_is,
    ),
    Offer(DELETE_SCHEDULE, subject=lambda db, form: _schedule(db, form["name"])),
    Offer(
        CONFIRM_RESTORE,
        run=lambda form, dry: form.perform(form.body(digest=form.scope), dry=dry),
        goes_to=lambda _: url(),
    ),
]
