"""Which backend gets a request."""

import itertools
from collections.abc import Container, Iterable

from llmgw.gateway import prefixes
from llmgw.gateway.backends import Backend
from llmgw.gateway.shared import WINDOW, Shared

SILENT_AFTER = 30.0
SILENT_LOAD = 8
"""Added to the load of a backend that has owed an answer for `SILENT_AFTER`, and begun none."""

Loads = dict[Backend, int]
"""The backends that can take a request, with their load from all workers."""


class Balancer:
    """Picks the backend for a request, by its load and by the prompts that it has cached."""

    def __init__(self, shared: Shared, routing: str) -> None:
        self._shared = shared
        self._rotates = routing == "round_robin"
        self._turns = itertools.count(1)

    def available(self, backends: Iterable[Backend], avoid: Container[Backend], now: float) -> Loads:
        """Hold the lock from here until after `take`."""
        loads = {}
        for backend in backends:
            if backend.down or backend in avoid:
                continue
            if now > backend.counts_until:
                backend.counts = self._shared.backends.borrow(backend.hash, now)
                backend.counts_until = now + WINDOW / 2
            load = sum(backend.counts)
            if not backend.slots or load < backend.slots:
                silent = backend.unanswered and now - backend.unanswered_since > SILENT_AFTER
                loads[backend] = load + SILENT_LOAD if silent else load
        return loads

    def take(self, loads: Loads, chain: prefixes.Chain, now: float) -> Backend:
        shared = self._shared
        backend = self._choose(loads, chain) if len(loads) > 1 else next(iter(loads))
        backend.counts[shared.worker] += 1
        backend.last_turn = next(self._turns)
        if not backend.unanswered:
            backend.unanswered_since = now
        backend.unanswered += 1
        if chain:
            prefixes.remember(shared.prefixes, chain, backend.tag)
        return backend

    def _choose(self, loads: Loads, chain: prefixes.Chain) -> Backend:
        if self._rotates:
            return min(loads, key=lambda backend: backend.last_turn)
        tag, continues = prefixes.recall(self._shared.prefixes, chain)
        best = home = None
        least = 0
        for backend, load in loads.items():
            if best is None or load < least or (load == least and backend.last_turn < best.last_turn):
                best, least = backend, load
            if backend.tag == tag:
                home = backend
        # A conversation is cached in one place. A shared prefix soon is everywhere, and is worth less of a wait.
        if home is not None:
            tolerated = least * 1.5 + 4 if continues else least * 1.25 + 1
            if loads[home] <= tolerated:
                return home
        assert best is not None
        return best
