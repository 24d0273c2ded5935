import time

import pytest

from llmgw.store import demand, replicas
from tests.console.harness import Server, add_nodes, add_serving


@pytest.fixture
def server(state):
    server = Server(state)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def room(state, monkeypatch):
    """gpu1 and gpu2 in rack r1, gpu3 and gpu4 in r2, and one replica of `chat`, on gpu1."""
    # The gateway reports once, and a slow machine must not make it silent.
    monkeypatch.setattr(demand, "SILENT_AFTER", 600.0)
    with state.store.writing() as db:
        demand.put(db, "gateway", "w", {}, time.time())
        add_nodes(db, 4)
        add_serving(db, state)
        (replica,) = replicas.every(db)
    assert list(replica.nodes) == ["gpu1"]
    return replica
