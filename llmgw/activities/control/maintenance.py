"""The activities of `DrainNode`, `HoldDomain` and `Facility`."""

import time

from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.activities.control.signals import AUTHOR, fresh, obey
from llmgw.activities.support import implements
from llmgw.config.yamlfile import explain
from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import claims, drains, facility
from llmgw.proto import maintenance as calls
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import OPERATOR, HoldRequest, ReleaseRequest, Signalled, Standing, hold_ref
from llmgw.store import holds, operations
from llmgw.util.errors import BadInput, Refused


class Maintenance:
    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store
        self._config = cluster.config

    @implements(calls.READ_DRAIN)
    async def read_drain(self, ref: Ref) -> Standing:
        node, _, owner = ref.subject.partition("/")
        standing = await self._store.write(
            lambda db: drains.standing(db, node, owner, operations.acknowledge(db, ref.id))
        )
        return standing.model_copy(update={"read_at": time.time()})

    @implements(calls.READ_HOLD)
    async def read_hold(self, ref: Ref) -> Standing:
        return await self._store.write(hold_standing, ref)

    @implements(calls.READ_FACILITY)
    async def read_facility(self, ref: Ref) -> Standing:
        def read(db: Connection) -> Standing:
            held = ", ".join(hold.domain for hold in holds.every(db))
            words = f"held: {held}" if held else "nothing is held"
            return Standing(generation=operations.acknowledge(db, ref.id), words=words)

        return await self._store.write(read)

    @implements(calls.WAKE_PLANNER)
    async def wake_planner(self, _: Ref) -> None:
        await self._store.write(operations.replan)

    @implements(calls.OBEY_SIGNAL)
    async def obey_signal(self, signal: Signalled) -> str:
        return await obey(self._store, signal, lambda sent: self._store.write(self._obey, signal, sent))

    def _obey(self, db: Connection, signal: Signalled, sent: float) -> str:
        if signal.name == "cancel":
            node, _, owner = signal.to.subject.partition("/")
            if owner != OPERATOR:
                raise Refused(f"this drain belongs to {owner}, and only its owner can end it")
            if fresh(db, signal.to.id, sent):
                claims.uncordon(db, AUTHOR, node)
            return f"obeyed the signal cancel for {node}"
        kind = HoldRequest if signal.name == "hold" else ReleaseRequest
        given = {"domain": signal.to.subject} if signal.to.subject else signal.argument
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
            facility.hold(db, self._config, AUTHOR, request, sent)
        else:
            facility.release(db, AUTHOR, request.domain, sent)
        return f"obeyed the signal {signal.name} for {request.domain}"


def hold_standing(db: Connection, ref: Ref) -> Standing:
    generation = operations.acknowledge(db, ref.id)
    if held := holds.get(db, ref.subject):
        return Standing(generation=generation, words=facility.standing(db, held)[1])
    # Whoever waits for the domain to be empty may cut its power as soon as this ends well.
    early = facility.cut_short(db, ref.subject)
    words = f"{ref.subject} is released" + ", and was not yet empty: do not power it off" * early
    return Standing(generation=generation, words=words, ended=True, failed=early)
