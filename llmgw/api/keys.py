"""API keys. An admin acts on all of them, a viewer sees all of them, and everyone acts on their own."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import Caller, TheCaller, needs
from llmgw.control.access import keys
from llmgw.proto.keys import Allowance, KeyRequest, KeyView, NewKey, RevokeRequest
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


@router.get("/keys", dependencies=needs("user"))
async def list_keys(cluster: TheCluster, caller: TheCaller, account: Name | None = None) -> list[KeyView]:
    """List API keys. The role `user` gets only its own."""
    return await cluster.store.read(stored.every, visible(caller, account))


@router.post("/keys", dependencies=needs("user"))
async def create_key(request: KeyRequest, cluster: TheCluster, caller: TheCaller) -> NewKey:
    """Make an API key. All but admins need an allowance."""
    return await cluster.store.write(keys.create, caller.login, request, admin=caller.may("admin"))


@router.post("/keys/revoke", dependencies=needs("user"))
async def revoke_any_key(request: RevokeRequest, cluster: TheCluster, caller: TheCaller) -> KeyView:
    """Revoke an API key by its name, prefix or value. Only an admin can revoke another account's."""
    admin = caller.may("admin")
    return await cluster.store.write(keys.revoke, caller.login, request.which, request.account, admin=admin)


@router.delete("/keys/{name:path}", dependencies=needs("user"))
async def revoke_key(
    name: str, cluster: TheCluster, caller: TheCaller, account: Name | None = None
) -> KeyView:
    """Revoke an API key by its name. Only an admin can revoke another account's."""
    return await cluster.store.write(keys.revoke, caller.login, name, account, admin=caller.may("admin"))


@router.get("/key-allowances", dependencies=needs("user"))
async def list_allowances(cluster: TheCluster, caller: TheCaller) -> list[Allowance]:
    """List what accounts may give their own keys. All but admins get only the one that applies to them."""
    if caller.may("admin"):
        return await cluster.store.read(stored.allowances)
    own = await cluster.store.read(stored.allowance_of, caller.login)
    return [own] if own else []


@router.post("/key-allowances", dependencies=needs("admin"))
async def set_allowance(request: Allowance, cluster: TheCluster, caller: TheCaller) -> Allowance:
    """Let an account, or `*` for every one, make keys of its own up to these limits."""
    return await cluster.store.write(keys.allow, caller.login, request)
