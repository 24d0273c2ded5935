"""Server-sent events, cut at their boundaries."""

from llmgw.relay.errors import Broken

MAX_EVENT = 16 * 2**20


class Events:
    """Splits a backend's bytes into whole events.

    Holds back half an event. If the backend dies there, another's events can follow the whole ones.
    """

    __slots__ = ("_after_cr", "held")

    def __init__(self) -> None:
        self.held = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, with LF for line ends, and without their blank line."""
        if data and (self._after_cr or 13 in data):
            rest = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if held := self.held:
            searched = len(held) - 1
            held += data
            if held.find(b"\n\n", searched) < 0:
                self._check_size()
                return []
            data = bytes(held)
            held.clear()
        events = data.split(b"\n\n")
        if rest := events.pop():
            held += rest
            self._check_size()
        return events

    @property
    def is_within_one(self) -> bool:
        """Whether the next bytes may belong to an event, or a line end, that has begun."""
        return bool(self.held) or self._after_cr

    def _check_size(self) -> None:
        if len(self.held) > MAX_EVENT:
            raise Broken(f"it sent an event of more than {MAX_EVENT >> 20} MiB")


def data_of(event: bytes) -> bytes:
    """Empty for a comment."""
    if event[:6] == b"data: " and 10 not in event:
        return event[6:]
    return b"\n".join([line[5:] for line in event.split(b"\n") if line[:5] == b"data:"]).strip()
