"""Which keys the authority has certified. Revocation is by key, so it covers every certificate for one."""

import time

from sqlalchemy import Connection, func, insert, select, update

from llmgw.security.identity import Identity, Role
from llmgw.store import revocations
from llmgw.store.tables import certified_keys


def record(db: Connection, fingerprint: str, identity: Identity, expires_at: float) -> None:
    known = update(certified_keys).filter_by(fingerprint=fingerprint).values(expires_at=expires_at)
    if not db.execute(known).rowcount:
        # Later than the holder's other keys whatever the clock says, since a new key revokes the older ones.
        holder = {"role": identity.role.value, "name": identity.name}
        newest = db.scalar(select(func.max(certified_keys.c.created_at)).filter_by(**holder)) or 0.0
        times = {"created_at": max(time.time(), newest + 0.001), "expires_at": expires_at}
        db.execute(insert(certified_keys).values(fingerprint=fingerprint, **holder, **times))


def owner(db: Connection, fingerprint: str) -> Identity | None:
    """None for a key that is revoked or that this store has never seen."""
    row = db.execute(select(certified_keys).filter_by(fingerprint=fingerprint, revoked_at=None)).first()
    return Identity.parse(row.role, row.name) if row else None


def known(db: Connection, fingerprint: str) -> bool:
    return db.execute(select(certified_keys).filter_by(fingerprint=fingerprint)).first() is not None


def holds_any(db: Connection, identity: Identity) -> bool:
    query = select(certified_keys).filter_by(role=identity.role.value, name=identity.name, revoked_at=None)
    return db.execute(query.limit(1)).first() is not None


def expiries(db: Connection) -> list[tuple[str, str, float]]:
    """Each holder's role and name, and when the last of its certificates ends."""
    role, name = certified_keys.c.role, certified_keys.c.name
    query = select(role, name, func.max(certified_keys.c.expires_at)).where(
        certified_keys.c.revoked_at.is_(None)
    )
    return [(row[0], row[1], row[2]) for row in db.execute(query.group_by(role, name))]


def revoked(db: Connection) -> frozenset[str]:
    query = select(certified_keys.c.fingerprint).where(certified_keys.c.revoked_at.is_not(None))
    return frozenset(db.scalars(query))


def revoked_gateways(db: Connection) -> list[str]:
    key = certified_keys.c
    query = select(key.fingerprint).where(key.role == Role.GATEWAY.value, key.revoked_at.is_not(None))
    return sorted(db.scalars(query))


def revoke(db: Connection, identity: Identity, *, older_than: str | None = None) -> None:
    """Revokes all of a holder's keys, or those certified before the key `older_than`."""
    keys = update(certified_keys).filter_by(role=identity.role.value, name=identity.name, revoked_at=None)
    if older_than is not None:
        created = db.scalar(select(certified_keys.c.created_at).filter_by(fingerprint=older_than))
        keys = keys.where(certified_keys.c.created_at < (created or 0))
    db.execute(keys.values(revoked_at=time.time()))
    if identity.role == Role.GATEWAY:
        revocations.change_mark(db)
