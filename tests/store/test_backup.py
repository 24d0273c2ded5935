import json
import re
import subprocess
import sys
import threading
import zipfile
from contextlib import closing

import pytest
from sqlalchemy import select
from typer.testing import CliRunner

from llmgw.cli.config import load_config
from llmgw.cli.main import app
from llmgw.cli.server import settings_at
from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.server import backup
from llmgw.server.restore import restore
from llmgw.server.state import open_state
from llmgw.store import events, refresh_tokens, restores, routes, schema, snapshot
from llmgw.store.tables import metadata
from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import daemon_lock
from tests.fixtures.state import fill
from tests.store.test_schema import next_release as next_release

RENEWED = {
    "servers",
    "report_streams",
    "sign_ins",
    "restores",
    "restore_nodes",
    "events",
    "certified_keys",
    "gateway_workers",
    "refresh_tokens",
}


@pytest.fixture
def file(state, tmp_path):
    backup.write(state.config, None, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture
def local(tmp_path, monkeypatch):
    """A state on SQLite, for what does not depend on the database."""
    monkeypatch.setenv("LLMGW_CACHE", str(tmp_path / "cache"))
    with closing((state := open_state(ServerConfig(state_dir=tmp_path / "old"))).store):
        backup.write(state.config, None, tmp_path / "backup")
        yield state


def restore_to(folder, file, text=None):
    folder.mkdir(exist_ok=True)
    if text is not None:
        (folder / "server.yaml").write_text(f"state_dir: state\n{text}")
    return restore(file, *settings_at(folder / "server.yaml"))[1]


def rows(store):
    with store.reading() as db:
        tables = (table for name, table in metadata.tables.items() if name not in RENEWED)
        return {table.name: sorted(map(repr, db.execute(select(table)))) for table in tables}


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and ".lock" not in path.name)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def rewritten(file, **changes):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(new := file.with_name("other"), "w") as archive:
        archive.writestr(backup.MANIFEST, json.dumps(json.loads(old.read(backup.MANIFEST)) | changes))
        archive.writestr(backup.STORE, old.read(backup.STORE))
    return new


@pytest.mark.parametrize("target", ["sqlite", pytest.param("postgresql", marks=pytest.mark.real)])
def test_a_restore_on_either_database_has_every_row_and_secret(state, tmp_path, request, target):
    with state.store.writing() as db:
        fill(db, state)
    backup.write(state.config, None, file := tmp_path / "backup")
    assert file.stat().st_mode & 0o777 == 0o600
    url = request.getfixturevalue("postgres").database() if target == "postgresql" else "null"
    config = restore_to(tmp_path / "new", file, f"store: {url}\n")
    with closing(open_state(config).store) as store:
        assert (store.shared, rows(store)) == (target == "postgresql", rows(state.store))
        with store.writing() as db:
            assert restores.held(db).everything
            assert refresh_tokens.holders(db) == set()
            events.record(db, "ann", "the numbers of events go on")
    assert files_in(config.state_dir / "authority") == files_in(state.config.state_dir / "authority")
    assert config.admin_token_file.read_text() == state.config.admin_token_file.read_text()
    assert config.state_dir.stat().st_mode & 0o077 == 0


def test_a_backup_is_of_one_moment_and_holds_up_no_writer(state, tmp_path, monkeypatch):
    def write():
        with state.store.writing() as db:
            routes.changed(db)
            events.record(db, "ann", "one with each revision")

    def between_tables(db, tables_in=snapshot.tables_in):
        for table in tables_in(db):
            (writer := threading.Thread(target=write)).start()
            writer.join()
            yield table

    write()
    monkeypatch.setattr(snapshot, "tables_in", between_tables)
    backup.write(state.config, None, tmp_path / "backup")
    config = restore_to(tmp_path / "new", tmp_path / "backup", "store: null\n")
    with closing(open_state(config).store) as store, store.reading() as db:
        written = db.execute(select(metadata.tables["events"]).filter_by(author="ann")).all()
        assert (routes.revision(db), len(written)) == (1, 1)


