"""Where gateways hand in their usage and their load."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.control.usage import traffic
from llmgw.proto.traffic import TableStatus, TrafficReport
from llmgw.security.identity import Role
from llmgw.security.keys import Holder
from llmgw.server.agent_api.guard import Context, Guard, abort_if_invalid, abort_on_error
from llmgw.server.agent_api.publisher import Publisher
from llmgw.store import certificates, gateways
from llmgw.store.database import Store

TIDY_EVERY = 60.0
_TOO_LARGE = "its release takes only 16 MiB of routes and keys, so it lacks some until it is upgraded"
_NO_BUDGETS = "its release, 0.1.0, enforces no token budgets, so upgrade it"


class Traffic:
    """Stores the usage and the load that gateways report."""

    def __init__(self, store: Store, guard: Guard, publisher: Publisher) -> None:
        self._publisher = publisher
        self._store = store
        self._guard = guard

    async def take(self, body: bytes, context: Context) -> bytes:
        gateway = await self._guard.admit(context, Role.GATEWAY)
        async with abort_if_invalid(context), abort_on_error(context):
            report = TrafficReport.model_validate_json(body)
            await self._store.write(self._record, gateway, report)
        return b""

    def _record(self, db: Connection, gateway: Holder, report: TrafficReport) -> None:
        # The time is read once it is this writer's turn, so that it never runs backwards between reports.
        now = time.time()
        traffic.take(db, gateway.fingerprint, report, now)
        status = report.table or TableStatus(trouble=self._trouble_of_first_release())
        gateways.heard(db, gateway.fingerprint, report.sender, status, now)
        if not self._guard.held.everything and not certificates.known(db, gateway.fingerprint):
            # It was issued after a backup that has been restored. Unrecorded, it could not be revoked.
            certificates.record(db, gateway.fingerprint, gateway.identity, gateway.not_after)

    def _trouble_of_first_release(self) -> str | None:
        if not self._publisher.fits_one_message:
            return _TOO_LARGE
        return _NO_BUDGETS if self._publisher.has_budgets else None

    async def tidy(self) -> None:
        while await self._store.write(traffic.tidy, time.time()):
            await asyncio.sleep(0.1)
