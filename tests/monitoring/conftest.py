import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn

from llmgw.control.slurm import queue
from llmgw.store import demand
from tests.monitoring import busy
from tests.support.admin import app_for


@pytest.fixture
def server_settings(monkeypatch):
    # The gateway reports once, and a slow machine must not make it silent.
    monkeypatch.setattr(demand, "SILENT_AFTER", 600.0)
    monkeypatch.setattr(queue, "SILENT_AFTER", 600.0)
    return {"facility": busy.FACILITY}


@pytest.fixture
def filled(state):
    with state.store.writing() as db:
        busy.fill(db, state)
    return state


@pytest.fixture
def serving(state):
    """Runs the admin listener's application on a loopback port, and gives its address."""

    @contextmanager
    def serving(port=0):
        server = uvicorn.Server(uvicorn.Config(app_for(state), log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", port)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                thread.join()

    return serving