ON_A_SMALL_DISK = """
import shutil, sqlite3, sys
from pathlib import Path
from llmgw.util.errors import Unavailable
from llmgw.store.database import Store
from llmgw.store.snapshot import snapshot

for name in ("first.db", "second.db"):
    try:
        snapshot(Store(Path(sys.argv[1])), Path("small", name))
    except Unavailable as error:
        print(str(error).rpartition(": ")[2])
    else:
        print(*sqlite3.connect(shutil.copy(Path("small", name), ".")).execute("PRAGMA integrity_check").fetchone())
"""


def test_a_copy_on_a_disk_that_is_nearly_full_is_whole_or_refused(local, tmp_path):
    snapshot.snapshot(local.store, tmp_path / "sample.db")
    (tmp_path / "small").mkdir()
    private = ["unshare", "-Urm", "sh", "-c"]
    mount = f"mount -t tmpfs -o size={(tmp_path / 'sample.db').stat().st_size * 3 // 2} none small"
    if subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("this machine gives no mount namespace")
    script = [f'{mount} && exec "$0" -c "$@"', sys.executable, ON_A_SMALL_DISK, local.store.place]
    done = subprocess.run([*private, *script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["ok", "its disk is full; free some space and try again"], done.stderr


def test_a_migrations_safety_copy_becomes_a_backup_for_the_earlier_release(
    state, tmp_path, next_release, monkeypatch
):
    with state.store.writing() as db:
        fill(db, state)
    before, copy = rows(state.store), state.config.state_dir / f"store/llmgw.format-{schema.HEAD}.db"
    with pytest.raises(BadInput, match="there is no file"):
        backup.write(state.config, None, tmp_path / "backup", copy)
    next_release()
    open_state(state.config).store.close()
    backup.write(state.config, None, tmp_path / "backup", copy)
    monkeypatch.undo()
    config = restore_to(tmp_path / "new", tmp_path / "backup", "store: null\n")
    with closing(open_state(config).store) as store:
        assert rows(store) == before


def test_a_newer_release_backs_up_without_migrating_and_migrates_what_it_restores(
    state, tmp_path, next_release
):
    earlier = schema.HEAD
    next_release()
    assert backup.write(state.config, None, tmp_path / "backup").store_format == earlier
    with state.store.reading() as db:
        assert schema.format_of(db) == earlier
    config = restore_to(tmp_path / "new", tmp_path / "backup", "store: null\n")
    with closing(open_state(config).store) as store, store.reading() as db:
        assert schema.format_of(db) == "9000"


def test_the_settings_come_back_with_their_secrets_and_files_and_the_machines_own_stay(local, tmp_path):
    for name in ("ca", "tls.crt", "tls.key", "server.env"):
        (tmp_path / name).write_text(f"the text of {name}")
    settings = {
        "state_dir": "old",
        "drain_grace": "90s",
        "listen": "127.0.0.1:1",
        "facility": {"budgets": {"rack:r1": "17.3 kW"}},
        "gateway": {"tls": {"certificate": "tls.crt", "key": "tls.key"}},
        "temporal": {"address": "127.0.0.1:1", "api_key": "hush", "tls": {"ca": "ca"}},
    }
    (tmp_path / "server.yaml").write_text(yamlfile.dump(settings))
    backup.write(old := load_config(tmp_path / "server.yaml"), tmp_path / "server.env", tmp_path / "backup")
    for folder, text in ((tmp_path / "bare", None), (tmp_path / "own", "listen: 127.0.0.1:2  # mine")):
        restore_to(folder, tmp_path / "backup", text)
        new = load_config(folder / "server.yaml")
        assert (new.drain_grace, new.facility, new.temporal.api_key) == (90, old.facility, "hush")
        assert (new.state_dir, new.listen) == (folder / "state", f"127.0.0.1:{2 if text else 1}")
        assert new.gateway.tls.key.is_relative_to(folder)
        assert new.gateway.tls.key.read_text() == "the text of tls.key"
        assert new.temporal.tls.ca.read_text() == "the text of ca"
        assert (folder / "server.env").read_text() == "the text of server.env"
        assert (folder / "server.yaml").stat().st_mode & 0o077 == 0
    assert "# mine" in (folder / "server.yaml").read_text()
    joined = "temporal: {address: 127.0.0.1:1, tls: {ca: state/temporal-tls/ca.pem}}"
    ca = restore_to(tmp_path / "back", tmp_path / "backup", joined).temporal.tls.ca
    assert (ca.parent.name, ca.read_text()) == ("temporal-tls", "the text of ca")


def test_a_restore_names_the_old_machines_addresses_that_it_brings_back(local, tmp_path):
    addresses = {"advertise": "old.example", "listen": "192.0.2.1:8080", "agent_listen": "192.0.2.1:7443"}
    backup.write(ServerConfig(state_dir=local.config.state_dir, **addresses), None, tmp_path / "backup")
    (path := tmp_path / "server.yaml").write_text("state_dir: new\nlisten: 192.0.2.2:8080")
    said = (
        CliRunner().invoke(app, ["server", "restore", str(tmp_path / "backup"), "--config", str(path)]).stderr
    )
    assert re.findall("`(.*)` is the old machine's", said) == [
        "agent_listen: 192.0.2.1:7443",
        "advertise: old.example",
    ]


def test_a_backup_that_fails_leaves_the_earlier_one_and_no_other_file_is_replaced(
    local, tmp_path, monkeypatch
):
    (tmp_path / "notes").write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(BadInput, match="is not a backup"):
        backup.write(local.config, None, tmp_path / "notes")
    with pytest.raises(Refused, match="holds no cluster"):
        backup.write(ServerConfig(state_dir=tmp_path / "typo"), None, tmp_path / "backup")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "write", full)
    with pytest.raises(Refused, match="is full"):
        backup.write(local.config, None, tmp_path / "backup")
    stable = {name for name in before if not name.endswith("-shm")}
    assert (after := files_in(tmp_path)).keys() == before.keys()
    assert [name for name in stable if after[name] != before[name]] == []


def test_a_damaged_or_newer_backup_is_refused_before_anything_is_written(local, tmp_path):
    whole, bad = (tmp_path / "backup").read_bytes(), tmp_path / "bad"
    places = range(100, len(whole) - 200, len(whole) // 20)
    flipped = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in places]
    for content in (b"", b"state_dir: x\n", whole[: len(whole) // 2], whole[:-30], *flipped):
        bad.write_bytes(content)
        with pytest.raises(BadInput, match="is damaged"):
            restore_to(tmp_path / "new", bad)
    for newer in ({"format": backup.FORMAT + 1}, {"store_format": "9999"}):
        with pytest.raises(Refused, match=r"from a newer llmgw \(9.0\)"):
            restore_to(tmp_path / "new", rewritten(tmp_path / "backup", release="9.0", **newer))
    assert list((tmp_path / "new").iterdir()) == []


def test_a_state_in_use_is_refused_and_left_as_it_is(local, tmp_path):
    config = restore_to(tmp_path / "new", tmp_path / "backup")
    before = files_in(tmp_path / "new")
    with pytest.raises(Refused, match="holds a cluster's state"):
        restore_to(tmp_path / "new", tmp_path / "backup")
    with daemon_lock(config.state_dir / "server.lock", ""), pytest.raises(Refused, match="a server runs on"):
        restore_to(tmp_path / "new", tmp_path / "backup")
    assert files_in(tmp_path / "new") == before


def test_the_database_that_a_backup_came_from_is_never_written_over(state, file, tmp_path):
    before = rows(state.store)
    if state.store.shared:
        with pytest.raises(Refused, match="is in use, and nothing was restored"):
            restore_to(tmp_path / "new", file)
        assert files_in(tmp_path / "new") == {}
    restore_to(tmp_path / "new", file, "store: null\n")
    with state.store.reading() as db:
        assert restores.get(db) is None
    assert rows(state.store) == before
