"""The keys with which the dashboard's playground asks the gateway. They are listed nowhere, and soon end."""

from collections.abc import Collection

from sqlalchemy import Connection

from llmgw.control.access import self_service
from llmgw.control.access.keys import PREFIX
from llmgw.proto.accounts import Caller
from llmgw.proto.keys import KeyRequest
from llmgw.security.tokens import digest, new_token
from llmgw.store import grants, groups, keys, models
from llmgw.util.errors import Forbidden, NotFound

NAME = "(playground)"
LIFE = 900.0


def offers(db: Connection, caller: Caller) -> list[KeyRequest]:
    """The keys that it may use for the caller. An operator needs no allowance, but is held to their groups."""
    if not caller.may("operator"):
        return self_service.offers(db, caller.login)
    plain = KeyRequest(name=NAME, account=caller.login if caller.has_account else None)
    own = groups.of_account(db, caller.login)
    return [plain.model_copy(update={"group": each.name, "models": each.models}) for each in own] or [plain]


def covering(allowed: list[str] | None, names: Collection[str]) -> list[str]:
    """Those of one model's names that are allowed. None allows all."""
    return [name for name in names if allowed is None or name in allowed]


def key_request(db: Connection, caller: Caller, model: str, group: str | None = None) -> KeyRequest:
    """The key for a chat with `model`, which may also be an alias or an adapter."""
    specs = models.specs(db).values()
    spec = next((each for each in specs if model in (each.name, *each.aliases, *each.adapters)), None)
    if spec is None:
        raise NotFound(f"there is no model {model[:200]!r}")
    for offer in offers(db, caller):
        names = covering(offer.models, (model, spec.name, *spec.aliases))
        if names and group in (None, offer.group):
            return offer.model_copy(update={"name": NAME, "models": names[:1], "expires": LIFE})
    where = f" in the group {group}" if group else ""
    raise Forbidden(f"{caller.login} may not make a key for {model}{where}, and so cannot chat with it here")


def new_key(db: Connection, author: str, request: KeyRequest) -> str:
    key = new_token(PREFIX)
    keys.add(db, request, key, "playground")
    grants.record(db, author, "key", request.account, digest(key))
    return key
