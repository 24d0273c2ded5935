import time

import pytest

from llmgw.control.models import changes, routes
from llmgw.control.models.model_status import model_views
from llmgw.control.planning.reconcile import commit, propose
from llmgw.proto.models import ModelSpec
from llmgw.proto.views import ApplyRequest
from llmgw.store import replica_failures, replicas
from llmgw.util.errors import BadInput, NotFound
from tests.support.stored import add_model, add_node, reconcile, serve_all


def test_a_plan_made_before_a_change_cannot_commit(db, state):
    add_node(db, "n1")
    add_model(db)
    proposal = propose(db, state.config, 0)
    changes.scale(db, "test", "m", 0)
    assert not commit(db, proposal)
    assert replicas.every(db) == []


def test_only_a_change_to_what_the_engine_runs_makes_a_new_version(db):
    actions = [
        add_model(db, **spec).action for spec in ({}, {}, {"replicas": 2}, {"replicas": 2, "priority": 1})
    ]
    assert actions == ["created", "unchanged", "scaled", "updated"]
    assert model_views(db)[0].version == 1
    add_model(db, context=512)
    assert model_views(db)[0].version == 2


def test_a_replica_is_routed_only_while_it_serves(db, state):
    add_node(db, "n1")
    add_model(db)
    reconcile(db, state)
    assert routes.table(db).routes[0].replicas == []
    serve_all(db)
    (backend,) = routes.table(db).routes[0].replicas
    replicas.stop(db, backend.id, "test")
    assert routes.table(db).routes[0].replicas == []


def test_a_replica_that_the_server_cannot_reach_stays_routed_for_the_gateways_to_judge(db, state):
    add_node(db, "n1")
    add_model(db, replicas=2)
    reconcile(db, state)
    serve_all(db)
    unseen, _ = both = routes.table(db).routes[0].replicas
    replicas.set_answers(db, unseen.id, False)
    (route,) = routes.table(db).routes
    assert (route.replicas, route.doubted) == (both, [unseen.id])


def test_a_failed_replica_is_retried_elsewhere_after_a_wait_that_doubles(db, state):
    add_node(db, "n1")
    add_node(db, "n2")
    add_model(db)
    tried, later = [], time.time()
    for wait in (60, 120):
        (start,) = reconcile(db, state, later).start
        tried.append(start.shards[0].node)
        id = replicas.every(db)[-1].id
        replica_failures.fail(db, id, "it crashed", 60)
        replicas.release(db, id)
        waiting = reconcile(db, state, later)
        assert (waiting.start, waiting.wake_at) == ((), pytest.approx(time.time() + wait, abs=30))
        assert model_views(db)[0].state == "failed"
        later = waiting.wake_at + 1
    assert sorted(tried) == ["n1", "n2"]
    add_model(db)
    assert len(reconcile(db, state).start) == 1


async def test_a_dry_run_stores_nothing(state):
    spec = ModelSpec(name="m", endpoints=["http://127.0.0.1:1/v1"])
    (change,) = await changes.apply(state, "test", ApplyRequest(models=[spec], dry_run=True))
    assert change.action == "created"
    assert await state.store.read(model_views) == []


@pytest.mark.parametrize("flag", ["--host", "--port=80", "-m", "--ctx_size", "--api-key"])
async def test_arguments_that_would_take_the_engine_from_its_runner_are_refused(state, flag):
    spec = ModelSpec(name="m", source="shared:/m.gguf", profiles=[{"args": [flag, "x"]}])
    with pytest.raises(BadInput, match="model m: `args` cannot hold"):
        await changes.apply(state, "test", ApplyRequest(models=[spec]))


def test_a_misspelt_model_gets_the_nearest_name(db):
    add_model(db, "chat")
    with pytest.raises(NotFound, match="did you mean chat"):
        changes.delete(db, "test", "caht")
