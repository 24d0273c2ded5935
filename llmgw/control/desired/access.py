"""The sections `groups`, `accounts` and `allowances`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.access import accounts, groups, keys, new_accounts
from llmgw.control.desired import issuer
from llmgw.control.desired.draft import Draft, edit_of, fields_of
from llmgw.proto.accounts import Account, NewAccount
from llmgw.proto.desired import AccountEntry, Edit, GroupEntry
from llmgw.proto.groups import Group
from llmgw.proto.keys import EVERYONE, Allowance
from llmgw.store import accounts as stored_accounts
from llmgw.store import groups as stored_groups
from llmgw.store import keys as stored_keys
from llmgw.util.errors import BadInput, Refused, did_you_mean
from llmgw.util.readable import count

_SECTIONS = ("groups", "accounts", "allowances")


def _entry(account: Account) -> AccountEntry:
    values = {
        key: getattr(account, key) for key in ("login", "uid", "name", "email", "role", "groups", "budget")
    }
    return AccountEntry.model_construct(**values, ssh_keys=account.ssh_keys or None)


def stored(db: Connection, config: ServerConfig) -> dict[str, Any]:
    entries = (
        issuer.entry_of(each, config) if each.sso else _entry(each) for each in stored_accounts.current(db)
    )
    return {
        "groups": [GroupEntry(**dict(group)) for group in stored_groups.every(db)],
        "accounts": sorted(filter(None, entries), key=lambda each: each.login),
        "allowances": sorted(stored_keys.allowances(db), key=lambda each: each.account),
    }


def apply(draft: Draft) -> None:
    """Removals come last, so that a key moves straight to the group that its account ends up in."""
    request = draft.request
    if not set(_SECTIONS) & set(request.sections):
        return
    _put_groups(draft, request.groups or [])
    if draft.is_full:
        return
    _put_accounts(draft, request.accounts or [])
    _put_allowances(draft, request.allowances or [])
    if request.prune:
        _prune(draft)


def _without(key: str, entry: Any) -> dict[str, Any]:
    return {name: value for name, value in fields_of(entry).items() if name != key}


def _put_groups(draft: Draft, entries: list[GroupEntry]) -> None:
    known = {group.name: GroupEntry(**dict(group)) for group in stored_groups.every(draft.db)}
    for entry in entries:
        if entry != (earlier := known.get(entry.name)) and draft.has_room():
            before = _without("name", earlier) if earlier else None
            with draft.editing(edit_of(f"group {entry.name}", before, _without("name", entry)), "admin"):
                draft.run(groups.put, Group(**dict(entry)))


def _shown(entry: AccountEntry) -> dict[str, Any]:
    """An ssh key is told from others by its end and its comment."""
    fields = _without("login", entry)
    if fields.pop("ssh_keys", None):
        ends = (key.split(maxsplit=2)[1:] for key in entry.ssh_keys or ())
        fields["ssh_keys"] = [" ".join([f"...{data[-12:]}", *comment]) for data, *comment in ends]
    return fields


def _completed(entry: AccountEntry, earlier: Account | None) -> AccountEntry:
    """In the form of `_entry`, with what it leaves to the store."""
    ssh_keys = earlier.ssh_keys if earlier else []
    if entry.ssh_keys not in (None, ssh_keys):
        try:
            ssh_keys = accounts.read_ssh_keys(entry.ssh_keys or [])
        except BadInput as error:
            raise BadInput(f"account {entry.login}: {error}") from None
    uid = entry.uid or (earlier.uid if earlier else None)
    return entry.model_copy(
        update={"uid": uid, "groups": sorted(set(entry.groups)), "ssh_keys": ssh_keys or None}
    )


def _put_accounts(draft: Draft, entries: list[AccountEntry]) -> None:
    known = {account.login: account for account in stored_accounts.every(draft.db)} if entries else {}
    names = {group.name for group in stored_groups.every(draft.db)}
    if draft.request.prune and draft.request.groups is not None:
        names = {group.name for group in draft.request.groups}
    new, changed = [], {}
    for given in entries:
        what, earlier = f"account {given.login}", known.get(given.login)
        if given.sso or (earlier and earlier.sso):
            if change := issuer.change_of(draft, given, earlier):
                _check_groups(draft, what, change.groups or [], names)
                changed[given.login] = change
            continue
        entry = _completed(given, earlier)
        _check_groups(draft, what, entry.groups, names)
        if earlier is None:
            draft.add(edit_of(what, None, _shown(entry)), "admin")
            new.append(_request(given))
        elif earlier.removed_at is not None:
            _bring_back(draft, given, earlier)
        elif entry != (before := _entry(earlier)):
            draft.add(edit_of(what, _shown(before), _shown(entry)), "admin")
            if entry.uid != earlier.uid:
                raise Refused(
                    f"{what}: its uid is {earlier.uid}, and cannot change; write that, or leave `uid` out"
                )
            changed[entry.login] = entry.change_from(before)
    draft.run(accounts.change_many, changed)
    if new:
        draft.do(new_accounts.prepare(draft.db, draft.author, new))


def _check_groups(draft: Draft, what: str, given: list[str], names: set[str]) -> None:
    if missing := sorted(set(given) - names):
        draft.caller.require("admin", f"changing {what}")
        near = did_you_mean(missing[0], names)
        raise BadInput(f"{what} is in the group {missing[0]!r}{near}, which `groups` lacks; add it there")


def _request(entry: AccountEntry, *, same_person: bool = False) -> NewAccount:
    return NewAccount(**{key: value for key, value in entry if key != "sso"}, same_person=same_person)


def _bring_back(draft: Draft, entry: AccountEntry, earlier: Account) -> None:
    """Whoever gets a removed login's uid gets its files, so only that uid says that it is the same person."""
    if not draft.has_room():
        return
    with draft.editing(edit_of(f"account {entry.login}", None, _shown(_completed(entry, None))), "admin"):
        if entry.uid != earlier.uid:
            raise Refused(
                f"it was removed; write `uid: {earlier.uid}` if the same person is back, or give the login to "
                f"someone else with `llmgw ctl accounts add {entry.login}`"
            )
        draft.run(accounts.add, _request(entry, same_person=True))
        draft.warnings.append(f"{entry.login} was removed, and comes back with no password, key or token.")


