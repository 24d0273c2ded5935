"""API keys, accounts, passwords, personal tokens and sign-in links."""

import time

from sqlalchemy import Connection

from llmgw.control.access import accounts, key_changes, keys, passwords, personal_tokens, sign_in
from llmgw.control.actions.invocation import Invocation, implements, writes
from llmgw.control.actions.propagation import write_for_gateways
from llmgw.control.sso import people
from llmgw.proto.accounts import (
    Account,
    AccountChange,
    LinkRequest,
    NewAccount,
    NewToken,
    OwnSshKeys,
    PasswordChange,
    SignedOut,
    TokenRequest,
    TokenView,
    UidRange,
)
from llmgw.proto.actions import access as declared
from llmgw.proto.actions import keys as key_actions
from llmgw.proto.actions.access import ChangeAccount, OneAccount, RevokeByName, SetPassword
from llmgw.proto.actions.action import Answer
from llmgw.proto.keys import (
    EVERYONE,
    Allowance,
    KeyChange,
    KeyRequest,
    KeyView,
    NewKey,
    RevokeRequest,
    WhoseAllowance,
)
from llmgw.proto.views import SignInLink
from llmgw.store import keys as stored_keys
from llmgw.util.readable import count, few, format_duration


@writes(key_actions.CREATE_KEY)
def create_key(db: Connection, call: Invocation, request: KeyRequest) -> Answer[NewKey]:
    made = keys.create(db, call.author, request, admin=call.caller.may("admin"))
    summary = f"Created the key {made.name}. Keep it: only its hash is stored, so it cannot be shown again."
    return Answer(result=made, summary=summary, warnings=made.notes, secret=made.key)


@implements(key_actions.CHANGE_KEY)
async def change_key(call: Invocation, request: KeyChange) -> Answer[KeyView]:
    def change(db: Connection) -> Answer[KeyView]:
        admin = call.caller.may("admin")
        key = key_changes.change(db, call.author, request, admin=admin)
        summary = (
            f"The key {keys.title(key.name, key.account)} {call.be()} changed: {key_changes.in_words(key)}."
        )
        warnings = keys.unknown_models(db, request.models) if admin else []
        if key.blocked:
            warnings.append("It stays blocked until it is given another group.")
        return Answer(result=key, summary=summary, warnings=warnings)

    return await write_for_gateways(call, change)


def _revoke_key(db: Connection, call: Invocation, which: str, account: str | None) -> Answer[KeyView]:
    began = time.time()
    key = keys.revoke(db, call.author, which, account, admin=call.caller.may("admin"))
    summary = f"The key {keys.title(key.name, key.account)} {call.be()} revoked."
    return Answer(result=key, summary=summary, changes=(key.revoked_at or 0) >= began)


@writes(key_actions.REVOKE_ANY_KEY)
def revoke_any_key(db: Connection, call: Invocation, request: RevokeRequest) -> Answer[KeyView]:
    return _revoke_key(db, call, request.which, request.account)


@writes(key_actions.REVOKE_KEY)
def revoke_key(db: Connection, call: Invocation, request: RevokeByName) -> Answer[KeyView]:
    return _revoke_key(db, call, request.name, request.account)


@implements(key_actions.SET_ALLOWANCE)
async def set_allowance(call: Invocation, request: Allowance) -> Answer[Allowance]:
    who = "Every account" if request.account == EVERYONE else request.account
    cuts = await call.cluster.store.read(keys.preview_allowance, request)
    answer = Answer[Allowance](
        result=request,
        summary=f"{who} {call.be()} allowed {count(request.keys, 'key')}: {keys.in_words(request)}.",
        details=cuts or ["No key is cut down."],
        scope="\n".join(["cuts:", *cuts]),
    )

    def change(db: Connection) -> Answer[Allowance]:
        keys.allow(db, call.author, request)
        return answer

    return answer if call.dry else await call.write(change)


@writes(key_actions.REMOVE_ALLOWANCE)
def remove_allowance(db: Connection, call: Invocation, request: WhoseAllowance) -> Answer[Allowance]:
    allowance = keys.disallow(db, call.author, request.account)
    who = "everyone" if request.account == EVERYONE else request.account
    return Answer(result=allowance, summary=f"The allowance of {who} {call.be()} removed. The keys stay.")


def _account(call: Invocation, account: Account, what: str) -> Answer[Account]:
    facts = f"role {account.role}, uid {account.uid}, {count(len(account.ssh_keys), 'ssh key')}"
    if account.groups:
        facts += f", in {few(account.groups)}"
    if account.budget:
        facts += f", tokens {account.budget}"
    return Answer(
        result=account, summary=f"{account.login}: {'would be ' if call.dry else ''}{what} ({facts})"
    )


