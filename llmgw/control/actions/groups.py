"""Groups of accounts."""

from sqlalchemy import Connection

from llmgw.control.access import groups, keys
from llmgw.control.actions.invocation import Invocation, implements
from llmgw.control.actions.propagation import write_for_gateways
from llmgw.proto.actions import groups as declared
from llmgw.proto.actions.action import Answer
from llmgw.proto.groups import Group, GroupChange, GroupView, OneGroup
from llmgw.proto.keys import EVERYONE
from llmgw.store import groups as stored
from llmgw.store import keys as stored_keys
from llmgw.util.errors import did_you_mean
from llmgw.util.readable import count


def _advice(db: Connection, group: GroupView) -> list[str]:
    """For a new group."""
    advice, general = [], stored_keys.allowance_of(db, EVERYONE)
    if general and not general.keys:
        advice.append(
            "Its members cannot make keys while everyone's allowance is 0; "
            "`llmgw ctl keys disallow --everyone` removes that."
        )
    elif not general and not group.budget:
        advice.append("It has no budget, so its members need an allowance to make their own keys.")
    if not group.members and (near := did_you_mean(group.name, stored.not_set_up(db))):
        advice.append(f"The identity provider has named no such group{near}.")
    return advice


@implements(declared.SET_GROUP)
async def set_group(call: Invocation, request: GroupChange) -> Answer[GroupView]:
    def change(db: Connection) -> Answer[GroupView]:
        earlier = stored.get(db, request.name)
        given = {
            name: value for name in ("models", "budget") if (value := getattr(request, name)) is not None
        }
        group = (earlier or Group(name=request.name)).model_copy(update=given | dict.fromkeys(request.clear))
        changes = groups.put(db, call.author, group)
        view = stored.view(db, group)
        what = "is unchanged"
        if changes:
            what = f"{call.be()} {'changed' if earlier else 'added'}"
        return Answer(
            result=view,
            summary=f"The group {group.name} {what}: {groups.in_words(group)}; {count(view.members, 'member')}.",
            warnings=keys.unknown_models(db, request.models) + ([] if earlier else _advice(db, view)),
            changes=changes,
        )

    return await write_for_gateways(call, change)


@implements(declared.REMOVE_GROUP)
async def remove_group(call: Invocation, request: OneGroup) -> Answer[GroupView]:
    def change(db: Connection) -> Answer[GroupView]:
        view, had = stored.view(db, groups.existing(db, request.name)), stored_keys.charging(db, request.name)
        groups.remove(db, call.author, request.name)
        blocked = stored_keys.charging(db, request.name)
        moved = (
            f"{count(had - blocked, 'key')} {call.be(had - blocked)} moved to other groups of their accounts."
        )
        stopped = f"{count(blocked, 'key')} {call.be(blocked)} blocked, for lack of another group."
        return Answer(
            result=view,
            summary=f"The group {view.name}, with {count(view.members, 'member')}, {call.be()} removed.",
            details=[moved] if had > blocked else [],
            warnings=[stopped] if blocked else [],
        )

    return await write_for_gateways(call, change)
