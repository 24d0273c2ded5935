"""Notices that the server's clock has jumped, before anything is decided by the new time."""

import asyncio
import logging
import time

from sqlalchemy import Connection

from llmgw.host import clock
from llmgw.host.clock import Reading, Timeline
from llmgw.store import clock as stored
from llmgw.store import clock_shift, events, gpu_time, operations, routes, servers, wakeups
from llmgw.store.database import Store
from llmgw.util.errors import Unavailable
from llmgw.util.readable import format_duration

log = logging.getLogger(__name__)

NOTE_EVERY = 10.0


class ClockDiffers(Unavailable):
    """This server's clock has jumped, while other servers go on with the earlier time."""


def _in_words(jump: float) -> str:
    return f"{format_duration(round(abs(jump) / 60) * 60)} {'ahead' if jump > 0 else 'back'}"


class ClockWatch:
    """Notices a jump of the server's clock before each write, and moves the stored deadlines with it."""

    def __init__(self, store: Store, server: str) -> None:
        self._store = store
        self._server = server
        self._agreed: tuple[Reading, list[clock.Jump]] | None = None
        """The last reading that the stored timeline bore out, with the jumps that it had then."""
        self._offset: float | None = None
        self._beats: tuple[dict[str, float], float] = ({}, 0.0)

    async def start(self) -> None:
        """From here on, every write transaction begins with `check`."""
        self._store.before_write = self.check
        give_up_at = time.monotonic() + 1.5 * servers.DOWN_AFTER
        while True:
            try:
                return await self._store.write(self.note)
            except ClockDiffers:
                if time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(1)

    async def run(self) -> None:
        noted_at = time.monotonic()
        while True:
            await asyncio.sleep(1)
            if self._has_moved() or time.monotonic() - noted_at >= NOTE_EVERY:
                try:
                    await self._store.write(self.note)
                    noted_at = time.monotonic()
                except Unavailable as error:
                    log.warning("%s", error)
                    await asyncio.sleep(NOTE_EVERY / 2)

    def _has_moved(self) -> bool:
        return self._offset is None or abs(time.time() - time.monotonic() - self._offset) > 1

    def check(self, db: Connection) -> None:
        # On a shared store, another server may have moved the stored times to its own clock.
        if self._store.shared or self._has_moved():
            self._compare(db)

    def note(self, db: Connection) -> None:
        stored.save(db, self._compare(db))

    def _compare(self, db: Connection) -> Timeline:
        offset, reading, known = time.time() - time.monotonic(), clock.read(), stored.timeline(db)
        if known is None:
            known = Timeline(last=Reading(wall=stored.last_activity(db) or reading.wall))
            stored.save(db, known)
        jump = reading.jump_since(known.last)
        if self._agreed and self._agreed[1] == known.jumps and not reading.jump_since(self._agreed[0]):
            # This clock has run evenly, so a gap since another server's reading is an outage of the store.
            jump = 0.0
        new = known.advanced(reading, jump)
        if jump:
            # The next transaction compares again, since this one may yet be rolled back.
            self._offset = None
            self._wait_for_others(db, jump)
            self._follow(db, known, jump, reading)
            stored.save(db, new)
        else:
            self._agreed, self._offset = (reading, known.jumps), offset
        return new

    def _wait_for_others(self, db: Connection, jump: float) -> None:
        """The stored times can follow only one clock. That is the others', for as long as any of them runs."""
        beats = {each.id: each.seen_at for each in servers.every(db) if each.id != self._server}
        if not (self._store.shared and beats):
            return
        if beats != self._beats[0]:
            self._beats = (beats, time.monotonic())
        if time.monotonic() - self._beats[1] < servers.DOWN_AFTER:
            raise ClockDiffers(
                f"this server's clock is {_in_words(jump)} from the other servers', so it changes nothing; "
                "set the clocks right"
            )

    @staticmethod
    def _follow(db: Connection, known: Timeline, jump: float, reading: Reading) -> None:
        clock_shift.keep_time_left(db, jump)
        if known.is_undone_by(jump):
            clock_shift.redate(db, jump, reading.wall)
        # A plan that was made by the new time and the old deadlines can no longer commit.
        wakeups.anything_may_have_changed(db)
        routes.changed(db)
        what = f"the server's clock moved {_in_words(jump)}"
        if jump > 0 and reading.boot != known.last.boot:
            what += ", or no server ran for that long"
        else:
            gpu_time.follow_clock(db, jump)
        what += "; deadlines keep the time that they had left"
        events.record(db, operations.SYSTEM, what)
        log.warning("%s", what)
