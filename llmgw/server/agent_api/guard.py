"""Who is calling, and whether they still may. Asked on every call, and for every message of a stream."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

import grpc
from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.config.problems import explain
from llmgw.proto import agent_api
from llmgw.proto.base import Message
from llmgw.security.identity import Role
from llmgw.security.keys import Holder
from llmgw.store import certificates, restores
from llmgw.store.database import Store
from llmgw.util.errors import LlmgwError, Unavailable
from llmgw.util.tasks import Throttle

if TYPE_CHECKING:
    Context = grpc.aio.ServicerContext[bytes, bytes]
else:
    Context = grpc.aio.ServicerContext

STALE_AFTER = 8.0
"""An agent API that has not read a shared store for this long sends its callers to another server."""

_holder = lru_cache(maxsize=8192)(Holder.of)
M = TypeVar("M", bound=Message)


def caller(context: Context) -> Holder:
    """Whose certificate the call came with. `Guard` says whether it may still be used."""
    return _holder(next(iter(context.auth_context()["x509_pem_cert"])))


@asynccontextmanager
async def abort_on_error(
    context: Context, if_refused: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION
) -> AsyncIterator[None]:
    """Ends the call with the status that tells the caller whether to try again."""
    try:
        yield
    except LlmgwError as error:
        code = grpc.StatusCode.UNAVAILABLE if isinstance(error, Unavailable) else if_refused
        await context.abort(code, str(error))


@asynccontextmanager
async def abort_if_invalid(context: Context) -> AsyncIterator[None]:
    """For a block that reads the caller's message."""
    try:
        yield
    except ValidationError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, explain(error)[:1000])


async def parsed(body: bytes, model: type[M], context: Context) -> M:
    async with abort_if_invalid(context):
        return model.model_validate_json(body)


class Guard:
    """Admits a caller of the agent API by its certificate's role, unless that is revoked or has expired."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._revoked: frozenset[str] | None = None
        self._read_at = 0.0
        self._throttle = Throttle(0.02, longest_wait=0.1)
        self.held = restores.Held()
        """Who is given no task and no desired state, because a restore waits."""

    def _read(self, db: Connection) -> tuple[frozenset[str], restores.Held]:
        with self._throttle.working():
            return certificates.revoked(db), restores.held(db)

    async def refresh(self) -> None:
        await self._throttle.turn()
        self._revoked, self.held = await self._store.read(self._read)
        self._read_at = time.monotonic()

    def is_revoked(self, holder: Holder) -> bool:
        return self._revoked is not None and holder.fingerprint in self._revoked

    async def admit(self, context: Context, *roles: Role) -> Holder:
        return await self.admit_again(caller(context), context, *roles)

    async def admit_again(self, holder: Holder, context: Context, *roles: Role) -> Holder:
        """TLS has checked the chain, but only once: a connection can outlast its certificate."""
        if self._revoked is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the list of revoked keys is not loaded yet")
        if self._store.shared and time.monotonic() - self._read_at > STALE_AFTER:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this server cannot reach the store")
        if holder.fingerprint in self._revoked:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "this certificate is revoked", ((agent_api.REVOKED, "1"),)
            )
        if holder.not_after < time.time():
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "this certificate has expired")
        if holder.identity.role not in roles:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED,
                f"a {holder.identity.role}'s certificate does not allow this",
            )
        return holder
