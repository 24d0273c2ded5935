"""This server among the others."""

import logging
import socket
import time
from functools import cache

from sqlalchemy import Connection

from llmgw import __version__
from llmgw.artifacts.cache import key_of
from llmgw.config.server import ServerConfig
from llmgw.host.network import own_address
from llmgw.proto.address import Address
from llmgw.store import events, routes, servers
from llmgw.store.operations import SYSTEM
from llmgw.store.servers import Server
from llmgw.util.errors import Refused

log = logging.getLogger(__name__)


def advertised(config: ServerConfig) -> str:
    listen = Address.parse(config.agent_listen)
    if config.advertise:
        return str(Address.parse(config.advertise, listen.port))
    return str(Address(own_address(), listen.port) if listen.is_wildcard else listen)


def server_id(config: ServerConfig) -> str:
    """From where it runs and not from its state, so that a machine's clone is another server."""
    return key_of(_machine(), config.advertise, config.agent_listen)[:12]


@cache
def _machine() -> tuple[str, str]:
    """Cached, so that a running server stays the same one."""
    return socket.gethostname(), own_address()


def api_addresses(db: Connection, config: ServerConfig, own: str | None = None) -> list[str]:
    """What a new node or gateway is told to dial: this server, and then the others that are up."""
    others = [server.address for server in servers.up(db) if server.id != server_id(config)]
    return list(dict.fromkeys([own or advertised(config), *(others if config.store else [])]))


def enter(db: Connection, config: ServerConfig) -> Server:
    """Refuses to run beside a server with another Temporal, since each would carry out every operation."""
    now = time.time()
    own = Server(
        id=server_id(config),
        name=socket.gethostname(),
        address=advertised(config),
        release=__version__,
        temporal=config.temporal.namespace if config.temporal else "",
        settings=key_of(config.model_dump(mode="json", include=set(servers.SHARED_SETTINGS))),
        started_at=now,
        seen_at=now,
    )
    if not config.store:
        servers.forget(db, float("inf"))
    check_company(db, own)
    if any(other.id != own.id and other.settings != own.settings for other in servers.up(db)):
        log.warning("%s", servers.SETTINGS_DIFFER)
    if config.store and all(server.id != own.id for server in servers.every(db)):
        events.record(db, SYSTEM, f"server {own.name} at {own.address} joined")
    servers.beat(db, own)
    if config.store:
        routes.changed(db)
    return own


def check_company(db: Connection, own: Server) -> None:
    for other in servers.up(db):
        if other.id != own.id and other.address == own.address:
            raise Refused(
                f"the server {other.name} is at {own.address} too; set `advertise` in server.yaml to an address "
                "at which the others reach this one"
            )
        if other.id != own.id and not (own.temporal and own.temporal == other.temporal):
            theirs = f"the namespace {other.temporal}" if other.temporal else "its embedded Temporal"
            raise Refused(
                f"the server {other.name} at {other.address} runs on this store with {theirs}; "
                "servers that share a store need the same `temporal` in server.yaml"
            )
