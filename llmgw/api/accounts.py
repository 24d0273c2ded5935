"""Accounts, and their personal tokens."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import personal_tokens
from llmgw.proto.accounts import (
    Account,
    Me,
    TokenView,
)
from llmgw.store import accounts as stored

router = APIRouter(tags=["access"])


@router.get("/accounts", dependencies=needs("admin"))
async def list_accounts(cluster: TheCluster) -> list[Account]:
    """List the accounts."""
    return await cluster.store.read(stored.current)


@router.get("/me", dependencies=needs("user"))
async def who_am_i(cluster: TheCluster, caller: TheCaller) -> Me:
    """Show the caller's name, role and account."""
    account = await cluster.store.read(stored.get, caller.login)
    return Me(login=caller.login, role=caller.role, account=account)


@router.get("/tokens", dependencies=needs("user"))
async def list_tokens(cluster: TheCluster, caller: TheCaller, account: str | None = None) -> list[TokenView]:
    """List the caller's personal tokens.

    An admin gets everyone's, or those of `account`.
    """
    return await cluster.store.read(personal_tokens.listing, caller, account)
