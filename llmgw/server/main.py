"""Starts the server process."""

import logging
import os
import socket
from concurrent.futures import Future

from llmgw.artifacts.cache import Cache, default_root
from llmgw.config.server import ServerConfig
from llmgw.host.network import listen_on
from llmgw.proto.address import Address
from llmgw.server.embedded.process import EmbeddedTemporal, forget_databases
from llmgw.util.errors import Refused
from llmgw.util.files import daemon_lock, in_use, private_dir
from llmgw.util.tasks import freeze_imports, in_background

log = logging.getLogger(__name__)


def run(config: ServerConfig) -> None:
    lock = config.server_lock
    taken = f"a server already runs on {config.state_dir}; stop it first, or use another `state_dir`"
    if in_use(lock):
        raise Refused(taken)
    # The ports come before the state, so that a taken one changes nothing.
    admin = listen_on(Address.parse(config.admin_listen), "`admin_listen` in server.yaml")
    listen_on(Address.parse(config.agent_listen), "`agent_listen` in server.yaml").close()
    private_dir(config.state_dir)
    with daemon_lock(lock, taken):
        if config.temporal:
            forget_databases(config.state_dir / "temporal")
            with freeze_imports():
                from llmgw.server.app import serve

            serve(config, admin, "", "", Future())
        else:
            _run_with_embedded_temporal(config, admin)
    log.info("stopped; engines and gateways keep serving")
    # Threads may be in the middle of a download, which the next start resumes. Nothing is left to save.
    os._exit(0)


def _run_with_embedded_temporal(config: ServerConfig, admin: socket.socket) -> None:
    temporal = EmbeddedTemporal(config.state_dir / "temporal", loopback_accepted=config.temporal_on_loopback)
    cache = Cache(default_root(config.cache_dir))
    running: Future[None] = in_background(lambda: temporal.keep_running(cache))
    try:
        # Imported only now: it takes about as long as Temporal takes to start, and the two overlap.
        with freeze_imports():
            from llmgw.server.app import serve

        serve(config, admin, temporal.grpc_socket, temporal.ui_socket, running)
    finally:
        temporal.stop()
