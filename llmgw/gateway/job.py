"""Lets a job that runs in callbacks wait for something."""

import asyncio
import logging
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from llmgw.gateway.apis import refuse
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange
from llmgw.relay.turn import Turn

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(slots=True, eq=False, repr=False)
class BaseJob:
    """Answers one exchange, as a relay `Job`. It gets a task only while it has to wait for something."""

    _exchange: Exchange
    _turn: Turn = field(init=False)
    _task: asyncio.Task[Any] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._exchange.job, self._turn = self, self._exchange.caller.turn

    def after(self, wait: Coroutine[Any, Any, T], then: Callable[[T], None]) -> None:
        """The client's leaving cancels `wait`, and an `ApiError` from either becomes the answer."""
        self._task = asyncio.create_task(wait)
        self._task.add_done_callback(partial(self._waited, then))

    def _waited(self, then: Callable[[T], None], task: asyncio.Task[T]) -> None:
        if task.cancelled():
            return
        error = task.exception()
        if task is not self._task:
            return
        self._task = None
        try:
            if error is None:
                then(task.result())
        except Exception as raised:  # noqa: BLE001
            error = raised
        if error is not None:
            self.on_fault(error)

    def on_fault(self, error: BaseException) -> None:
        if job := self._exchange.job:
            job.fail(error if isinstance(error, ApiError) else internal_error(error))

    def _stop_waiting(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    def on_request(self, body: bytes) -> None:
        pass

    def on_left(self) -> None:
        self._stop_waiting()

    def on_blocked(self, blocked: bool) -> None:
        pass

    def on_tick(self, now: float) -> None:
        pass

    def fail(self, error: ApiError) -> None:
        self._stop_waiting()
        refuse(self._exchange, error)


def internal_error(error: BaseException) -> ApiError:
    """Logs where a bug struck, but not the exception's text, which could quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed. Traceback:\n%s%s", where, type(error).__name__)
    return ApiError(500, "internal_error", "the gateway failed on this request; its log says where")
