"""Making homes. Root writes only in a folder that is still its own, and never in a home that exists."""

import os
import shutil
import stat
from pathlib import Path

from llmgw.agent.slurm import owned, patience, shared
from llmgw.proto.slurm_node import UnixUser
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import remove

SKELETON = Path("/etc/skel")
SECONDS = 60


def make(users: list[UnixUser], folder: Path, state: Path) -> list[str]:
    """Returns notes. Raises while a home is yet to be made, so that it is tried again."""
    if not users:
        return []
    if reason := shared.withholds(folder, state):
        raise Unavailable(f"no home is made in {folder} yet, because {reason}; mount it")
    try:
        return patience.within(SECONDS, "homes", lambda: _make_all(users, folder))
    except TimeoutError:
        raise Unavailable(
            f"homes are still being made in {folder}; if this lasts, check its server"
        ) from None
    except PermissionError:
        raise Refused(
            f"root may not make homes in {folder}; export it to this machine with no_root_squash, or make "
            "each home on the NFS server, owned by the uid that `llmgw ctl accounts list` shows"
        ) from None


def _make_all(users: list[UnixUser], folder: Path) -> list[str]:
    notes, absent = [], []
    for user in users:
        try:
            owner = (folder / user.login).stat().st_uid
        except FileNotFoundError:
            owner = None
        if owner is None and not (folder / user.login).is_symlink():
            absent.append(user)
        elif owner != user.uid:
            notes.append(f"{folder / user.login} exists and is not {user.login}'s, so it was left as it is")
    if absent:
        _secure(folder)
    for user in absent:
        _make(user, folder)
    return notes


def _secure(folder: Path) -> None:
    """Makes the folder, and refuses it if a user could swap it, or a home in it, for a link."""
    for step in (*reversed(folder.parents), folder):
        if not os.path.lexists(step):
            owned.folder(step)
        found = step.lstat()
        if stat.S_ISLNK(found.st_mode) and found.st_uid == 0:
            _secure(step.parent.resolve() / step.readlink())
        elif found.st_uid != 0 or (found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX):
            raise Refused(
                f"no home is made in {folder}, because others than root can replace what is in {step}; "
                "make it a folder of root's, with `chmod go-w` or `chmod +t`"
            )


def _make(user: UnixUser, folder: Path) -> None:
    """Under another name until it is whole, so that a crash leaves no home that root owns."""
    draft = folder / f".llmgw-{user.login}"
    # It follows no link.
    remove(draft)
    draft.mkdir(mode=0o700)
    home = draft / "home"
    if SKELETON.is_dir():
        shutil.copytree(SKELETON, home, symlinks=True, copy_function=shutil.copy)
    home.mkdir(exist_ok=True)
    home.chmod(0o700)
    for path in (*home.rglob("*"), home):
        os.lchown(path, user.uid, user.uid)
    home.rename(folder / user.login)
    draft.rmdir()
    if restorecon := shutil.which("restorecon"):
        patience.run(restorecon, "-R", folder / user.login, fix="check SELinux's policy")
