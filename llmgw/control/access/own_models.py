"""The models that a person may call, with a key that they have or one that they may make."""

from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.control.access import playground
from llmgw.control.models import routes
from llmgw.proto.accounts import Caller
from llmgw.store import keys


class OwnModel(NamedTuple):
    """A model or an adapter, as `/v1/models` describes it."""

    name: str
    aliases: list[str]
    task: str | None
    context: int | None
    playground_groups: list[str | None]
    """Those that a chat in the playground can charge. Empty if the person cannot use it there."""

    @property
    def chats(self) -> bool:
        return self.task in (None, "generate")


def every(db: Connection, caller: Caller) -> list[OwnModel]:
    for_playground = playground.offers(db, caller)
    bounds = [key.allowed_models for key in keys.every(db, caller.login) if key.state == "active"]
    found = []
    for route in routes.table(db, with_keys=False).routes:
        for name in (route.model, *route.adapters):
            names = (name, route.model, *route.aliases)
            groups = [offer.group for offer in for_playground if playground.covering(offer.models, names)]
            if groups or any(playground.covering(bound, names) for bound in bounds):
                aliases = route.aliases if name == route.model else []
                found.append(OwnModel(name, aliases, route.task, route.context, groups))
    return sorted(found, key=lambda model: (not model.chats, model.name))
