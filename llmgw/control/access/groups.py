"""Groups. A key of an account that has groups always charges one of them.

A key never falls back to having no group, which would free it from its budget and its models. When its group
is removed or left, it moves to another of its account's, or is blocked until there is one.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from sqlalchemy import Connection

from llmgw.proto.groups import Group, check_group_name
from llmgw.store import events, groups
from llmgw.store.model_names import ModelNames
from llmgw.util.errors import Forbidden, NotFound, did_you_mean


def existing(db: Connection, name: str) -> Group:
    if group := groups.get(db, name):
        return group
    near = did_you_mean(name, (each.name for each in groups.every(db)))
    raise NotFound(f"there is no group {name[:80]!r}{near}; an admin adds one with `llmgw ctl groups set`")


def put(db: Connection, author: str, group: Group) -> bool:
    """Adds the group, or replaces the one of its name. False if that changes nothing."""
    earlier = groups.get(db, group.name)
    if earlier == group:
        return False
    groups.put(db, group)
    events.record(db, author, f"{'changed' if earlier else 'added'} group {group.name}: {in_words(group)}")
    return True


def remove(db: Connection, author: str, name: str) -> Group:
    group = existing(db, name)
    groups.remove(db, name)
    events.record(db, author, f"removed group {name}")
    return group


def set_memberships(db: Connection, author: str, login: str, names: Iterable[str]) -> bool:
    """Replaces the account's groups, and its keys follow. False if its groups are as before.

    `names` may come straight from an identity provider. One that no group can have is dropped. One that no group
    has yet gives the account nothing, until an admin adds that group.
    """
    wanted = set()
    for name in names:
        with suppress(ValueError):
            wanted.add(check_group_name(name))
    return _record(db, author, groups.set_memberships(db, login, wanted))


def assign(db: Connection, author: str, wanted: Mapping[str, Collection[str]]) -> None:
    """Replaces the groups of those accounts, by login."""
    for name in sorted(set().union(*wanted.values())):
        existing(db, name)
    _record(db, author, groups.assign(db, wanted))


def _record(db: Connection, author: str, changed: dict[str, list[str]]) -> bool:
    sentences = [f"set the groups of {login}: {', '.join(own) or 'none'}" for login, own in changed.items()]
    events.record_many(db, author, [events.Entry(each) for each in sentences])
    return bool(changed)


def to_charge(db: Connection, login: str | None, name: str | None, models: list[str] | None) -> str | None:
    """The group for a key of that account and with those models. `name` is the one that was asked for, if any."""
    if login is None:
        choices = [existing(db, name)] if name else []
    else:
        own = groups.of_account(db, login)
        choices = [group for group in own if name in (None, group.name)]
        if name and not choices:
            listed = ", ".join(group.name for group in own) or "none"
            raise Forbidden(f"{login} is not in a group {name!r}; the groups of {login} are: {listed}")
    names = ModelNames(db)
    for group in choices:
        if all(names.covers(group.models, model) for model in models or ()):
            return group.name
    if choices:
        bounds = "; ".join(
            f"the group {each.name} may use only {', '.join(each.models or ())}" for each in choices
        )
        raise Forbidden(f"{bounds}; an admin can change that with `llmgw ctl groups set`")
    return None


def in_words(group: Group) -> str:
    models = f"models {', '.join(group.models)}" if group.models else "all models"
    return f"{models}; tokens {group.budget}" if group.budget else f"{models}; no budget"
