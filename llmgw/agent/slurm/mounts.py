"""What is mounted, read from tables alone, so that no file system is asked."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmgw.util.errors import BadInput

MOUNTS = Path("/proc/self/mounts")
FSTAB = Path("/etc/fstab")


@dataclass(frozen=True)
class Mount:
    """One of the machine's mounts."""

    source: str
    point: Path
    kind: str


def checked(path: str) -> Path:
    """These characters mean something in passwd, exports, a unit or enroot's mounts, and not all can be escaped."""
    if not re.fullmatch(r"/[^\\\"'`$:#]*", path) or not path.isprintable() or path != path.strip():
        raise BadInput(
            f"{path[:200]!r} cannot be used; give an absolute path without quotes or any of \\ $ : #"
        )
    if ".." in Path(path).parts or not Path(path).name:
        raise BadInput(f"{path[:200]!r} cannot be used; give a folder below /, with no `..`")
    return Path("/" + path.lstrip("/"))


def escaped(path: Path) -> str:
    return str(path).replace(" ", "\\040")


def fields(table: Path) -> list[list[str]]:
    """The rows of a file in fstab's format."""
    with suppress(FileNotFoundError):
        rows = [line.split() for line in table.read_bytes().splitlines()]
        return [[_plain(field) for field in row] for row in rows if row and not row[0].startswith(b"#")]
    return []


def _plain(field: bytes) -> str:
    return re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), field).decode(
        errors="replace"
    )


def _table(table: Path) -> dict[Path, Mount]:
    """Of several on one point, the last is the one in view."""
    return {Path(row[1]): Mount(row[0], Path(row[1]), row[2]) for row in fields(table) if len(row) > 2}


def holder(path: Path) -> Mount | None:
    """The mount that `path` lies on. None for the root file system."""
    mounted = _table(MOUNTS)
    return next((mounted[each] for each in (path, *path.parents[:-1]) if each in mounted), None)


def awaited(path: Path) -> Path | None:
    """The point at or above `path` where fstab has a file system that is not mounted."""
    absent = _table(FSTAB).keys() - _table(MOUNTS).keys()
    return next((each for each in (path, *path.parents[:-1]) if each in absent), None)
