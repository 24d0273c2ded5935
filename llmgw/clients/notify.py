"""Sending notifications through Apprise, without letting a receiver's URL out."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import unquote

from llmgw.proto.notify import Notification
from llmgw.util.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from apprise import Apprise

SEND_WITHIN = 30.0


@dataclass(frozen=True)
class Receiver:
    """One Apprise URL of server.yaml."""

    number: int
    url: str = field(repr=False)
    setting: str = "notify"

    @property
    def name(self) -> str:
        return f"receiver {self.number} ({self.url.partition('://')[0]})"

    def check(self) -> None:
        self._apprise()

    def send(self, notification: Notification) -> None:
        """Blocks. Raises `Unavailable`."""
        result = self._apprise().notify(
            notification.body,
            notification.title,
            notification.level,
            body_format="text",
            timeout=SEND_WITHIN,
            log_level=logging.WARNING,
        )
        if not result:
            said = " ".join(dict.fromkeys(entry.message for entry in result.logs()))
            raise Unavailable(self._without_secrets(said)[:300] or "it did not take the message")

    def _apprise(self) -> "Apprise":
        # Only a server that notifies pays for loading it.
        from apprise import Apprise

        # Its log quotes parts of URLs.
        logging.getLogger("apprise").propagate = False
        apprise = Apprise()
        if not apprise.add(self.url):
            raise BadInput(
                f"Apprise cannot use {self.name} under `{self.setting}` in server.yaml; its documentation "
                "has the form of each service's URL"
            )
        return apprise

    def _without_secrets(self, text: str) -> str:
        """Which part of a URL is the secret differs by service, so all parts are hidden."""
        parts = re.findall(r"[^/:@?&=,#]{3,}", self.url.partition("://")[2])
        for part in sorted({*parts, *map(unquote, parts)}, key=len, reverse=True):
            text = text.replace(part, "***")
        return text


def receivers(urls: Sequence[str]) -> list[Receiver]:
    """A URL that is listed twice is one receiver."""
    return [Receiver(urls.index(url) + 1, url) for url in dict.fromkeys(urls)]
