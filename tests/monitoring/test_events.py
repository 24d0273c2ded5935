import json
import os
import subprocess
import sys
import time

import pytest
from sqlalchemy import func, insert, select, update

from llmgw.activities.control.maintenance import Maintenance
from llmgw.proto.events import SYSTEM, EventQuery
from llmgw.proto.maintenance import FACILITY, Signalled
from llmgw.store import events
from llmgw.store.tables.events import event_nodes
from llmgw.store.tables.events import events as table
from tests.support.admin import Listener


def found(db, **query):
    return [each.what for each in events.find(db, EventQuery(**query))]


def test_filters_combine_and_pages_join_without_a_gap(db):
    events.record(db, "ann", "1", nodes=["a", "b"])
    events.record(db, SYSTEM, "2", node="a", model="m")
    events.record(db, "bob", "3", model="m")
    events.record(db, "ann", "4", node="a", nodes=["a"])
    db.execute(update(table).values(at=table.c.id * 10))
    for query, expected in (
        ({}, "1234"),
        ({"node": "a"}, "124"),
        ({"node": "b"}, "1"),
        ({"node": "%"}, ""),
        ({"model": "m"}, "23"),
        ({"model": "m", "kind": "audit"}, "3"),
        ({"kind": "system"}, "2"),
        ({"author": "ann", "node": "a"}, "14"),
        ({"since": 20, "until": 40}, "23"),
        ({"node": "a", "limit": 2}, "24"),
        ({"node": "a", "limit": 2, "before": 2}, "1"),
        ({"after": 1, "limit": 2}, "23"),
    ):
        assert "".join(found(db, **query)) == expected, query
    assert [each.nodes for each in events.find(db, EventQuery(node="b"))] == [["a", "b"]]


def test_text_that_no_store_takes_is_spelt_out_and_a_long_one_is_cut(db):
    events.record(db, "ann", "a\0b\ud800")
    events.record(db, "ann", "x" * 10**6)
    odd, long = found(db)
    assert (odd, len(long), long[-1]) == (r"a\x00b\ud800", events.LONGEST, "…")


def test_a_flapping_node_and_a_busy_account_push_out_only_their_own_records(db, monkeypatch):
    monkeypatch.setattr(events, "KEPT_PER_NODE", 3)
    monkeypatch.setattr(events, "KEPT_PER_AUTHOR", 5)
    monkeypatch.setattr(events, "FORGOTTEN_AT_ONCE", 4)
    events.record(db, "ann", "cordoned", node="flapping")
    events.record(db, SYSTEM, "joined", node="steady")
    for number in range(20):
        events.record(db, SYSTEM, f"flap {number}", node="flapping")
        events.record(db, "bob", f"key {number}")
    events.forget(db, events.expired(db, 0))
    assert found(db, node="flapping") == ["cordoned", "flap 17", "flap 18", "flap 19"]
    assert found(db, node="steady") == ["joined"]
    assert found(db, author="bob") == [f"key {number}" for number in range(15, 20)]
    assert db.scalar(select(func.count()).select_from(event_nodes)) == 5
    for _ in range(20):
        events.record(db, SYSTEM, "wrong password")
    events.forget(db, events.expired(db, 0))
    assert (len(found(db, kind="system")), found(db, author="ann")) == (5, ["cordoned"])


def test_old_events_go_and_their_ids_never_come_round_again(db):
    for what in "123":
        events.record(db, "ann", what)
    events.forget(db, events.expired(db, time.time() + 1))
    events.record(db, "ann", "new")
    assert (found(db, before=3), found(db, after=3)) == ([], ["new"])


def test_a_nodes_history_has_the_holds_signals_and_failures_that_concern_it(filled):
    signal = Signalled(to=FACILITY, name="hold", number=0, argument={"domain": "rack:r3", "reason": "PDU"})
    with filled.store.writing() as db:
        Maintenance(filled)._handle(db, signal, time.time())
        assert [(each.author, each.what) for each in events.find(db, EventQuery(node="gpu-sick"))] == [
            (SYSTEM, "gpu-sick is unhealthy: Xid 79"),
            (SYSTEM, "install/gpu-sick/llamacpp failed: no disk"),
            ("temporal", "held rack:r3: PDU"),
        ]


async def test_a_bad_query_is_refused_by_name(state):
    async with Listener(state).api() as api:
        for query, named in (
            ("limit=1001", "limit"),
            ("since=nan", "since"),
            (f"before={2**63}", "before"),
            ("node=%00", "node"),
            ("actor=ann", "actor"),
            ("since=2&until=1", "--until"),
        ):
            answer = await api.get(f"/events?{query}")
            assert answer.status_code == 400 and named in answer.json()["error"], query


@pytest.fixture
def ctl(state):
    started = []

    def start(address, *flags):
        command = [sys.executable, "-m", "llmgw", "ctl", "events", "--admin", address, *flags]
        command += ["--token-file", state.config.admin_token_file]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, env=os.environ | {"TZ": "UTC"}, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def test_the_command_pages_filters_and_keeps_text_as_text(state, serving, ctl):
    hostile = "held: \x1b[2J\x1b]0;title\x07x\x9b\n9 forged\u202e"
    with state.store.writing() as db:
        db.execute(insert(table), [{"at": 60, "author": "bob", "what": str(n)} for n in range(1, 1501)])
        events.record(db, "ann", hostile, node="a")
    with serving() as address:
        out, err = ctl(address, "--actor", "bob", "--until", "1h", "-n", "1200", "--json").communicate()
        assert [each["what"] for each in json.loads(out)] == [str(n) for n in range(301, 1501)]
        assert "--before 301 " in err
        out, err = ctl(address, "--before", "301", "-n", "300", "--kind", "audit").communicate()
        assert (out.splitlines()[1].split(), err) == (["1", "1970-01-01", "00:01:00", "bob", "1"], "")
        out, _ = ctl(address, "--node", "a", "--since", "1h").communicate()
        _, line = out.splitlines()
        assert line.endswith(r"held: x\x9b 9 forged\u202e")
        refused = ctl(address, "-f", "--until", "1h")
        assert "--follow" in refused.communicate()[1] and refused.returncode == 2


def test_following_misses_and_repeats_nothing_across_a_restart(state, serving, ctl):
    def record(what, model="m"):
        with state.store.writing() as db:
            events.record(db, "ann", what, model=model)

    record("before")
    with serving() as address:
        follower = ctl(address, "-f", "--json", "--model", "m")
        assert json.loads(follower.stdout.readline())["what"] == "before"
    assert "waiting for the server" in follower.stderr.readline()
    record("elsewhere", "other")
    record("meanwhile")
    with serving(int(address.rpartition(":")[2])):
        assert json.loads(follower.stdout.readline())["what"] == "meanwhile"
        record("after")
        assert json.loads(follower.stdout.readline())["what"] == "after"
