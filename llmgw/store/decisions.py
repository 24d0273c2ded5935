"""Commands that must look at the whole fleet: they decide on a snapshot, and commit by revision.

Such a command is a function `prepare…(db, …)` that only reads, and returns the small `Change` that it has decided
on. `commit` makes the change only if no other decision has been committed since the snapshot, so two commands
cannot together break what each has checked.

The revision counts decisions alone, so a busy fleet starves none. A report or a drain that comes between the
snapshot and the commit checks nothing, and so it could just as well have come after the commit.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from sqlalchemy import Connection

from llmgw.store import counters
from llmgw.store.database import Store
from llmgw.util.errors import Unavailable

P = ParamSpec("P")
T = TypeVar("T")
Change = Callable[[Connection], T]

SHORTEST_TURN = 5
LOOK_EVERY = 0.05


class Overtaken(Exception):
    """What a change was decided on is no longer so. Its command is prepared again."""


class _State(NamedTuple):
    """The revision that decisions commit by, and whether one command has the next turn."""

    revision: int
    turn: int
    """Unless 0, the next commit is kept for one command, for at most this many seconds."""


def _read(db: Connection) -> _State:
    return _State(*(counters.get(db, f"decisions/{name}") for name in _State._fields))


def _advance(db: Connection, expected: _State, turn: int = 0) -> _State | None:
    """Compare-and-set: raises the revision, unless another command has done so first."""
    if _read(db) != expected:
        return None
    new = _State(expected.revision + 1, turn)
    for name, value in new._asdict().items():
        counters.put(db, f"decisions/{name}", value)
    return new


async def _take_turn(store: Store, seconds: int) -> _State:
    """Waits until no command has the turn, or until one has had it for too long, as when its server has died."""
    seen, since = None, 0.0
    while True:
        if (state := await store.read(_read)) != seen:
            seen, since = state, time.monotonic()
        if time.monotonic() - since >= state.turn and (own := await store.write(_advance, state, seconds)):
            return own
        await asyncio.sleep(LOOK_EVERY)


async def commit(
    store: Store, prepare: Callable[Concatenate[Connection, P], Change[T]], *args: P.args, **kwargs: P.kwargs
) -> T:
    """A command that is overtaken takes a turn for its next try, so that quick commands cannot starve a slow one."""
    own: _State | None = None

    def decide(db: Connection) -> tuple[_State, Change[T]]:
        return _read(db), prepare(db, *args, **kwargs)

    def write(db: Connection, state: _State, change: Change[T]) -> T:
        if (state.turn and state != own) or not _advance(db, state):
            raise Overtaken
        return change(db)

    while True:
        began = time.monotonic()
        try:
            return await store.write(write, *await store.read(decide))
        except Overtaken:
            took = time.monotonic() - began
        finally:
            # Gives the turn back, unless the commit has. Failing that, it runs out.
            with suppress(Unavailable):
                if own:
                    await store.write(_advance, own)
        own = await _take_turn(store, SHORTEST_TURN + math.ceil(3 * took))
