"""Every format that a release has had is opened, migrated and used. `python -m tests.fixtures` records one."""

import json
import re
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, insert, select

from llmgw.control.models import routes
from llmgw.control.planning import fleet
from llmgw.placement.planner import plan
from llmgw.store import events, keys, machines, models, operations, schema, servers, usage
from llmgw.store.database import Store
from llmgw.store.snapshot import tables_in
from llmgw.store.tables import metadata
from llmgw.util.errors import Refused
from tests.fixtures import STATES
from tests.support.admin import Listener
from tests.support.slurm_steps import advance_handover, advance_slurm

FILES = sorted(STATES.glob("*.sql"))
LISTS = (
    "nodes facility models replicas operations slurm slurm/schedules accounts tokens keys key-allowances "
    "usage events export restore"
)


def load(file, path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(file.read_text())
    return Store(path, migrate=False)


@pytest.fixture(params=FILES, ids=lambda file: file.stem)
def old(request, tmp_path):
    with closing(load(request.param, tmp_path / "old.db")) as store:
        yield store


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.real)])
def left_behind(request, old):
    """As the release of that format left it, on each database."""
    if request.param == "sqlite":
        yield old
        return
    with closing(Store(request.getfixturevalue("postgres").database(), migrate=False)) as store:
        with old.reading() as source, store.writing() as target:
            schema.migrator(schema.format_of(source))(target)
            for table in tables_in(source):
                target.execute(insert(table), [dict(row) for row in source.execute(select(table)).mappings()])
            target.execute(select(func.setval("events_id_seq", 10**6)))
        yield store


@pytest.fixture
def state(tmp_path):
    from llmgw.config.server import ServerConfig
    from llmgw.server.state import open_state

    cluster = open_state(ServerConfig(state_dir=tmp_path / "state", cache_dir=tmp_path / "cache"))
    cluster.store.close()
    return cluster


def test_every_format_has_a_stored_state():
    formats = {path.name[:4] for path in (schema.MIGRATIONS / "versions").glob("[0-9]*.py")}
    assert {file.stem for file in FILES} == formats, "run `python -m tests.fixtures state`"


def test_a_stored_state_fills_every_table_and_holds_no_secret_or_local_path(old, request):
    with old.reading() as db:
        empty = [table.name for table in tables_in(db) if not db.execute(select(table)).first()]
    assert empty == [], "give each a row in tests/fixtures/state.py"
    text = request.node.callspec.params["old"].read_text()
    assert re.findall(r"PRIVATE KEY|llmgw-[\w-]{30,}|/(?:tmp|home|root|work)/", text) == []


async def test_a_stored_state_is_migrated_and_everything_in_it_can_be_read_and_carried_on(left_behind, state):
    left_behind.migrate()
    with left_behind.writing() as db:
        assert compare_metadata(MigrationContext.configure(db), metadata) == [], "a migration is missing"
        (route,) = [route for route in routes.table(db).routes if route.replicas]
        assert (route.model, route.replicas[0].node) == ("chat", "gpu-serving")
        assert plan(fleet.snapshot(db, state.config), time.time()).stop == ()
        assert "lent" in advance_handover(db, "gpu-lent").words
        assert advance_slurm(db).behind
        assert machines.get(db, "127.0.0.9").login.user == "ops"
        assert [server.name for server in servers.every(db)] == ["head"]
        assert {"hold/rack:r2", "drain/gpu-sick"} <= {each.id for each in operations.running(db)}
    async with Listener(replace(state, store=left_behind)).api() as api:
        seen = {path: (await api.get(f"/{path}")).raise_for_status().json() for path in LISTS.split()}
    assert [path for path, found in seen.items() if not found] == []
    assert [(each["key"], each["prompt_tokens"]) for each in seen["usage"]] == [("app", 2**33)]


def test_a_state_from_a_newer_release_is_refused_and_left_as_it_is(left_behind):
    with left_behind.writing() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(Refused, match="from a newer llmgw"):
        left_behind.migrate()
    with left_behind.reading() as db:
        assert db.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == "9999"


@pytest.mark.parametrize(("limit", "context"), [(131072, 4096), (512, 512)])
def test_a_model_of_format_0001_keeps_the_context_that_it_ran_with(tmp_path, limit, context):
    sizes = dict.fromkeys(("layers", "hidden_size", "heads", "kv_heads", "head_size", "vocabulary"), 8)
    shape = json.dumps({"architecture": "llama", "max_context": limit, **sizes})
    with closing(load(STATES / "0001.sql", tmp_path / "old.db")) as store:
        with store.writing() as db:
            db.exec_driver_sql(
                "UPDATE model_versions SET weights = json_set(weights, '$.shape', json(?))", (shape,)
            )
            for table in ("models", "model_versions"):
                db.exec_driver_sql(
                    f"UPDATE {table} SET spec = json_set(spec, '$.context', 64) WHERE spec ->> 'name' = 'elastic'"
                )
        store.migrate()
        with store.reading() as db:
            for name, expected in (("chat", context), ("elastic", 64)):
                assert (
                    models.require(db, name).spec.context
                    == models.version(db, name, 1).spec.context
                    == expected
                )


def test_a_login_that_had_changed_hands_loses_sight_of_its_former_holder(tmp_path):
    with closing(load(STATES / "0001.sql", tmp_path / "old.db")) as store:
        with store.writing() as db:
            db.exec_driver_sql(
                "INSERT INTO accounts VALUES ('eve', 70100, '', '', 'user', '[]', NULL, 5000, NULL)"
            )
            for name, revoked_at in (("secret", 4000), ("ci", 4000), ("ci", None)):
                db.exec_driver_sql(
                    "INSERT INTO api_keys (sha256, name, prefix, account, origin, created_at, revoked_at) "
                    "VALUES (?, ?, 'sk', 'eve', 'admin', 0, ?)",
                    (f"{name}-{revoked_at}", name, revoked_at),
                )
            for at, key, requests in ((0, "ci", 1), (3600, "secret", 2), (3600, "ci", 4), (7200, "ci", 8)):
                db.exec_driver_sql(
                    "INSERT INTO usage VALUES (3600, ?, 'eve', ?, 'm', ?, 0, 0)", (at, key, requests)
                )
        store.migrate()
        with store.reading() as db:
            assert [(key.name, key.state) for key in keys.every(db, "eve")] == [("ci", "active")]
            assert keys.every(db, "eve")[0].used_at == 7200
            assert [(row.key, row.requests) for row in usage.totals(db, account="eve")] == [("ci", 12)]
            former = usage.totals(db, account="eve~1")
            assert [(row.key, row.requests) for row in former] == [("ci", 1), ("secret", 2)]


def test_the_incidents_that_a_backoff_or_an_upgrade_goes_by_are_carried_over(tmp_path):
    sentences = (
        "replica m-1 failed: the engine exited:\nout of memory",
        "stopping replica m-2: gpu1 no longer has it",
        "stopping replica m-3: scaled down",
        "replica m-4 serves",
    )
    with closing(load(STATES / "0001.sql", tmp_path / "old.db")) as store:
        with store.writing() as db:
            for what in sentences:
                db.exec_driver_sql(
                    "INSERT INTO events (at, author, what, model) VALUES (5, 'llmgw', ?, 'm')", (what,)
                )
        store.migrate()
        with store.reading() as db:
            found = sorted(events.incidents(db, "m", since=0))
    assert found == [("replica_failed", "m-1"), ("replica_vanished", "m-2")]
