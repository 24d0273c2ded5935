"""Routine reports cost no writes, and silence is still noticed on time. The clocks are the test's."""

import asyncio
import time
from unittest.mock import Mock

import pytest
from sqlalchemy import event

from llmgw.proto.reports import NodeReport
from llmgw.security.identity import Identity, Role
from llmgw.server import presence
from llmgw.server.agent_api import publisher
from llmgw.server.agent_api.attendance import Attendance
from llmgw.server.agent_api.intake import Intake
from llmgw.server.presence import PresenceWatch
from llmgw.server.probes import RunnerProber
from llmgw.server.silence import longest_pause
from llmgw.store import hearing, nodes, replicas
from tests.support.stored import add_model, add_node, reconcile, serve_all


class Server:
    now = 0

    def __init__(self, state, db):
        self.db, self.attendance, self.prober = db, Attendance(10), RunnerProber(state)
        self.watch = PresenceWatch(state, self.attendance, self.prober)

    def second(self, now, reporting=()):
        Server.now = now
        for node in reporting:
            self.attendance.hear(node, now)
        self.attendance.write(self.db, set(reporting), now)
        return self.watch.look(self.db, now)


@pytest.fixture(autouse=True)
def clocks(state, monkeypatch):
    began, Server.now = time.time(), 0
    monkeypatch.setattr(time, "time", lambda: began + Server.now)
    monkeypatch.setattr(presence, "steady_clock", lambda: Server.now)


@pytest.fixture
def servers(state, db):
    for name in "abc":
        add_node(db, name)
    return Server(state, db), Server(state, db)


def test_punctual_reports_write_one_row_and_still_show_in_each_node(db, servers):
    servers[0].second(100, "abc")
    before, writes = nodes.get(db, "b").seen_at, []

    @event.listens_for(db, "after_cursor_execute")
    def note(_, cursor, statement, *__):
        if not statement.startswith("SELECT"):
            writes.append((statement.split()[1], cursor.rowcount))

    servers[0].second(102, "abc")
    assert writes == [("listeners", 1)]
    assert nodes.get(db, "b").seen_at > before


def test_a_node_is_silent_at_the_very_second_and_another_server_is_never_sooner(servers):
    own, other = servers
    found = {}
    for now in range(100, 120):
        found[now] = own.second(now, "abc" if now <= 102 else "ab"), other.second(now)
    assert [found[now][0] for now in (111, 112)] == [{}, {"c": "unreachable"}]
    assert found[112][1] == {} and found[117][1] == {"c": "unreachable"}


def test_a_node_that_moves_to_another_server_is_never_silent_even_if_the_first_thaws_with_an_old_report(
    servers,
):
    first, second = servers
    first.second(100, "abc")
    for now in range(101, 130):
        assert second.second(now, "abc") == {}
        assert first.second(now, "a" if now == 110 else "") == {}


def test_the_nodes_of_a_dead_server_are_noticed_by_another(db, servers):
    dead, other = servers
    dead.second(100, "abc")
    found = [other.second(now, "a") for now in range(100, 111)]
    assert found[-2:] == [{}, {"b": "unreachable", "c": "unreachable"}]
    seen_at = nodes.get(db, "b").seen_at
    hearing.forget_idle_listeners(db)
    assert nodes.get(db, "b").seen_at == seen_at


def test_a_write_that_was_rolled_back_leaves_no_dead_node_vouched_for(db, servers):
    server = servers[0]
    server.second(100, "ab")
    with db.begin_nested() as attempt:
        server.second(105, "ac")
        attempt.rollback()
    server.attendance.in_doubt = True
    assert [server.second(now, "ac") for now in range(106, 111)][-1] == {"b": "unreachable"}


def test_a_late_nodes_runners_are_asked_early_and_count_only_once_it_is_silent(state):
    with state.store.writing() as db:
        add_node(db, "a")
        add_model(db)
        reconcile(db, state)
        serve_all(db)
        server = Server(state, db)
        for now in range(100, 106):
            server.second(now, "a" if now == 100 else "")
        due = server.prober._to_ask(db)
    # Nothing listens on the runner's port.
    asyncio.run(server.prober._ask(due))
    with state.store.writing() as server.db:
        assert [each.answers for each in replicas.every(server.db)] == [True]
        server.watch.mark(server.db, server.second(110))
        assert [each.answers for each in replicas.every(server.db)] == [False]
        assert nodes.absences(server.db) == {"a": "unreachable"}


def test_only_a_large_fleet_is_asked_to_report_less_often(state, db, monkeypatch):
    monkeypatch.setattr(publisher, "LARGE_FLEET", 1)
    told, asking = [], publisher.Publisher(Mock(shared=False), longest_pause(10))
    for name in "ab":
        add_node(db, name)
        asking._read_desired(db)
        told.append(asking.desired_state("a").report_every)
    assert told == [2, 10 / 3]


async def test_a_burst_of_whole_reports_holds_up_no_command_and_its_nodes_count_as_heard(state):
    intake, names = Intake(state), [f"n{number}" for number in range(12)]
    await state.store.write(add_node, "like")
    like = await state.store.read(nodes.get, "like")
    report = NodeReport(machine=like.machine, load=like.load, engines=like.engines)
    holders = [Mock(identity=Identity(Role.NODE, name), fingerprint=name) for name in names]
    burst = asyncio.gather(*(intake.take(holder, report, first=True) for holder in holders))
    await asyncio.sleep(0)
    _, joined = await asyncio.gather(intake.flush(), state.store.write(nodes.count))
    assert joined < 6
    await burst
    assert await state.store.read(hearing.nodes_of, intake.attendance._id) == set(names)
