"""The state directory: making it, and opening it."""

import hashlib
import os
import socket
import time
from pathlib import Path

from cryptography import x509

from llmgw.artifacts.cache import Cache, default_root
from llmgw.config.server import ServerConfig
from llmgw.control.cache.peers import PooledCache
from llmgw.control.cluster import Cluster
from llmgw.control.servers import server_id
from llmgw.security import keys
from llmgw.security.authority import Authority
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity, Role
from llmgw.security.tokens import kept_secret
from llmgw.store import clock, schema, servers
from llmgw.store.database import Store
from llmgw.store.snapshot import migrate_safely
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.files import in_use, locked, private_dir, write_atomic

SHARED_SECRETS = ("task.secret", "cluster.secret")


class EarlierServerRuns(Refused):
    """The store cannot be migrated, because a server of an earlier release is using it."""


def sqlite_file(config: ServerConfig) -> Path:
    return config.state_dir / "store" / "llmgw.db"


def postgres_mark(config: ServerConfig) -> Path:
    """Says that the store is on PostgreSQL, so that a slip in `server.yaml` never starts an empty cluster."""
    return config.state_dir / "store" / "on-postgresql"


def authority_file(config: ServerConfig) -> Path:
    return config.state_dir / "authority" / "ca.pem"


def fingerprint_of(authority: bytes) -> str:
    return hashlib.sha256(x509.load_pem_x509_certificate(authority).tbs_certificate_bytes).hexdigest()


def open_state(config: ServerConfig, *, may_migrate: bool = True) -> Cluster:
    """Makes whatever is missing, and keeps the rest."""
    root = private_dir(config.state_dir)
    with locked(config.setup_lock):
        private_dir(root / "store")
        store = _open_postgres(config, config.store) if config.store else _open_sqlite(config)
        try:
            _bring_up_to_date(config, store, may_migrate)
            authority = _open_authority(config, store)
        except LlmgwError:
            store.close()
            raise
        if store.shared and not postgres_mark(config).exists():
            write_atomic(postgres_mark(config), f"{store.place}\n")
        kept_secret(config.admin_token_file)
        for name in SHARED_SECRETS:
            kept_secret(root / "authority" / name)
        credentials, folder = Credentials(root / "pki"), default_root(config.cache_dir)
        kept = root / "weights"
        cache = (
            PooledCache(folder, store, credentials, server_id(config), kept)
            if store.shared
            else Cache(folder, kept)
        )
        cache.make_private()
        cluster = Cluster(
            config=config, store=store, authority=authority, cache=cache, credentials=credentials
        )
        renew_own(cluster)
        gateway = Credentials(private_dir(config.gateway_dir) / "pki")
        # From then on it renews through the agent API. A folder that has gone to the gateway's own user is never
        # entered: a link there could make root read or overwrite any file.
        if config.gateway_dir.stat().st_uid == os.geteuid() and not gateway.exist():
            certify(cluster, gateway, Role.GATEWAY)
    return cluster


def open_beside_server(config: ServerConfig) -> Cluster:
    return open_state(config, may_migrate=not in_use(config.server_lock))


def open_existing(config: ServerConfig) -> Cluster:
    if not authority_file(config).exists():
        raise Refused(
            f"{config.state_dir} holds no cluster; run this on a server, or `llmgw server init` first"
        )
    return open_beside_server(config)


def _open_sqlite(config: ServerConfig) -> Store:
    if (mark := postgres_mark(config)).exists():
        raise Refused(
            f"this cluster's store is at {mark.read_text().strip()}, but server.yaml has no `store`; put it back"
        )
    return Store(sqlite_file(config), migrate=False)


def _open_postgres(config: ServerConfig, url: str) -> Store:
    if sqlite_file(config).exists():
        raise Refused(
            f"server.yaml has `store`, but this cluster's data is in {sqlite_file(config)}; "
            "`llmgw server move-store` moves it to PostgreSQL"
        )
    return Store(url, migrate=False)


def _bring_up_to_date(config: ServerConfig, store: Store, may_migrate: bool) -> None:
    with store.reading() as db:
        found = schema.format_of(db)
    if found is None and (mark := postgres_mark(config)).exists():
        raise Refused(
            f"{store.place} is empty, and this cluster's store was at {mark.read_text().strip()}. Correct "
            f"`store` or restore the database. To start afresh, which stops every replica, delete {mark}"
        )
    if found not in (None, schema.HEAD) and not may_migrate:
        raise EarlierServerRuns(
            "the server that runs here is of an earlier release; `llmgw server init` restarts it on this one"
        )
    migrate_safely(store, sqlite_file(config).parent)


def _open_authority(config: ServerConfig, store: Store) -> Authority:
    file = authority_file(config)
    with store.writing() as db:
        known = servers.authority_of(db)
        if store.shared and known and not (file.exists() and fingerprint_of(file.read_bytes()) == known):
            raise Refused(
                f"{store.place} belongs to a cluster whose authority is not in {file.parent}. To add this server "
                "to it, run `llmgw server invite FILE` on one of its servers, and `llmgw server join FILE` here"
            )
        authority = Authority(file.parent)
        if known != (own := fingerprint_of(file.read_bytes())):
            servers.set_authority(db, own)
    return authority


def renew_own(cluster: Cluster) -> None:
    own = cluster.credentials
    if not own.exist() or needs_renewal(cluster, own.certificate.read_bytes()):
        certify(cluster, own, Role.SERVER)


def needs_renewal(cluster: Cluster, certificate: bytes) -> bool:
    """For the certificates that the server issues to itself."""
    held, now = x509.load_pem_x509_certificate(certificate), time.time()
    issued_at = keys.issued_at(held)
    if (
        not held.not_valid_before_utc.timestamp()
        <= now
        < (issued_at + held.not_valid_after_utc.timestamp()) / 2
    ):
        return True
    # One from the future still works. If it is the clock that has gone back, a new one would be born expired.
    return issued_at > now + keys.CLOCK_SKEW and _clock_is_set_right(cluster)


def _clock_is_set_right(cluster: Cluster) -> bool:
    with cluster.store.reading() as db:
        return clock.timeline(db) is not None and clock.lead(db, cluster.config.timings.certificate_life) >= 0


def certify(cluster: Cluster, credentials: Credentials, role: Role, name: str = "") -> None:
    key = credentials.key.read_bytes() if credentials.key.exists() else keys.new_key()
    identity = Identity(role, name or socket.gethostname()[:63] or "localhost")
    with cluster.store.writing() as db:
        certificates = cluster.certify(db, identity, keys.load_key(key).public_key())
    credentials.save(certificates, key)
