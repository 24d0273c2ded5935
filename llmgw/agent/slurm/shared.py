"""The folder that every machine sees: exported over NFS, mounted, or there already."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from llmgw.agent.slurm import mounts, nfs, patience
from llmgw.proto.base import Message
from llmgw.proto.slurm_node import DesiredShare
from llmgw.util.errors import LlmgwError, Unavailable
from llmgw.util.files import explain, private_dir, write_atomic

LOOK_SECONDS = 2.0


class _Record(Message):
    """The last desired share, kept on disk so that nothing is written under a path whose mount is missing."""

    orders: DesiredShare | None = None


def converge(setup: DesiredShare | None, state: Path) -> None:
    """A mount that is in use is never forced: that fails, and is to be tried again."""
    path = mounts.checked(setup.path) if setup else None
    try:
        # First, so that `withholds` knows of the path even if what follows fails.
        write_atomic(private_dir(state) / "shared.json", _Record(orders=setup).model_dump_json())
        if not (setup and setup.role == "export"):
            nfs.unexport()
        nfs.unmount(but=path if setup and setup.role == "mount" else None)
        if setup and path and setup.role == "export":
            nfs.export(path, setup.clients)
        elif setup and path and setup.role == "mount" and setup.source:
            nfs.mount(path, setup.source)
    except TimeoutError:
        raise Unavailable(f"the file system under {path} does not answer; check its server") from None
    except OSError as error:
        raise explain(error) from error


def observe(setup: DesiredShare) -> Literal["exported", "mounted", "missing"]:
    # TimeoutError is an OSError too.
    with suppress(OSError, LlmgwError):
        path = mounts.checked(setup.path)
        if patience.within(LOOK_SECONDS, f"look at {path}", lambda: _there(path, setup)):
            return "exported" if setup.role == "export" else "mounted"
    return "missing"


def withholds(folder: Path, state: Path) -> str | None:
    """Why nothing may be made in `folder` yet: a later mount would hide it."""
    if point := mounts.awaited(folder):
        return f"{point} is in /etc/fstab and is not mounted"
    with suppress(FileNotFoundError, ValidationError):
        setup = _Record.model_validate_json((state / "shared.json").read_bytes()).orders
        if setup and folder.is_relative_to(setup.path) and observe(setup) == "missing":
            return f"the shared path {setup.path} is missing"
    return None


def _there(path: Path, setup: DesiredShare) -> bool:
    # The kernel answers `stat` from its cache, and asks the server for this.
    os.statvfs(path)
    path = path.resolve()
    if not path.is_dir() or mounts.awaited(path):
        return False
    if setup.role == "export":
        return nfs.is_exported(path, setup.clients)
    if setup.role == "mount":
        return nfs.is_mounted(path, setup.source)
    # An empty folder on the root file system is what a mount point looks like before its mount.
    return mounts.holder(path) is not None or any(path.iterdir())
