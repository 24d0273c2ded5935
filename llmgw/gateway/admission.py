"""Lets a request in, finds it a backend, and counts it when it ends."""

import asyncio
import os
import time
from collections.abc import Container
from contextlib import suppress

import msgspec

from llmgw.config.gateway import GatewaySettings
from llmgw.gateway.backends import Backend
from llmgw.gateway.balancer import Balancer, Loads
from llmgw.gateway.body import Body
from llmgw.gateway.budgets import Budgets, Hold
from llmgw.gateway.estimate import held_tokens
from llmgw.gateway.limits import Limits
from llmgw.gateway.meter import Meter
from llmgw.gateway.prefixes import Chain, chain_of
from llmgw.gateway.queue import Queue, Reason, Waiter
from llmgw.gateway.quotas import Quota, Quotas
from llmgw.gateway.request_log import RequestLog, after_wait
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
        any_backend: float = Limits.any_backend,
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
        now, quota, headers = time.monotonic(), None, b""
        prompt, answers = (0, 0) if key.tpm is None else held_tokens(body)
        if (estimate := prompt + answers) > MOST_TOKENS:
            prompt, estimate = min(prompt, MOST_TOKENS), MOST_TOKENS
        if key.tpm is not None or key.rpm is not None or key.concurrent is not None:
            with self.shared.lock:
                quota = self.quotas.of(key, now)
                headers = quota.enter(estimate)
        chain = chain_of(body, queue.hash, key.hash) if self.by_prefix and len(model.backends) > 1 else []
        return Ticket(Entry(key.sha256, name), headers, self, queue, key, chain, now, quota, estimate, prompt)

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

    def busy_models(self) -> list[str]:
        return [name for name, queue in self._queues.items() if queue.in_flight]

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


class Ticket(msgspec.Struct, eq=False):
    """Keeps what one admitted request holds: its part of the key's limits, and a slot or a place in the queue."""

    entry: Entry
    """Its row of the request log, which is filled in as it goes. The meter counts from it too."""
    headers: bytes
    """The lines that tell the client of its key's limits."""
    _admission: Admission
    _queue: Queue
    _key: Key
    _chain: Chain
    _began: float
    _quota: Quota | None
    _estimate: int
    _prompt_estimate: int
    hold: Hold | None = None
    """Of its key's budgets."""
    waited: float = 0.0
    """For room in them. Only the request log has it, since it says nothing of the model's speed."""
    _backend: Backend | None = None
    _awaits_token: bool = False
    """Whether it counts in its backend's `unanswered`."""
    _waiter: Waiter | None = None
    _waits_since: float = 0.0
    _paused_at: float = 0.0
    """Since when the client has held its answer up."""
    _paused_for: float = 0.0
    """For how long it did so before."""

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
        self._awaits_token = True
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
            queue.join(waiter, first=bool(self.entry.replica))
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
        if self.entry.first_token is None:
            self.entry.first_token = now - self._began
        if self._awaits_token and (backend := self._backend):
            self._awaits_token = False
            backend.unanswered -= 1
            backend.unanswered_since = now
            backend.served(now)

    def note_waiting(self, now: float) -> None:
        """Call it about once a second while the request has no token."""
        # A backend with no limit on its slots keeps a queue of its own.
        if self._waiter or (self._backend and not self._backend.slots and now - self._began > 1):
            self._admission.waiting.note(self._queue.hash, self._key.hash, now)

    def note_pause(self, paused: bool) -> None:
        """The client has stopped reading its answer, or reads on."""
        now = time.monotonic()
        if self._paused_at:
            self._paused_for += now - self._paused_at
        self._paused_at = now if paused else 0.0

    @property
    def is_paused(self) -> bool:
        return bool(self._paused_at)

    def is_in_the_way(self, now: float, longest: float) -> bool:
        """Whether a client that does not read has held its slot for too long, while another key waits."""
        if self._paused_for + now - self._paused_at <= longest:
            return False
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
        backend.counts[admission.shared.worker] -= 1
        if queue.waiting:
            queue.serve()
        elif backend.slots and admission.shared.workers > 1:
            with admission.shared.lock:
                wanted = queue.anyone_waits()
            if wanted:
                queue.serve()

    def close(
        self, outcome: Outcome, prompt: int, completion: int, cached: int = 0, estimated: bool = False
    ) -> None:
        """Call it exactly once, with the tokens. `estimated`: no backend has said how long the prompt is."""
        admission, entry, now = self._admission, self.entry, time.monotonic()
        if not (0 <= cached <= prompt <= MOST_TOKENS and 0 <= completion <= MOST_TOKENS):
            prompt, completion = min(max(prompt, 0), MOST_TOKENS), min(max(completion, 0), MOST_TOKENS)
            cached = min(max(cached, 0), prompt)
        if self._waiter:
            self._stop_waiting()
        if self._backend and outcome == "ok":
            self._backend.unanswered_since = now
        self.free_slot()
        if self.hold is not None:
            self.hold.close(prompt + completion)
        if quota := self._quota:
            if self._key.tpm is not None:
                counted = max(prompt, self._prompt_estimate) if estimated else prompt - cached
                admission.quotas.correct(quota, self._estimate, counted + completion, now)
            quota.leave()
        entry.prompt_tokens, entry.completion_tokens, entry.cached_tokens = prompt, completion, cached
        entry.total = now - self._began
        admission.log.entries.append(after_wait(entry, self.waited) if self.waited else entry)
        admission.meter.add(entry, outcome, self._key.group)
