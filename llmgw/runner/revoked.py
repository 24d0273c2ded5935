"""The gateways that a runner refuses, from the file that its agent keeps."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from llmgw.proto.agent_api import Revocations

LOOK_EVERY = 0.1


class RevokedKeys:
    """Tells whether a gateway's key is revoked, by the file that the agent keeps current."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._keys: frozenset[str] = frozenset()
        self._stamp = (0, 0)
        self._next_look = 0.0

    def __contains__(self, fingerprint: str) -> bool:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + LOOK_EVERY
            # A file that is missing or damaged takes no revocation back.
            with suppress(OSError, ValidationError):
                status = self._file.stat()
                if (stamp := (status.st_ino, status.st_mtime_ns)) != self._stamp:
                    self._keys = frozenset(Revocations.model_validate_json(self._file.read_bytes()).gateways)
                    self._stamp = stamp
        return fingerprint in self._keys


def key_fingerprint(certificate: bytes) -> str:
    """As `security.keys.fingerprint`, from DER that TLS has verified. Runners do not load `cryptography`."""
    at, _ = _content(certificate, 0)
    at, _ = _content(certificate, at)
    # Before the key come the version, serial number, algorithm, issuer, validity and subject.
    for _ in range(6):
        _, at = _content(certificate, at)
    return hashlib.sha256(certificate[at : _content(certificate, at)[1]]).hexdigest()


def _content(der: bytes, at: int) -> tuple[int, int]:
    """Where the content of the element at `at` starts and ends."""
    start, length = at + 2, der[at + 1]
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(der[at + 2 : start])
    return start, start + length
