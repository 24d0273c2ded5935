"""Ranges and aliases, from the stored model to the plan and the gateways' table."""

import pytest
from pydantic import ValidationError
from sqlalchemy import select

from llmgw.control.maintenance import drains
from llmgw.control.models import changes, routes
from llmgw.control.models.model_status import model_views
from llmgw.control.usage.traffic import take
from llmgw.engines.slots import default_target, slots
from llmgw.proto.maintenance import DrainRequest
from llmgw.proto.models import ModelSpec
from llmgw.proto.traffic import Demand, TrafficReport
from llmgw.proto.views import ApplyRequest, RollbackRequest
from llmgw.store import replicas
from llmgw.store.tables.events import events
from llmgw.util.errors import Refused
from tests.support.stored import add_model, add_node, at_once, reconcile, serve_all

RANGE = {"min": 0, "max": 3, "up_after": "2s", "down_after": "20s"}


class Gateway:
    def __init__(self, db, state):
        self.db, self.state, self.now = db, state, 1000.0

    def reports(self, load, seconds, *, loads_replicas=True):
        for _ in range(seconds):
            self.now += 1
            take(self.db, "g", TrafficReport(sender="w", demand={"m": Demand(peak=load)}), self.now)
        reconcile(self.db, self.state)
        if loads_replicas:
            serve_all(self.db)
        return len(routes.table(self.db).routes[0].replicas)


@pytest.fixture
def gateway(db, state):
    add_node(db, "n1")
    add_node(db, "n2")
    return Gateway(db, state)


def test_a_model_wakes_grows_and_shrinks_and_the_events_say_why(db, gateway):
    add_model(db, replicas=RANGE)
    assert gateway.reports(0, 1) == 0
    assert routes.table(db).routes[0].wakes
    assert [gateway.reports(*step) for step in ((1, 1), (50, 3), (2, 21), (0, 21))] == [1, 3, 1, 0]
    assert db.scalars(select(events.c.what).where(events.c.what.like("scaled%"))).all() == [
        "scaled model m from 0 to 1: a request is waiting",
        "scaled model m from 1 to 3: for 2s it had 50 or more requests at a time; the target is 4 a replica",
        "scaled model m from 3 to 1: for 20s it had 2 or fewer requests at a time; the target is 4 a replica",
        "scaled model m from 1 to 0: for 20s it had no requests",
    ]


def test_an_outage_of_the_gateway_is_not_idle_time(db, gateway):
    add_model(db, replicas=RANGE)
    gateway.reports(1, 1)
    gateway.reports(0, 5)
    gateway.now += 600
    assert [gateway.reports(0, 20), gateway.reports(0, 1)] == [1, 0]


def test_a_replica_that_loads_for_longer_than_its_client_waits_still_gets_to_serve(db, gateway):
    add_model(db, replicas=RANGE)
    gateway.reports(1, 1, loads_replicas=False)
    assert gateway.reports(0, 30) == 1


def test_it_never_shrinks_below_keep_serving(db, gateway):
    add_model(db, replicas=RANGE, keep_serving=2)
    assert [gateway.reports(*step) for step in ((0, 1), (50, 3), (0, 25))] == [2, 3, 2]
    assert not routes.table(db).routes[0].wakes


def test_an_update_keeps_the_size_that_load_gave_and_is_not_shrunk_midway(db, gateway):
    add_model(db, replicas=RANGE)
    assert [gateway.reports(1, 1), gateway.reports(50, 3)] == [1, 3]
    add_model(db, replicas=RANGE, context=512)
    gateway.reports(0, 1, loads_replicas=False)
    assert gateway.reports(0, 25, loads_replicas=False) == 3
    assert (model_views(db)[0].state, model_views(db)[0].replicas) == ("updating", 3)


def test_growth_stays_off_a_draining_node(db, state, gateway):
    add_model(db, replicas=RANGE)
    drains.drain(db, state.config, "test", "n1", DrainRequest())
    assert [gateway.reports(1, 1), gateway.reports(50, 3)] == [1, 3]
    assert {node for replica in replicas.every(db) for node in replica.nodes} == {"n2"}


def test_a_new_range_takes_effect_at_once_and_scale_ends_it(db, gateway):
    add_model(db, replicas=RANGE)
    assert [gateway.reports(1, 1), gateway.reports(50, 3)] == [1, 3]
    add_model(db, replicas=RANGE | {"max": 2})
    assert (model_views(db)[0].replicas, model_views(db)[0].range) == (2, (0, 2))
    assert "no longer scales" in changes.scale(db, "test", "m", 0).notes[0]
    assert gateway.reports(50, 4) == 0
    assert not routes.table(db).routes[0].wakes


def test_requests_do_not_wait_for_a_model_that_has_no_place(db, gateway):
    add_model(db, replicas=RANGE, profiles=[{"selector": {"team": "none"}}])
    gateway.reports(1, 1)
    (route,) = routes.table(db).routes
    assert (route.wakes, route.why_empty) == (False, "its state is unplaced")


def test_the_table_tells_a_replicas_engine_and_slots(db, gateway):
    add_model(db, slots=2)
    gateway.reports(0, 1)
    (backend,) = routes.table(db).routes[0].replicas
    assert (backend.engine, backend.slots) == ("llamacpp", 2)


@pytest.mark.parametrize(
    ("engine", "args", "expected"),
    [
        ("llamacpp", [], (4, 4)),
        ("llamacpp", ["--parallel", "8"], (8, 8)),
        ("vllm", [], (256, 32)),
        ("vllm", ["--max-num-seqs=16"], (16, 16)),
        ("vllm", ["--max-num-seqs", "many"], (256, 32)),
        ("sglang", ["--max-running-requests", "512"], (512, 32)),
    ],
)
def test_slots_and_the_target_follow_the_engines_arguments(engine, args, expected):
    spec = ModelSpec(name="m", profiles=[{"engine": engine, "args": args}])
    assert (slots(spec, spec.profiles[0]), default_target(spec, [])) == expected


def test_aliases_restart_nothing_and_outlast_a_rollback(db, state, gateway):
    add_model(db)
    gateway.reports(0, 1)
    add_model(db, aliases=["gpt-4o"])
    assert model_views(db)[0].version == 1
    add_model(db, aliases=["gpt-5"], context=512)
    at_once(db, changes.prepare_rollback, state.config, "test", RollbackRequest(model="m"))
    assert routes.table(db).routes[0].aliases == ["gpt-5"]


def naming(**aliases):
    url = "http://127.0.0.1:1/v1"
    return ApplyRequest(models=[{"name": n, "aliases": a, "endpoints": [url]} for n, a in aliases.items()])


@pytest.mark.parametrize(
    "aliases", [{"a": ["a"]}, {"a": ["x", "x"]}, {"a": ["b"], "b": []}, {"a": ["x"], "b": ["x"]}]
)
def test_a_name_with_two_meanings_in_one_file_is_refused(aliases):
    with pytest.raises(ValidationError, match="alias"):
        naming(**aliases)


async def test_a_clash_with_a_stored_model_changes_nothing_and_one_file_can_move_an_alias(state):
    await changes.apply(state, "test", naming(a=["x"]))
    for clash in ({"b": ["x"]}, {"b": ["a"]}, {"x": []}):
        with pytest.raises(Refused, match="Nothing was changed"):
            await changes.apply(state, "test", naming(**clash))
    await changes.apply(state, "test", naming(b=["x"], a=[]))
    table = await state.store.read(routes.table)
    assert [(r.model, r.aliases, r.endpoints[0].model) for r in table.routes] == [
        ("a", [], None),
        ("b", ["x"], "b"),
    ]
