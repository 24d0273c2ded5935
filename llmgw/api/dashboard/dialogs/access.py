"""Keys, allowances, accounts, passwords and tokens."""

from typing import Any

from sqlalchemy import Connection

from llmgw.api.dashboard.forms import Form, Offer, with_clear
from llmgw.api.dashboard.wording import url
from llmgw.control.access import accounts, personal_tokens
from llmgw.control.actions.catalog import perform
from llmgw.control.actions.invocation import Invocation
from llmgw.proto.accounts import OwnSshKeys
from llmgw.proto.actions import access as declared
from llmgw.proto.actions import keys as key_actions
from llmgw.proto.actions.access import LOGIN
from llmgw.proto.actions.action import Answer, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.keys import RATES
from llmgw.store import keys
from llmgw.util.errors import BadInput, NotFound

_NEW_PASSWORD = [
    Input("password", "New password", kind="password", required=True),
    Input("again", "The new password again", kind="password", required=True),
]
_CURRENT_PASSWORD = Input("current", "Current password", "Empty if you have none yet.", kind="password")
_SSH_KEYS = Input("ssh_keys", "Public keys", "One a line.", "ssh-ed25519 AAAA… laptop", kind="area")
_EDITED = ("name", "email", "role", "groups", "budget")
_KEY_LIMITS = ("group", "budget", "models", *RATES)


def _key(db: Connection, form: Form) -> keys.Key:
    """Only that very key. By its name alone, an admin would reach another account's once it is gone."""
    owner = (form["account"] or None) if form.caller.may("admin") else form.caller.login
    if found := keys.named(db, form["name"], owner):
        return found[0]
    raise NotFound("that key is gone, or was revoked meanwhile")


def _key_identity(db: Connection, form: Form) -> list[object]:
    key = _key(db, form)
    return [key.prefix, key.created_at]


def _key_as_it_is(db: Connection, form: Form) -> dict[str, str]:
    key = _key(db, form)
    return {name: str(getattr(key, name) or "") for name in _KEY_LIMITS} | {
        "models": ", ".join(key.models or ())
    }


async def _edit_key(form: Form, dry: bool) -> Answer[Any]:
    """Sends only the fields that differ. An emptied one takes its limit away."""
    was = await form.cluster.store.read(_key_as_it_is, form)
    changed = {name: form[name] for name in _KEY_LIMITS if form[name] != was[name]}
    if form["expires"]:
        changed["expires"] = "" if form["expires"].lower() == "never" else form["expires"]
    if not changed:
        return Answer(result=None, summary="Nothing was changed.", changes=False)
    which = {"name": form["name"], "account": form["account"] or None}
    return await form.perform(form.offer.action.parse(which | with_clear(changed, *changed)), dry=dry)


def _allowance(db: Connection, form: Form) -> list[object]:
    return [each.model_dump(mode="json") for each in keys.allowances(db) if each.account == form["was"]]


def _allowance_as_it_is(db: Connection, form: Form) -> dict[str, str]:
    if not form["was"]:
        return {}
    found = keys.allowance_of(db, form["was"])
    if found is None or found.account != form["was"]:
        raise NotFound(f"there is no allowance for {form['was'][:80]!r}")
    return {
        "account": found.account,
        "keys": str(found.keys),
        "models": ", ".join(found.models or ()),
        "expires": f"{found.expires:.12g}s" if found.expires else "",
        **{rate: str(getattr(found, rate) or "") for rate in RATES},
    }


def _login(form: Form) -> str:
    return form.caller.acting_for(form["login"] or None)


def _account(db: Connection, form: Form, *shown: str) -> list[object]:
    """A login that is removed and added again is another person's."""
    account = accounts.existing(db, _login(form))
    return [account.model_dump(include={"created_at", *shown})]


def _account_as_it_is(db: Connection, form: Form) -> dict[str, str]:
    found = accounts.existing(db, _login(form))
    return {
        "name": found.name,
        "email": found.email,
        "role": found.role,
        "groups": "\n".join(found.groups),
        "budget": str(found.budget or ""),
        "ssh_keys": "\n".join(found.ssh_keys),
    }


