"""GPU time and energy, from what the store knows of the fleet to the rows of a report."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest

from llmgw.control.access import accounts, groups
from llmgw.control.usage import chargeback, holdings
from llmgw.proto.accounts import NewAccount
from llmgw.proto.facility import Estimates
from llmgw.proto.groups import Group
from llmgw.proto.reports import Gpu
from llmgw.proto.slurm_queue import Running
from llmgw.server.gpu_meter import record_gpu_time
from llmgw.server.state import open_state
from llmgw.store import gpu_time, nodes, replicas, usage
from tests.support.charges import GIB, add_gpu_node, add_member, gpu_seconds, meter, place, use
from tests.support.stored import add_node

DAY = 86400
T = int(time.time()) // 3600 * 3600 - DAY


def tidy(db, now):
    while usage.tidy(db, now):
        pass


def held(db, jobs=(), unseen=(), group_of=None, **estimates):
    """GPUs, watts and estimated watts, by the account and the model."""
    found = holdings.divide(
        nodes.every(db), replicas.every(db), jobs, set(unseen), group_of or {}, Estimates(**estimates)
    )
    return {
        f"{p.account} {p.model or p.group}".strip(): pytest.approx(tuple(each)) for p, each in found.items()
    }


def job(user, gpus, *on):
    return Running(id=user, user=user, gpus=gpus, nodes=on, started_at=0)


@pytest.fixture
def people(db):
    """Model m has three of a node's four GPUs."""
    add_gpu_node(db, "a", [300, 300, 300, 60])
    place(db, "m", {"a": [0, 1, 2]})
    return add_member(db, "ana", "bio"), add_member(db, "bo", "chem"), add_member(db, "cy", None)


def test_a_models_time_goes_by_tokens_and_the_rest_has_rows_of_its_own(db, people):
    for key, tokens in zip(people, (300, 200, 100), strict=True):
        use(db, key, T + 30, tokens)
    meter(db, T, T + 120)
    assert gpu_seconds(db) == {"bio": 90, "chem": 60, "(no group)": 30, "(idle)": 120, "(unused model)": 180}
    assert chargeback.report(db, "group")[0] == {
        "group": "bio",
        "requests": 1,
        "prompt_tokens": 300,
        "completion_tokens": 0,
        "cached_tokens": 0,
        "gpu_hours": 0.025,
        "kwh": 0.0075,
        "estimated_kwh": 0,
    }
    assert gpu_seconds(db, by="account", group="(no group)") == {"cy": 30}
    assert [row.key for row in usage.totals(db)] == ["of-ana", "of-bo", "of-cy"]


def test_a_period_that_cuts_a_minute_has_its_charge_whole_or_not_at_all(db, people):
    use(db, people[0], T + 35, 100)
    meter(db, *range(T, T + 61, 10))
    assert gpu_seconds(db, T, T + 30) == {"(idle)": 30}
    assert gpu_seconds(db, T + 30, T + 60) == {"bio": 180, "(idle)": 30}


def test_a_long_request_pays_for_the_minutes_before_it_ended(db, people):
    use(db, people[1], T + 90, 100)
    meter(db, T, T + 120, T + 180)
    use(db, people[0], T + 180, 300, seconds=180)
    meter(db)
    assert gpu_seconds(db) == {"bio": 450, "chem": 90, "(idle)": 180}


def test_usage_from_a_spool_takes_its_share_of_time_that_was_summed_up_long_ago(db, people):
    use(db, people[0], T + 10, 100)
    meter(db, T, T + 120)
    tidy(db, T + DAY)
    for key, at in ((people[1], T + 20), (people[1], T + 70)):
        use(db, key, at, 300)
    meter(db)
    expected = {"bio": 45, "chem": 315, "(idle)": 120}
    assert gpu_seconds(db, T, T + 3600) == expected
    tidy(db, T + 200 * DAY)
    assert gpu_seconds(db, T, T + 3600) == expected


def test_moving_an_account_changes_nothing_that_is_past(db, people):
    use(db, people[0], T + 10, 100)
    meter(db, T, T + 60)
    past = chargeback.report(db, "group", T, T + 60)
    groups.put(db, "admin", Group(name="physics"))
    groups.set_memberships(db, "admin", "ana", ["physics"])
    use(db, people[0], T + 70, 100)
    meter(db, T + 120)
    assert chargeback.report(db, "group", T, T + 60) == past
    assert gpu_seconds(db, account="ana") == {"bio": 180, "physics": 180}


