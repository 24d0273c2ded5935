"""Finds the budgets that groups, accounts and keys have."""

import time
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from sqlalchemy import Connection, RowMapping, select

from llmgw.proto.budgets import KeyBudget, PayerKind, Payers
from llmgw.proto.groups import Budget
from llmgw.store.tables.access import accounts
from llmgw.store.tables.groups import groups, memberships
from llmgw.store.tables.traffic import api_keys

OF_A_KEY = (
    groups.c.budget.label("group_budget"),
    accounts.c.budget.label("account_budget"),
    accounts.c.former_holders,
)
"""What `of_key` needs beside the key's own columns."""

# Thousands of accounts have the same few.
_parse = lru_cache(maxsize=1024)(Budget.parse)


class Found(NamedTuple):
    """A budget, and whose it is."""

    kind: PayerKind
    name: str
    payer: str
    budget: Budget
    account: str | None = None
    """For a key."""


def of_key(row: RowMapping) -> list[KeyBudget]:
    """All that hold for it."""
    texts = row["budget"], row["account_budget"], row["group_budget"]
    if not any(texts):
        return []
    payers = Payers.of(row["name"], row["account"], row["former_holders"], row["group"])
    titles = f"key {row['name']!r}", f"account {row['account']!r}", f"group {row['group']!r}"
    return [
        KeyBudget(payer=payer, title=title, tokens=_parse(text).tokens, period=_parse(text).period)
        for payer, title, text in zip(payers, titles, texts, strict=True)
        if payer and text
    ]


def of_groups(db: Connection, login: str | None = None) -> Iterator[Found]:
    query = select(groups.c.name, groups.c.budget).where(groups.c.budget.is_not(None))
    if login is not None:
        query = query.where(groups.c.name.in_(select(memberships.c.group).filter_by(login=login)))
    for name, text in db.execute(query):
        yield Found("group", name, Payers.group_named(name), _parse(text))


def of_accounts(db: Connection, login: str | None) -> Iterator[Found]:
    account = accounts.c
    query = select(account.login, account.former_holders, account.budget).filter_by(removed_at=None)
    if login is not None:
        query = query.filter_by(login=login)
    for name, former_holders, text in db.execute(query.where(account.budget.is_not(None))):
        yield Found("account", name, Payers.account_named(name, former_holders), _parse(text))


def of_keys(db: Connection, login: str | None) -> Iterator[Found]:
    """Those that have not ended."""
    key = api_keys.c
    query = (
        select(key.name, key.account, accounts.c.former_holders, key.budget)
        .outerjoin(accounts, accounts.c.login == key.account)
        .where(key.budget.is_not(None), key.revoked_at.is_(None))
        .where(key.expires_at.is_(None) | (key.expires_at > time.time()))
    )
    if login is not None:
        query = query.where(key.account == login)
    for name, account, former_holders, text in db.execute(query):
        yield Found("key", name, Payers.of(name, account, former_holders, None).key, _parse(text), account)
