"""Outgrowing one machine: moving the store, and adding gateways."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from llmgw.config import yamlfile
from llmgw.config.gateway import check_public_host
from llmgw.config.server import ServerConfig
from llmgw.control.servers import api_addresses
from llmgw.gateway.certificate import issued_files
from llmgw.proto.address import Address
from llmgw.proto.names import check_node_id
from llmgw.security import keys, listeners
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity, Role
from llmgw.server import state
from llmgw.store import certificates, events, move
from llmgw.store.database import Store
from llmgw.store.operations import SYSTEM
from llmgw.store.snapshot import migrate_safely
from llmgw.util.errors import BadInput, NotFound, Refused
from llmgw.util.files import daemon_lock, locked, private_dir, write_atomic


def move_store(config: ServerConfig) -> tuple[dict[str, int], Path]:
    """Gives the rows moved, and where the SQLite file is kept."""
    file, mark = state.sqlite_file(config), state.postgres_mark(config)
    if config.store is None:
        raise Refused("first name an empty database in server.yaml, as `store: postgresql://HOST/DATABASE`")
    if not file.exists():
        raise Refused(
            "the store is on PostgreSQL already" if mark.exists() else f"there is no store in {file.parent}"
        )
    running = (
        "the store is in use; stop the server first (`systemctl stop llmgw-server`). Engines keep serving"
    )
    with daemon_lock(config.server_lock, running), locked(config.setup_lock):
        with closing(Store(file, migrate=False)) as old, closing(Store(config.store, migrate=False)) as new:
            migrate_safely(old, file.parent)
            counts = move.move(old, new)
        # The mark comes first: from here on, no start uses the old file.
        write_atomic(mark, f"{new.place}\n")
        kept = file.with_name("llmgw.moved.db")
        for suffix in ("-wal", "-shm", ""):
            if (part := file.with_name(file.name + suffix)).exists():
                part.replace(kept.with_name(kept.name + suffix))
    return counts, kept


def issue_gateway(config: ServerConfig, name: str, folder: Path, hosts: Sequence[str] = ()) -> Path:
    """Gives the `server.yaml` that it wrote, which holds no secret of the servers'.

    Clients can call the gateway by `name`, by `hosts` and on loopback.
    """
    try:
        check_node_id(name)
        names = listeners.as_names([name, *map(check_public_host, hosts), *listeners.LOOPBACK])
    except ValueError as error:
        raise BadInput(str(error)) from None
    if os.path.lexists(folder):
        raise BadInput(f"{folder} exists; name a new folder")
    cluster, listen = state.open_existing(config), Address.parse(config.listen)
    with closing(cluster.store) as store:
        own = ServerConfig(state_dir=private_dir(folder))
        state.certify(cluster, Credentials(private_dir(own.gateway_dir) / "pki"), Role.GATEWAY, name)
        files = issued_files(own.gateway_dir)
        key, life = keys.load_key(files.key.read_bytes()).public_key(), config.timings.certificate_life
        write_atomic(files.certificate, cluster.authority.issue_for_listener(names, key, life), 0o644)
        gateway = config.gateway.model_dump(mode="json", exclude_unset=True, exclude={"hosts"})
        # Plain HTTP on loopback is no choice of it for the network, which is where this gateway listens.
        if not config.gateway_is_https and (config.gateway.tls is None or listen.is_loopback):
            gateway["tls"] = "cluster"
        with store.writing() as db:
            events.record(db, SYSTEM, f"issued a certificate for gateway {name}")
            gateway["servers"] = api_addresses(db, config)
    write_atomic(
        file := folder / "server.yaml",
        yamlfile.dump({"state_dir": ".", "listen": f"0.0.0.0:{listen.port}", "gateway": gateway}),
    )
    return file


def revoke_gateway(config: ServerConfig, name: str) -> None:
    with closing(state.open_existing(config).store) as store, store.writing() as db:
        if not certificates.holds_any(db, identity := Identity(Role.GATEWAY, name)):
            raise NotFound(f"no gateway {name!r} has a certificate; `llmgw ctl events` shows those issued")
        certificates.revoke(db, identity)
        events.record(db, SYSTEM, f"revoked the certificate of gateway {name}")
