"""The accounts of single sign-on. The issuer makes them, and a file sets only what the issuer does not."""

from llmgw.config.server import ServerConfig
from llmgw.control.desired.draft import Draft, edit_of, fields_of
from llmgw.proto.accounts import Account, AccountChange
from llmgw.proto.desired import AccountEntry


def _set_by_admins(config: ServerConfig) -> set[str]:
    return {"budget"} if config.sso and config.sso.groups_claim else {"budget", "role", "groups"}


def _values(source: Account | AccountEntry, keys: set[str]) -> AccountEntry:
    values = source.model_dump(include={"login", *keys})
    return AccountEntry.model_validate(values | {"groups": sorted(set(values.get("groups", ())))})


def entry_of(account: Account, config: ServerConfig) -> AccountEntry | None:
    """None unless an admin has set something."""
    assert account.sso
    entry = _values(account, _set_by_admins(config))
    is_bare = entry == AccountEntry(login=account.login)
    return None if is_bare else entry.model_copy(update={"sso": account.sso.subject})


def change_of(draft: Draft, entry: AccountEntry, account: Account | None) -> AccountChange | None:
    """Anyone may have got the login, so a role and groups go only to the subject that the entry names."""
    what = f"account {entry.login}"
    if not (
        account and account.removed_at is None and account.sso and entry.sso in (None, account.sso.subject)
    ):
        draft.caller.require("admin", f"changing {what}")
        draft.waiting.append(f"{what}: the subject {entry.sso} has not signed in under that login")
        return None
    keys = _set_by_admins(draft.config) if entry.sso else {"budget"}
    if ignored := [key for key in fields_of(entry) if key not in {"login", "sso", *keys}]:
        draft.warnings.append(
            f"{entry.login} signs in through the issuer, so these are ignored: {', '.join(ignored)}."
        )
    before, after = _values(account, keys), _values(entry, keys)
    if before == after:
        return None
    draft.add(edit_of(what, fields_of(before), fields_of(after)), "admin")
    return after.change_from(before)


def reset(account: Account, config: ServerConfig) -> AccountChange:
    """Takes away what admins have set."""
    return AccountEntry(login=account.login).change_from(_values(account, _set_by_admins(config)))
