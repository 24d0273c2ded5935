"""One model's waiting requests. Keys take turns, whichever workers their requests wait in."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from enum import Enum, auto

from llmgw.config.gateway import GatewaySettings
from llmgw.gateway.backends import Backend
from llmgw.gateway.balancer import Balancer, Loads
from llmgw.gateway.failures import unavailable
from llmgw.gateway.shared import TURNS, Shared, hash_of
from llmgw.gateway.table import Key, Table
from llmgw.relay.errors import ApiError

STALE_AFTER = 1_000_000_000
"""Nanoseconds. A worker that has not looked at its queue for this long holds up nobody."""
_NEVER = 2**63 - 1
# What each worker posts in the model's row, after the counts of waiting requests.
_TURN, _ARRIVED, _LOOKED, _LONGEST = 1, 2, 3, 4


class Reason(Enum):
    """Why a request waits. Each has a timeout of its own."""

    FULL = auto()
    WAKING = auto()
    """The model was scaled to zero, and is starting."""
    NO_BACKEND = auto()


@dataclass(eq=False, slots=True)
class Waiter:
    """One request's place in a queue."""

    key: Key
    avoid: Container[Backend]
    take: Callable[[Loads, float], Backend]
    result: asyncio.Future[Backend]
    arrived: int
    deadline: float = 0.0
    reason: Reason | None = None


