"""A model's files, read the same way on the Hub, in a folder and in the cache."""

import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from llmgw.artifacts import file_kinds
from llmgw.proto.weights import SourceFile
from llmgw.util.errors import BadInput, NotFound, Refused
from llmgw.util.files import explained

SMALL_LIMIT = 64 * 2**20
"""The most that is read into memory whole: settings, tokenizers and templates."""
MAX_FILES = 20_000
_MAX_NEIGHBOURS = 1000
_MAX_REMOTE_LOOKS = 4


def quoted(value: object) -> str:
    """A value from a model's files, short and free of control characters, for an error."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 200 else text[:200] + "..."


def plain_name(name: str) -> bool:
    """Whether a path stays inside its tree, is not hidden, and can be shown and stored."""
    return name.isprintable() and all(0 < len(p.encode()) <= 255 and p[0] != "." for p in name.split("/"))


class Tree(ABC):
    """Reads the files of one model by name, wherever they are kept."""

    remote = False
    """Whether each read is a request."""

    def __init__(self, label: str, names: Collection[str]) -> None:
        self.label = label
        self.names = names

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def describe(self, name: str) -> SourceFile:
        """What pins the file."""

    @abstractmethod
    def _read(self, name: str, start: int, count: int) -> bytes: ...

    def check_public(self, name: str) -> None:  # noqa: B027
        """Refuses a file that may be someone else's secret, where its content cannot tell."""

    def read(self, name: str, start: int, count: int) -> bytes:
        """Gives fewer bytes only at the file's end."""
        if name not in self.names:
            raise NotFound(f"{self.label} has no {name}")
        count = min(count, self.size(name) - start)
        return self._read(name, start, count) if count > 0 else b""

    def peek(self, name: str, count: int) -> bytes:
        """The start of a file that may turn out to be no part of the model."""
        return self.read(name, 0, count)

    def of_kind(self, kind: file_kinds.Kind, names: Iterable[str]) -> list[str]:
        """Those of the files that have this kind of content. On the Hub, only the largest few are looked at."""
        if self.remote:
            names = sorted(names, key=self.size, reverse=True)[:_MAX_REMOTE_LOOKS]
        return sorted(name for name in names if self._kind_of(name) == kind)

    def _kind_of(self, name: str) -> file_kinds.Kind:
        try:
            return file_kinds.kind_of(self.peek(name, file_kinds.HEAD))
        except Refused:
            return "other"

    def whole(self, name: str) -> bytes:
        if name in self.names and self.size(name) > SMALL_LIMIT:
            raise BadInput(f"{name} in {self.label} is over the limit of {SMALL_LIMIT // 2**20} MiB")
        return self.read(name, 0, SMALL_LIMIT)

    def json(self, name: str, kind: type = dict, *, optional: bool = False) -> Any:
        if optional and name not in self.names:
            return kind()
        content = self.whole(name)
        try:
            value = json.loads(content)
        except (ValueError, RecursionError):
            value = None
        if value is None or not isinstance(value, kind):
            # The parser's own words can quote the file, which may be a link to a secret.
            why = file_kinds.mistake(content, "is not the JSON that a model has there")
            raise BadInput(f"{name} in {self.label} {why}")
        return value


def open_regular(path: Path) -> int:
    """Opens a regular file. Opening a FIFO would block, and opening a device can act on it."""
    with explained(path):
        try:
            if stat.S_ISREG(path.stat().st_mode):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    return descriptor
                os.close(descriptor)
        except FileNotFoundError:
            raise NotFound(f"{path} does not exist") from None
    raise BadInput(f"{path} is not a regular file, so it cannot be part of a model")


def changed(path: Path) -> Refused:
    return Refused(f"{path} has changed since the model was applied; apply it again to serve the new file")


class LocalTree(Tree):
    """Reads a model's files from this machine's disk.

    It opens each file once, so that what is copied is what was checked, whatever becomes of its name.
    """

    def __init__(self, label: str, paths: Mapping[str, Path]) -> None:
        super().__init__(label, paths.keys())
        self._paths = paths
        self._open: dict[str, int] = {}

    @classmethod
    def of_folder(cls, label: str, folder: Path) -> "LocalTree":
        """The folder and those directly in it, where pooling settings and split GGUF files are kept."""
        paths = {}
        with explained(folder):
            for entry in folder.iterdir():
                inner = entry.is_dir() and plain_name(entry.name) and os.access(entry, os.R_OK | os.X_OK)
                for path in entry.iterdir() if inner else [entry]:
                    if plain_name(name := path.relative_to(folder).as_posix()):
                        paths[name] = path
                    if len(paths) > MAX_FILES:
                        raise BadInput(f"{folder} holds over {MAX_FILES:,} files; name one model's folder")
        return cls(label, paths)

    @classmethod
    def around(cls, path: Path, parts: list[str]) -> "LocalTree":
        """A file, those of its `parts` that are there, and the GGUF files beside it."""
        paths = {path.name: path} | {p: path.with_name(p) for p in parts if path.with_name(p).exists()}
        beside: dict[str, Path] = {}
        # A folder need not be open to listing for a file in it to be read.
        with suppress(OSError):
            listed = islice(path.parent.iterdir(), _MAX_NEIGHBOURS)
            beside = {each.name: each for each in listed if plain_name(each.name)}
        found = cls(str(path.parent), beside).of_kind("gguf", beside)
        return cls(str(path.parent), paths | {name: beside[name] for name in found})

    def __enter__(self) -> "LocalTree":
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _descriptor(self, name: str) -> int:
        if name not in self._open:
            self._open[name] = open_regular(self._paths[name])
        return self._open[name]

    def peek(self, name: str, count: int) -> bytes:
        # It is not kept open, since a folder can hold more files than a process may have open.
        with os.fdopen(open_regular(self._paths[name]), "rb") as file, explained(self._paths[name]):
            # Files under /proc claim to be empty, and reading one can act on it.
            return file.read(min(count, os.fstat(file.fileno()).st_size))

    def size(self, name: str) -> int:
        return os.fstat(self._descriptor(name)).st_size

    def describe(self, name: str) -> SourceFile:
        status = os.fstat(self._descriptor(name))
        return SourceFile(name=name, size=status.st_size, mtime_ns=status.st_mtime_ns)

    def check_public(self, name: str) -> None:
        # The server reads as root, and nodes and engines can read what it copies to the cache. So a link must not
        # lead to a file that whoever made the link could not read.
        status, path = os.fstat(self._descriptor(name)), self._paths[name]
        with explained(path):
            steps = [step.lstat() for step in (path, *path.parents[: name.count("/")])]
        makers = {step.st_uid for step in steps if stat.S_ISLNK(step.st_mode)}
        opened = os.path.samestat(status, steps[0]) or stat.S_ISLNK(steps[0].st_mode)
        if not opened or (makers - {0, status.st_uid} and not status.st_mode & stat.S_IROTH):
            raise BadInput(f"{path} is a link to another user's private file; put a copy in its place")

    def check_unchanged(self, pinned: Iterable[SourceFile]) -> None:
        for file in pinned:
            if file.mtime_ns is None:
                continue
            now = self.describe(file.name)
            if (now.size, now.mtime_ns) != (file.size, file.mtime_ns):
                raise changed(self._paths[file.name])

    def _read(self, name: str, start: int, count: int) -> bytes:
        with explained(self._paths[name]):
            return os.pread(self._descriptor(name), count, start)
