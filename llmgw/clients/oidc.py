"""Talking to an OpenID Connect issuer, through Authlib. Nothing is fetched before it is needed."""

import asyncio
import math
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import certifi
import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client, OAuthError
from authlib.oidc.core import CodeIDToken
from joserfc import jws, jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from llmgw.config.sso import DISCOVERY, GOOGLE, SsoSettings, is_on_loopback
from llmgw.proto.sso import Attempt, described
from llmgw.util.errors import Forbidden, Unavailable

ANSWER_WITHIN = 10.0
KEEP_KEYS = 60.0
"""A key that the issuer has withdrawn is believed for so long. A new one is fetched as soon as a token needs it."""
CLOCK_SKEW = 120
# Never `none`, nor an HMAC, whose key would be one that others know.
_ALGORITHMS = [kind + size for kind in ("RS", "PS", "ES") for size in ("256", "384", "512")] + [
    "EdDSA",
    "Ed25519",
]
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
_BAD_CLIENT = ("invalid_client", "unauthorized_client", "unsupported_grant_type")
_BUSY = ("server_error", "temporarily_unavailable")


class Denied(Forbidden):
    """The issuer has refused a code or a refresh token."""


class BadToken(Forbidden):
    """What the issuer has sent does not prove who this is."""


@dataclass(frozen=True, repr=False)
class Tokens:
    """The token endpoint's answer."""

    id_token: str | None
    access_token: str
    refresh_token: str | None
    refresh_life: float | None
    """None where the issuer does not say."""


@dataclass(frozen=True)
class _Discovered:
    """The issuer's description of itself, and its public keys."""

    metadata: dict[str, Any]
    keys: KeySet
    at: float = field(default_factory=time.monotonic)


def _tokens(answer: dict[str, Any]) -> Tokens:
    if not isinstance(answer.get("access_token"), str):
        raise ValueError("it has no access token")
    life = answer.get("refresh_expires_in") or answer.get("refresh_token_expires_in")
    return Tokens(
        id_token=answer.get("id_token"),
        access_token=answer["access_token"],
        refresh_token=answer.get("refresh_token"),
        refresh_life=life if isinstance(life, int | float) and 0 < life < math.inf else None,
    )


