"""The files that llmgw writes among the machine's own, and how it tells them apart."""

import os
import pwd
from pathlib import Path

from llmgw.slurm.conf import HEADER
from llmgw.util.files import write_atomic


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.before-llmgw")


def is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(HEADER.encode())


def _set_access(path: Path, mode: int, owner: str) -> None:
    user = pwd.getpwnam(owner)
    path.chmod(mode)
    os.chown(path, user.pw_uid, user.pw_gid)


def folder(path: Path, mode: int = 0o755, owner: str = "root") -> None:
    """Whatever the agent's umask."""
    if not path.is_dir():
        folder(path.parent)
        path.mkdir()
    elif owner == "root":
        return
    _set_access(path, mode, owner)


def set_aside(path: Path) -> None:
    if path.exists():
        path.replace(_aside(path))


def write(path: Path, content: bytes, mode: int, owner: str) -> bool:
    """Whether the content changed."""
    folder(path.parent)
    changed = not path.exists() or path.read_bytes() != content
    if changed:
        write_atomic(path, content, mode)
    _set_access(path, mode, owner)
    return changed


def put(path: Path, text: str, mode: int = 0o644, owner: str = "root") -> bool:
    """Writes text that starts with the header, and keeps a file that was there for `take_away`."""
    if not is_ours(path):
        set_aside(path)
    return write(path, text.encode(), mode, owner)


def put_back(path: Path) -> None:
    if _aside(path).exists():
        _aside(path).replace(path)
    else:
        path.unlink(missing_ok=True)


def take_away(path: Path) -> None:
    if is_ours(path) or not path.exists():
        put_back(path)
