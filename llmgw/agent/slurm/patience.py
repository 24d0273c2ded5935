"""Time limits for work that may touch a dead NFS server, where a system call never returns."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from llmgw.host import programs
from llmgw.util.errors import Unavailable
from llmgw.util.tasks import in_background

T = TypeVar("T")

_overdue: dict[str, list[Future[Any]]] = {}


def within(seconds: float, what: str, work: Callable[[], T]) -> T:
    """Raises `TimeoutError`, and at once while earlier work on `what` is stuck, so that threads do not pile up."""
    _overdue[what] = [earlier for earlier in _overdue.get(what, []) if not earlier.done()]
    if _overdue[what]:
        raise TimeoutError
    outcome = in_background(work)
    if not wait([outcome], seconds).done:
        _overdue[what].append(outcome)
        raise TimeoutError
    return outcome.result()


def run(*command: str | Path, fix: str, seconds: float = 60, env: Mapping[str, str] | None = None) -> str:
    """A program's output. Its failure ends with `fix`."""
    done = programs.attempt(*map(str, command), seconds=seconds, env=env)
    if why := programs.failure(done):
        raise Unavailable(f"{command[0]} failed ({why}); {fix}")
    return done.stdout