async def _edit_account(form: Form, dry: bool) -> Answer[Any]:
    """Sends only the fields that differ, so that the audit record names only those."""
    was = await form.cluster.store.read(_account_as_it_is, form)
    changed = {name: form[name] for name in _EDITED if form.values[name] != was[name]}
    if not changed:
        return Answer(result=None, summary="Nothing was changed.", changes=False)
    fields = with_clear(changed, "budget")
    return await form.perform(form.offer.action.parse({"login": form["login"], **fields}), dry=dry)


async def _set_ssh_keys(form: Form, dry: bool) -> Answer[Any]:
    texts = [form["ssh_keys"]] if form["ssh_keys"] else []
    if _login(form) != form.caller.login:
        return await form.perform(form.body(ssh_keys=texts), dry=dry)
    call = Invocation(form.cluster, form.caller, dry, form.refuse_if_stale)
    return await perform(declared.SET_OWN_SSH_KEYS, call, OwnSshKeys(ssh_keys=texts))


async def _set_password(form: Form, dry: bool) -> Answer[Any]:
    if form.values["password"] != form.values["again"]:
        raise BadInput("the two new passwords differ; type them again")
    # Spaces at a password's ends belong to it.
    exact = {name: form.values[name] for name in ("password", "current") if name in form.values}
    return await form.perform(form.body(**exact), dry=dry)


async def _invite(form: Form, dry: bool) -> Answer[Any]:
    answer = await form.perform(form.body(account=form["login"]), dry=dry)
    # Behind a proxy, only the browser knows whether the address starts with https.
    origin = form.request.headers.get("origin") or str(form.request.base_url).rstrip("/")
    return answer.model_copy(update={"secret": origin + answer.result.path})


def _token(db: Connection, form: Form) -> list[float]:
    theirs = personal_tokens.listing(db, form.caller, form.caller.acting_for(form["account"] or None))
    return [token.created_at for token in theirs if token.name == form["name"]]


OFFERS = [
    Offer(key_actions.REVOKE_KEY, subject=_key_identity),
    Offer(
        key_actions.CHANGE_KEY,
        run=_edit_key,
        subject=lambda db, form: [
            _key_identity(db, form),
            _key_as_it_is(db, form),
            _key(db, form).expires_at,
        ],
        prefill=_key_as_it_is,
    ),
    Offer(
        key_actions.SET_ALLOWANCE,
        other_fields=[Input("was", fixed=True), *key_actions.SET_ALLOWANCE.fields],
        subject=_allowance,
        prefill=_allowance_as_it_is,
    ),
    Offer(declared.ADD_ACCOUNT, goes_to=lambda account: url("/account", login=account.login)),
    Offer(
        declared.CHANGE_ACCOUNT,
        run=_edit_account,
        subject=lambda db, form: _account(db, form, *_EDITED),
        prefill=_account_as_it_is,
    ),
    Offer(
        declared.CHANGE_ACCOUNT,
        other_dialog=Dialog("/ssh-keys", "ssh keys of {login}", "Save"),
        other_fields=[LOGIN, _SSH_KEYS],
        other_role="user",
        run=_set_ssh_keys,
        subject=lambda db, form: _account(db, form, "ssh_keys"),
        prefill=_account_as_it_is,
    ),
    Offer(declared.REMOVE_ACCOUNT, subject=_account, goes_to=lambda _: url("/accounts")),
    Offer(declared.CHANGE_OWN_PASSWORD, other_fields=[_CURRENT_PASSWORD, *_NEW_PASSWORD], run=_set_password),
    Offer(
        declared.CHANGE_OWN_PASSWORD,
        other_dialog=Dialog("/first-password", "Set a password for your next sign-in", "Set"),
        other_fields=_NEW_PASSWORD,
        run=_set_password,
    ),
    Offer(declared.SET_PASSWORD, other_fields=[LOGIN, *_NEW_PASSWORD], run=_set_password, subject=_account),
    Offer(
        declared.CREATE_SIGN_IN_LINK,
        other_dialog=Dialog("/invite", "A sign-in link for {login}", "Make the link"),
        other_fields=[LOGIN],
        other_role="admin",
        run=_invite,
        subject=_account,
    ),
    Offer(declared.REVOKE_TOKEN, subject=_token),
]
