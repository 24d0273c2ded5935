"""Adding thousands of accounts with a few statements."""

import time
from collections.abc import Iterator
from itertools import chain

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from llmgw.control.access import accounts
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.accounts import Account, NewAccount
from llmgw.store import accounts as stored
from llmgw.store import events, grants, slurm
from llmgw.store.decisions import Change, Overtaken
from llmgw.util.errors import Refused


def _free_uids(db: Connection, taken: set[int]) -> Iterator[int]:
    """In the order in which `accounts.add` would give them out."""
    first, last = slurm.settings(db).uids
    start = max((uid + 1 for uid in taken if first <= uid <= last), default=first)
    yield from (uid for uid in chain(range(start, last + 1), range(first, start)) if uid not in taken)
    raise Refused(f"all uids from {first} to {last} have been given out; give it a `uid`, or widen the range")


def prepare(db: Connection, author: str, requests: list[NewAccount]) -> Change[None]:
    """For logins that no account has ever had, and groups that exist."""
    holders, snapshot = {each.uid: each.login for each in stored.every(db)}, ClusterSnapshot.read(db)
    free = _free_uids(db, {*holders, *(each.uid for each in requests if each.uid)})
    new, now = [], time.time()
    for request in requests:
        try:
            uid = request.uid or next(free)
            if uid in holders:
                raise Refused(
                    f"the uid {uid} is that of {holders[uid]}, and stays so after a removal; choose another"
                )
            accounts.check_machines(snapshot, request.login, uid)
            fields = accounts.fields_of(request) | {"groups": sorted(set(request.groups or ()))}
        except Refused as error:
            error.args = (f"account {request.login}: {error}",)
            raise
        new.append(Account(login=request.login, uid=uid, created_at=now).model_copy(update=fields))

    def add(db: Connection) -> None:
        try:
            stored.add_many(db, new)
        except IntegrityError:
            # One of the logins or uids has been given out since.
            raise Overtaken from None
        grants.record_accounts(db, author, [(None, each) for each in new])
        events.record_many(
            db,
            author,
            [events.Entry(f"added account {each.login} with the role {each.role}") for each in new],
        )

    return add
