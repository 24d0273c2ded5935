"""The links that make `llmgw` a command on a node. `python -m llmgw.host.command_links ROOT` makes them."""

import sys
from contextlib import suppress
from pathlib import Path

COMMAND = Path("/usr/local/bin/llmgw")
FOR_SUDO = Path("/usr/bin/llmgw")
"""Red Hat's sudo leaves /usr/local/bin out of its path."""


def make(root: Path) -> None:
    """It replaces nothing, and a node works without them, as it must where /usr is read-only."""
    program = root / "current/bin/llmgw"
    with suppress(OSError):
        COMMAND.symlink_to(program)
    if _leads_to(COMMAND, program):
        with suppress(OSError):
            FOR_SUDO.symlink_to(COMMAND)


def remove(root: Path) -> None:
    """Both stay where the command is another's, such as that of `make install`."""
    if _leads_to(COMMAND, root / "current/bin/llmgw"):
        if _leads_to(FOR_SUDO, COMMAND):
            FOR_SUDO.unlink()
        COMMAND.unlink()


def _leads_to(link: Path, target: Path) -> bool:
    return link.is_symlink() and link.readlink() == target


if __name__ == "__main__":
    make(Path(sys.argv[1]))
