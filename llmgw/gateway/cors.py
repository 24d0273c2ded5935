"""Which web pages may call the gateway. Keys travel in headers, so no cookies are allowed."""

from collections.abc import Iterable

from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange

_EXPOSED = b"access-control-expose-headers: *\r\n"


class Cors:
    """Answers browsers' preflights, and adds the headers that let an allowed page read an answer."""

    def __init__(self, origins: Iterable[str]) -> None:
        self.origins = frozenset(origin.lower().rstrip("/").encode() for origin in origins)

    def _allows(self, origin: bytes) -> bool:
        return b"*" in self.origins or origin.lower() in self.origins

    def add_headers(self, exchange: Exchange) -> None:
        """Errors get them too, or a page could not read them."""
        origin = exchange.headers.get(b"origin", b"")
        if b"*" in self.origins:
            exchange.extra_fields += b"access-control-allow-origin: *\r\n" + _EXPOSED
        elif self._allows(origin):
            exchange.extra_fields += b"access-control-allow-origin: %b\r\nvary: origin\r\n%b" % (
                origin,
                _EXPOSED,
            )
        else:
            exchange.extra_fields += b"vary: origin\r\n"

    def preflight(self, exchange: Exchange) -> None:
        if not self._allows(exchange.headers.get(b"origin", b"")):
            message = "this origin may not call the gateway; add it to `gateway.cors_origins` in server.yaml"
            raise ApiError(403, "origin_not_allowed", message)
        # The official clients send many headers of their own. None reaches a backend.
        asked = exchange.headers.get(b"access-control-request-headers", b"authorization")
        fields = b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 600\r\n"
        exchange.reply(204, fields + b"access-control-allow-headers: %b\r\n" % asked, b"")