def test_a_logins_next_holder_inherits_no_charge_however_it_is_stored(db, people):
    for at in (T - 400 * DAY, T - 30 * DAY, T + 10, T + 100):
        use(db, people[0], at, 100)
    meter(db, T, T + 60)
    tidy(db, T + 960)
    accounts.remove(db, "admin", "ana")
    accounts.add(db, "admin", NewAccount(login="ana"))
    meter(db, T + 120)
    for period in ((None, None), (T - 30 * DAY, T - 29 * DAY), (T - 60, T + 60), (T - 900, T + 900)):
        assert chargeback.report(db, "account", *period, account="ana") == []
    assert gpu_seconds(db, by="account") == {"ana~1": 360, "(idle)": 120}


def test_time_in_which_no_server_looked_is_unobserved(db, people):
    meter(db, T - 2 * DAY, T + 1, T + 1, T - 50)
    assert gpu_seconds(db) == {"(unobserved)": 8 * DAY, "(idle)": 1, "(unused model)": 3}
    assert gpu_seconds(db, T - 3600, T) == {"(unobserved)": 4 * 3600}


def test_two_servers_record_each_second_once(state):
    with state.store.writing() as db:
        add_gpu_node(db, "a", [50, 50])
        meter(db, T)

    def look(store):
        for second in range(10, 101, 10):
            with store.writing() as db:
                meter(db, T + second)

    other = open_state(state.config).store
    with ThreadPoolExecutor() as pool:
        list(pool.map(look, (state.store, other)))
    with other.reading() as db:
        assert gpu_seconds(db) == {"(idle)": 200}
    other.close()


async def test_the_servers_meter_catches_up_after_an_outage(state):
    with state.store.writing() as db:
        add_gpu_node(db, "a", [50])
        meter(db, T)
    await record_gpu_time(state)
    with state.store.reading() as db:
        assert gpu_time.recorded_until(db) == pytest.approx(time.time(), abs=60)
        assert sum(gpu_seconds(db).values()) == gpu_time.recorded_until(db) - T


def test_shared_gpus_go_by_memory_and_a_replica_counts_on_each_of_its_nodes(db):
    add_gpu_node(db, "a", [300, 400])
    add_gpu_node(db, "b", [400])
    place(db, "small", {"a": [0]}, gpu_memory=20 * GIB)
    place(db, "medium", {"a": [0]}, gpu_memory=40 * GIB)
    place(db, "large", {"a": [1], "b": [0]}, engine="vllm", nodes=2)
    assert held(db) == {
        "(unused model) small": (0.25, 100, 0),
        "(unused model) medium": (0.5, 200, 0),
        "(unused model) large": (2, 800, 0),
        "(idle) (idle)": (0.25, 0, 0),
    }


@pytest.mark.parametrize(
    ("draws", "power", "model", "idle"),
    [
        ([300, 50], 950, (1, 600, 0), (1, 350, 0)),
        ([300, 50], 175, (1, 150, 0), (1, 25, 0)),
        ([300, 50], None, (1, 400, 100), (1, 150, 100)),
        ([None, None], None, (1, 600, 600), (1, 100, 100)),
        ([None, None], 900, (1, 700, 0), (1, 200, 0)),
    ],
)
def test_energy_is_estimated_only_where_no_sensor_measures_it(db, draws, power, model, idle):
    add_gpu_node(db, "a", draws, power)
    place(db, "m", {"a": [0]})
    assert held(db, base_power=200) == {"(unused model) m": model, "(idle) (idle)": idle}


def test_jobs_count_for_their_users_and_only_on_our_nodes(db):
    add_gpu_node(db, "a", [100] * 4)
    add_gpu_node(db, "b", [200] * 4)
    jobs = [job("ana", 5, "a", "b"), job("guest", 2, "b"), job("bo", 0, "a"), job("", 2, "a", "slurm:x")]
    found = held(db, jobs, group_of={"ana": "bio"})
    assert {name: each.expected[0] for name, each in found.items()} == pytest.approx(
        {"ana bio": 5, "guest": 2, "(unknown)": 1}
    )
    assert found["guest"] == (2, 400, 0)


