"""API keys, and the allowances under which people make their own."""

from dataclasses import replace

from llmgw.proto.actions.access import BUDGET, BY_NAME, Owner, RevokeByName
from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.keys import Allowance, KeyChange, KeyRequest, KeyView, NewKey, RevokeRequest, WhoseAllowance

_LIMITS = [
    Input("models", "Models", "With commas between them.", "all", half=True),
    Input("expires", "Expires after", "Such as 90d.", "never", half=True),
    Input("rpm", "Requests a minute", half=True),
    Input("tpm", "Tokens a minute", half=True),
    Input("concurrent", "Requests at once", half=True),
]
_GROUP = Input("group", "Group", "The one that it charges.", "the account's first", half=True)

CREATE_KEY = Action(
    "create_key",
    "POST /keys",
    "user",
    KeyRequest,
    NewKey,
    "Make an API key.",
    about="All but admins need an allowance, or a group with a budget. "
    "A limit that is left out is as high as you may set it.",
    inputs=[
        Input("name", "Name"),
        _GROUP,
        BUDGET,
        *_LIMITS,
        Input("account", "Account", "", "your own", half=True, role="admin"),
    ],
    has_dry_run=False,
    dialog=Dialog("/create-key", "Create an API key", "Create"),
)
CHANGE_KEY = Action(
    "change_key",
    "POST /keys/change",
    "user",
    KeyChange,
    KeyView,
    "Change an API key's group or limits.",
    about="Once an admin has made or changed a key, only an admin can change it.",
    inputs=[
        *BY_NAME,
        replace(_GROUP, example="none"),
        BUDGET,
        _LIMITS[0],
        Input("expires", "Expires after", "From now, such as 90d, or never.", "as it is", half=True),
        *_LIMITS[2:],
    ],
    dialog=Dialog("/edit-key", "Edit the key {name}", "Save"),
)
REVOKE_ANY_KEY = Action(
    "revoke_any_key",
    "POST /keys/revoke",
    "user",
    RevokeRequest,
    KeyView,
    "Revoke an API key by its name, prefix or value.",
    about="Only an admin can revoke another account's.",
)
REVOKE_KEY = Action(
    "revoke_key",
    "DELETE /keys/{name:path}",
    "user",
    RevokeByName,
    KeyView,
    "Revoke an API key by its name.",
    about="Whatever uses it stops working. This cannot be undone.",
    inputs=BY_NAME,
    body=Owner,
    dialog=Dialog("/revoke-key", "Revoke the key {name}", "Revoke", harmful=True),
)
SET_ALLOWANCE = Action(
    "set_allowance",
    "POST /key-allowances",
    "admin",
    Allowance,
    Allowance,
    "Let an account make keys of its own, each up to these limits.",
    about="It replaces the earlier allowance, and keys that the account has made are cut down to it.",
    inputs=[
        Input("account", "Account", "A login, or * for all who have no allowance."),
        *_LIMITS,
        Input("keys", "Keys at a time", example="5", half=True),
    ],
    dialog=Dialog("/allow-keys", "Allow an account its own keys", "Allow", rehearsed=True),
)
REMOVE_ALLOWANCE = Action(
    "remove_allowance",
    "POST /key-allowances/remove",
    "admin",
    WhoseAllowance,
    Allowance,
    "Remove an allowance.",
    about="The keys that were made under it stay as they are.",
    inputs=[Input("account", fixed=True)],
    dialog=Dialog("/disallow-keys", "Remove the allowance of {account}", "Remove", harmful=True),
)
