"""The activities of `DrainNode`, `HoldDomain`, `BookedHold` and `Facility`."""

import time

from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.activities.control.operations import read_intent
from llmgw.activities.control.signals import AUTHOR, fresh, run_command
from llmgw.activities.support import implements
from llmgw.config.problems import explain
from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import bookings, claims, drains, facility
from llmgw.proto import maintenance as calls
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import (
    OPERATOR,
    BookingStatus,
    DrainOutcome,
    DrainStatus,
    HoldRequest,
    HoldStatus,
    ReleaseRequest,
    Signalled,
    Status,
    hold_ref,
)
from llmgw.store import holds, operations
from llmgw.util.errors import BadInput, Refused


class Maintenance:
    """Reads drains and holds, and runs the commands that come to them as signals."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store
        self._config = cluster.config

    @implements(calls.READ_DRAIN)
    async def read_drain(self, ref: Ref) -> DrainStatus:
        node, _, owner = ref.subject.partition("/")
        status = await read_intent(
            self._store, ref, lambda db, generation: drains.status(db, node, owner, generation)
        )
        return status.model_copy(update={"read_at": time.time()})

    @implements(calls.FINISH_DRAIN)
    async def finish_drain(self, outcome: DrainOutcome) -> bool:
        return await self._store.write(drains.finish, outcome)

    @implements(calls.READ_HOLD)
    async def read_hold(self, ref: Ref) -> HoldStatus:
        return await read_intent(
            self._store, ref, lambda db, generation: facility.status(db, ref.subject, generation)
        )

    @implements(calls.READ_BOOKING)
    async def read_booking(self, ref: Ref) -> BookingStatus:
        return await read_intent(
            self._store,
            ref,
            lambda db, generation: bookings.status(db, self._config, ref.subject, generation),
        )

    @implements(calls.BEGIN_HOLD)
    async def begin_hold(self, ref: Ref) -> None:
        await self._store.write(bookings.begin, self._config, ref.subject)

    @implements(calls.END_HOLD)
    async def end_hold(self, ref: Ref) -> None:
        await self._store.write(bookings.release, self._config, ref.subject)

    @implements(calls.RESTORE_SPREAD)
    async def restore_spread(self, ref: Ref) -> None:
        await self._store.write(bookings.restore_spread, self._config, ref.subject)

    @implements(calls.READ_FACILITY)
    async def read_facility(self, ref: Ref) -> Status:
        def read(db: Connection, generation: int) -> Status:
            held = ", ".join(hold.domain for hold in holds.every(db))
            return Status(generation=generation, words=f"held: {held}" if held else "nothing is held")

        return await read_intent(self._store, ref, read)

    @implements(calls.WAKE_PLANNER)
    async def wake_planner(self, _: Ref) -> None:
        await self._store.write(operations.replan)

    @implements(calls.HANDLE_SIGNAL)
    async def handle_signal(self, signal: Signalled) -> str:
        return await run_command(
            self._store, signal, lambda sent: self._store.write(self._handle, signal, sent)
        )

    def _handle(self, db: Connection, signal: Signalled, sent: float) -> str:
        if signal.name == "cancel":
            node, _, owner = signal.to.subject.partition("/")
            if owner != OPERATOR:
                raise Refused(f"this drain belongs to {owner}, and only its owner can end it")
            if fresh(db, signal.to.id, sent):
                claims.uncordon(db, AUTHOR, node)
            return f"handled the signal cancel for {node}"
        kind = HoldRequest if signal.name == "hold" else ReleaseRequest
        given = signal.argument
        if signal.to.subject:
            # A hold's own workflow needs no input, and takes only the fields that it knows.
            known = given.keys() & kind.model_fields if isinstance(given, dict) else ()
            given = {name: given[name] for name in known} | {"domain": signal.to.subject}
        if not isinstance(given, dict) or "dry_run" in given:
            raise BadInput('it takes an object such as {"domain": "rack:r1"}')
        try:
            request = kind.model_validate(given)
        except ValidationError as error:
            raise BadInput(explain(error, kind)) from None
        if not fresh(db, hold_ref(request.domain).id, sent):
            return (
                f"left {request.domain} alone: the signal {signal.name} is older than the last command for it"
            )
        if isinstance(request, HoldRequest):
            bookings.hold(db, self._config, AUTHOR, request, sent)
        elif holds.get(db, request.domain) or not bookings.cancel(db, AUTHOR, request.domain):
            facility.release(db, AUTHOR, request.domain, request.reason, sent)
        return f"handled the signal {signal.name} for {request.domain}"
