"""How much of each budget is spent."""

import time
from collections.abc import Iterable

from sqlalchemy import Connection

from llmgw.proto.budgets import PERIODS, BudgetStatus, period_name, renewal
from llmgw.store import budgets, spending


def statuses(db: Connection, login: str | None) -> list[BudgetStatus]:
    """Those of an account, its groups and its keys. None gives all."""
    kinds = budgets.of_groups, budgets.of_accounts, budgets.of_keys
    return [status for of_kind in kinds for status in _with_spending(db, of_kind(db, login))]


def of_groups(db: Connection) -> list[BudgetStatus]:
    return _with_spending(db, budgets.of_groups(db))


def _with_spending(db: Connection, found: Iterable[budgets.Found]) -> list[BudgetStatus]:
    now, listed = time.time(), sorted(found, key=lambda each: (each.account or "", each.name))
    spent, renewals = {}, {}
    for period in PERIODS:
        payers = [each.payer for each in listed if each.budget.period == period]
        spent[period] = spending.totals(db, period_name(period, now), payers)
        renewals[period] = renewal(period, now)
    return [
        BudgetStatus(
            kind=each.kind,
            name=each.name,
            account=each.account,
            tokens=each.budget.tokens,
            period=each.budget.period,
            spent=spent[each.budget.period][each.payer],
            renews_at=renewals[each.budget.period],
        )
        for each in listed
    ]
