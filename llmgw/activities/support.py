"""What every activity shares: its typed name, heartbeats, and errors that the operator can read."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from llmgw.artifacts.transfer import WrongDigest
from llmgw.proto.calls import REFUSED, WAITING, Call, In, Out
from llmgw.proto.files import OnTransfer, Transfer
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.files import explain
from llmgw.util.tasks import off_loop

Self = TypeVar("Self")
T = TypeVar("T")
Method = Callable[[Self, In], Awaitable[Out]]

BEATS_PER_TIMEOUT = 4
PATIENCE = 3.0
"""How long an activity may wait for what it does not do itself."""
UNEXPECTED_ATTEMPTS = 4
DAMAGED_ATTEMPTS = 6
# The operation shows these errors. Any other category would also put a traceback into the log.
_EXPECTED = ApplicationErrorCategory.BENIGN


@dataclass
class _Latest:
    """The progress that an activity's next heartbeat carries."""

    transfer: Transfer | None = None


_latest: ContextVar[_Latest] = ContextVar("latest")


class _Abandoned(Exception):
    """Ends a thread whose activity was cancelled."""


class Waiting(Exception):
    """Ends an activity that could only wait. What it began goes on, and its workflow asks again after a report."""


class Patience:
    """Runs out `PATIENCE` after it is first asked."""

    def __init__(self) -> None:
        self._since: float | None = None

    def is_over(self) -> bool:
        self._since = self._since or time.monotonic()
        return time.monotonic() - self._since > PATIENCE


def implements(
    call: Call[In, Out], *, give_up_after: int | None = None
) -> Callable[[Method[Self, In, Out]], Method[Self, In, Out]]:
    """Makes a method the activity `call`.

    `Refused` ends it. `Unavailable` is retried for ever, or until attempt `give_up_after`.
    A file that keeps arriving damaged ends it too, since waiting mends no file.
    """

    def decorate(method: Method[Self, In, Out]) -> Method[Self, In, Out]:
        @wraps(method)
        async def run(self: Self, argument: In) -> Out:
            _latest.set(latest := _Latest())
            info = activity.info()
            timeout = info.heartbeat_timeout
            beating = asyncio.create_task(_beat(latest, timeout.total_seconds())) if timeout else None
            try:
                return await method(self, argument)
            except Waiting as waiting:
                raise ApplicationError(
                    f"waiting for {waiting}", type=WAITING, non_retryable=True, category=_EXPECTED
                ) from None
            except (LlmgwError, OSError) as raised:
                error = explain(raised)
                limit = give_up_after or (DAMAGED_ATTEMPTS if isinstance(error, WrongDigest) else None)
                if isinstance(error, Unavailable) and (limit is None or info.attempt < limit):
                    raise ApplicationError(str(error), type="Unavailable", category=_EXPECTED) from None
                raise final(error) from None
            except Exception as fault:
                # A fault of llmgw's own must end its operation too, rather than keep it running for ever.
                if info.is_local or info.attempt < UNEXPECTED_ATTEMPTS:
                    raise
                words = f"{call.name} failed unexpectedly, and the log has the traceback: {fault!r}"
                raise final(Refused(words)) from fault
            finally:
                if beating:
                    beating.cancel()

        return activity.defn(name=call.name)(run)

    return decorate


def final(error: LlmgwError) -> ApplicationError:
    return ApplicationError(str(error), type=REFUSED, non_retryable=True, category=_EXPECTED)


def heartbeat_pause(age: float, timeout: float) -> float:
    """Short at first, while someone watches its progress. A cancellation arrives with a heartbeat's answer."""
    return min(max(age / 5, 1.0), timeout / BEATS_PER_TIMEOUT)


async def _beat(latest: _Latest, timeout: float) -> None:
    began = time.monotonic()
    while True:
        await asyncio.sleep(heartbeat_pause(time.monotonic() - began, timeout))
        activity.heartbeat(latest.transfer)


def tell_transfer(transfer: Transfer) -> None:
    """Puts progress into the running activity's heartbeats."""
    _latest.get().transfer = transfer


async def in_thread(work: Callable[[OnTransfer], T]) -> T:
    """Runs long blocking work, whose progress goes into the heartbeats.

    It gets a thread of its own: in the loop's small pool, a few downloads would hold up every query.
    """
    latest, abandoned = _latest.get(), threading.Event()

    def on_transfer(transfer: Transfer) -> None:
        if abandoned.is_set():
            raise _Abandoned
        latest.transfer = transfer

    try:
        return await off_loop(lambda: work(on_transfer))
    finally:
        abandoned.set()


def activities_of(*holders: object) -> list[Callable[..., Any]]:
    methods = (getattr(holder, name) for holder in holders for name in vars(type(holder)))
    return [method for method in methods if hasattr(method, "__temporal_activity_definition")]
