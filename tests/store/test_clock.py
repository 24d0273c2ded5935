"""What a jump of the server's clock does to the store."""

import time

import pytest
from sqlalchemy import delete, insert, select

from llmgw.control.servers import enter
from llmgw.control.usage import traffic
from llmgw.proto.events import EventQuery
from llmgw.proto.keys import KeyRequest
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder, load_key, new_key
from llmgw.server.clock import ClockDiffers, ClockWatch
from llmgw.server.upkeep import Upkeep
from llmgw.store import claims, events, keys, nodes, operations, servers, sign_ins, slurm, tables
from llmgw.store.tables.events import events as event_rows
from llmgw.store.tables.servers import clock as timeline
from llmgw.store.tables.traffic import model_traffic, usage
from tests.support.charges import add_gpu_node, gpu_seconds, meter

DAY = 86400.0
COUNTS = dict.fromkeys(("requests", "prompt_tokens", "completion_tokens"), 1)


@pytest.fixture
def set_clock(state, monkeypatch):
    real = time.time
    start_server(state)
    return lambda off: monkeypatch.setattr(time, "time", lambda: real() + off)


def start_server(state):
    watch = ClockWatch(state.store, "this")
    state.store.before_write = watch.check
    with state.store.writing() as db:
        watch.note(db)


def tidy(state):
    with state.store.reading() as db:
        change = Upkeep(state)._prepare_tidy(db, False)
    with state.store.writing() as db:
        change(db)
        traffic.tidy(db, time.time())
        return [each.what for each in events.find(db, EventQuery(author="ann"))]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("off", [730 * DAY, -730 * DAY])
def test_nothing_is_deleted_by_a_wrong_clock_and_retention_goes_on(state, set_clock, off, restarts):
    now = int(time.time())
    with state.store.writing() as db:
        db.execute(insert(event_rows).values(at=now - 399 * DAY, author="ann", what="old"))
        db.execute(insert(model_traffic).values(span=10, model="m", at=now, traffic={}))
        db.execute(insert(usage).values(span=1, at=now, account="", key="k", model="m", **COUNTS))
        session = sign_ins.add(db, "session", "ann", now + 3600)
    for each in (off, 0):
        set_clock(each)
        if restarts:
            start_server(state)
        with state.store.writing() as db:
            events.record(db, "ann", f"at {each}")
        tidy(state)
    assert tidy(state) == ["old", f"at {off}", "at 0"]
    with state.store.writing() as db:
        assert db.scalars(select(model_traffic.c.at)).all() == [now]
        assert db.scalars(select(usage.c.span)).all() == [1]
        assert sign_ins.find(db, "session", session)
        db.execute(insert(event_rows).values(at=now - 401 * DAY + min(off, 0), author="ann", what="too old"))
        events.record(db, "bob", "the newest is always kept")
    assert "too old" not in tidy(state)


@pytest.mark.parametrize("off", [20 * DAY, -20 * DAY])
def test_deadlines_keep_the_time_that_they_had_left_and_an_earlier_plan_cannot_commit(state, set_clock, off):
    now = time.time()
    times = {"since": now, "grace_ends": now + 600, "deadline": now + 3600}
    with state.store.writing() as db:
        claims.put(
            db, claims.Claim(node="n1", owner="operator", effect="drain", reason="", author="a", **times)
        )
        slurm.save(db, slurm.Member(node="n2"), until=now + 3600)
    for each in (off, 0):
        with state.store.reading() as db:
            revision = operations.revision(db)
        set_clock(each)
        # One that is rolled back must not count as having moved them.
        with pytest.raises(ZeroDivisionError), state.store.writing():
            _ = 1 / 0
        with state.store.writing() as db:
            (claim,) = claims.on_node(db, "n1")
            left = [
                at - now - each for at in (claim.grace_ends, claim.deadline, slurm.member(db, "n2").until)
            ]
            assert left == pytest.approx([600, 3600, 3600], abs=5)
            assert operations.revision(db) > revision


def test_deadlines_keep_their_time_when_the_first_start_after_an_upgrade_has_a_wrong_clock(state, set_clock):
    times = {"since": time.time(), "deadline": time.time() + 3600}
    with state.store.writing() as db:
        claims.put(
            db, claims.Claim(node="n1", owner="operator", effect="drain", reason="", author="a", **times)
        )
        events.record(db, "a", "drained n1")
        db.execute(delete(timeline))
    for off in (20 * DAY, 0):
        set_clock(off)
        start_server(state)
        with state.store.reading() as db:
            assert claims.on_node(db, "n1")[0].deadline == pytest.approx(time.time() + 3600, abs=60)


def test_a_report_replaces_a_last_sign_of_life_that_lies_in_the_future(state):
    with state.store.writing() as db:
        row = {"id": "n1", "machine": {}, "load": {}, "engines": {}, "presence": "here", "key": ""}
        db.execute(insert(tables.nodes).values(**row, seen_at=time.time() + DAY))
        nodes.heard(db, {"n1": (now := time.time())}, {})
        assert [seen_at for _, _, seen_at in nodes.last_seen(db)] == [now]


def test_a_certificate_from_a_clock_that_went_back_is_valid_by_the_right_one(state, set_clock):
    ends = time.time() + state.config.timings.certificate_life
    for off in (-730 * DAY, 0):
        set_clock(off)
        with state.store.writing() as db:
            issued = state.certify(db, Identity(Role.GATEWAY, "head"), load_key(new_key()).public_key())
        assert Holder.of(issued.certificate.encode()).not_after == pytest.approx(ends, abs=60)


def test_keys_and_usage_from_a_clock_that_was_ahead_get_their_true_dates(state, set_clock):
    for name, off in (("before", 0), ("during", 730 * DAY)):
        set_clock(off)
        with state.store.writing() as db:
            keys.add(db, KeyRequest(name=name, expires=DAY), f"sk-llmgw-{name}", "admin")
            db.execute(
                insert(usage).values(span=1, at=int(time.time()), account="", key=name, model="m", **COUNTS)
            )
    set_clock(0)
    with state.store.writing() as db:
        assert db.scalars(select(usage.c.at)).all() == pytest.approx([time.time()] * 2, abs=60)
        assert [key.expires_at for key in keys.every(db)] == pytest.approx([time.time() + DAY] * 2, abs=60)


@pytest.mark.parametrize("off", [DAY, -DAY])
def test_a_jump_of_the_clock_adds_no_gpu_time(state, set_clock, off):
    began = time.time()
    for each in (0, off, 0):
        set_clock(each)
        with state.store.writing() as db:
            add_gpu_node(db, "a", [100])
            meter(db, time.time())
    with state.store.writing() as db:
        meter(db, time.time() + 5)
        assert 4 <= sum(gpu_seconds(db).values()) <= time.time() - began + 7


def test_a_server_whose_clock_leaves_the_others_changes_nothing_until_they_are_gone(
    state, set_clock, monkeypatch
):
    monkeypatch.setattr(state.store, "shared", True)
    with state.store.writing() as db:
        servers.beat(db, enter(db, state.config))
    set_clock(-20 * DAY)
    with pytest.raises(ClockDiffers, match="20d back from the other servers'"), state.store.writing():
        pass
    monkeypatch.setattr(servers, "DOWN_AFTER", 0)
    with state.store.writing() as db:
        assert "clock moved 20d back" in events.find(db, EventQuery())[-1].what