class Queue:
    """Holds one model's requests that have no slot, and hands slots out so that keys take turns."""

    def __init__(
        self,
        model: str,
        table: Table,
        shared: Shared,
        balancer: Balancer,
        settings: GatewaySettings,
        any_backend: float,
    ) -> None:
        self.model = model
        self.hash = hash_of(model)
        self.waiting = self.in_flight = self.peak = 0
        """This worker's."""
        self._table = table
        self._shared = shared
        self._balancer = balancer
        self._size = settings.queue_size
        self._timeouts = {
            Reason.FULL: settings.queue_timeout,
            Reason.WAKING: settings.wake_timeout,
            Reason.NO_BACKEND: any_backend,
        }
        self._lines: dict[int, deque[Waiter]] = {}
        """By the place in `Shared.turns` that says when the key was last served."""

    def anyone_waits(self) -> bool:
        """Hold the lock."""
        shared = self._shared
        if self.waiting:
            return True
        row = shared.queues.find(self.hash)
        return any(shared.queues.words[row : row + shared.workers])

    def join(self, waiter: Waiter, *, first: bool) -> None:
        line = self._lines.setdefault(self._place(waiter), deque())
        if first:
            line.appendleft(waiter)
        else:
            line.append(waiter)
        self.waiting += 1
        self._review(waiter, time.monotonic())
        self.serve()
        self.peak = max(self.peak, self.waiting + self.in_flight)

    def leave(self, waiter: Waiter) -> None:
        if waiter in self._lines.get(self._place(waiter), ()):
            self._remove(waiter)
            self.serve()

    def review(self) -> None:
        """Refuses those that have waited long enough, or that a new table rules out."""
        now = time.monotonic()
        for waiter in [waiter for line in self._lines.values() for waiter in line]:
            self._review(waiter, now)
        self.serve()

    def serve(self) -> None:
        """Hands out free slots for as long as it is this worker's turn, and then wakes the one whose turn it is."""
        shared, now = self._shared, time.monotonic()
        model = self._table.models.get(self.model)
        backends = model.backends if model else []
        with shared.lock:
            row = shared.queues.find(self.hash)
            while loads := self._balancer.available(backends, (), now):
                turn, waiter = self._next(loads)
                rival_turn, rival = min(self._others(row, _TURN, _ARRIVED), default=((_NEVER, 0), 0))
                if rival_turn < turn:
                    shared.wake(rival)
                    break
                if waiter is None:
                    break
                self._remove(waiter)
                shared.turns[self._place(waiter)] = time.monotonic_ns()
                usable = {backend: load for backend, load in loads.items() if backend not in waiter.avoid}
                waiter.result.set_result(waiter.take(usable, now))
            self._shed(row)
            self._post(row, loads or [backend for backend in backends if not backend.down])

    def _place(self, waiter: Waiter) -> int:
        return (self.hash ^ waiter.key.hash) % TURNS

    def _next(self, backends: Loads | list[Backend]) -> tuple[tuple[int, int], Waiter | None]:
        """Of those that can use one of `backends`, the first of the key that was served longest ago."""
        best, chosen, turns = (_NEVER, 0), None, self._shared.turns
        if not backends:
            return best, chosen
        for place, line in self._lines.items():
            if turns[place] <= best[0]:
                for waiter in line:
                    # A cancelled one stays in line until its task runs.
                    if not waiter.result.done() and any(each not in waiter.avoid for each in backends):
                        if (turn := (turns[place], waiter.arrived)) < best:
                            best, chosen = turn, waiter
                        break
        return best, chosen

    def _others(self, row: int, first: int, second: int) -> list[tuple[tuple[int, int], int]]:
        """Two of the words that each other worker with waiting requests has posted, and its number."""
        words, count = self._shared.queues.words, self._shared.workers
        recently = time.monotonic_ns() - STALE_AFTER
        return [
            ((words[row + first * count + worker], words[row + second * count + worker]), worker)
            for worker in range(count)
            if worker != self._shared.worker
            and words[row + worker]
            and words[row + _LOOKED * count + worker] > recently
        ]

    def _post(self, row: int, backends: Loads | list[Backend]) -> None:
        words, count = self._shared.queues.words, self._shared.workers
        if count > 1:
            own = row + self._shared.worker
            words[own + _TURN * count], words[own + _ARRIVED * count] = self._next(backends)[0]
            words[own + _LOOKED * count] = time.monotonic_ns()
            words[own + _LONGEST * count] = max(map(len, self._lines.values()), default=0)
            words[own] = self.waiting

    def _shed(self, row: int) -> None:
        """Over the bound, the longest line loses its last request, so that a flood cannot keep others out."""
        others = self._others(row, _LONGEST, 0)
        elsewhere = sum(waiting for (_, waiting), _ in others)
        while self.waiting + elsewhere > self._size:
            line = max(self._lines.values(), key=lambda line: (len(line), line[-1].arrived), default=deque())
            (longest, _), rival = max(others, default=((0, 0), 0))
            if longest > len(line):
                self._shared.wake(rival)
                return
            if not line:
                return
            message = (
                f"model {self.model!r} is busy, and its queue of {self._size} is full; try again shortly"
            )
            self._refuse(line[-1], ApiError(429, "queue_full", message, retry_after=2))

    def _review(self, waiter: Waiter, now: float) -> None:
        table = self._table
        model, key = table.models.get(self.model), table.keys.get(waiter.key.sha256)
        if key is None:
            self._refuse(waiter, ApiError(401, "invalid_api_key", "the API key was revoked"))
            return
        if model is None:
            message = f"model {self.model!r} was deleted"
            self._refuse(waiter, ApiError(404, "model_not_found", message, param="model"))
            return
        if any(not backend.down and backend not in waiter.avoid for backend in model.backends):
            reason = Reason.FULL
        elif model.route.wakes and not model.backends:
            reason = Reason.WAKING
        else:
            reason = Reason.NO_BACKEND
        if reason is not waiter.reason:
            # From its arrival, or a backend that comes and goes would keep it waiting for ever.
            latest = waiter.arrived / 1e9 + sum(self._timeouts.values())
            waiter.reason, waiter.deadline = reason, min(now + self._timeouts[reason], latest)
        elif now >= waiter.deadline:
            if reason is Reason.FULL:
                why = f"its replicas stayed full for {self._timeouts[reason]:g} s"
            elif reason is Reason.WAKING:
                why = f"it did not start within {self._timeouts[reason]:g} s"
                if model.route.why_empty:
                    why += f" ({model.route.why_empty})"
            else:
                down = (f"{each.name}: {each.why_down}" for each in model.backends if each.down)
                why = next(down, model.route.why_empty or "it has no replica that serves")
            self._refuse(waiter, unavailable(self.model, why))

    def _refuse(self, waiter: Waiter, error: ApiError) -> None:
        self._remove(waiter)
        if not waiter.result.done():
            waiter.result.set_exception(error)

    def _remove(self, waiter: Waiter) -> None:
        place = self._place(waiter)
        self._lines[place].remove(waiter)
        if not self._lines[place]:
            del self._lines[place]
        self.waiting -= 1
