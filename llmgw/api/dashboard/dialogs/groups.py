"""Groups."""

from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from llmgw.api.dashboard.forms import Form, Offer, with_clear
from llmgw.control.access import groups
from llmgw.proto.actions.action import Answer, Dialog
from llmgw.proto.actions.groups import REMOVE_GROUP, SET_GROUP
from llmgw.store import groups as stored
from llmgw.util.errors import Refused

_NAME, *_LIMITS = SET_GROUP.fields


def _as_it_is(db: Connection, form: Form) -> dict[str, str]:
    group = groups.existing(db, form["name"])
    return {"budget": str(group.budget or ""), "models": ", ".join(group.models or ())}


async def _add(form: Form, dry: bool) -> Answer[Any]:
    request: Any = form.body()
    if await form.cluster.store.read(stored.get, request.name):
        raise Refused(f"the group {request.name} exists; choose “Edit” beside it")
    return await form.perform(request, dry=dry)


async def _edit(form: Form, dry: bool) -> Answer[Any]:
    typed = {name: form[name] for name in form.values}
    return await form.perform(SET_GROUP.parse(with_clear(typed, "budget", "models")), dry=dry)


OFFERS = [
    Offer(SET_GROUP, run=_add),
    Offer(
        SET_GROUP,
        other_dialog=Dialog("/edit-group", "Edit the group {name}", "Save"),
        other_fields=[replace(_NAME, fixed=True), *_LIMITS],
        run=_edit,
        subject=_as_it_is,
        prefill=_as_it_is,
    ),
    Offer(REMOVE_GROUP, subject=lambda db, form: [str(stored.get(db, form["name"]))]),
]
