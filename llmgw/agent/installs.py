"""The engines that are installed on a node. Each version has its own prefix; a record names the one in use."""

import stat
from itertools import chain
from pathlib import Path

from llmgw.proto.base import Message
from llmgw.util.files import write_atomic


class Install(Message):
    """Records which install of an engine is in use on this node."""

    version: str
    build: str | None = None
    asked: str | None = None
    """The version as the server named it, which may be a range."""
    prefix: str
    """A folder beside this record."""


class Installs:
    """Finds this node's installs of engines, and switches from one to the next."""

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir / "engines"

    def prefix(self, engine: str, name: str) -> Path:
        return self._root / engine / name

    def current(self) -> dict[str, Install]:
        found = {
            record.parent.name: Install.model_validate_json(record.read_bytes())
            for record in self._root.glob("*/current.json")
        }
        return {engine: each for engine, each in found.items() if self.prefix(engine, each.prefix).is_dir()}

    def open_to_all(self, engine: str, name: str) -> None:
        """Engines run as another user, who must read an install whatever the umask was, and not change it."""
        prefix = self.prefix(engine, name)
        for path in chain((self._root, prefix.parent, prefix), prefix.rglob("*")):
            mode = path.lstat().st_mode
            wanted = 0o755 if stat.S_ISDIR(mode) or mode & 0o100 else 0o644
            if not stat.S_ISLNK(mode) and stat.S_IMODE(mode) != wanted:
                path.chmod(wanted)

    def switch(self, engine: str, install: Install) -> None:
        write_atomic(self._root / engine / "current.json", install.model_dump_json(), 0o644)
