"""What commands, activities and the agent API work with."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from sqlalchemy import Connection

from llmgw.artifacts.cache import Cache
from llmgw.config.server import ServerConfig
from llmgw.proto.agent_api import Certificates
from llmgw.security import keys
from llmgw.security.authority import Authority
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity
from llmgw.store import certificates, clock
from llmgw.store.database import Store


@dataclass(frozen=True)
class Cluster:
    """The settings, store, authority and cache that commands and activities work with."""

    config: ServerConfig
    store: Store
    authority: Authority
    cache: Cache
    credentials: Credentials
    """This server's own."""
    temporal_is_away: Callable[[], bool] = lambda: False
    issuer_trouble: Callable[[], str] = lambda: ""

    def certify(
        self, db: Connection, identity: Identity, key: CertificatePublicKeyTypes, *, dated: bool = False
    ) -> Certificates:
        """Every certificate is issued here, so that the store knows each key that may need revoking.

        `dated` is for release 0.1.0, which reckons when to renew from a certificate's start date.
        """
        life = self.config.timings.certificate_life
        # If it is wrong that this clock went back, other machines must not find the certificate expired.
        life += max(-clock.lead(db, life), 0.0)
        certificates.record(db, keys.fingerprint(key), identity, time.time() + life)
        valid_from = max(clock.before(db, keys.CLOCK_SKEW), 0.0) if dated else 0.0
        return self.authority.issue(identity, key, life, valid_from)
