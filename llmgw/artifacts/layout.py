"""Puts received weights where an engine can load them."""

import errno
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llmgw.artifacts import file_kinds
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.tree import open_regular, plain_name
from llmgw.proto.base import Message
from llmgw.proto.weights import Adapter, ServedFiles, ServedWeights, Source, SourceFile, Weights
from llmgw.util.errors import BadInput, NotFound, Unavailable
from llmgw.util.files import exclusive, explained

SPLIT = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The names of all parts of the GGUF model that `name` belongs to, in order."""
    if not (match := SPLIT.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


class FileSet(Message):
    """Pinned files that are fetched and laid out together: a model's, a projector or an adapter's."""

    source: str
    format: Literal["gguf", "safetensors"]
    files: list[SourceFile]
    named_file: str | None = None
    """What a local source ends with if it names a file. The files are then beside it, and not inside."""
    converted_to: str | None = None
    base_head_size: int = 0
    """For an adapter that is converted."""
    converted_size: int | None = None

    @classmethod
    def of(cls, pinned: Weights | Adapter) -> "FileSet":
        first = pinned.files[0].name if pinned.format == "gguf" and pinned.files else None
        return cls(source=pinned.source, format=pinned.format, files=pinned.files, named_file=first)

    def originals(self) -> dict[str, Path]:
        """Where each file of a local source is, by its name."""
        path = Path(Source.parse(self.source).location)
        folder = path.parent if self.named_file == path.name and not os.path.isdir(path) else path  # noqa: PTH112
        return {file.name: folder / file.name for file in self.files}

    def blob_name(self, file: SourceFile) -> str:
        """A blob's name has no folder, and a checkpoint can have a config.json in several."""
        folder, _, name = file.name.rpartition("/")
        if folder and self.format == "safetensors":
            return f"{hashlib.sha256(folder.encode()).hexdigest()[:12]}-{name[-200:]}"
        return name

    def place(self, file: SourceFile) -> str:
        """Where a checkpoint's file goes in its folder. The engines find tensors only by their suffix."""
        return f"{file.name}.safetensors" if file.misnamed else file.name


@dataclass(frozen=True)
class LaidOut:
    """The paths that an engine is given."""

    entry: Path
    """A checkpoint's folder, or a GGUF model's first part."""
    projector: Path | None
    adapters: dict[str, Path]
    """By the name that clients call each by."""
    files: list[Path]
    """All that the engine's user must be able to read."""
    digests: dict[Path, str]
    """Of the files that came from the cache."""


def lay_out(cache: Cache, served: ServedWeights, folder: Path) -> LaidOut:
    entry = _place(cache, served, folder)
    files = _files_of(served, entry, folder)
    projector = None
    if served.projector and served.projector.startswith("/"):
        projector = Path(served.projector)
        _check_shared(projector)
        files.append(projector)
    elif served.projector:
        if served.projector not in [blob.name for blob in served.blobs]:
            raise BadInput(f"{served.projector!r} is not among the model's files")
        projector = folder / served.projector
    adapters, digests = {}, _digests_of(served, folder)
    for number, (name, adapter) in enumerate(sorted(served.adapters.items())):
        # An adapter's name is the user's text, and no file of a model starts with a dot.
        own_folder = folder / f".adapter-{number}"
        adapters[name] = _place(cache, adapter, own_folder)
        files += _files_of(adapter, adapters[name], own_folder)
        digests |= _digests_of(adapter, own_folder)
    return LaidOut(entry, projector, adapters, files, digests)


def _digests_of(served: ServedFiles, folder: Path) -> dict[Path, str]:
    return {folder / served.places.get(blob.name, blob.name): blob.sha256 for blob in served.blobs}


def _files_of(served: ServedFiles, entry: Path, folder: Path) -> list[Path]:
    """Each file as well as its folder, since any of them may be a link to somewhere else."""
    if served.shared_files:
        return [entry, *(entry / name for name in served.shared_files)]
    if not served.blobs:
        return [Path(part) for part in parts_of(str(entry))]
    return [folder, *(folder / served.places.get(blob.name, blob.name) for blob in served.blobs)]


def _place(cache: Cache, served: ServedFiles, folder: Path) -> Path:
    if served.shared_files:
        for name, size in served.shared_files.items():
            _check_size(Path(served.entry, name), size)
        return Path(served.entry)
    if served.entry.startswith("/"):
        for part in parts_of(served.entry):
            _check_shared(Path(part))
        return Path(served.entry)
    if served.entry not in [".", *(blob.name for blob in served.blobs)]:
        raise BadInput(f"{served.entry!r} is not among the model's files")
    if outside := [place for place in served.places.values() if not plain_name(place)]:
        raise BadInput(f"{outside[0]!r} is not inside the model's folder")
    with exclusive(folder / ".lock", lambda: None), explained(folder):
        for blob in served.blobs:
            if not cache.has(blob):
                raise Unavailable(f"{blob.name} is not in the cache {cache.root}; receive it first")
            place = folder / served.places.get(blob.name, blob.name)
            place.parent.mkdir(parents=True, exist_ok=True)
            _link(cache.path(blob.sha256), place)
    return folder / served.entry


def _link(stored: Path, name: Path) -> None:
    if name.exists() and name.samefile(stored):
        return
    fresh = name.with_name(".link")
    fresh.unlink(missing_ok=True)
    try:
        # A hard link keeps the model loadable when the cache is emptied.
        fresh.hardlink_to(stored)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP, errno.EROFS):
            raise
        fresh.symlink_to(stored)
    fresh.replace(name)


def _open_shared(path: Path) -> int:
    try:
        return open_regular(path)
    except NotFound:
        raise NotFound(
            f"{path} is not on this node; mount the shared folder here, or use a file: source"
        ) from None


def _check_size(path: Path, size: int) -> None:
    with os.fdopen(_open_shared(path), "rb") as file:
        if os.fstat(file.fileno()).st_size != size:
            raise BadInput(f"{path} on this node is not the file that was applied; check the mount")


def _check_shared(path: Path) -> None:
    with os.fdopen(_open_shared(path), "rb") as file, explained(path):
        head = file.read(file_kinds.HEAD)
    if file_kinds.kind_of(head) != "gguf":
        raise BadInput(f"{path} {file_kinds.mistake(head, 'is not a GGUF file')}")
