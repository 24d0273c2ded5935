"""Accounts."""

import time
from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.control.access import groups, keys
from llmgw.control.slurm import uids
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.accounts import TOKEN_HOLDER, UIDS, Account, AccountChange, NewAccount, UidRange
from llmgw.security import ssh_keys
from llmgw.store import (
    accounts,
    events,
    grants,
    identities,
    personal_tokens,
    refresh_tokens,
    sign_ins,
    slurm,
    usage,
)
from llmgw.store import keys as stored_keys
from llmgw.util.errors import BadInput, NotFound, Refused, did_you_mean
from llmgw.util.readable import few


def add(db: Connection, author: str, request: NewAccount) -> Account:
    login = request.login
    earlier = accounts.get(db, login)
    if earlier and earlier.removed_at is None:
        raise Refused(f"the account {login} exists; change it with `llmgw ctl accounts set {login}`")
    if earlier and not request.same_person:
        _pass_on(db, author, login)
    uid = _uid(db, request, earlier)
    if uid not in UIDS or slurm.settings(db).users == "llmgw":
        check_machines(ClusterSnapshot.read(db, with_users=False), login, uid)
    account = Account(login=login, uid=uid, created_at=time.time()).model_copy(update=fields_of(request))
    what = f"added account {login} with the role {account.role}"
    grants.record_accounts(db, author, [(earlier, account)])
    accounts.put(db, account)
    events.record(db, author, f"{what} and tokens {account.budget}" if account.budget else what)
    _set_groups(db, author, {login: request})
    return existing(db, login)


def _set_groups(db: Connection, author: str, requests: Mapping[str, AccountChange]) -> None:
    if wanted := {login: each.groups for login, each in requests.items() if each.groups is not None}:
        groups.assign(db, author, wanted)


def check_machines(snapshot: ClusterSnapshot, login: str, uid: int) -> None:
    """Slurm runs a job as whoever has its uid on the node."""
    if uid not in UIDS and snapshot.old_agents:
        raise Refused(
            f"the agents of {few(snapshot.old_agents)} are too old for a uid outside {UIDS[0]} to {UIDS[-1]}; "
            "run `llmgw node upgrade`"
        )
    for id in snapshot.having_id.get(uid, ()) if snapshot.settings.users == "llmgw" else ():
        if other := uids.holder(snapshot.reports.get(id), login, uid):
            raise Refused(
                f"{other} on {id} has the number {uid}, so the jobs of {login} would run as {other}; "
                f"choose another with --uid, or renumber {other}"
            )


def _has_made_users(db: Connection) -> bool:
    settings = slurm.settings(db)
    return settings.users == "llmgw" or settings.made_users


def _uid(db: Connection, request: NewAccount, earlier: Account | None) -> int:
    if earlier and request.uid in (None, earlier.uid):
        return earlier.uid
    if request.uid is None:
        first, last = slurm.settings(db).uids
        if (uid := accounts.next_uid(db, first, last)) is None:
            raise Refused(
                f"all uids from {first} to {last} have been given out; "
                "pass --uid, or choose another range with `llmgw ctl accounts uids`"
            )
        return uid
    if earlier and _has_made_users(db):
        raise Refused(
            f"the files of {earlier.login} belong to the uid {earlier.uid}; leave --uid out to keep it"
        )
    if holder := accounts.with_uid(db, request.uid):
        whose = f"the account {holder.login}"
        if holder.removed_at is not None:
            whose = f"the removed account {holder.login}, whose files would go with it"
        raise Refused(f"the uid {request.uid} belongs to {whose}; choose another")
    return request.uid


def set_uid_range(db: Connection, author: str, request: UidRange) -> int:
    """Gives the uid of the next account."""
    if (uid := accounts.next_uid(db, request.first, request.last)) is None:
        raise Refused(f"all uids from {request.first} to {request.last} have been given out; choose others")
    slurm.configure(db, author, uids=(request.first, request.last))
    events.record(db, author, f"new accounts get uids from {request.first} to {request.last}")
    return uid


