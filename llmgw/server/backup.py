"""The backup file: a zip of the store, as SQLite whichever database it came from, and of all else that is kept."""

import os
import shutil
import tempfile
import time
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from llmgw import __version__
from llmgw.config.server import ServerConfig
from llmgw.proto.base import Message
from llmgw.server import state
from llmgw.store import schema
from llmgw.store.database import Store
from llmgw.store.snapshot import snapshot
from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import explain, sync_folder

FORMAT = 1
MANIFEST, STORE = "backup.json", "store.db"
NAMED_FILES = {
    "temporal": ("ca", "cert", "key"),
    "gateway": ("certificate", "key"),
    "admin_tls": ("certificate", "key"),
}
"""The keys under each section's `tls`, and under `admin_tls`, that name a file."""
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
# A changed byte can pass for another method of compression, for a password, or for a place outside the file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


class Origin(Message):
    """Says when a backup was taken, and by which release and in which formats."""

    format: int
    release: str
    store_format: str
    taken_at: float


class Manifest(Origin):
    """Holds all of a backup but the store: its origin, the settings and the secrets."""

    settings: dict[str, Any]
    environment: str | None
    admin_token: str
    authority: dict[FileName, str]
    tls: dict[FileName, str]


def settings_of(config: ServerConfig) -> dict[str, Any]:
    """What server.yaml says, with its secrets and without this machine's folders."""
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"state_dir", "cache_dir"})
    # Dumped, these have lost their secrets.
    if config.store:
        settings["store"] = config.store
    if config.temporal and config.temporal.api_key:
        settings["temporal"]["api_key"] = config.temporal.api_key
    if config.sso:
        settings["sso"]["client_secret"] = config.sso.client_secret
        if config.sso.remind:
            settings["sso"]["remind"] = config.sso.remind
    return settings


def authority_files(config: ServerConfig) -> dict[str, str]:
    folder = state.authority_file(config).parent
    return {each.name: each.read_text() for each in folder.glob("[!.]*") if each.is_file()}


def tls_files(config: ServerConfig) -> dict[str, Path]:
    """By their names in a backup."""
    sections = {
        "temporal": config.temporal and config.temporal.secured_by,
        "gateway": config.gateway.tls,
        "admin_tls": config.admin_tls,
    }
    return {
        f"{section}-{key}.pem": path
        for section, keys in NAMED_FILES.items()
        for key in keys
        if (path := getattr(sections[section], key, None))
    }


def _place_of_store(config: ServerConfig) -> Path | str:
    file = state.sqlite_file(config)
    if not state.authority_file(config).exists() or not (file.exists() or config.store):
        raise Refused(
            f"{config.state_dir} holds no cluster to back up; run this on a server, or give --config"
        )
    # Until `move-store` has run, the data is in the file whatever server.yaml says.
    return file if file.exists() or not config.store else config.store


def _check_target(file: Path) -> None:
    if not file.parent.is_dir():
        raise BadInput(f"there is no folder {file.parent}")
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return
    if file.is_file() and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as earlier:
            if MANIFEST in earlier.namelist():
                return
    raise BadInput(f"{file} exists and is not a backup, so it is not replaced; name another file")


def write(
    config: ServerConfig, environment: Path | None, file: Path, safety_copy: Path | None = None
) -> Origin:
    """An earlier backup at `file` is replaced only by a whole one. `safety_copy` stands in for the store."""
    _check_target(file := file.resolve())
    place = _place_of_store(config)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name[:100]}.") as scratch:
        taken_at, packed = time.time(), Path(scratch, "backup")
        if safety_copy:
            if not safety_copy.is_file():
                raise BadInput(f"there is no file {safety_copy}; look in {state.sqlite_file(config).parent}")
            place, taken_at = safety_copy, safety_copy.stat().st_mtime
        with closing(Store(place, migrate=False)) as store:
            store_format = snapshot(store, Path(scratch, STORE))
        manifest = Manifest(
            format=FORMAT,
            release=__version__,
            store_format=store_format,
            taken_at=taken_at,
            settings=settings_of(config),
            environment=environment.read_text() if environment and environment.exists() else None,
            admin_token=config.admin_token_file.read_text(),
            authority=authority_files(config),
            tls={name: path.read_text() for name, path in tls_files(config).items()},
        )
        try:
            _pack(packed, manifest, Path(scratch, STORE))
            packed.replace(file)
        except OSError as error:
            raise explain(error, file) from None
    sync_folder(file.parent)
    return Origin.model_validate(manifest.model_dump())


def _pack(file: Path, manifest: Manifest, store: Path) -> None:
    with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "w+b") as output:
        with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(MANIFEST, manifest.model_dump_json(indent=1))
            store.chmod(0o600)
            archive.write(store, STORE)
        output.flush()
        os.fsync(output.fileno())


def _damaged(file: Path) -> BadInput:
    return BadInput(f"{file} is damaged, or is not what `llmgw server backup` writes; use another copy")


def read_manifest(file: Path) -> Manifest:
    """Reads the whole file, so that damage anywhere in it is found before anything is written."""
    if not file.is_file():
        raise BadInput(f"there is no file {file}; check the path")
    with file.open("rb") as opened:
        try:
            with zipfile.ZipFile(opened) as archive:
                content = archive.read(MANIFEST)
                origin = Origin.model_validate_json(content)
                if origin.format > FORMAT or origin.store_format > schema.HEAD:
                    raise Refused(
                        f"{file} is from a newer llmgw ({origin.release}) than this one ({__version__}); "
                        "install that release here"
                    )
                if archive.testzip() or not archive.getinfo(STORE).file_size:
                    raise _damaged(file)
            manifest = Manifest.model_validate_json(content)
            state.fingerprint_of(manifest.authority["ca.pem"].encode())
        except (*_DAMAGE, OSError, ValidationError):
            raise _damaged(file) from None
    return manifest


def unpack_store(file: Path, target: Path) -> None:
    with zipfile.ZipFile(file) as archive, archive.open(STORE) as packed, target.open("xb") as output:
        shutil.copyfileobj(packed, output)
        output.flush()
        os.fsync(output.fileno())
