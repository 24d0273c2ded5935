"""Asks the issuer about people, ends the access of those it no longer vouches for, and reminds them beforehand.

Every server runs this. The store's transactions see to it that only one of them uses each token.
"""

import logging
import time
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote

from llmgw.clients.notify import Receiver
from llmgw.control.cluster import Cluster
from llmgw.control.sso import deadlines
from llmgw.proto.notify import Notification
from llmgw.server.repeating import repeat
from llmgw.store import identities
from llmgw.util.errors import LlmgwError, Unavailable
from llmgw.util.readable import format_moment
from llmgw.util.tasks import first_of, off_loop

if TYPE_CHECKING:
    from llmgw.control.sso.service import SingleSignOn

log = logging.getLogger(__name__)

LOOK_EVERY = 60.0
REMIND_AGAIN_AFTER = 3600.0
STEPS_A_WRITE = 100
FAILURES_A_LOOK = 3
FAILURE_SHOWN = 600.0
"""Longer than a failed check waits for its next try."""


class SsoChecks:
    """Runs with no issuer too, for the accounts that a former one has left behind."""

    def __init__(self, cluster: Cluster, sso: "SingleSignOn | None") -> None:
        self._store, self._settings, self._sso = cluster.store, cluster.config.sso, sso
        self._down = self._failure = ""
        self._failure_ends = 0.0

    @property
    def trouble(self) -> str:
        """Why this server cannot use the issuer, if it cannot."""
        bad_client = self._sso.issuer.bad_client if self._sso else ""
        return self._down or bad_client or (self._failure if time.monotonic() < self._failure_ends else "")

    async def run(self) -> None:
        every = min(LOOK_EVERY, self._settings.check_every) if self._settings else LOOK_EVERY
        await first_of(repeat("single sign-on", self.look, every), repeat("reminding", self.remind, every))

    async def look(self) -> None:
        if self._sso and not await self._check_people(self._sso):
            return
        steps = await self._store.read(deadlines.plan, self._settings)
        for start in range(0, len(steps), STEPS_A_WRITE):
            await self._store.write(deadlines.carry_out, steps[start : start + STEPS_A_WRITE])

    async def _check_people(self, sso: "SingleSignOn") -> bool:
        """Whether people can sign in. While they cannot, nobody is suspended for not having done so."""
        try:
            await sso.issuer.discover(again=True)
        except Unavailable as error:
            if not self._down:
                log.warning("single sign-on: %s", error)
            self._down = str(error)
            return False
        self._down, failures, ends = "", 0, time.monotonic() + LOOK_EVERY
        while failures < FAILURES_A_LOOK and time.monotonic() < ends:
            try:
                if not await sso.check_next():
                    break
                self._failure = ""
            except LlmgwError as error:
                log.warning("single sign-on: %s", error)
                failures += 1
                self._failure, self._failure_ends = str(error), time.monotonic() + FAILURE_SHOWN
        return not sso.issuer.bad_client

    async def remind(self) -> None:
        if self._settings is None or self._settings.remind is None:
            return
        for each in await self._store.read(identities.to_remind):
            now = time.time()
            if not each.email or each.remind_at > now:
                continue
            if not await self._store.write(identities.claim_reminder, each, now + REMIND_AGAIN_AFTER):
                continue
            url = self._settings.remind.replace("{email}", quote(each.email, safe=""))
            message = Notification(
                level="warning",
                title="Sign in to llmgw to keep your access",
                body=f"Your account {each.login} will be suspended at {format_moment(each.ends_at)}, and its API "
                "keys and ssh keys will then stop working. To keep them, sign in to llmgw's dashboard. "
                "That also brings them back afterwards.",
            )
            try:
                await off_loop(partial(Receiver(1, url, "sso.remind").send, message))
            except LlmgwError as error:
                log.warning("cannot remind %s: %s", each.login, error)
            else:
                await self._store.write(identities.note_reminded, each.login)
