"""TLS contexts that follow a certificate's renewals."""

import logging
import ssl
import time
from collections.abc import Callable

from llmgw.security.credentials import Credentials

log = logging.getLogger(__name__)


class CurrentContext:
    """Keeps a TLS context in step with the certificate on disk. Call it for one; it looks at most once in `every`."""

    def __init__(
        self, credentials: Credentials, build: Callable[[Credentials], ssl.SSLContext], every: float = 0.0
    ) -> None:
        self._credentials = credentials
        self._build = build
        self._every = every
        self._next_look = 0.0
        self._failing = False
        self._stamp = credentials.stamp()
        self._context = build(credentials)

    def __call__(self) -> ssl.SSLContext:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + self._every
            self._reload()
        return self._context

    def _reload(self) -> None:
        try:
            if (stamp := self._credentials.stamp()) != self._stamp:
                self._context = self._build(self._credentials)
                self._stamp = stamp
        except OSError as error:
            if not self._failing:
                log.warning(
                    "keeping the old certificate; cannot load %s: %s", self._credentials.folder, error
                )
            self._failing = True
        else:
            self._failing = False


def following(current: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """For a server that takes one context for good. Each handshake moves on to the current one."""

    def use_current(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = current()

    first = current()
    # OpenSSL calls this in every handshake, whether or not the caller sent a name.
    first.sni_callback = use_current
    return first