@writes(declared.ADD_ACCOUNT)
def add_account(db: Connection, call: Invocation, request: NewAccount) -> Answer[Account]:
    return _account(call, accounts.add(db, call.author, request), "added")


@writes(declared.SET_UID_RANGE)
def set_uid_range(db: Connection, call: Invocation, request: UidRange) -> Answer[UidRange]:
    uid = accounts.set_uid_range(db, call.author, request)
    get = "would get" if call.dry else "get"
    summary = f"New accounts {get} uids from {request.first} to {request.last}. The next is {uid}."
    return Answer(result=request, summary=summary)


@implements(declared.CHANGE_ACCOUNT)
async def change_account(call: Invocation, request: ChangeAccount) -> Answer[Account]:
    def change(db: Connection) -> Answer[Account]:
        wanted = AccountChange(**request.model_dump(exclude={"login"}))
        answer = _account(call, accounts.change(db, call.author, request.login, wanted), "changed")
        blocked = [key.name for key in stored_keys.every(db, request.login) if key.state == "blocked"]
        warnings = people.overridden(answer.result, wanted, call.config.sso)
        if request.groups is not None and blocked:
            warnings.append(f"These keys {call.be(2)} blocked until they are given a group: {few(blocked)}.")
        return answer.model_copy(update={"warnings": warnings})

    return await write_for_gateways(call, change)


@writes(declared.SET_OWN_SSH_KEYS)
def set_own_ssh_keys(db: Connection, call: Invocation, request: OwnSshKeys) -> Answer[Account]:
    change = AccountChange(ssh_keys=request.ssh_keys)
    return _account(call, accounts.change(db, call.author, call.author, change), "changed")


@writes(declared.REMOVE_ACCOUNT)
def remove_account(db: Connection, call: Invocation, request: OneAccount) -> Answer[Account]:
    account = accounts.remove(db, call.author, request.login)
    return Answer(result=account, summary=f"{account.login} {call.be()} removed. Its files stay.")


@implements(declared.SET_PASSWORD)
async def set_password(call: Invocation, request: SetPassword) -> Answer[Account]:
    store = call.cluster.store
    account = await passwords.set_for(store, call.author, request.login, request.password, call.precondition)
    return _account(call, account, "password set")


@implements(declared.REMOVE_PASSWORD)
async def remove_password(call: Invocation, request: OneAccount) -> Answer[Account]:
    account = await passwords.set_for(call.cluster.store, call.author, request.login, None)
    return _account(call, account, "password removed")


@implements(declared.CHANGE_OWN_PASSWORD)
async def change_own_password(call: Invocation, request: PasswordChange) -> Answer[Account]:
    account = await passwords.change_own(call.cluster.store, call.caller, request.current, request.password)
    return _account(call, account, "password set")


@writes(declared.END_SESSIONS)
def end_sessions(db: Connection, call: Invocation, request: OneAccount) -> Answer[SignedOut]:
    ended = sign_in.end_all(db, call.author, request.login)
    summary = f"{count(ended.sessions, 'session')} of {ended.login} {call.be(ended.sessions)} ended."
    return Answer(result=ended, summary=summary)


def _time_left(moment: float) -> str:
    return format_duration(round(moment - time.time()))


@writes(declared.CREATE_TOKEN)
def create_token(db: Connection, call: Invocation, request: TokenRequest) -> Answer[NewToken]:
    made = personal_tokens.create(db, call.caller, request)
    summary = f"The token {made.name} acts as {made.login}, and expires in {_time_left(made.expires_at)}."
    return Answer(result=made, summary=summary, secret=made.token)


def _revoke_token(db: Connection, call: Invocation, which: str, account: str | None) -> Answer[TokenView]:
    token = personal_tokens.revoke(db, call.caller, which, account)
    return Answer(result=token, summary=f"The token {token.name} of {token.login} {call.be()} revoked.")


@writes(declared.REVOKE_ANY_TOKEN)
def revoke_any_token(db: Connection, call: Invocation, request: RevokeRequest) -> Answer[TokenView]:
    return _revoke_token(db, call, request.which, request.account)


@writes(declared.REVOKE_TOKEN)
def revoke_token(db: Connection, call: Invocation, request: RevokeByName) -> Answer[TokenView]:
    return _revoke_token(db, call, request.name, request.account)


@writes(declared.CREATE_SIGN_IN_LINK)
def create_sign_in_link(db: Connection, call: Invocation, request: LinkRequest) -> Answer[SignInLink]:
    link = sign_in.new_link(db, call.caller, request.account)
    return Answer(result=link, summary=f"The link works once, within {_time_left(link.expires_at)}.")
