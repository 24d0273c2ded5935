"""What the server counts against budgets, and tells gateways and people."""

import asyncio
import time
from contextlib import aclosing, closing
from datetime import UTC, datetime
from unittest.mock import AsyncMock

import pytest
from sqlalchemy import func, select, text

from llmgw.api import metrics
from llmgw.control.access import accounts, keys
from llmgw.control.attention import checks
from llmgw.control.usage import budgets, chargeback
from llmgw.control.usage.traffic import take
from llmgw.proto.accounts import Account, NewAccount
from llmgw.proto.budgets import ClusterCounts, GatewayCounts, OwnCount, is_over, period_name, renewal
from llmgw.proto.groups import Budget, Group
from llmgw.proto.keys import KeyRequest
from llmgw.proto.traffic import Batch, KeyUse, TrafficReport
from llmgw.security.tokens import digest
from llmgw.server.agent_api import spending as feed
from llmgw.store import accounts as stored_accounts
from llmgw.store import groups, routes, schema, spending
from llmgw.store import keys as stored_keys
from llmgw.store.database import Store
from llmgw.store.tables.spending import spending as rows
from tests.gateway.seats import Seats, chat
from tests.support.admin import Listener
from tests.support.waiting import until

DAY = 86400


@pytest.fixture(autouse=True)
def within_one_day():
    until(lambda: renewal("day", time.time()) - time.time() > 20, "the next day")


def new_key(db, name="app", **fields):
    return digest(keys.create(db, "admin", KeyRequest(name=name, **fields), admin=True).key)


def set_budget(db, login, budget):
    stored_accounts.put(
        db, stored_accounts.get(db, login).model_copy(update={"budget": Budget.parse(budget)})
    )


def use(db, key, tokens, number=1, at=None, source="a"):
    used = KeyUse(
        key=key, model="m", requests=1, prompt_tokens=tokens - 1, completion_tokens=1, cached_tokens=1
    )
    batch = Batch(sender=key, source=source, number=number, at=at or time.time(), usage=[used])
    take(db, "g", TrafficReport(sender="w", batches=[batch]), time.time())


def tell(db, source, spent, held=0, payer="group:lab", at=None):
    count = OwnCount(period_name("month", time.time()), payer, spent, held)
    spending.hear(db, GatewayCounts(source=source, counts=[count]), at or time.time())


def spent(db, login=None):
    return {f"{each.kind} {each.name}": each.spent for each in budgets.statuses(db, login)}


@pytest.fixture
def key(db):
    """Ana's, which charges the group lab."""
    accounts.add(db, "admin", NewAccount(login="ana"))
    groups.put(db, Group(name="lab", budget="1k/month"))
    groups.set_memberships(db, "ana", ["lab"])
    return new_key(db, account="ana", group="lab", budget="100/day")


@pytest.mark.parametrize(
    ("moment", "day", "month"),
    [
        ("2028-02-28T23:59:59", "2028-02-29", "2028-03-01"),
        ("2027-01-01T00:00:00", "2027-01-02", "2027-02-01"),
        ("2027-12-31T12:00:00", "2028-01-01", "2028-01-01"),
    ],
)
def test_periods_end_at_midnight_in_utc(moment, day, month):
    now = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
    for period, expected in (("day", day), ("month", month)):
        end = renewal(period, now)
        assert datetime.fromtimestamp(end, UTC).isoformat() == f"{expected}T00:00:00+00:00"
        assert (is_over(period_name(period, now), end - 1), is_over(period_name(period, now), end)) == (
            False,
            True,
        )


def test_a_batch_counts_once_in_its_own_period_and_for_a_budget_that_is_set_later(db, key):
    use(db, key, 500, 1, at=time.time() - 32 * DAY)
    use(db, key, 30, 2)
    use(db, key, 30, 2)
    use(db, key, 12, 3, source="b")
    use(db, "0" * 64, 99)
    set_budget(db, "ana", "2k/month")
    assert spent(db) == {"group lab": 42, "account ana": 42, "key app": 42}


def test_a_gateways_own_count_and_its_batches_are_the_same_tokens(db, key):
    tell(db, "a", 50)
    use(db, key, 30)
    tell(db, "a", 40)
    tell(db, "b", 5)
    assert spent(db)["group lab"] == 55
    use(db, key, 30, 2)
    assert spent(db)["group lab"] == 65


def test_a_key_that_is_made_again_keeps_its_count_and_a_logins_next_holder_starts_afresh(db, key):
    use(db, key, 60)
    keys.revoke(db, "admin", "app", "ana", admin=True)
    again = new_key(db, account="ana", budget="100/day")
    assert spent(db)["key app"] == 60
    accounts.remove(db, "admin", "ana")
    accounts.add(db, "admin", NewAccount(login="ana"))
    set_budget(db, "ana", "2k/month")
    new_key(db, account="ana", budget="100/day")
    use(db, again, 7)
    assert spent(db, "ana") == {"account ana": 0, "key app": 0}


@pytest.mark.parametrize("former", ["lab", None])
def test_usage_that_arrives_after_a_move_stays_with_the_group_that_it_was_used_in(db, former):
    accounts.add(db, "admin", NewAccount(login="ana"))
    for name in ("lab", "new"):
        groups.put(db, Group(name=name, budget="1k/month"))
    groups.set_memberships(db, "ana", [former] if former else [])
    new_key(db, account="ana")
    seats = Seats(chat("e1"), *stored_keys.valid(db))
    seats.ask()
    groups.set_memberships(db, "ana", ["new"])
    seats.keys = stored_keys.valid(db)
    seats.ask()
    seats.ask()
    take(db, "g", TrafficReport(sender="w", batches=[seats.workers[0].meter.batch()]), time.time())
    charged = {row["group"]: row["requests"] for row in chargeback.report(db, "group")}
    assert charged == {former or "(no group)": 1, "new": 2}
    assert spent(db) == {"group lab": 2 if former else 0, "group new": 4}


