"""Tokens with which the CLI, the console or a script acts under an account's name and current role."""

import time

from sqlalchemy import Connection

from llmgw.control.access.accounts import existing
from llmgw.control.access.named_secrets import LISTED, lookup, quoted
from llmgw.proto.accounts import Caller, NewToken, TokenRequest, TokenView
from llmgw.security import tokens
from llmgw.store import events, grants, personal_tokens
from llmgw.util.errors import Forbidden, NotFound, Refused, did_you_mean

PREFIX = "llmgw-pat-"
PER_ACCOUNT = 50


def create(db: Connection, caller: Caller, request: TokenRequest) -> NewToken:
    login, name, now = caller.acting_for(request.account), request.name, time.time()
    if login == caller.login and not caller.has_account:
        raise Refused(
            "a personal token belongs to an account, and the admin token has none; name one with --account "
            "(`llmgw ctl accounts add LOGIN` adds one)"
        )
    if login == caller.login and caller.token:
        raise Forbidden(
            "a personal token cannot make another, or it would never really expire; sign in to the dashboard "
            "and make it there, or ask an admin"
        )
    existing(db, login)
    theirs = personal_tokens.listing(db, login)
    if any(each.name == name and each.expires_at > now for each in theirs):
        raise Refused(
            f"{login} has a token named {name!r}; choose another name, or `llmgw ctl tokens revoke` it first"
        )
    if sum(each.name != name for each in theirs) >= PER_ACCOUNT:
        raise Refused(f"{login} has {PER_ACCOUNT} tokens, which is the most; `llmgw ctl tokens revoke` one")
    token = tokens.new_token(PREFIX)
    view = TokenView(
        login=login,
        name=name,
        prefix=token[: len(PREFIX) + LISTED],
        created_by=caller.login,
        created_at=now,
        expires_at=now + request.expires,
    )
    personal_tokens.remove(db, login, name)
    personal_tokens.add(db, tokens.digest(token), view)
    grants.record(db, caller.login, "token", login, tokens.digest(token))
    events.record(db, caller.login, f"created personal token {name} for {login}")
    return NewToken(**dict(view), token=token)


def listing(db: Connection, caller: Caller, account: str | None = None) -> list[TokenView]:
    """An admin who names no account gets everyone's."""
    if account is None and caller.may("admin"):
        return personal_tokens.listing(db)
    return personal_tokens.listing(db, existing(db, caller.acting_for(account)).login)


def revoke(db: Connection, caller: Caller, which: str, account: str | None = None) -> TokenView:
    """`which` is the token's name, its listed prefix or its value."""
    login = caller.acting_for(account)
    ownerless = login == caller.login and not caller.has_account
    theirs = {} if ownerless else {each.name: each for each in listing(db, caller, login)}
    if which in theirs:
        found = [theirs[which]]
    elif wanted := lookup(which, PREFIX):
        anyones = account is None and caller.may("admin")
        found = [each for each in personal_tokens.matching(db, *wanted) if anyones or each.login == login]
    elif ownerless:
        raise Refused("say whose token it is with --account; `llmgw ctl tokens list` shows that")
    else:
        found = []
    if not found:
        whose = "there is" if ownerless else f"{login} has"
        raise NotFound(
            f"{whose} no token {quoted(which)}{did_you_mean(which, theirs)}; `llmgw ctl tokens list` lists them"
        )
    if len(found) > 1:
        titles = ", ".join(f"{each.name} of {each.login}" for each in found)
        raise Refused(f"several tokens have that prefix ({titles}); give the name or the whole token")
    token = found[0]
    personal_tokens.remove(db, token.login, token.name)
    events.record(db, caller.login, f"revoked personal token {token.name} of {token.login}")
    return token
