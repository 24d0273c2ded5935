"""API keys, of which only digests are stored, and what accounts may give themselves."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, RowMapping, bindparam, delete, func, insert, select, update

from llmgw.proto.keys import EVERYONE, Allowance, KeyRequest, KeyView, Origin
from llmgw.proto.routes import KeyEntry
from llmgw.proto.traffic import Batch, KeyUse
from llmgw.security import tokens
from llmgw.store import budgets, bulk, clock, revocations, routes
from llmgw.store.database import upsert
from llmgw.store.model_names import ModelNames
from llmgw.store.tables.access import accounts
from llmgw.store.tables.groups import groups, memberships
from llmgw.store.tables.sso import identities
from llmgw.store.tables.traffic import api_keys, key_allowances

EXPIRED_ROUTED = 7 * 86400.0
"""For so long a gateway can tell a client that its key has expired, and not just that it is wrong."""
USE_NOTED_EVERY = 60.0

_LISTED = api_keys.c.origin != "playground"
_UNREVOKED = api_keys.c.revoked_at.is_(None)
_HAS_LEFT = api_keys.c.account.is_not(None) & memberships.c.login.is_(None)
_BLOCKED = api_keys.c.group.is_not(None) & (groups.c.name.is_(None) | _HAS_LEFT)
_SUSPENDED = (
    select(identities.c.ends_at).filter_by(login=api_keys.c.account, state="suspended").scalar_subquery()
)
_KEYS = select(
    api_keys,
    _SUSPENDED.label("suspended_at"),
    groups.c.models.label("group_models"),
    _BLOCKED.label("blocked"),
).select_from(
    api_keys.outerjoin(groups, groups.c.name == api_keys.c.group).outerjoin(
        memberships, (memberships.c.login == api_keys.c.account) & (memberships.c.group == api_keys.c.group)
    )
)
_ENTRIES = _KEYS.add_columns(*budgets.OF_A_KEY).outerjoin(accounts, accounts.c.login == api_keys.c.account)


class Owner(NamedTuple):
    """Whose a key is, and whom it charges."""

    account: str | None
    name: str
    """The key's."""
    group: str | None = None
    former_holders: int | None = None
    """Of the account's login."""

    def group_of(self, use: KeyUse) -> str | None:
        """The key may have moved since that use."""
        return self.group if use.group is None else use.group or None


class Key(KeyView):
    """An API key as it is stored, with the digest that views leave out."""

    sha256: str

    def view(self) -> KeyView:
        return KeyView.model_validate(dict(self))


def _allowed_models(row: RowMapping, names: ModelNames) -> list[str] | None:
    return [] if row["blocked"] else names.within(row["models"], row["group_models"])


def _find(db: Connection, *conditions: Any) -> list[Key]:
    rows = db.execute(_KEYS.where(*conditions).order_by(api_keys.c.created_at)).mappings().all()
    names = ModelNames(db)
    return [Key.model_validate({**row, "allowed_models": _allowed_models(row, names)}) for row in rows]


def every(db: Connection, account: str | None = None) -> list[KeyView]:
    whose = [] if account is None else [api_keys.c.account == account]
    return [key.view() for key in _find(db, _LISTED, *whose)]


def made_by_owners(db: Connection) -> list[Key]:
    """Those that accounts have made for themselves, and that are not revoked."""
    return _find(db, _LISTED, _UNREVOKED, api_keys.c.origin == "owner")


def named(db: Connection, name: str, account: str | None) -> list[Key]:
    """Those that are not revoked. None gives those that have no account."""
    return _find(db, api_keys.c.name == name, api_keys.c.account == account, _LISTED, _UNREVOKED)


def named_by_anyone(db: Connection, name: str) -> list[Key]:
    return _find(db, api_keys.c.name == name, _LISTED, _UNREVOKED)


def with_digest(db: Connection, sha256: str) -> list[Key]:
    return _find(db, api_keys.c.sha256 == sha256)


def with_prefix(db: Connection, prefix: str) -> list[Key]:
    return _find(db, api_keys.c.prefix == prefix, _LISTED)


def names_near(db: Connection, name: str, account: str | None) -> set[str]:
    """Some names that sort beside `name`, to suggest in its place. None looks in every account."""
    column = api_keys.c.name
    query = select(column).where(_LISTED, _UNREVOKED).limit(100)
    if account is not None:
        query = query.filter_by(account=account)
    before = db.scalars(query.where(column < name).order_by(column.desc())).all()
    return {*before, *db.scalars(query.where(column > name).order_by(column))}


def of_account(db: Connection, account: str | None) -> list[Key]:
    """Of every origin and state. None gives those that have no account."""
    return _find(db, api_keys.c.account == account)


def _entry(row: RowMapping, names: ModelNames) -> KeyEntry:
    values = {**row, "models": _allowed_models(row, names), "budgets": budgets.of_key(row)}
    if (since := row["suspended_at"]) is not None and (row["expires_at"] or since) >= since:
        values |= {"expires_at": since, "suspended": True}
    return KeyEntry.model_validate(values)


def valid(db: Connection, made_since: float = 0) -> list[KeyEntry]:
    """Oldest first."""
    ends, now = api_keys.c.expires_at, time.time()
    wanted = ends.is_(None) | (ends > now) | (_LISTED & (ends > clock.before(db, EXPIRED_ROUTED)))
    query = _ENTRIES.where(_UNREVOKED, wanted, api_keys.c.created_at >= made_since)
    rows = db.execute(query.order_by(api_keys.c.created_at, api_keys.c.sha256)).mappings().all()
    names = ModelNames(db)
    return [_entry(row, names) for row in rows]


