"""Fails a test in which the store's write lock is held while the fleet is planned, or read whole."""

import threading
from contextlib import contextmanager

from llmgw.engines import profiles
from llmgw.placement import planner
from llmgw.placement.capacity import CapacityIndex
from llmgw.store import claims, replicas

SLOW = (
    (planner, "decide"),
    (CapacityIndex, "__init__"),
    (profiles, "options_of"),
    (replicas, "every"),
    (replicas, "by_model"),
    (claims, "by_node"),
)


def forbid_planning_in_writes(store, monkeypatch):
    """Gives the names of the slow functions that have been called outside a write since."""
    called, thread, writing = set(), threading.local(), store.writing

    @contextmanager
    def marked():
        with writing() as db:
            thread.writes = True
            try:
                yield db
            finally:
                thread.writes = False

    def guarded(function):
        def call(*arguments, **more):
            assert not getattr(thread, "writes", False), f"{function.__qualname__} runs inside a write"
            called.add(function.__name__)
            return function(*arguments, **more)

        return call

    monkeypatch.setattr(store, "writing", marked)
    for owner, name in SLOW:
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))
    return called