def test_a_job_is_charged_to_the_group_that_its_users_keys_are(db, monkeypatch):
    add_gpu_node(db, "a", [100])
    add_member(db, "ana", "all-staff")
    groups.put(db, "admin", Group(name="physics", budget="1M/month"))
    groups.set_memberships(db, "admin", "ana", ["all-staff", "physics"])
    monkeypatch.setattr(holdings.slurm, "settings", lambda _: SimpleNamespace(controller="a"))
    monkeypatch.setattr(
        holdings.queue, "read", lambda _: SimpleNamespace(running=[job("ana", 1, "a")], error=None)
    )
    meter(db, T, T + 60)
    assert gpu_seconds(db) == {groups.to_charge(db, "ana", None, None): 60} == {"physics": 60}


def test_what_cannot_be_seen_or_used_is_not_called_idle(db):
    add_gpu_node(db, "silent", [300, 300, 300])
    add_gpu_node(db, "lent", [100])
    add_node(db, "broken", gpus=[Gpu(index=0, unusable="it fell off the bus")])
    place(db, "answers", {"silent": [0]})
    replicas.set_answers(db, place(db, "gone", {"silent": [1]}), False)
    nodes.set_presence(db, "silent", "lost")
    assert held(db, unseen=["lent"]) == {
        "(unused model) answers": (1, 500, 500),
        "(unobserved) (unobserved)": (3, 100, 0),
        "(unavailable) (unavailable)": (1, 0, 0),
    }


def random_fleet(db, dice):
    """Gives each node's number of GPUs, and the watts of them all."""
    sizes, watts = {f"n{n}": dice.choice((0, 1, 4, 8)) for n in range(5)}, 0
    for id, size in sizes.items():
        draws, power = (
            [dice.randrange(20, 500) for _ in range(size)],
            dice.choice((None, dice.randrange(99, 4000))),
        )
        add_gpu_node(db, id, draws, power, base_power=150)
        watts += power or sum(draws) + 150
    for _ in range(6):
        on = dice.sample(sorted(sizes), dice.randint(1, 2))
        gpus = {id: dice.sample(range(sizes[id]), min(sizes[id], dice.randint(0, 2))) for id in on}
        place(db, dice.choice("mno"), gpus, gpu_memory=dice.choice((None, 7 * GIB, 50 * GIB)))
    return sizes, watts


@pytest.mark.parametrize("seed", range(4))
def test_the_rows_add_up_to_the_fleet_and_periods_that_meet_to_the_whole(db, seed):
    dice = random.Random(seed)
    sizes, watts = random_fleet(db, dice)
    keys = [add_member(db, f"u{n}", dice.choice(("bio", "chem", None))) for n in range(4)] + ["0" * 64]
    now, observed, tokens, fleet = T, 0, 0, (nodes.every(db), replicas.every(db))
    gpu_time.record(db, holdings.present(db, Estimates()), now)
    for _ in range(30):
        step = dice.choice((7, 10, 10, 45, 110, 1000))
        now, observed = now + step, observed + (step if step <= gpu_time.LONGEST_STEP else 1)
        jobs = [job(f"u{n}", dice.randint(0, 9), *dice.sample([*sizes, "slurm:x"], 2)) for n in (1, 2, 9)]
        divided = holdings.divide(*fleet, jobs, {dice.choice(list(sizes))}, {"u1": "bio"}, Estimates())
        while gpu_time.record(db, divided, now):
            pass
        for _ in range(dice.randrange(4)):
            count, at = dice.randrange(10**5), dice.choice((now, dice.uniform(T, now)))
            use(db, dice.choice(keys), at, count, dice.choice("mnox"), dice.choice((0, 3, 400)))
            tokens += count
        if dice.random() < 0.6:
            gpu_time.share_out(db)
        if dice.random() < 0.3:
            usage.tidy(db, now)
    edges = [None, *sorted(dice.uniform(T, now) for _ in range(3)), None]
    for age in (0, 3 * DAY, 400 * DAY):
        tidy(db, now + age)
        for by in ("group", "account", "key"):
            rows = chargeback.report(db, by)
            assert sum(row["gpu_hours"] for row in rows) * 3600 == pytest.approx(
                sum(sizes.values()) * (now - T), abs=1e-3
            )
            assert sum(row["kwh"] for row in rows) * 3.6e6 == pytest.approx(watts * observed, rel=1e-4)
            assert sum(row["prompt_tokens"] for row in rows) == tokens
            assert all(row["gpu_hours"] >= 0 and 0 <= row["estimated_kwh"] <= row["kwh"] for row in rows)
        parts = Counter()
        for period in pairwise(edges):
            parts.update(gpu_seconds(db, *period))
        assert parts == pytest.approx(gpu_seconds(db))