def changed_after(db: Connection, revision: int, made_since: float = 0) -> dict[str, KeyEntry | None]:
    """By digest. None for a key that is revoked."""
    own = _ENTRIES.where(api_keys.c.revision > revision).order_by(api_keys.c.revision)
    changed_groups = select(groups.c.name).where(groups.c.revision > revision).correlate(None)
    by_group = _ENTRIES.where(api_keys.c.group.in_(changed_groups), _UNREVOKED)
    changed: dict[str, KeyEntry | None] = {}
    names = ModelNames(db)
    for row in (*db.execute(own).mappings(), *db.execute(by_group).mappings()):
        if row["revoked_at"] is not None:
            changed[row["sha256"]] = None
        elif row["created_at"] >= made_since:
            changed[row["sha256"]] = _entry(row, names)
    return changed


def revoked(db: Connection) -> list[str]:
    """Their digests."""
    return list(db.scalars(select(api_keys.c.sha256).where(api_keys.c.revoked_at.is_not(None))))


def owners(db: Connection, digests: Collection[str]) -> dict[str, Owner]:
    """Of each that is known."""
    key = api_keys.c
    query = select(key.sha256, key.account, key.name, key.group, accounts.c.former_holders)
    query = query.outerjoin(accounts, accounts.c.login == key.account)
    return {
        digest: Owner(*owner)
        for some in bulk.parts(digests)
        for digest, *owner in db.execute(query.where(key.sha256.in_(some)))
    }


def add(db: Connection, request: KeyRequest, key: str, origin: Origin) -> None:
    now = time.time()
    db.execute(
        insert(api_keys).values(
            **request.model_dump(exclude={"expires"}),
            sha256=tokens.digest(key),
            prefix=key[:13],
            origin=origin,
            created_at=now,
            expires_at=request.expires and now + request.expires,
            revision=routes.key_changed(db),
        )
    )


def change(db: Connection, key: Key, **values: Any) -> Key:
    if budget := values.get("budget"):
        values["budget"] = str(budget)
    db.execute(
        update(api_keys).filter_by(sha256=key.sha256).values(**values, revision=routes.key_changed(db))
    )
    revocations.change_mark(db)
    return with_digest(db, key.sha256)[0]


def cut_down(db: Connection, cuts: Sequence[tuple[Key, dict[str, Any]]]) -> None:
    """Gives each key its new limits."""
    if not cuts:
        return
    revision, by_columns = routes.key_changed(db), defaultdict(list)
    for key, values in cuts:
        by_columns[frozenset(values)].append({"which": key.sha256, "revision": revision, **values})
    for rows in by_columns.values():
        db.execute(update(api_keys).where(api_keys.c.sha256 == bindparam("which")), rows)
    revocations.change_mark(db)


def revoke_all_of(db: Connection, *logins: str) -> list[Key]:
    """Gives the keys as they were."""
    theirs = (api_keys.c.account.in_(logins), _UNREVOKED)
    if found := _find(db, *theirs):
        db.execute(
            update(api_keys).where(*theirs).values(revoked_at=time.time(), revision=routes.key_changed(db))
        )
        revocations.change_mark(db)
    return found


def send_again(db: Connection, *logins: str) -> None:
    """For a change to those accounts that gateways learn through their keys."""
    unrevoked = update(api_keys).where(api_keys.c.account.in_(logins)).filter_by(revoked_at=None)
    db.execute(unrevoked.values(revision=routes.key_changed(db)))


def note_use(db: Connection, batches: Sequence[Batch]) -> None:
    """A key's row is written once a minute at most, and with no new revision, so gateways hear nothing of it."""
    for batch in batches:
        due = func.coalesce(api_keys.c.used_at, 0) < batch.at - USE_NOTED_EVERY
        for some in bulk.parts({use.key for use in batch.usage}):
            db.execute(update(api_keys).where(api_keys.c.sha256.in_(some), due).values(used_at=batch.at))


def charging(db: Connection, group: str) -> int:
    """How many keys that have not ended name that group."""
    ends = api_keys.c.expires_at
    query = select(func.count()).select_from(api_keys).filter_by(group=group, revoked_at=None)
    return db.scalar(query.where(_LISTED, ends.is_(None) | (ends > time.time()))) or 0


def forget_playground(db: Connection, before: float) -> None:
    db.execute(delete(api_keys).where(~_LISTED, api_keys.c.expires_at < before))


def allowances(db: Connection) -> list[Allowance]:
    stored = db.scalars(select(key_allowances.c.allowance).order_by(key_allowances.c.account))
    return [Allowance.model_validate(each) for each in stored]


def allowance_of(db: Connection, account: str) -> Allowance | None:
    for name in (account, EVERYONE):
        if stored := db.scalar(select(key_allowances.c.allowance).filter_by(account=name)):
            return Allowance.model_validate(stored)
    return None


def set_allowance(db: Connection, allowance: Allowance) -> None:
    upsert(db, key_allowances, {"account": allowance.account}, allowance=allowance.model_dump(mode="json"))


def drop_allowance(db: Connection, *logins: str) -> None:
    db.execute(delete(key_allowances).where(key_allowances.c.account.in_(logins)))
