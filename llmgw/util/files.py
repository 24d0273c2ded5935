"""Reading, locking and writing files. A crash or a full disk leaves a file's old content whole."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llmgw.util import spares
from llmgw.util.errors import LlmgwError, Refused, Unavailable

CHUNK = 2**20
# What a network, or a file system across one, gives while its other end is away.
_PASSING = (
    errno.ETIMEDOUT,
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.ECONNABORTED,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ESTALE,
)


def explain(error: OSError | LlmgwError, path: Path | None = None) -> LlmgwError:
    """Turns a file system error into words for the operator. One of llmgw's own has them already."""
    if isinstance(error, LlmgwError):
        return error
    where = path or error.filename or "a file"
    if spares.is_full(error):
        return Refused(f"the disk that holds {where} is full; free some space and try again")
    if error.errno in (errno.EACCES, errno.EPERM):
        return Refused(f"permission denied for {where}; use sudo, or a place that this user may use")
    kind = Unavailable if error.errno in _PASSING else Refused
    return kind(f"cannot use {where}: {error.strerror or error}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Raises what `explain` makes of any file system error in the block."""
    try:
        yield
    except OSError as error:
        raise explain(error, path) from error


def read_file(path: Path, offset: int = 0) -> Iterator[bytes]:
    with explained(path), path.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(CHUNK):
            yield chunk


def size_of(path: Path) -> int | None:
    """None if there is no such file."""
    with explained(path), suppress(FileNotFoundError):
        return path.stat().st_size
    return None


def remove(path: Path) -> None:
    """Removes a file, a link or a whole folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_system_file(file: Path) -> str:
    """The short text of a file that the system keeps, or nothing where it is absent or cannot be read."""
    try:
        return file.read_text(errors="replace").strip()[:256]
    except OSError:
        return ""


def private_dir(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_atomic(path: Path, content: str | bytes, mode: int = 0o600) -> None:
    """On a full disk it succeeds only for a file that `spares.reserve` was called for."""
    data, reserved = content.encode() if isinstance(content, str) else content, spares.is_reserved(path)
    try:
        _write_and_rename(path, data, mode)
    except OSError as error:
        if not spares.is_full(error):
            raise
        if reserved:
            with suppress(OSError):
                spares.replace(path, data, mode)
                return
        raise OSError(error.errno, error.strerror, str(path)) from None
    if reserved:
        spares.reserve(path)


def _write_and_rename(path: Path, data: bytes, mode: int) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            os.fchmod(descriptor, mode)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Without this, a power cut can bring an old name back after the caller has acted on the new one."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Excludes other threads and processes. Without `wait`, raises `BlockingIOError` if it is held."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def exclusive(path: Path, beat: Callable[[], None]) -> Iterator[None]:
    """Excludes other threads and processes, and calls `beat` for as long as it waits."""
    with explained(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while True:
            with explained(path), suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            beat()
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def daemon_lock(path: Path, otherwise: str) -> Iterator[None]:
    """Holds `path`'s lock for the life of a daemon, or refuses with `otherwise`."""
    with ExitStack() as held:
        with locked(_turn_of(path)):
            try:
                held.enter_context(locked(path, wait=False))
            except BlockingIOError:
                raise Refused(otherwise) from None
        yield


def in_use(path: Path) -> bool:
    """Whether a daemon holds `path` through `daemon_lock`."""
    if not path.exists():
        return False
    # Looking means taking the lock for a moment. The turn keeps a starting daemon from meeting that moment.
    with locked(_turn_of(path)):
        try:
            with locked(path, wait=False):
                return False
        except BlockingIOError:
            return True


def _turn_of(path: Path) -> Path:
    return path.with_name(path.name + ".turn")
