"""Signing people in through the issuer, and asking it about them later."""

import asyncio
import base64
import hmac
import time
from collections import Counter

from cryptography.fernet import Fernet, InvalidToken
from sqlalchemy import Connection

from llmgw.clients.oidc import BadToken, Denied, Issuer, Tokens
from llmgw.config.sso import SsoSettings
from llmgw.control.access import sign_in
from llmgw.control.cluster import Cluster
from llmgw.control.sso import claims, people
from llmgw.control.sso.claims import Person
from llmgw.proto.sso import Attempt, Identity
from llmgw.security.tokens import kept_secret
from llmgw.store import identities, refresh_tokens
from llmgw.store.refresh_tokens import RefreshToken
from llmgw.util.errors import Forbidden, Refused

LEASE = 300.0
"""How long other servers keep off a token that one is using. A check that fails is tried again after this."""
WRONG_CODES = 30
"""From one address in a minute. Anyone can make up a code, and only the issuer can tell."""
CODES_AT_ONCE = 16
_TOO_MANY_GROUPS = (
    "you are in more groups than the issuer puts into a token; ask an admin to have it send only the groups "
    "that are assigned to this application"
)


class TooManyCodes(Refused):
    """An address has brought too many codes that the issuer did not take."""

    http_status = 429


class SingleSignOn:
    """Joins what the issuer says to what the store holds. No call to the issuer is made inside a transaction."""

    def __init__(self, cluster: Cluster, settings: SsoSettings) -> None:
        self.issuer = Issuer(settings)
        self._settings = settings
        self._store = cluster.store
        # Every server has this secret, and the database has not.
        key = hmac.digest(kept_secret(cluster.config.cluster_secret).encode(), b"refresh tokens", "sha256")
        self._seal = Fernet(base64.urlsafe_b64encode(key))
        self._redeeming = asyncio.Semaphore(CODES_AT_ONCE)
        self._wrong_codes: Counter[str] = Counter()
        self._counted_until = 0.0

    async def sign_in(self, attempt: Attempt, code: str, address: str) -> str:
        """A session's secret."""
        tokens = await self._redeem(attempt, code, address)
        person = await self._person(
            tokens, await self.issuer.verified(tokens, attempt.nonce), signing_in=True
        )
        if person.groups is None:
            raise Forbidden(_TOO_MANY_GROUPS)

        def enter(db: Connection) -> str | None:
            if (identity := people.find_or_add(db, self._settings, person)) is None:
                return None
            login = identity.login
            if tokens.refresh_token:
                refresh_tokens.put(db, self._kept(login, tokens, time.time() + self._settings.check_every))
            else:
                refresh_tokens.remove(db, login)
            if not people.follow(db, self._settings, identity, person):
                return None
            return sign_in.begin_session(db, login, f"signed in through the issuer from {address}")

        # Raised only now, so that an account whose holder has left the allowed groups stays refused.
        if session := await self._store.write(enter):
            return session
        raise Forbidden("you are in none of the groups that may use this cluster; ask an admin")

    async def _redeem(self, attempt: Attempt, code: str, address: str) -> Tokens:
        """A code counts as wrong until the issuer takes it, or many sent at once would all pass the limit."""
        if time.monotonic() > self._counted_until:
            self._wrong_codes, self._counted_until = Counter(), time.monotonic() + 60
        wrong = self._wrong_codes
        if wrong[address] >= WRONG_CODES:
            raise TooManyCodes("too many tries from this address have failed; try again in a minute")
        wrong[address] += 1
        async with self._redeeming:
            tokens = await self.issuer.redeem(attempt, code)
        wrong[address] -= 1
        return tokens

    def _kept(self, login: str, tokens: Tokens, check_at: float) -> RefreshToken:
        sealed = self._seal.encrypt(str(tokens.refresh_token).encode()).decode()
        return RefreshToken(
            login, sealed, tokens.refresh_life and time.time() + tokens.refresh_life, check_at
        )

    async def _person(self, tokens: Tokens, said: claims.Claims, *, signing_in: bool = False) -> Person:
        """Many issuers keep some claims for userinfo, and leave the groups out for someone who has none."""
        settings, subject = self._settings, said["sub"]
        if not (len(subject) <= 255 and subject.isprintable()):
            raise BadToken("the issuer's subject is not up to 255 printable characters")
        lacks_profile = signing_in and not said.keys() >= {"preferred_username", "email"}
        groups = claims.groups_in(said, settings)
        if lacks_profile or groups is None:
            info = await self.issuer.userinfo(tokens, subject)
            said = {**info, **said}
            if groups is None:
                groups = claims.groups_in(info, settings)
        if groups is None and tokens.id_token and not claims.has_too_many_groups(said, settings):
            groups = frozenset()
        return Person(said, groups)

    async def check_next(self) -> bool:
        """Asks the issuer about the next person who is due. False if nobody is."""
        store, now = self._store, time.time()
        due = await store.read(refresh_tokens.due, now)
        if due is None or (token := await store.write(refresh_tokens.claim, now, now + LEASE)) is None:
            return False
        identity = await store.read(identities.get, token.login)
        secret = self._usable(token, identity)
        if identity is None or secret is None:
            await store.write(refresh_tokens.replace, token, None)
            return True
        try:
            tokens = await self.issuer.refresh(secret)
        except Denied as denied:
            # The token is kept. An issuer whose directory is down may refuse it now, and take it later.
            await store.write(self._conclude, token, str(denied))
            return True
        if tokens.refresh_token:
            # At once: the old one is spent, whatever fails from here on.
            old, token = token, self._kept(token.login, tokens, token.check_at)
            await store.write(refresh_tokens.replace, old, token)
        said = await self.issuer.verified(tokens, None) if tokens.id_token else {"sub": identity.subject}
        if said["sub"] != identity.subject:
            raise BadToken(f"the issuer's ID token for {identity.login} is about someone else")
        await store.write(self._conclude, token, await self._person(tokens, said))
        return True

    def _usable(self, token: RefreshToken, identity: Identity | None) -> str | None:
        """Not one that is known to have expired, whose refusal would mean nothing, nor another issuer's."""
        if identity is None or identity.issuer not in self._settings.issuers:
            return None
        if token.expires_at is not None and token.expires_at < time.time() + 60:
            return None
        try:
            return self._seal.decrypt(token.sealed).decode()
        except InvalidToken:
            return None

    def _conclude(self, db: Connection, token: RefreshToken, outcome: Person | str) -> None:
        """`outcome` is the person's claims, or why the issuer has refused them."""
        later = token._replace(check_at=time.time() + self._settings.check_every)
        if (
            not refresh_tokens.replace(db, token, later)
            or (identity := identities.get(db, token.login)) is None
        ):
            return
        if isinstance(outcome, Person):
            people.follow(db, self._settings, identity, outcome)
        else:
            people.refuse(db, self._settings, identity, outcome)
