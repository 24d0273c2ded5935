"""What keeps a large fleet cheap, held by counts. benchmarks/bench_scale.py has the times."""

from contextlib import contextmanager

from sqlalchemy import event

from llmgw.control import installs
from llmgw.control.models import routes
from llmgw.control.planning import fleet
from llmgw.proto.calls import replica_ref
from llmgw.store import nodes, operations, replicas
from tests.support.stored import READY, add_model, add_node, at_once, reconcile, serve_all


@contextmanager
def statements(db):
    seen = []

    def note(_connection, _cursor, statement, *_):
        seen.append(statement)

    event.listen(db, "before_cursor_execute", note)
    yield seen
    event.remove(db, "before_cursor_execute", note)


def fill(db, state, size):
    for number in range(size):
        add_node(db, f"n{number}")
    add_model(db, replicas=size)
    reconcile(db, state)
    serve_all(db)
    assert [each.phase for each in replicas.every(db)] == ["serving"] * size


def test_what_looks_at_the_whole_fleet_asks_no_more_queries_of_a_larger_one(db, state):
    counts = []
    for size in (2, 12):
        fill(db, state, size)
        with statements(db) as seen:
            at_once(db, installs.prepare_retry, state.config, 300)
            routes.table(db)
            fleet.snapshot(db, state.config)
        counts.append(len(seen))
    assert counts[0] == counts[1] > 0


def test_only_rows_that_changed_are_parsed_again(db, state):
    fill(db, state, 2)
    (changed, same), (moved, stayed) = replicas.every(db), nodes.every(db)
    replicas.set_status(db, changed.id, changed.nodes[0], READY.model_copy(update={"port": 9}))
    add_node(db, moved.id, address="127.0.0.9")
    assert replicas.get(db, changed.id).shards[0].status.port == 9
    assert replicas.get(db, same.id) is same
    addresses = {id: machine.address for id, machine in nodes.machines(db).items()}
    assert addresses == {moved.id: "127.0.0.9", stayed.id: "127.0.0.1"}
    assert nodes.get(db, stayed.id).machine is stayed.machine


def test_a_change_that_is_rolled_back_is_not_remembered(db, state):
    fill(db, state, 1)
    (replica,) = replicas.every(db)
    with db.begin_nested() as dry_run:
        replicas.stop(db, replica.id, "a dry run")
        assert replicas.get(db, replica.id).phase == "stopping"
        dry_run.rollback()
    assert replicas.get(db, replica.id).phase == "serving"


def test_replicas_that_are_gone_take_no_memory(db, state):
    fill(db, state, 3)
    first, *others = replicas.every(db)
    replicas.forget(db, [each.id for each in others])
    fleet.snapshot(db, state.config)
    assert list(replicas._parsed._known) == [first.id]


def test_a_workflow_hears_of_a_restart_but_not_of_the_first_load_that_it_asked_for(db, state):
    add_node(db, "n1")
    add_model(db)
    reconcile(db, state)
    (replica,) = replicas.every(db)

    def wakes(shown):
        before = operations.get(db, replica_ref(replica.id).id).generation
        replicas.set_status(db, replica.id, "n1", READY.model_copy(update={"state": shown}))
        assert replicas.get(db, replica.id).shards[0].status.state == shown
        return operations.get(db, replica_ref(replica.id).id).generation > before

    assert [wakes(shown) for shown in ("loading", "ready", "loading")] == [False, True, True]
