"""Makes a server's state and settings from a backup. It replaces nothing that exists."""

import copy
import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sqlalchemy import inspect

from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.control.restore import waiting
from llmgw.server import backup, state, units
from llmgw.server.backup import Manifest
from llmgw.store import move
from llmgw.store.database import Store
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import daemon_lock, locked, private_dir, sync_folder, write_atomic

_TLS = "restored-tls"
_SIGNS_OF_A_CLUSTER = ("store", "authority", "pki")


def restore(file: Path, path: Path, own: ServerConfig) -> tuple[Manifest, ServerConfig]:
    """`own` is what the `server.yaml` at `path` says, or will. It gains the keys that it lacks."""
    manifest = backup.read_manifest(file)
    text = _settings(manifest, path, own)
    name = f"{path}, with the backup's settings added"
    config = yamlfile.parse(text, ServerConfig, name=name, folder=path.parent)
    root = private_dir(config.state_dir)
    running = f"a server runs on {root}, and nothing was restored; stop it and move that folder away"
    with daemon_lock(config.server_lock, running), locked(config.setup_lock):
        _refuse_if_in_use(config)
        with tempfile.TemporaryDirectory(dir=root, prefix=".restoring.") as scratch, ExitStack() as undo:
            staged = config.model_copy(update={"state_dir": Path(scratch)})
            _stage(file, manifest, staged)
            _write_settings(path, text, manifest, undo)
            if config.store:
                _to_postgres(staged, config.store)
            undo.pop_all()
            _bring_back_tls(manifest, config)
            # The authority comes last. Without it no node gets in, so half a restore can stop nothing.
            for part in sorted(Path(scratch).iterdir(), key=lambda part: part.name == "authority"):
                part.replace(root / part.name)
                sync_folder(root)
    state.open_state(config).store.close()
    return manifest, config


def _settings(manifest: Manifest, path: Path, own: ServerConfig) -> bytes:
    said = own.model_fields_set if path.exists() else set()
    wanted: dict[str, Any] = {"state_dir": str(own.state_dir)} if not path.exists() else {}
    added = wanted | {
        key: copy.deepcopy(value) for key, value in manifest.settings.items() if key not in said
    }
    for section, keys in backup.NAMED_FILES.items():
        for key in keys:
            if section in added and (name := f"{section}-{key}.pem") in manifest.tls:
                files = added[section] if section == "admin_tls" else added[section]["tls"]
                files[key] = str(own.state_dir / _TLS / name)
    return yamlfile.with_keys(path.read_bytes() if path.exists() else b"", added)


def _refuse_if_in_use(config: ServerConfig) -> None:
    for name in _SIGNS_OF_A_CLUSTER:
        if (folder := config.state_dir / name).exists() and any(folder.iterdir()):
            raise Refused(
                f"{config.state_dir} holds a cluster's state, and nothing was restored; "
                "stop its server and gateway and move the folder away, or use another `state_dir`"
            )
    if config.store is None:
        return
    fix = "name an empty database as `store` in server.yaml, or write `store: null` for SQLite"
    try:
        with closing(Store(config.store, migrate=False)) as store, store.reading() as db:
            if inspect(db).get_table_names():
                raise Refused(f"{store.place} is in use, and nothing was restored; {fix}")
    except Unavailable as error:
        raise Refused(f"{error}. Nothing was restored; {fix}") from None


def _stage(file: Path, manifest: Manifest, staged: ServerConfig) -> None:
    private_dir((copied := state.sqlite_file(staged)).parent)
    backup.unpack_store(file, copied)
    with closing(Store(copied)) as store, store.writing() as db:
        waiting.begin(db, manifest.taken_at)
    write_atomic(staged.admin_token_file, manifest.admin_token)
    for name, content in manifest.authority.items():
        write_atomic(private_dir(state.authority_file(staged).parent) / name, content)


def _write_settings(path: Path, text: bytes, manifest: Manifest, undo: ExitStack) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        undo.callback(path.unlink, missing_ok=True)
    elif (earlier := path.read_bytes()) != text:
        undo.callback(write_atomic, path, earlier, path.stat().st_mode & 0o777)
    if not path.exists() or path.read_bytes() != text:
        # Only for its owner, since it may hold the store's password and Temporal's key.
        write_atomic(path.resolve(), text)
    environment = units.environment_file(path)
    if manifest.environment is not None and not os.path.lexists(environment):
        undo.callback(environment.unlink, missing_ok=True)
        write_atomic(environment, manifest.environment)


def _bring_back_tls(manifest: Manifest, config: ServerConfig) -> None:
    """Also where settings that were kept name files of a state directory that is gone, as `join` writes them."""
    for name, path in backup.tls_files(config).items():
        if name in manifest.tls and path.is_relative_to(config.state_dir) and _is_free(path):
            private_dir(path.parent)
            write_atomic(path, manifest.tls[name])


def _is_free(path: Path) -> bool:
    return path.parent.name == _TLS or not os.path.lexists(path)


def _to_postgres(staged: ServerConfig, url: str) -> None:
    copied = state.sqlite_file(staged)
    with closing(Store(copied)) as old, closing(Store(url, migrate=False)) as new:
        move.move(old, new)
    for part in copied.parent.iterdir():
        part.unlink()
    write_atomic(state.postgres_mark(staged), f"{new.place}\n")
