"""Password hashes: Argon2id, one at a time, off the event loop."""

import asyncio
import threading
import unicodedata
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from llmgw.util.errors import BadInput, Unavailable

T = TypeVar("T")

MIN_LENGTH, MAX_LENGTH = 12, 256
MAX_WAITING = 32

_hasher = PasswordHasher(time_cost=3, memory_cost=32 * 1024, parallelism=1)
# One thread of its own: a flood of sign-ins costs one hash's memory, and none of the store's threads.
_thread = ThreadPoolExecutor(1, "passwords")
_places = threading.BoundedSemaphore(MAX_WAITING)


def check_new(password: str, login: str) -> None:
    if not MIN_LENGTH <= len(password) <= MAX_LENGTH:
        raise BadInput(
            f"a password has {MIN_LENGTH} to {MAX_LENGTH} characters; a few unrelated words will do"
        )
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in password):
        raise BadInput(
            "a password cannot hold tabs, line breaks or other characters that a browser cannot send"
        )
    if len(set(password.casefold().replace(login, "", 1))) < 5:
        raise BadInput("that password is little more than the login or a repetition; choose another")


def _encoded(password: str) -> bytes:
    # A terminal and a browser may compose the same accented letter differently.
    return unicodedata.normalize("NFKC", password[: MAX_LENGTH + 1]).encode(errors="replace")


async def _in_turn(work: Callable[[], T]) -> T:
    if not _places.acquire(blocking=False):
        raise Unavailable("too many passwords are being checked at once; try again in a moment")
    job = _thread.submit(work)
    job.add_done_callback(lambda _: _places.release())
    return await asyncio.wrap_future(job)


async def hashed(password: str) -> str:
    return await _in_turn(lambda: _hasher.hash(_encoded(password)))


async def matches(stored: str | None, password: str) -> bool:
    def verify() -> bool:
        if stored is None:
            # The same work, so that the time taken does not tell which logins exist.
            _hasher.hash(_encoded(password))
            return False
        try:
            return _hasher.verify(stored, _encoded(password))
        except (VerificationError, InvalidHashError):
            return False

    return await _in_turn(verify)
