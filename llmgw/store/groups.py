"""Groups and their members.

An identity provider also names groups that no admin has set up. Such a membership is kept, but it counts, and
shows, only once its group exists.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from llmgw.proto.groups import Group, GroupView
from llmgw.proto.keys import EVERYONE
from llmgw.store import revocations, routes
from llmgw.store.database import find, find_one, upsert
from llmgw.store.tables.groups import groups, memberships
from llmgw.store.tables.traffic import api_keys, key_allowances

_IN_FORCE = memberships.join(groups, groups.c.name == memberships.c.group)


def every(db: Connection) -> list[Group]:
    return sorted(find(db, Group, select(groups)), key=lambda group: group.name)


def get(db: Connection, name: str) -> Group | None:
    return find_one(db, Group, select(groups).filter_by(name=name))


def of_account(db: Connection, login: str) -> list[Group]:
    """In the order in which keys take them: those with a budget first."""
    query = select(groups).select_from(_IN_FORCE).where(memberships.c.login == login)
    return sorted(find(db, Group, query), key=lambda group: (group.budget is None, group.name))


def view(db: Connection, group: Group) -> GroupView:
    size = db.scalar(select(func.count()).select_from(memberships).filter_by(group=group.name))
    return GroupView(**dict(group), members=size or 0)


def views(db: Connection, login: str | None = None) -> list[GroupView]:
    """Of that account's groups, or of all."""
    return [view(db, group) for group in (every(db) if login is None else of_account(db, login))]


def not_set_up(db: Connection) -> dict[str, int]:
    """The groups that only an identity provider has named, with their numbers of members, largest first."""
    name = memberships.c.group
    query = select(name, func.count()).where(name.not_in(select(groups.c.name))).group_by(name)
    return dict(db.execute(query.order_by(func.count().desc(), name)).all())


def names_by_login(db: Connection, logins: Collection[str] | None = None) -> dict[str, list[str]]:
    """The groups of those accounts, or of all."""
    query = select(memberships).select_from(_IN_FORCE)
    if logins is not None:
        query = query.where(memberships.c.login.in_(logins))
    found = defaultdict(list)
    for login, name in sorted(map(tuple, db.execute(query))):
        found[login].append(name)
    return found


def put(db: Connection, group: Group) -> None:
    """Servers find the keys of a changed group by its revision, so a change writes one row however large it is."""
    earlier, revision = get(db, group.name), _keys_changed(db)
    upsert(db, groups, {"name": group.name}, **group.model_dump(exclude={"name"}), revision=revision)
    if earlier is None or (group.budget and not earlier.budget):
        _move_keys(
            db, api_keys.c.account.in_(select(memberships.c.login).filter_by(group=group.name)), revision
        )


def remove(db: Connection, name: str) -> None:
    db.execute(delete(groups).filter_by(name=name))
    db.execute(delete(memberships).filter_by(group=name))
    _settle_keys(db, api_keys.c.group == name)


def set_memberships(db: Connection, login: str, names: Collection[str]) -> dict[str, list[str]]:
    return assign(db, {login: names})


def assign(db: Connection, wanted: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """By login, for up to some hundred accounts. Gives the groups of those for whom that makes a difference."""
    named = defaultdict(set)
    for login, name in db.execute(select(memberships).where(memberships.c.login.in_(list(wanted)))):
        named[login].add(name)
    if not (logins := [login for login, names in wanted.items() if set(names) != named[login]]):
        return {}
    before = names_by_login(db, logins)
    db.execute(delete(memberships).where(memberships.c.login.in_(logins)))
    if rows := [{"login": login, "group": name} for login in logins for name in set(wanted[login])]:
        db.execute(insert(memberships), rows)
    after = names_by_login(db, logins)
    if changed := {login: after.get(login, []) for login in logins if after.get(login) != before.get(login)}:
        _settle_keys(db, api_keys.c.account.in_(list(changed)))
    return changed


def follow_model_names(db: Connection) -> None:
    """What a key shares with its group's list depends on the models' aliases, so gateways get those keys again."""
    limited = groups.c.models.is_not(None)
    if db.scalar(select(exists().where(limited))):
        db.execute(update(groups).where(limited).values(revision=routes.key_changed(db)))


def _keys_changed(db: Connection) -> int:
    revocations.change_mark(db)
    return routes.key_changed(db)


def _settle_keys(db: Connection, which: ColumnElement[bool]) -> None:
    """Gateways are also told of the keys that cannot move, since those are blocked or unblocked."""
    if db.scalar(select(exists().where(which, api_keys.c.revoked_at.is_(None)))):
        revision = _keys_changed(db)
        db.execute(update(api_keys).where(which, api_keys.c.revoked_at.is_(None)).values(revision=revision))
        _move_keys(db, which, revision)


def _move_keys(db: Connection, which: ColumnElement[bool], revision: int) -> None:
    """A key that charges none of its account's groups goes to the first of them.

    One that its owner made with no allowance has only a group's budget to bound it, so it goes only to another such.
    """
    own = select(groups.c.name).select_from(_IN_FORCE).where(memberships.c.login == api_keys.c.account)
    own = own.correlate(api_keys)
    allowed = exists().where(key_allowances.c.account.in_((api_keys.c.account, EVERYONE))).correlate(api_keys)
    needs_no_budget = (api_keys.c.origin != "owner") | api_keys.c.group.is_(None) | allowed
    fitting = own.where(groups.c.budget.is_not(None) | needs_no_budget)
    first = fitting.order_by(groups.c.budget.is_(None), groups.c.name).limit(1).scalar_subquery()
    # Not EXISTS, which PostgreSQL turns into joins that take seconds while a new table has no statistics.
    kept = own.where(memberships.c.group == api_keys.c.group).scalar_subquery()
    astray = kept.is_(None) & first.is_not(None)
    moved = update(api_keys).where(which, api_keys.c.revoked_at.is_(None), astray)
    db.execute(moved.values(group=first, revision=revision))
