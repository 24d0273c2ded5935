"""Accounts, their passwords, personal tokens and sign-in links."""

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import accounts, passwords, personal_tokens, sign_in
from llmgw.proto.accounts import (
    Account,
    AccountChange,
    LinkRequest,
    Me,
    NewAccount,
    NewPassword,
    NewToken,
    OwnSshKeys,
    PasswordChange,
    SignedOut,
    TokenRequest,
    TokenView,
)
from llmgw.proto.keys import RevokeRequest
from llmgw.proto.views import SignInLink
from llmgw.store import accounts as stored

router = APIRouter(tags=["access"])


@router.get("/accounts", dependencies=needs("admin"))
async def list_accounts(cluster: TheCluster) -> list[Account]:
    """List the accounts."""
    return await cluster.store.read(stored.current)


@router.post("/accounts", dependencies=needs("admin"))
async def add_account(request: NewAccount, cluster: TheCluster, author: Author) -> Account:
    """Add an account."""
    return await cluster.store.write(accounts.add, author, request)


@router.post("/accounts/{login:path}", dependencies=needs("admin"))
async def change_account(login: str, request: AccountChange, cluster: TheCluster, author: Author) -> Account:
    """Change an account.

    A new role ends its sessions.
    """
    return await cluster.store.write(accounts.change, author, login, request)


@router.delete("/accounts/{login:path}", dependencies=needs("admin"))
async def remove_account(login: str, cluster: TheCluster, author: Author) -> Account:
    """Remove an account, with its password, sessions, personal tokens, API keys and ssh keys."""
    return await cluster.store.write(accounts.remove, author, login)


@router.post("/passwords/{login:path}", dependencies=needs("admin"))
async def set_password(login: str, request: NewPassword, cluster: TheCluster, author: Author) -> Account:
    """Set an account's password, and end its sessions."""
    return await passwords.set_for(cluster.store, author, login, request.password)


@router.delete("/passwords/{login:path}", dependencies=needs("admin"))
async def remove_password(login: str, cluster: TheCluster, author: Author) -> Account:
    """Take an account's password away, and end its sessions."""
    return await passwords.set_for(cluster.store, author, login, None)


@router.delete("/sessions/{login:path}", dependencies=needs("admin"))
async def end_sessions(login: str, cluster: TheCluster, author: Author) -> SignedOut:
    """End an account's sessions and unused links.

    The login `admin` stands for those that the admin token opened.
    """
    return await cluster.store.write(sign_in.end_all, author, login)


@router.get("/me", dependencies=needs("user"))
async def who_am_i(cluster: TheCluster, caller: TheCaller) -> Me:
    """Show the caller's name, role and account."""
    account = await cluster.store.read(stored.get, caller.login)
    return Me(login=caller.login, role=caller.role, account=account)


@router.post(
    "/me/password",
    dependencies=needs("user"),
    responses={429: {"description": "Too many wrong passwords. `Retry-After` says for how many seconds."}},
)
async def change_own_password(request: PasswordChange, cluster: TheCluster, caller: TheCaller) -> Account:
    """Change the caller's password, and end their sessions."""
    return await passwords.change_own(cluster.store, caller, request.current, request.password)


@router.post("/me/ssh-keys", dependencies=needs("user"))
async def set_own_ssh_keys(request: OwnSshKeys, cluster: TheCluster, author: Author) -> Account:
    """Replace the caller's ssh keys."""
    change = AccountChange(ssh_keys=request.ssh_keys)
    return await cluster.store.write(accounts.change, author, author, change)


@router.get("/tokens", dependencies=needs("user"))
async def list_tokens(cluster: TheCluster, caller: TheCaller, account: str | None = None) -> list[TokenView]:
    """List the caller's personal tokens.

    An admin gets everyone's, or those of `account`.
    """
    return await cluster.store.read(personal_tokens.listing, caller, account)


@router.post("/tokens", dependencies=needs("user"))
async def create_token(request: TokenRequest, cluster: TheCluster, caller: TheCaller) -> NewToken:
    """Make a personal token.

    Only an admin may name another account. A personal token cannot make one for its own account.
    """
    return await cluster.store.write(personal_tokens.create, caller, request)


@router.post("/tokens/revoke", dependencies=needs("user"))
async def revoke_any_token(request: RevokeRequest, cluster: TheCluster, caller: TheCaller) -> TokenView:
    """Revoke a personal token by its name, prefix or value, and end the sessions that its links opened."""
    return await cluster.store.write(personal_tokens.revoke, caller, request.which, request.account)


@router.delete("/tokens/{name:path}", dependencies=needs("user"))
async def revoke_token(
    name: str, cluster: TheCluster, caller: TheCaller, account: str | None = None
) -> TokenView:
    """Revoke a personal token, and end the sessions that its links opened."""
    return await cluster.store.write(personal_tokens.revoke, caller, name, account)


@router.post("/sign-in-links", dependencies=needs("user"))
async def create_sign_in_link(
    cluster: TheCluster, caller: TheCaller, request: LinkRequest | None = None
) -> SignInLink:
    """Make a link that signs a browser in once, under the caller's name and role."""
    return await cluster.store.write(sign_in.new_link, caller, request.account if request else None)
