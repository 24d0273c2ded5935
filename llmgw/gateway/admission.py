"""Lets a request in, finds it a backend, and counts it when it ends."""

import asyncio
import os
import time
from collections.abc import Container
from contextlib import suppress

from llmgw.config.gateway import GatewaySettings
from llmgw.gateway.backends import Backend
from llmgw.gateway.balancer import Balancer, Loads
from llmgw.gateway.body import Body
from llmgw.gateway.budgets import Budgets, Hold
from llmgw.gateway.estimate import held_tokens
from llmgw.gateway.meter import Meter
from llmgw.gateway.prefixes import Chain, chain_with_key
from llmgw.gateway.queue import Queue, Reason, Waiter
from llmgw.gateway.quotas import Quotas
from llmgw.gateway.request_log import RequestLog
from llmgw.gateway.shared import Shared
from llmgw.gateway.table import Key, Model, Table
from llmgw.gateway.waiting import WaitingKeys
from llmgw.proto.log_batch import Entry
from llmgw.proto.traffic import Demand, Outcome

REVIEW_EVERY = 0.2
MOST_TOKENS = 2**31
"""For one request. An endpoint's wild count must not overflow a sum."""


class Admission:
    """Lets requests in within their keys' limits, and keeps each model's queue and the counts of its traffic."""

    def __init__(
        self,
        table: Table,
        settings: GatewaySettings | None = None,
        shared: Shared | None = None,
        any_backend: float = 5.0,
    ) -> None:
        """`any_backend` is how long a request waits while no backend that it may use is up."""
        self.table = table
        self.settings = settings or GatewaySettings()
        self.shared = shared or Shared()
        self.quotas = Quotas(self.shared)
        self.budgets = Budgets(table, self.shared, self.settings.queue_timeout)
        self.balancer = Balancer(self.shared, self.settings.routing)
        self.by_prefix = self.settings.routing == "prefix"
        self.meter = Meter()
        self.log = RequestLog(table)
        self.waiting = WaitingKeys(self.shared)
        self.urgent = asyncio.Event()
        """Set when the server should hear of the demand at once."""
        self._any_backend = any_backend
        self._queues: dict[str, Queue] = {}
        self._timer: asyncio.TimerHandle | None = None
        table.on_change.append(self.review)

    def admit(self, key: Key, model: Model, body: Body) -> "Ticket":
        """Raises `ApiError` if the key is at one of its limits."""
        name = model.name
        queue = self._queues.get(name)
        if queue is None:
            queue = Queue(name, self.table, self.shared, self.balancer, self.settings, self._any_backend)
            self._queues[name] = queue
        return Ticket(self, queue, key, model, body)

    def count_refusal(self, model: str, outcome: Outcome) -> None:
        """For a request that got no ticket."""
        self.meter.models[model].requests[outcome] += 1

    def demand(self) -> dict[str, Demand]:
        """Starts the next peak."""
        demand = {}
        for name, queue in self._queues.items():
            load = queue.in_flight + queue.waiting
            if peak := max(queue.peak, load):
                demand[name] = Demand(in_flight=queue.in_flight, queued=queue.waiting, peak=peak)
            queue.peak = load
        return demand

    def listen(self) -> None:
        """From now on, other workers can say that a slot is free for a request that waits here."""
        if self.shared.wakeups:
            asyncio.get_running_loop().add_reader(self.shared.wakeups[self.shared.worker][0], self._on_wakeup)

    def _on_wakeup(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.shared.wakeups[self.shared.worker][0], 65536)
        for queue in self._queues.values():
            if queue.waiting:
                queue.serve()

    def review(self) -> None:
        for queue in self._queues.values():
            if queue.waiting:
                queue.review()
                self.keep_reviewing()

    def keep_reviewing(self) -> None:
        """One timer for all that wait, and none while nobody does."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REVIEW_EVERY, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.review()


class Ticket:
    """Keeps what one admitted request holds: its part of the key's limits, and a slot or a place in the queue."""

    __slots__ = (
        "_admission",
        "_awaits_token",
        "_backend",
        "_began",
        "_chain",
        "_estimate",
        "_first_token",
        "_had_backend",
        "_key",
        "_prompt_estimate",
        "_queue",
        "_row",
        "_waiter",
        "_waits_since",
        "continued",
        "entry",
        "headers",
        "hold",
        "retries",
    )

    def __init__(self, admission: Admission, queue: Queue, key: Key, model: Model, body: Body) -> None:
        self._admission = admission
        self._queue = queue
        self._key = key
        self._began = now = time.monotonic()
        self.retries = self._estimate = self._row = 0
        self.continued = False
        self.entry = Entry(key.sha256, model.name)
        """Its row of the request log, which is filled in as it goes."""
        self.headers = b""
        """The lines that tell the client of its key's limits."""
        self.hold: Hold | None = None
        """Of its key's budgets."""
        self._backend: Backend | None = None
        self._waiter: Waiter | None = None
        self._first_token: float | None = None
        self._awaits_token = False
        """Whether it counts in its backend's `unanswered`."""
        self._had_backend = False
        if key.tpm is not None:
            self._prompt_estimate, answers = held_tokens(body)
            self._estimate = min(self._prompt_estimate + answers, MOST_TOKENS)
            self._row, self.headers = admission.quotas.enter(key, self._estimate, now)
        elif key.rpm is not None or key.concurrent is not None:
            self._row, self.headers = admission.quotas.enter(key, 0, now)
        by_prefix = admission.by_prefix and len(model.backends) > 1
        self._chain: Chain = chain_with_key(body, queue.hash, key.hash) if by_prefix else []

    def take(self, avoid: Container[Backend] = ()) -> Backend | None:
        """A backend with a free slot, unless others wait for one. After None, call `wait`."""
        admission, queue, now = self._admission, self._queue, time.monotonic()
        model, shared = admission.table.models.get(queue.model), admission.shared
        if model is None or queue.waiting:
            return None
        with shared.lock:
            if shared.workers > 1 and queue.anyone_waits():
                return None
            loads = admission.balancer.available(model.backends, avoid, now)
            return self._take(loads, now) if loads else None

    def _take(self, loads: Loads, now: float) -> Backend:
        self._backend = backend = self._admission.balancer.take(loads, self._chain, now)
        self._awaits_token = self._had_backend = True
        self.entry.replica = backend.name
        queue = self._queue
        queue.in_flight += 1
        if queue.in_flight > queue.peak:
            queue.peak = queue.in_flight
        return backend

    async def wait(self, avoid: Container[Backend] = ()) -> Backend:
        """Raises `ApiError` when the queue is full or the wait is over."""
        admission, queue = self._admission, self._queue
        result = asyncio.get_running_loop().create_future()
        self._waits_since = time.monotonic()
        self._waiter = waiter = Waiter(self._key, avoid, self._take, result, time.monotonic_ns())
        try:
            # One that a backend has failed has had its turn already.
            queue.join(waiter, first=self._had_backend)
            if waiter.reason is Reason.WAKING and queue.waiting <= 1:
                admission.urgent.set()
            admission.keep_reviewing()
            return await waiter.result
        finally:
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            self.entry.queue += time.monotonic() - self._waits_since
            waiter.result.cancel()
            self._queue.leave(waiter)

    def first_token(self) -> None:
        now = time.monotonic()
        if self._first_token is None:
            self._first_token = now - self._began
        if self._awaits_token and (backend := self._backend):
            self._awaits_token = False
            backend.unanswered -= 1
            backend.unanswered_since = now

    def note_waiting(self, now: float) -> None:
        """Call it about once a second while the request has no token."""
        # A backend with no limit on its slots keeps a queue of its own.
        if self._waiter or (self._backend and not self._backend.slots and now - self._began > 1):
            self._admission.waiting.note(self._queue.hash, self._key.hash, now)

    def others_wait(self, now: float) -> bool:
        """Whether a request of another key waits for the model, in any worker."""
        return self._admission.waiting.other_than(self._queue.hash, self._key.hash, now)

    def free_slot(self) -> None:
        """Frees the backend's slot, before a retry or a continuation, or once the engine has done its work."""
        if (backend := self._backend) is None:
            return
        admission, queue = self._admission, self._queue
        self._backend = None
        if self._awaits_token:
            backend.unanswered -= 1
        queue.in_flight -= 1
        admission.shared.backends.words[backend.cell] -= 1
        if queue.waiting:
            queue.serve()
        elif admission.shared.workers > 1 and backend.slots:
            with admission.shared.lock:
                wanted = queue.anyone_waits()
            if wanted:
                queue.serve()

    def close(
        self,
        outcome: Outcome,
        prompt_tokens: int,
        completion_tokens: int,
        cached_tokens: int = 0,
        estimated: bool = False,
    ) -> None:
        """Call it exactly once. `estimated`: no backend has said how long the prompt is."""
        admission, now = self._admission, time.monotonic()
        if not (0 <= prompt_tokens <= MOST_TOKENS and 0 <= completion_tokens <= MOST_TOKENS):
            prompt_tokens = min(max(prompt_tokens, 0), MOST_TOKENS)
            completion_tokens = min(max(completion_tokens, 0), MOST_TOKENS)
        tokens = prompt_tokens + completion_tokens
        if cached_tokens:
            cached_tokens = min(max(cached_tokens, 0), prompt_tokens)
        if self._waiter:
            self._stop_waiting()
        if self._backend and outcome == "ok":
            self._backend.unanswered_since = now
        self.free_slot()
        if self.hold is not None:
            self.hold.close(tokens)
        if self._row:
            counted = 0 if self._key.tpm is None else tokens - cached_tokens
            if counted and estimated:
                counted = max(tokens, min(self._prompt_estimate, MOST_TOKENS) + completion_tokens)
            admission.quotas.leave(self._row, self._began, self._estimate, counted, now)
        counts = admission.meter.models[self._queue.model]
        counts.requests[outcome] += 1
        entry = self.entry
        entry.prompt_tokens, entry.completion_tokens = prompt_tokens, completion_tokens
        entry.cached_tokens, entry.first_token = cached_tokens, self._first_token
        entry.total = took = now - self._began
        admission.log.entries.append(entry)
        if self.retries:
            counts.retries += self.retries
            entry.retries = self.retries
        if self.continued:
            counts.continued += 1
            entry.continued = True
        if self._first_token is not None:
            counts.first_token.add(self._first_token)
        if tokens or (self._had_backend and outcome in ("ok", "aborted")):
            counts.duration.add(took)
            if entry.queue:
                counts.queue_seconds += min(entry.queue, took)
            use = counts.keys[self._key.sha256]
            use[0] += 1
            use[1] += prompt_tokens
            use[2] += completion_tokens
            use[3] += cached_tokens
            use[4] += int(tokens * took * 1000)
        elif entry.queue and not self._had_backend:
            counts.unserved += 1
