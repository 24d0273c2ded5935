"""The releases in a node's install folder, and the link that names the one in use."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import psutil

from llmgw.host import systemd
from llmgw.util.errors import Refused
from llmgw.util.files import locked, sync_folder
from llmgw.util.readable import format_size

UNFINISHED = ".upload."
"""`node add` gives its own unfinished folders this prefix too."""
ABANDONED_AFTER = 7200.0
SPARE = 64 * 2**20
"""Left free, since rolling back has to write too."""
HOOKS = Path("/usr/local/libexec/llmgw")
"""Scripts that other programs run. A release that one of them names is in use."""


class Releases:
    """Unpacks, switches between and removes the releases in a node's install folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / "releases"

    def turn(self) -> AbstractContextManager[int]:
        """Held by whoever changes the link or removes a release."""
        return locked(self.root / "setup.lock")

    def of_program(self, program: str | Path) -> str | None:
        with suppress(ValueError, IndexError):
            return Path(program).resolve().relative_to(self.folder.resolve()).parts[0]
        return None

    def running(self) -> str | None:
        """None if this process runs from a checkout or a wheel."""
        return self.of_program(sys.executable)

    def current(self) -> str | None:
        return self.of_program(self.root / "current")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_dir()

    def need_space(self, size: int) -> None:
        if (free := shutil.disk_usage(self.folder).free) < size + SPARE:
            raise Refused(
                f"{self.root} has {format_size(free)} free and needs {format_size(size + SPARE)}; "
                "free some space there"
            )

    def unpack(self, archive: Path, name: str) -> None:
        """The folder gets its name only when it is whole and on disk, so a name that exists can be trusted."""
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=UNFINISHED) as work:
            (tree := Path(work) / "tree").mkdir()
            # Engines start through the release's Python, whatever this process's umask is.
            tree.chmod(0o755)
            for command in (["tar", "-xzf", str(archive), "-C", str(tree)], ["sync", "-f", str(tree)]):
                done = subprocess.run(command, capture_output=True, errors="replace", check=False)
                if done.returncode:
                    raise Refused(f"cannot unpack {name} in {self.folder}: {done.stderr.strip()[-500:]}")
            with self.turn():
                if not self.has(name):
                    tree.rename(self.folder / name)

    def prepare_link(self, name: str) -> Path:
        """Made ahead, switching needs only a rename, which works on a full disk."""
        link = self.root / f".link.{name}"
        with suppress(FileExistsError):
            link.symlink_to(f"{self.folder.name}/{name}")
        return link

    def switch(self, name: str) -> None:
        if self.current() != name:
            self.prepare_link(name).replace(self.root / "current")
            sync_folder(self.root)

    def newest_first(self) -> list[str]:
        found = sorted(self.folder.glob("[!.]*"), key=lambda path: path.stat().st_ctime, reverse=True)
        return [path.name for path in found]

    def remove_unused(self, kept: Iterable[str | None], older_than: float = 0.0) -> list[str]:
        """Never the current one, one that a process runs from, or one that a hook or a unit names."""
        now, spared = time.time(), {*kept, self.current()}
        for path in self.folder.glob(f"{UNFINISHED}*"):
            with suppress(FileNotFoundError):
                if now - path.stat().st_ctime > ABANDONED_AFTER:
                    shutil.rmtree(path, ignore_errors=True)
        removable = [
            name
            for name in self.newest_first()
            if name not in spared and now - (self.folder / name).stat().st_ctime >= older_than
        ]
        if removable:
            running, texts = self._in_processes(), _hooks()
            removable = [
                name for name in removable if name not in running and f"/releases/{name}/" not in texts
            ]
        for name in removable:
            # Renamed first: a release that has its name is taken to be whole.
            gone = (self.folder / name).rename(self.folder / f"{UNFINISHED}{name}.{time.time_ns()}")
            shutil.rmtree(gone, ignore_errors=True)
            (self.root / f".link.{name}").unlink(missing_ok=True)
        return removable

    def _in_processes(self) -> set[str | None]:
        programs = {process.info["exe"] for process in psutil.process_iter(["exe"])}
        return {self.of_program(program) for program in programs if program}


def _hooks() -> str:
    texts = []
    for path in (*HOOKS.glob("*"), *systemd.UNITS.glob("llmgw-*.service")):
        with suppress(FileNotFoundError, IsADirectoryError):
            texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)