class Issuer:
    """Runs the code flow with PKCE, renews tokens, and verifies what comes back."""

    def __init__(self, settings: SsoSettings) -> None:
        self.settings = settings
        self.bad_client = ""
        """The issuer's complaint about llmgw's credentials, until it next accepts them."""
        self._known: _Discovered | None = None
        self._fetching: asyncio.Task[_Discovered] | None = None

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.settings.ca)
        except OSError as error:
            raise Unavailable(
                f"cannot read certificates from `sso.ca`, {self.settings.ca}: {error}"
            ) from None
        if self.settings.ca is None:
            context.load_verify_locations(certifi.where())
        return context

    @asynccontextmanager
    async def _client(self, **options: Any) -> AsyncIterator[AsyncOAuth2Client]:
        settings = self.settings
        try:
            async with (
                asyncio.timeout(ANSWER_WITHIN),
                AsyncOAuth2Client(
                    settings.client_id,
                    settings.client_secret,
                    code_challenge_method="S256",
                    verify=self._trust,
                    timeout=None,
                    trust_env=not is_on_loopback(settings.issuer),
                    **options,
                ) as client,
            ):
                yield client
        except TimeoutError:
            raise Unavailable(f"{settings.issuer} does not answer within {ANSWER_WITHIN:g} seconds") from None
        except httpx2.HTTPStatusError as error:
            raise Unavailable(f"{error.request.url} answers {error.response.status_code}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            fix = "; name its authority as `sso.ca`" if "CERTIFICATE_VERIFY_FAILED" in str(error) else ""
            raise Unavailable(
                f"cannot reach {settings.issuer}: {str(error) or type(error).__name__}{fix}"
            ) from None
        except (ValueError, KeyError, TypeError, JoseError) as error:
            raise Unavailable(f"cannot use the answer of {settings.issuer}: {error}") from None

    async def _get(self, url: str, **headers: str) -> Any:
        async with self._client() as client:
            answer = await client.request("GET", url, withhold_token=True, headers=headers)
            found = answer.raise_for_status().json()
            if not isinstance(found, dict):
                raise ValueError(f"{url} gives no JSON object")
            return found

    async def discover(self, *, again: bool = False) -> _Discovered:
        """Callers share one fetch, so that visitors cannot pile up connections to an issuer that hangs."""
        if self._known is None or again or time.monotonic() - self._known.at > KEEP_KEYS:
            if self._fetching is None or self._fetching.done():
                self._fetching = asyncio.create_task(self._fetch())
            try:
                self._known = await asyncio.shield(self._fetching)
            except Unavailable:
                # Or browsers would be sent to an issuer that is known to be down, and shown no reason.
                self._known = None
                raise
        return self._known

    async def _fetch(self) -> _Discovered:
        metadata = await self._get(self.settings.issuer + DISCOVERY)
        self._check(metadata)
        published = await self._get(metadata["jwks_uri"])
        try:
            return _Discovered(metadata, KeySet.import_key_set(published))
        except (ValueError, KeyError, TypeError, JoseError) as error:
            raise Unavailable(f"{metadata['jwks_uri']} has no usable keys: {error}") from None

    def _check(self, metadata: dict[str, Any]) -> None:
        own, said = self.settings.issuer, str(metadata.get("issuer"))
        if said.rstrip("/") != own:
            raise Unavailable(f"{own} calls itself {said[:200]!r}; `sso.issuer` must be that very URL")
        for name in [*_ENDPOINTS, *metadata.keys() & {"userinfo_endpoint"}]:
            url = str(metadata.get(name))
            local = url.startswith("http://") and is_on_loopback(own) and is_on_loopback(url)
            if not (url.startswith("https://") or local):
                raise Unavailable(f"the `{name}` of {own} is {url[:200]!r}, which is no https address")

    async def authorization_url(self, attempt: Attempt) -> str:
        settings, metadata = self.settings, (await self.discover()).metadata
        scopes = settings.scopes
        if scopes is None:
            offered = metadata.get("scopes_supported") or ("profile", "email")
            scopes = [each for each in ("profile", "email", "groups", "offline_access") if each in offered]
        more: dict[str, Any] = {"access_type": "offline"} if settings.issuer == GOOGLE else {}
        consent = settings.consent
        if consent is None:
            # Entra does without, and would turn away those who may not consent for themselves.
            consent = not settings.issuer.startswith("https://login.microsoftonline.")
        if consent and (more or "offline_access" in scopes):
            more["prompt"] = "consent"
        scope = list(dict.fromkeys(["openid", *scopes]))
        async with self._client(scope=scope, redirect_uri=attempt.redirect_uri) as client:
            endpoint = metadata["authorization_endpoint"]
            return client.create_authorization_url(
                endpoint, attempt.state, attempt.verifier, nonce=attempt.nonce, **more
            )[0]

    async def redeem(self, attempt: Attempt, code: str) -> Tokens:
        return await self._grant(
            "authorization_code", code=code, redirect_uri=attempt.redirect_uri, code_verifier=attempt.verifier
        )

    async def refresh(self, refresh_token: str) -> Tokens:
        return await self._grant("refresh_token", refresh_token=refresh_token)

    async def _grant(self, kind: str, **fields: Any) -> Tokens:
        metadata = (await self.discover()).metadata
        offered = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        method = "client_secret_basic" if "client_secret_basic" in offered else "client_secret_post"
        status = 0

        async def note_status(answer: httpx2.Response) -> None:
            nonlocal status
            status = answer.status_code

        try:
            async with self._client(
                token_endpoint_auth_method=method, event_hooks={"response": [note_status]}
            ) as client:
                tokens = _tokens(
                    await client.fetch_token(metadata["token_endpoint"], grant_type=kind, **fields)
                )
        except OAuthError as error:
            said = described(error.error, error.description)
            if error.error in _BAD_CLIENT or (status == 401 and error.error != "invalid_grant"):
                self.bad_client = f"the issuer refuses `sso.client_id` or `sso.client_secret` ({said})"
                raise Unavailable(self.bad_client) from None
            if error.error in _BUSY or status == 429:
                raise Unavailable(f"the issuer cannot answer now ({said})") from None
            self.bad_client = ""
            raise Denied(f"the issuer answers {said}") from None
        self.bad_client = ""
        return tokens

    async def verified(self, tokens: Tokens, nonce: str | None) -> dict[str, Any]:
        """The ID token's claims. One that comes with a refresh needs no nonce."""
        if not isinstance(tokens.id_token, str):
            raise BadToken("the issuer sent no ID token; allow this client the scope `openid`")
        # Some issuers put certificates and fields of their own into the header.
        registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        registry.max_header_length = 16 * 2**10
        known, token = await self.discover(), None
        with suppress(JoseError, ValueError):
            token = jwt.decode(tokens.id_token, known.keys, registry=registry)
        try:
            if token is None:
                known = await self.discover(again=True)
                token = jwt.decode(tokens.id_token, known.keys, registry=registry)
            claims = CodeIDToken(
                token.claims,
                token.header,
                {"iss": {"essential": True, "value": known.metadata["issuer"]}, "sub": {"essential": True}},
                {"nonce": nonce, "client_id": self.settings.client_id, "access_token": tokens.access_token},
            )
            claims.validate(leeway=CLOCK_SKEW)
        except (JoseError, AuthlibBaseError, ValueError) as error:
            raise BadToken(f"the issuer's ID token is not valid ({described(error)})") from None
        return dict(claims)

    async def userinfo(self, tokens: Tokens, subject: str) -> dict[str, Any]:
        """Empty if the issuer has no such endpoint."""
        if (url := (await self.discover()).metadata.get("userinfo_endpoint")) is None:
            return {}
        claims: dict[str, Any] = await self._get(url, authorization=f"Bearer {tokens.access_token}")
        if claims.get("sub") != subject:
            raise BadToken("the issuer's userinfo is about someone else")
        return claims
