"""What the issuer's word does to an account. Only the issuer and the subject say whose account it is."""

import time

from sqlalchemy import Connection

from llmgw.config.sso import SsoSettings
from llmgw.control.access import accounts, groups, sign_in
from llmgw.control.sso import claims
from llmgw.control.sso.claims import Person
from llmgw.proto.accounts import Account, AccountChange, NewAccount
from llmgw.proto.sso import Identity
from llmgw.store import accounts as stored_accounts
from llmgw.store import events, grants, identities, refresh_tokens, sign_ins
from llmgw.store import groups as stored_groups
from llmgw.util.errors import Forbidden, Refused

AUTHOR = "single sign-on"
"""In the audit log. No login can hold a space."""
NOT_ALLOWED = "the issuer names none of the groups in `sso.allowed_groups`"


def find_or_add(db: Connection, settings: SsoSettings, person: Person) -> Identity | None:
    """For someone who has just signed in at the issuer. None for a newcomer whose groups keep them out."""
    sign_in.refuse_if_restored(db, 0)
    identity = identities.of_subject(db, settings.issuers, person.subject)
    if identity is None and claims.is_allowed(person.groups or frozenset(), settings):
        return _add(db, settings, person)
    if identity and not _is_current(db, identity):
        raise Forbidden("your account here was removed; an admin can bring it back")
    return identity


def _is_current(db: Connection, identity: Identity) -> bool:
    account = stored_accounts.get(db, identity.login)
    return account is not None and account.removed_at is None


def _add(db: Connection, settings: SsoSettings, person: Person) -> Identity:
    """A removed account's login is taken too, since its files and usage go with it."""
    login = next(each for each in claims.logins(person.claims) if stored_accounts.get(db, each) is None)
    accounts.add(db, AUTHOR, NewAccount.model_validate({"login": login, **claims.profile(person.claims)}))
    return Identity(login=login, issuer=settings.issuer, subject=person.subject, vouched_at=time.time())


def follow(db: Connection, settings: SsoSettings, identity: Identity, person: Person) -> bool:
    """Brings the account in line with the claims, and says whether they vouch for it."""
    account = accounts.existing(db, identity.login)
    wanted: dict[str, str] = claims.profile(person.claims)
    if settings.groups_claim:
        wanted["role"] = claims.role_of(person.groups or frozenset(), settings)
    if changed := {field: value for field, value in wanted.items() if getattr(account, field) != value}:
        accounts.change(db, AUTHOR, account.login, AccountChange.model_validate(changed))
    if person.groups is None:
        # The groups stay, but what rests on them is not renewed, and runs out at `max_age`.
        if account.groups or not claims.is_allowed(frozenset(), settings):
            return False
    elif settings.groups_claim:
        groups.set_memberships(db, AUTHOR, account.login, claims.own_groups(person.groups, settings))
        if not claims.is_allowed(person.groups, settings):
            refuse(db, settings, identity, NOT_ALLOWED)
            return False
    if not identity.may_act:
        events.record(db, AUTHOR, f"the issuer vouches for {account.login} again")
    is_known = (
        settings.allowed_groups is not None
        or not settings.roles.keys().isdisjoint(person.groups or ())
        or bool(stored_groups.of_account(db, account.login))
    )
    _vouch(db, settings, identity.login, identity.subject, linked=identity.linked, is_known=is_known)
    return True


def _vouch(
    db: Connection, settings: SsoSettings, login: str, subject: str, *, linked: bool, is_known: bool = False
) -> None:
    now = time.time()
    ends_at = None if refresh_tokens.has(db, login) else now + settings.max_age
    identity = Identity(
        login=login,
        issuer=settings.issuer,
        subject=subject,
        vouched_at=now,
        ends_at=ends_at,
        linked=linked,
        linux_user=linked or is_known,
    )
    identities.put(db, identity)


def refuse(db: Connection, settings: SsoSettings, identity: Identity, why: str) -> None:
    """A refusal may only mean that a token has expired, so the person gets some time in which to sign in."""
    if not identity.may_act:
        return
    now = time.time()
    ends_at = now + settings.grace
    if identity.state == "ending" and identity.ends_at:
        ends_at = min(ends_at, identity.ends_at)
    refused = {"state": "refused", "why": why, "refused_at": now, "ends_at": ends_at}
    identities.put(db, identity.model_copy(update=refused))
    sign_ins.end_all(db, identity.login)
    events.record(db, AUTHOR, f"stopped the sessions and personal tokens of {identity.login}: {why}")


def overridden(account: Account, change: AccountChange, settings: SsoSettings | None) -> list[str]:
    """A warning for an admin who changes what the issuer owns."""
    if account.sso is None or settings is None:
        return []
    owned = ("name", "email", "role", "groups") if settings.groups_claim else ("name", "email")
    fields = " and ".join(field for field in change.model_dump(exclude_none=True) if field in owned)
    return (
        [f"The issuer sets the {fields} of {account.login} again at the next sign-in or check."]
        if fields
        else []
    )


def link(db: Connection, author: str, settings: SsoSettings | None, login: str, subject: str) -> Account:
    """An admin's word that this subject is the account's holder. It counts as one sign-in."""
    if settings is None:
        raise Refused("this server has no issuer; set `sso` in server.yaml first")
    account = accounts.existing(db, login)
    if (other := identities.of_subject(db, settings.issuers, subject)) and other.login != login:
        if _is_current(db, other):
            raise Refused(
                f"that subject signs in as {other.login}; if that account was made by mistake, "
                f"run `llmgw ctl accounts remove {other.login}` first"
            )
        grants.record_subject(db, author, other.login)
        identities.remove(db, other.login)
    grants.record_subject(db, author, login)
    stored_accounts.set_password_hash(db, login, None)
    if account.sso is None or other != account.sso:
        sign_ins.end_all(db, login)
        refresh_tokens.remove(db, login)
    _vouch(db, settings, login, subject, linked=True)
    events.record(db, author, f"linked {login} to the subject {subject} of {settings.issuer}")
    return accounts.existing(db, login)


def unlink(db: Connection, author: str, login: str) -> Account:
    if accounts.existing(db, login).sso is None:
        raise Refused(f"{login} is linked to no issuer")
    grants.record_subject(db, author, login)
    identities.remove(db, login)
    sign_ins.end_all(db, login)
    events.record(db, author, f"made {login} a local account")
    return accounts.existing(db, login)
