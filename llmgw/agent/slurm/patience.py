"""Time limits for work that may touch a dead NFS server, where a system call never returns."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from llmgw.host import programs
from llmgw.util.errors import LlmgwError, Unavailable

T = TypeVar("T")

_overdue: dict[str, list[threading.Thread]] = {}


def within(seconds: float, what: str, work: Callable[[], T]) -> T:
    """Raises `TimeoutError`, and at once while earlier work on `what` is stuck, so that threads do not pile up."""
    _overdue[what] = [thread for thread in _overdue.get(what, []) if thread.is_alive()]
    if _overdue[what]:
        raise TimeoutError
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except (OSError, LlmgwError) as error:
            outcome.set_exception(error)

    # Not a pool's thread, which the process would wait for at its exit.
    thread = threading.Thread(target=run, name=what, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        _overdue[what].append(thread)
        raise TimeoutError
    return outcome.result()


def run(*command: str | Path, fix: str, seconds: float = 60, env: Mapping[str, str] | None = None) -> str:
    """A program's output. Its failure ends with `fix`."""
    done = programs.attempt(*map(str, command), seconds=seconds, env=env)
    if why := programs.failure(done):
        raise Unavailable(f"{command[0]} failed ({why}); {fix}")
    return done.stdout
