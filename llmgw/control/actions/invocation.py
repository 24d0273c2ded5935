"""Carrying out an action: its role, its transaction, its dry run and its audit record.

Each action has one function, with one of three decorators:

- `writes`, for a small change that is made in one transaction;
- `decides`, for one that must look at the whole fleet, and so decides on a snapshot and commits by revision;
- `implements`, for one that also waits for something outside the store.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import BaseModel
from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.cluster import Cluster
from llmgw.control.planning import insight
from llmgw.proto.accounts import Caller
from llmgw.proto.actions.action import Action, Answer
from llmgw.proto.events import EventQuery
from llmgw.store import decisions, events
from llmgw.store.decisions import Change

R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")


class _Undo(Exception):
    """Rolls a dry run's transaction back, and carries its answer out."""


@dataclass(frozen=True)
class Invocation:
    """One use of an action: by whom, on which cluster, and whether it is a dry run."""

    cluster: Cluster
    caller: Caller
    dry: bool = False
    precondition: Change[None] = lambda _: None
    """Runs first in the action's transaction, and raises to refuse it."""

    @property
    def author(self) -> str:
        return self.caller.login

    @property
    def config(self) -> ServerConfig:
        return self.cluster.config

    def be(self, number: int = 1) -> str:
        """The verb that makes one sentence true of both the action and its dry run."""
        if self.dry:
            return "would be"
        return "is" if number == 1 else "are"

    async def write(self, change: Change[Answer[T]], *, with_moves: bool = False) -> Answer[T]:
        """`with_moves` also asks the planner what follows. The change may then use only the fleet's tables."""
        whole = self._whole(change)
        if with_moves:
            answer, moves = await insight.with_moves(self.cluster, whole, dry=self.dry)
            return answer.model_copy(update={"moves": moves})
        if not self.dry:
            return await self.cluster.store.write(whole)

        def undone(db: Connection) -> Answer[T]:
            raise _Undo(whole(db))

        try:
            return await self.cluster.store.write(undone)
        except _Undo as undo:
            return undo.args[0]  # type: ignore[no-any-return]

    async def decide(
        self, prepare: Callable[[Connection], Change[Answer[T]]], *, with_moves: bool = False
    ) -> Answer[T]:
        """A dry run always has the moves. The change may use only the fleet's tables."""

        def whole(db: Connection) -> Change[Answer[T]]:
            return self._whole(prepare(db))

        if not (with_moves or self.dry):
            return await decisions.commit(self.cluster.store, whole)
        answer, moves = await insight.prepared_with_moves(self.cluster, whole, dry=self.dry)
        return answer.model_copy(update={"moves": moves})

    def _whole(self, change: Change[Answer[T]]) -> Change[Answer[T]]:
        """Adds the precondition, and an audit record of the summary unless the change has written its own."""

        def whole(db: Connection) -> Answer[T]:
            self.precondition(db)
            before = _newest_event(db)
            answer = change(db)
            if answer.changes and _newest_event(db) == before:
                events.record(db, self.author, answer.summary)
            return answer

        return whole


def _newest_event(db: Connection) -> list[int]:
    return [event.id for event in events.find(db, EventQuery(limit=1))]


Function = Callable[[Invocation, R], Awaitable[Answer[T]]]
Writer = Callable[[Connection, Invocation, R], Answer[T]]
Decider = Callable[[Connection, Invocation, R], Change[Answer[T]]]
FUNCTIONS: dict[Action[Any, Any], Function[Any, Any]] = {}


def implements(action: Action[R, T]) -> Callable[[Function[R, T]], Function[R, T]]:
    return lambda function: FUNCTIONS.setdefault(action, function)


def writes(action: Action[R, T], *, moves_replicas: bool = False) -> Callable[[Writer[R, T]], Writer[R, T]]:
    """The dry run of one that `moves_replicas` lists the moves."""

    def register(writer: Writer[R, T]) -> Writer[R, T]:
        FUNCTIONS[action] = lambda call, request: call.write(
            lambda db: writer(db, call, request), with_moves=moves_replicas and call.dry
        )
        return writer

    return register


def decides(action: Action[R, T]) -> Callable[[Decider[R, T]], Decider[R, T]]:
    def register(decider: Decider[R, T]) -> Decider[R, T]:
        FUNCTIONS[action] = lambda call, request: call.decide(lambda db: decider(db, call, request))
        return decider

    return register


async def perform(action: Action[R, T], call: Invocation, request: R) -> Answer[T]:
    """Some requests have a field `dry_run`, which is another way to ask for one."""
    call.caller.require(action.role)
    call = replace(call, dry=call.dry or getattr(request, "dry_run", False))
    assert action.has_dry_run or not call.dry
    if "dry_run" in action.request.model_fields:
        request = request.model_copy(update={"dry_run": call.dry})
    answer: Answer[T] = await FUNCTIONS[action](call, request)
    return answer.model_copy(update={"operations": []}) if call.dry else answer