def test_gateways_get_each_change_of_a_budget_with_just_the_keys_that_it_holds_for(db, key):
    new_key(db, "other")
    for change, expected in (
        (lambda: set_budget(db, "ana", "2k/day"), [100, 2000, 1000]),
        (lambda: groups.put(db, Group(name="lab")), [100, 2000]),
    ):
        before = routes.revisions(db).keys
        change()
        changed = stored_keys.changed_after(db, before)
        assert {sha: [each.tokens for each in entry.budgets] for sha, entry in changed.items()} == {
            key: expected
        }
    use(db, key, 5)
    counted = {part.payer for part in spending.changed_after(db, 0)}
    assert {each.payer for each in changed[key].budgets} == counted - {"group:lab"}


def test_periods_and_gateways_that_are_long_gone_are_forgotten(db, key):
    now = renewal("day", time.time()) - 1
    for number, days in enumerate((70, 32, 2, 0), 1):
        use(db, key, 10, number, at=time.time() - days * DAY)
    for source, at in (("gone", now - 7200), ("here", now - 60)):
        spending.hear(db, GatewayCounts(source=source), at)
    before = spent(db)
    spending.forget(db, now)
    assert (spent(db), spending.gateways(db)) == (before, 1)
    assert db.scalar(select(func.count()).select_from(rows)) == 3 * 2


def test_use_from_before_the_upgrade_counts(store_url, tmp_path, request):
    old = request.getfixturevalue("postgres").database() if store_url else tmp_path / "old.db"
    now = int(time.time())
    with closing(Store(old, migrate=False)) as store:
        with store.writing() as db:
            schema.migrator("0002")(db)
            insert = text("INSERT INTO usage VALUES (1, :at, :account, 'app', 'm', 1, 7, 3)")
            used = (now, "ana"), (now, ""), (now - 32 * DAY, "ana")
            db.execute(insert, [{"at": at, "account": account} for at, account in used])
        store.migrate()
        with store.writing() as db:
            stored_accounts.put(db, Account(login="ana", uid=2000, created_at=1, budget="1k/month"))
            for account in ("ana", None):
                request = KeyRequest(name="app", account=account, budget="1k/day")
                stored_keys.add(db, request, f"sk-of-{account}", "admin")
            assert [each.spent for each in budgets.statuses(db, None)] == [10, 10, 10]


def test_operators_hear_of_a_group_that_runs_out_but_not_of_one_that_is_paused(db, state, key):
    groups.put(db, Group(name="paused", budget="0/month"))
    seen = []
    for number, tokens in enumerate((899, 2, 99), 1):
        use(db, key, tokens, number)
        seen.append(
            [(each.kind, each.subject) for each in checks.listing(db, state) if each.about == "budget"]
        )
    assert seen == [[], [("budget_low", "group lab")], [("budget_spent", "group lab")]]
    (family,) = (each for each in metrics.measure(db, state) if each.name == "llmgw_group_budgets")
    assert {each.labels["state"]: each.value for each in family.samples} == {"ok": 0, "low": 0, "spent": 2}


async def test_a_user_sees_only_the_budgets_that_hold_for_them_and_a_viewer_all(state):
    listener = Listener(state).with_accounts()
    with state.store.writing() as db:
        for login in ("uma", "otto"):
            groups.put(db, Group(name=f"<{login}s>", budget="1k/month"))
            groups.set_memberships(db, login, [f"<{login}s>"])
            set_budget(db, login, "500/day")
            use(db, new_key(db, f"{login}-app", account=login, budget="100/day"), 95)
    own = (await listener.api("uma").get("/budgets")).json()
    assert [(each["name"], each["left"], each["state"]) for each in own] == [
        ("<umas>", 905, "ok"),
        ("uma", 405, "ok"),
        ("uma-app", 5, "low"),
    ]
    assert (await listener.api("uma").get("/budgets?account=otto")).status_code == 403
    assert (await listener.api("vera").get("/budgets?account=uma")).json() == own
    assert len((await listener.api("vera").get("/budgets")).json()) == 6
    for login, sees_otto in (("uma", False), ("vera", True)):
        page = (await (await listener.browser(login)).get("/admin/budgets")).text
        assert "&lt;umas&gt;" in page
        assert ("otto" in page) == sees_otto


async def test_a_gateway_gets_all_counts_then_only_changes_and_what_a_dead_one_held_lapses(
    state, monkeypatch
):
    monkeypatch.setattr(feed, "COUNTS_AT_ONCE", 2)
    monkeypatch.setattr(feed, "ALL_BACK_IN", 0)
    for payer in "xyz":
        await state.store.write(tell, "a", 10, payer=payer)
    spendings = feed.SpendingFeed(state.store, AsyncMock())
    async with aclosing(spendings.follow(b'{"source": "b"}', None)) as stream, asyncio.timeout(30):

        async def piece():
            got = ClusterCounts.model_validate_json(await anext(stream))
            return got.gateways, got.completes, sorted(count[1:] for count in got.counts)

        first, second = await piece(), await piece()
        assert (first[:2], second[:2]) == ((2, False), (2, True))
        assert sorted(first[2] + second[2]) == [(payer, 0, 10, 0) for payer in "xyz"]

        await state.store.write(tell, "a", 15, 400, "y")
        await state.store.write(tell, "b", 3, 50, "y")
        await spendings.refresh()
        assert await piece() == (2, False, [("y", 3, 15, 400)])

        monkeypatch.setattr(feed, "HELD_FOR", 0)
        await spendings.refresh()
        assert await piece() == (2, False, [("y", 3, 15, 0)])
