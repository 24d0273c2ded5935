"""The unprivileged user that a root agent's engines run as, and the files that they must reach."""

import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llmgw.host.programs import system_user
from llmgw.proto.confinement import Confinement
from llmgw.util.files import private_dir

DEFAULT = "llmgw-engine"
VARIABLE = "LLMGW_ENGINE_USER"
_MOST_LINKS = 40


def find_or_make(configured: str | None) -> pwd.struct_passwd | None:
    """None when engines run as the agent's own user."""
    if os.geteuid():
        return None
    name = configured or os.environ.get(VARIABLE) or DEFAULT
    user = system_user(name, "make it for the engines, or set `engine_user` in agent.yaml")
    return user if user.pw_uid else None


def own_folder(path: Path, user: pwd.struct_passwd | None) -> Path:
    """Its parent must be root's. Only the folder changes hands: what the engine left in it is never touched."""
    private_dir(path)
    if user:
        os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)
    return path


def _groups(user: pwd.struct_passwd) -> list[int]:
    groups = set(os.getgrouplist(user.pw_name, user.pw_gid))
    # Some distributions keep the GPUs for the group `video`.
    with suppress(OSError):
        groups.add(Path("/dev/nvidiactl").stat().st_gid or user.pw_gid)
    return sorted(groups)


def _needed_by(program: Path) -> Iterator[Path]:
    """Its prefix, and those of the programs behind it: a link's target, a script's interpreter."""
    waiting, seen = [program], set[Path]()
    while waiting and len(seen) < _MOST_LINKS:
        if (each := waiting.pop()) in seen or not each.is_file():
            continue
        seen.add(each)
        yield from (each, each.parent)
        if each.parent.name == "bin":
            yield each.parent.parent
            waiting.append(each.with_name("python"))
            with suppress(OSError):
                settings = (each.parent.parent / "pyvenv.cfg").read_text(errors="replace")
                waiting += [Path(home, "python3") for home in re.findall(r"(?m)^home *= *(/.*)$", settings)]
        if each.is_symlink():
            waiting.append(Path(os.path.normpath(each.parent.resolve() / each.readlink())))
        with suppress(OSError), each.open("rb") as file:
            if interpreter := re.match(rb"#! *(/[^\s\0]+)", file.readline(4096)):
                waiting.append(Path(os.fsdecode(interpreter[1])))


def confinement(
    user: pwd.struct_passwd, program: Path, weights: list[Path], writable: list[Path]
) -> Confinement:
    return Confinement(
        user=user.pw_name,
        uid=user.pw_uid,
        gid=user.pw_gid,
        groups=_groups(user),
        programs=sorted(set(map(str, _needed_by(program)))),
        weights=list(map(str, weights)),
        writable=list(map(str, writable)),
    )
