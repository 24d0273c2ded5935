"""munge and its key, which reaches no command line and no message."""

import time
from contextlib import suppress
from pathlib import Path

from llmgw.agent.slurm import owned, units
from llmgw.util.errors import LlmgwError, Refused

KEY = Path("/etc/munge/munge.key")
# Debian's package makes a key and then this file, both only at its first install.
_FIRST_INSTALL = Path("/var/lib/systemd/deb-systemd-helper-enabled/multi-user.target.wants/munge.service")


def parse(text: str) -> bytes:
    try:
        key = bytes.fromhex(text)
    except ValueError:
        key = b""
    if not 32 <= len(key) <= 1024:
        raise Refused(
            "the server sent no munge key of 32 to 1024 bytes; run the same llmgw release on the server and here"
        )
    return key


def has_other_key(key: bytes) -> bool:
    """Whether someone put a key here that is not this cluster's."""
    if units.is_ours("munge") or not KEY.exists() or KEY.read_bytes() == key:
        return False
    return not (_FIRST_INSTALL.exists() and 0 <= _FIRST_INSTALL.stat().st_mtime - KEY.stat().st_mtime < 60)


def adopt(key: bytes) -> None:
    if not units.is_ours("munge"):
        if KEY.exists() and KEY.read_bytes() != key:
            owned.set_aside(KEY)
        units.adopt("munge")


def converge(key: bytes, state: Path) -> None:
    applied = units.Applied(state, "munge", key)
    if owned.write(KEY, key, 0o400, "munge"):
        applied.forget()
    units.configure("munge")
    units.start("munge", again=not applied.holds())
    applied.record()


def switch(key: bytes, state: Path, moment: float) -> None:
    """Replaces llmgw's earlier key at `moment`, by the monotonic clock. Every other machine does so then."""
    if not (units.is_ours("munge") and KEY.exists() and units.is_active("munge")) or KEY.read_bytes() == key:
        return
    time.sleep(max(moment - time.monotonic(), 0))
    applied = units.Applied(state, "munge", key)
    applied.forget()
    # In place, which needs no free space: a full disk must not cost the node its jobs.
    with KEY.open("r+b") as file:
        file.write(key)
        file.truncate()
    # Nothing slower than this: until it is done, this machine and the others refuse each other's messages.
    units.systemctl("restart", "munge")
    with suppress(LlmgwError, OSError):
        applied.record()


def leave() -> None:
    if units.is_ours("munge"):
        units.stop("munge")
        KEY.unlink(missing_ok=True)
        units.release("munge")
    # Only now: a second attempt would have removed the key that the first had put back.
    if not KEY.exists():
        owned.put_back(KEY)
