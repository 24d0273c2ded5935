"""Looks at what needs attention, and delivers the news of it.

It is no workflow, since Temporal's absence is one of the things to tell. Every server runs it. The store's
transactions see to it that one of them writes each message, and that one sends it.
"""

import asyncio
import hmac
import logging
import time
from functools import partial

from sqlalchemy import Connection

from llmgw.clients.notify import Receiver, receivers
from llmgw.control.attention import checks
from llmgw.control.attention.problem import Problem
from llmgw.control.cluster import Cluster
from llmgw.control.notify import news
from llmgw.security.tokens import kept_secret
from llmgw.server.repeating import repeat
from llmgw.store import notifications
from llmgw.util.errors import LlmgwError
from llmgw.util.tasks import first_of, off_loop

log = logging.getLogger(__name__)

LOOK_EVERY = 5.0
SEND_EVERY = 2.0
REST = 20
"""After work that took long, as a look at a large fleet does, it rests this many times as long."""


class Notifier:
    """Queues a message for each receiver when there is news, and works off each receiver's queue on its own."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Keyed, because a URL may hold a password that could be guessed from its plain digest.
        key = kept_secret(cluster.config.cluster_secret).encode()
        self._receivers = {
            hmac.digest(key, f"notify {each.url}".encode(), "sha256").hex(): each
            for each in receivers(cluster.config.notify)
        }

    async def run(self) -> None:
        if not self._receivers:
            await asyncio.Event().wait()
        deliveries = (repeat("notifying", partial(self.deliver, id), SEND_EVERY) for id in self._receivers)
        await first_of(repeat("notifying", lambda: self.look(time.time()), LOOK_EVERY, REST), *deliveries)

    async def look(self, now: float) -> None:
        store = self._cluster.store
        problems = await store.read(checks.listing, self._cluster)
        followed = await store.read(notifications.troubles)
        if problems or followed:
            await store.write(self._queue_news, problems, now)

    def _queue_news(self, db: Connection, problems: list[Problem], now: float) -> None:
        found = news.follow(notifications.troubles(db), problems, now)
        notifications.save_troubles(db, found.troubles)
        notifications.forget(db, now)
        if found.notification:
            names = {id: receiver.name for id, receiver in self._receivers.items()}
            notifications.enqueue(db, names, found.notification, now)

    async def deliver(self, id: str) -> None:
        store = self._cluster.store
        while await store.read(notifications.due, id, time.time()):
            if waiting := await store.write(notifications.claim, id, time.time()):
                await self._send(self._receivers[id], waiting)

    async def _send(self, receiver: Receiver, waiting: notifications.Waiting) -> None:
        notification = waiting.notification
        # A body that the receiver always rejects, as for its size, must not hold up every later message.
        if waiting.failures >= 5 and waiting.failures % 2:
            notification = notification.model_copy(update={"body": "See `llmgw ctl status`."})
        try:
            await off_loop(partial(receiver.send, notification))
        except LlmgwError as error:
            log.warning("cannot notify %s: %s", receiver.name, error)
            await self._cluster.store.write(notifications.failed, waiting, str(error), time.time())
        else:
            await self._cluster.store.write(notifications.sent, waiting)