def _put_allowances(draft: Draft, entries: list[Allowance]) -> None:
    known = {each.account: each for each in stored_keys.allowances(draft.db)}
    # Everyone's comes last, or it would cut the keys of an account that is about to get a larger one.
    for entry in sorted(entries, key=lambda each: each.account == EVERYONE):
        if entry != (earlier := known.get(entry.account)) and draft.has_room():
            before = _without("account", earlier) if earlier else None
            edit = edit_of(f"allowance {entry.account}", before, _without("account", entry))
            with draft.editing(edit, "admin", may_wait=True):
                draft.warnings += keys.preview_allowance(draft.db, entry)
                draft.run(keys.allow, entry)


def _to_remove(draft: Draft, names: set[str]) -> list[str]:
    if names:
        # Before any is named, since only an admin may know of them.
        draft.caller.require("admin", "removing the groups, accounts or allowances that the file lacks")
    return sorted(names)


def _remove(draft: Draft, kind: str, names: set[str], remove: Callable[[str], object]) -> None:
    for name in _to_remove(draft, names):
        if draft.has_room():
            with draft.editing(Edit(what=f"{kind} {name}", action="deleted"), "admin"):
                remove(name)


def _prune_accounts(draft: Draft, named: set[str]) -> None:
    """Those of the issuer come and go with it, and lose only what admins have set."""
    others = [each for each in stored_accounts.current(draft.db) if each.login not in named]
    edited = {each.login: each for each in others if each.sso and issuer.entry_of(each, draft.config)}
    edited.pop(draft.author, None)
    for login in _to_remove(draft, set(edited)):
        draft.add(Edit(what=f"settings of account {login}", action="deleted"), "admin")
    draft.run(
        accounts.change_many, {login: issuer.reset(each, draft.config) for login, each in edited.items()}
    )
    local = {each.login for each in others if not each.sso}
    if draft.author in local:
        draft.warnings.append(f"The file lacks your own account, {draft.author}, which stays.")
    gone = _to_remove(draft, local - {draft.author})
    for login in gone:
        draft.add(Edit(what=f"account {login}", action="deleted"), "admin")
    draft.run(accounts.remove_many, gone)


def _prune(draft: Draft) -> None:
    request, db = draft.request, draft.db
    if request.allowances is not None:
        gone = {each.account for each in stored_keys.allowances(db)} - {
            each.account for each in request.allowances
        }
        _remove(draft, "allowance", gone, partial(draft.run, keys.disallow))
    if request.accounts is not None:
        _prune_accounts(draft, {each.login for each in request.accounts})
    if request.groups is not None:
        gone = {each.name for each in stored_groups.every(db)} - {each.name for each in request.groups}
        _remove(draft, "group", gone, partial(draft.run, groups.remove))
        if not draft.is_full and (blocked := sum(stored_keys.charging(db, name) for name in gone)):
            draft.warnings.append(f"It blocks {count(blocked, 'API key')}, for lack of another group.")
