"""An `apply` that is being decided, on a private copy of the store."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel
from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.proto.accounts import Caller, Role
from llmgw.proto.desired import ApplyFile, Edit
from llmgw.proto.units import READABLE
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, Forbidden, Refused

T = TypeVar("T")
Fields = Mapping[str, Any]

MOST_ONE_BY_ONE = 1000
"""Of the changes that are not made in bulk. Every other writer waits while they are made."""


def fields_of(entry: BaseModel) -> dict[str, Any]:
    """As a file has them."""
    return entry.model_dump(mode="json", exclude_defaults=True, context=READABLE)


def _shown(value: object) -> str:
    is_plain = isinstance(value, str) and value.isprintable() and value
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)


def edit_of(what: str, before: Fields | None, after: Fields | None) -> Edit:
    """None stands for an entry that does not exist."""
    if after is None:
        return Edit(what=what, action="deleted")
    if before is None:
        return Edit(what=what, action="created", fields=[f"{k}: {_shown(v)}" for k, v in after.items()])
    lines = []
    for key in {**before, **after}:
        old, new = (_shown(each[key]) if key in each else "(not set)" for each in (before, after))
        if old != new:
            lines.append(f"{key}: {old} -> {new}")
    return Edit(what=what, action="updated", fields=lines)


@dataclass
class Draft:
    """Makes each change in the copy, so that the next is decided on its outcome, and keeps it for the real write."""

    db: Connection
    """The copy."""
    config: ServerConfig
    caller: Caller
    request: ApplyFile
    changes: list[Change[object]] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    """Why each of the parts that cannot be applied yet is left out."""
    operations: dict[str, None] = field(default_factory=dict)
    """The ids to follow, in order."""
    one_by_one: int = 0

    @property
    def author(self) -> str:
        return self.caller.login

    def do(self, change: Change[T]) -> T:
        result = change(self.db)
        self.changes.append(change)
        return result

    def run(self, command: Callable[..., T], *arguments: object) -> T:
        """For a function that takes the connection and the author first."""
        return self.do(lambda db: command(db, self.author, *arguments))

    def add(self, edit: Edit, role: Role) -> None:
        self.caller.require(role, f"changing {edit.what}")
        self.edits.append(edit)

    @contextmanager
    def editing(self, edit: Edit, role: Role, *, may_wait: bool = False) -> Iterator[None]:
        """Around the changes for one entry. One that `may_wait` is refused for what the cluster does not have yet."""
        self.add(edit, role)
        try:
            yield
        except Refused as error:
            error.args = (f"{edit.what}: {error}",)
            if not may_wait or isinstance(error, BadInput | Forbidden):
                raise
            self.edits.pop()
            self.waiting.append(str(error))

    def follow(self, *ids: str | None) -> None:
        self.operations |= dict.fromkeys(filter(None, ids))

    @property
    def is_full(self) -> bool:
        return self.one_by_one > MOST_ONE_BY_ONE

    def has_room(self) -> bool:
        """For one more change that is not made in bulk."""
        self.one_by_one += 1
        return not self.is_full
