"""Turns root's child into the engine: another user, no new privileges, and a view of the files it needs.

Run as a file: `confine.py SPEC COMMAND...`, where the runner's spec has a `Confinement`. It needs only the
standard library. A folder that is closed to the user and holds something of the engine's is replaced, in a
mount namespace of the engine's own, by one that holds nothing else. No file's owner or mode changes.
"""

import ctypes
import json
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

CANNOT_START = 125
"""The exit status when the last line of output begins with `PREFIX` and says why."""
PREFIX = "llmgw: "

_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_REMOUNT = 1, 2, 4, 32
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None, use_errno=True)


class _CannotStart(Exception):
    """The engine cannot be started as its user. The text says why, and what to do."""


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: Path, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, str(target), kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


@contextmanager
def _acting_as(uid: int) -> Iterator[None]:
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def _links_on(path: Path, found: dict[Path, Path]) -> None:
    """Adds the symbolic links that are followed on the way to `path`."""
    for step in (*reversed(path.parents), path):
        link = step.parent.resolve() / step.name
        if link not in found and link.is_symlink():
            found[link] = link.readlink()
            _links_on(link.parent / found[link], found)


def _closed_above(path: Path, uid: int) -> Path | None:
    # The kernel is asked, since ACLs and file servers have a say besides the mode.
    with _acting_as(uid):
        for folder in reversed(path.parents):
            try:
                os.stat(f"{folder}/.")  # noqa: PTH116
            except PermissionError:
                return folder
            except FileNotFoundError:
                # Inside a replacement, where it has yet to be made.
                break
    return None


def _show(wanted: dict[str, Any]) -> None:
    uid, links = wanted["uid"], dict[Path, Path]()
    writable = {Path(path).resolve() for path in wanted["writable"]}
    paths = set(writable)
    for path in map(Path, wanted["programs"] + wanted["weights"] + wanted["writable"]):
        with suppress(OSError, RuntimeError):
            _links_on(path, links)
            # /root as a program's folder would show nothing, and would hide what else is needed in it.
            if not path.is_dir() or path.stat().st_mode & 0o001 or path.stat().st_uid == uid:
                paths.add(path.resolve(strict=True))
    closed = {path: folder for path in (*paths, *links) if (folder := _closed_above(path, uid))}
    if not closed:
        return
    try:
        _checked(_libc.unshare(_CLONE_NEWNS))
        _mount("none", Path("/"), "", _MS_REC | _MS_SLAVE)
    except OSError as error:
        raise _CannotStart(
            f"{min(closed.values())} is closed to the user {wanted['user']}, and this machine allows no mount "
            f"namespace to get past it ({error.strerror}); set `engine_user: root` in agent.yaml"
        ) from None
    handles = {path: os.open(path, os.O_PATH) for path in sorted(paths & closed.keys())}
    covered: set[Path] = set()
    for path in sorted(closed):
        # Again, since a folder that has been shown may have a closed one inside.
        if (folder := _closed_above(path, uid)) and folder not in covered:
            _mount("tmpfs", folder, "tmpfs", _MS_NOSUID | _MS_NODEV, "mode=755,size=1m")
            covered.add(folder)
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path in links:
                path.symlink_to(links[path])
            elif Path(f"/proc/self/fd/{handles[path]}").is_dir():
                path.mkdir()
            else:
                path.touch()
        elif path not in writable:
            continue
        if path in handles:
            _mount(f"/proc/self/fd/{handles[path]}", path, "", _MS_BIND | _MS_REC)
            kept = os.statvfs(path).f_flag & os.ST_NOEXEC
            access = 0 if path in writable else _MS_RDONLY
            _mount("none", path, "", _MS_REMOUNT | _MS_BIND | _MS_NOSUID | _MS_NODEV | kept | access)


def _become(wanted: dict[str, Any], command: list[str], variables: dict[str, str]) -> None:
    user, workdir, umask = wanted["user"], Path.cwd(), os.umask(0o022)
    os.setgroups(wanted["groups"])
    os.setgid(wanted["gid"])
    _show(wanted)
    os.umask(umask)
    # RDMA pins its buffers, and only root may raise the limit.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    os.setuid(wanted["uid"])
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    # By name, so that `..` no longer leads into the folder that was replaced.
    os.chdir(workdir)
    for path in wanted["weights"]:
        if not os.access(path, os.R_OK):
            raise _CannotStart(
                f"the user {user}, whom engines run as, cannot read {path}; "
                "let that user read it, or name another as `engine_user` in agent.yaml"
            )
    # Python ignores these, and the engine would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, os.environ | variables)
    except OSError as error:
        raise _CannotStart(f"the user {user} cannot run {command[0]}: {error.strerror}") from None


def main() -> None:
    spec = json.loads(Path(sys.argv[1]).read_bytes())
    wanted = spec["confinement"]
    variables = {name: spec["env"][name] for name in spec.get("secrets", ())}
    try:
        _become(wanted, sys.argv[2:], variables)
    except _CannotStart as error:
        print(f"{PREFIX}{error}")
    except OSError as error:
        print(f"{PREFIX}cannot switch to the user {wanted['user']}: {error}; see `engine_user` in agent.yaml")
    sys.exit(CANNOT_START)


if __name__ == "__main__":
    main()
