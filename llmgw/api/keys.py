"""API keys. A viewer sees all of them, and everyone sees their own."""

from fastapi import APIRouter
from sqlalchemy import Connection

from llmgw.api.backend import TheCluster
from llmgw.api.roles import TheCaller, needs
from llmgw.proto.accounts import Caller
from llmgw.proto.keys import Allowance, KeyView
from llmgw.proto.names import Name
from llmgw.store import keys as stored
from llmgw.util.errors import Forbidden

router = APIRouter(tags=["keys"])


def visible(caller: Caller, account: str | None) -> str | None:
    """The account to filter keys and usage by. None means all."""
    if caller.may("viewer"):
        return account
    if account not in (None, caller.login):
        raise Forbidden("the role user sees only its own keys and usage; leave out --account")
    return caller.login


def visible_allowances(db: Connection, caller: Caller) -> list[Allowance]:
    if caller.may("admin"):
        return stored.allowances(db)
    own = stored.allowance_of(db, caller.login)
    return [own] if own else []


@router.get("/keys", dependencies=needs("user"))
async def list_keys(cluster: TheCluster, caller: TheCaller, account: Name | None = None) -> list[KeyView]:
    """List API keys. The role `user` gets only its own."""
    return await cluster.store.read(stored.every, visible(caller, account))


@router.get("/key-allowances", dependencies=needs("user"))
async def list_allowances(cluster: TheCluster, caller: TheCaller) -> list[Allowance]:
    """List what accounts may give their own keys. All but admins get only the one that applies to them."""
    return await cluster.store.read(visible_allowances, caller)
