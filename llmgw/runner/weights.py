"""Verifies a replica's weights before its engine loads them again, after a crash or a reboot."""

import json
from collections.abc import Mapping
from pathlib import Path

from llmgw.artifacts import digests
from llmgw.util.errors import Refused
from llmgw.util.files import write_atomic

_DIGESTS = "weights.json"
_JUST_VERIFIED = "weights.verified"


def record(folder: Path, files: Mapping[Path, str]) -> None:
    """For the agent, which has just verified these files, so that the first start does not read them again."""
    write_atomic(folder / _DIGESTS, json.dumps({str(path): digest for path, digest in files.items()}))
    (folder / _JUST_VERIFIED).touch()


def verify(folder: Path) -> None:
    if (folder / _JUST_VERIFIED).exists():
        (folder / _JUST_VERIFIED).unlink()
        return
    try:
        recorded = json.loads((folder / _DIGESTS).read_bytes())
    except FileNotFoundError:
        # Release 0.1.0 started this replica.
        return
    if found := digests.damaged({Path(path): digest for path, digest in recorded.items()}, lambda _: None):
        raise Refused(f"{found[0].name} is damaged on this node; the next replica fetches it again")