def _pass_on(db: Connection, author: str, login: str) -> None:
    """Frees a removed login for someone else, who must see nothing of its former holder."""
    if _has_made_users(db):
        raise Refused(
            f"{login} was removed, and whoever gets that login gets its home and files on Slurm's machines; "
            "choose another login, or add --same-person if its holder is back"
        )
    former = accounts.name_former_holder(db, login)
    # Gateways may still report the use of these keys, which is counted for the key's account.
    for key in stored_keys.of_account(db, login):
        stored_keys.change(db, key, account=former)
    usage.rename_account(db, login, former)
    identities.rename(db, login, former)
    events.record(db, author, f"moved the keys and usage of the former {login} to {former}")


def change(db: Connection, author: str, login: str, request: AccountChange) -> Account:
    existing(db, login)
    if not fields_of(request) and request.groups is None:
        raise BadInput("nothing to change; give --name, --email, --role, --group, --tokens or --ssh-key")
    _change_some(db, author, {login: request})
    return existing(db, login)


def change_many(db: Connection, author: str, requests: Mapping[str, AccountChange]) -> None:
    """By login, with a few statements for each few hundred."""
    for some in _batches(list(requests)):
        _change_some(db, author, {login: requests[login] for login in some})


def _change_some(db: Connection, author: str, requests: Mapping[str, AccountChange]) -> None:
    found = {each.login: each for each in accounts.current_with_logins(db, list(requests))}
    changes, sentences = [], []
    for login, request in requests.items():
        account = found.get(login) or existing(db, login)
        if fields := fields_of(request):
            changes.append((account, account.model_copy(update=fields)))
            words = {"role": f"role to {request.role}", "budget": f"tokens to {request.budget or 'none'}"}
            what = ", ".join(words.get(key, key.replace("_", " ")) for key in fields)
            sentences.append(events.Entry(f"changed account {login}: {what}"))
    if changes:
        sign_ins.end_all_of(db, *(new.login for old, new in changes if new.role != old.role))
        grants.record_accounts(db, author, changes)
        accounts.change_many(db, changes)
        events.record_many(db, author, sentences)
    _set_groups(db, author, requests)


def remove(db: Connection, author: str, login: str) -> Account:
    existing(db, login)
    remove_many(db, author, [login])
    removed = accounts.get(db, login)
    assert removed
    return removed


def remove_many(db: Connection, author: str, logins: list[str]) -> None:
    """Every way in goes too, or it would open again for whoever is next given the login."""
    for some in _batches(logins):
        sign_ins.end_all_of(db, *some)
        personal_tokens.remove_all(db, *some)
        refresh_tokens.remove(db, *some)
        keys.revoke_accounts(db, author, some)
        accounts.remove(db, *some)
        events.record_many(db, author, [events.Entry(f"removed account {login}") for login in some])


def _batches(logins: list[str]) -> list[list[str]]:
    """A statement takes only so many parameters."""
    return [logins[start : start + 400] for start in range(0, len(logins), 400)]


def fields_of(request: AccountChange) -> dict[str, object]:
    fields = request.model_dump(
        exclude_none=True, exclude={"same_person", "uid", "groups", "budget", "clear"}
    )
    if request.budget or request.clear:
        fields["budget"] = request.budget
    if request.ssh_keys is not None:
        fields["ssh_keys"] = read_ssh_keys(request.ssh_keys)
    return fields


def read_ssh_keys(texts: list[str]) -> list[str]:
    return ssh_keys.distinct(
        key for index, text in enumerate(texts) for key in ssh_keys.parse(text, f"ssh_keys[{index}]")
    )


def existing(db: Connection, login: str) -> Account:
    if login == TOKEN_HOLDER:
        raise NotFound(
            "the admin token belongs to no account; name one that `llmgw ctl accounts list` shows, "
            "or add one with `llmgw ctl accounts add LOGIN`"
        )
    account = accounts.get(db, login) if login.isprintable() else None
    if account is None or account.removed_at is not None:
        near = did_you_mean(login, (each.login for each in accounts.current(db)))
        raise NotFound(f"there is no account {login[:80]!r}{near}; `llmgw ctl accounts list` lists them")
    return account
