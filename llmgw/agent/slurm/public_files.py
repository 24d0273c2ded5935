"""Files of root's that every user must be able to read, whatever the agent's umask."""

from contextlib import suppress
from pathlib import Path

from llmgw.agent.slurm.owned import folder
from llmgw.util.files import write_atomic

HEADER = "# llmgw rewrites this file.\n"


def holds(path: Path, content: str | bytes) -> bool:
    with suppress(FileNotFoundError):
        return path.read_bytes() == (content.encode() if isinstance(content, str) else content)
    return False


def put(path: Path, content: str | bytes, mode: int = 0o644) -> bool:
    """Whether it changed."""
    if holds(path, content):
        return False
    folder(path.parent)
    write_atomic(path, content, mode)
    return True
