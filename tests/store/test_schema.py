import shutil

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from llmgw.server.state import open_existing, open_state
from llmgw.store import holds, routes, schema
from llmgw.store.database import Store
from llmgw.store.tables import metadata
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import daemon_lock


def test_the_migrations_give_the_tables_that_the_code_uses(db):
    assert compare_metadata(MigrationContext.configure(db), metadata) == []


def test_a_store_from_a_newer_release_is_refused(tmp_path):
    with Store(tmp_path / "s.db").writing() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(Refused, match="from a newer llmgw"):
        Store(tmp_path / "s.db")


def test_a_damaged_store_never_reads_as_empty(tmp_path):
    (tmp_path / "s.db").write_bytes(b"not a database" * 100)
    with pytest.raises(Unavailable, match="cannot use the store"):
        Store(tmp_path / "s.db")


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Makes this a release with one more migration, which drops the counters and then does `more`."""

    def release(more=""):
        folder = shutil.copytree(schema.MIGRATIONS, tmp_path / "migrations", dirs_exist_ok=True)
        (folder / "versions" / "9000_next.py").write_text(
            f"from alembic import op\nrevision = '9000'\ndown_revision = {schema.HEAD!r}\n"
            f"def upgrade():\n    op.execute('DELETE FROM counters')\n    {more}\n"
        )
        monkeypatch.setattr(schema, "MIGRATIONS", folder)
        monkeypatch.setattr(schema, "HEAD", "9000")

    return release


def test_a_migration_leaves_a_copy_that_the_earlier_release_opens(state, next_release, monkeypatch):
    with state.store.writing() as db:
        routes.changed(db)
    copy = state.config.state_dir / f"store/llmgw.format-{schema.HEAD}.db"
    next_release()
    open_state(state.config).store.close()
    with state.store.reading() as db:
        assert (schema.format_of(db), routes.revision(db)) == ("9000", 0)
    assert copy.stat().st_mode & 0o777 == 0o600
    assert not list(copy.parent.glob("*partial*"))
    monkeypatch.undo()
    with Store(copy).reading() as db:
        assert routes.revision(db) == 1


def test_nothing_is_migrated_without_the_copy(state, next_release):
    earlier = schema.HEAD
    (state.config.state_dir / f"store/llmgw.format-{earlier}.db").mkdir()
    next_release()
    with pytest.raises(Unavailable, match=r"not migrated, because its safety copy"):
        open_state(state.config)
    with state.store.reading() as db:
        assert schema.format_of(db) == earlier


def test_no_command_migrates_the_store_under_an_earlier_releases_server(state, next_release):
    earlier = schema.HEAD
    next_release()
    with daemon_lock(state.config.server_lock, ""), pytest.raises(Refused, match="is of an earlier release"):
        open_existing(state.config)
    with state.store.reading() as db:
        assert schema.format_of(db) == earlier


def test_a_migration_that_fails_changes_nothing(state, next_release):
    with state.store.writing() as db:
        routes.changed(db)
    earlier = schema.HEAD
    next_release("op.drop_table('holds'); op.execute('SELECT no_such_column')")
    with pytest.raises(Unavailable, match="no_such_column"):
        state.store.migrate()
    with state.store.reading() as db:
        assert (schema.format_of(db), routes.revision(db), holds.every(db)) == (earlier, 1, [])
