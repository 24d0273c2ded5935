"""Nearly every chunk of a stream is the one before it with another token. Such a chunk need not be parsed."""

from dataclasses import dataclass

import msgspec

_TEXT_FIELDS = (b'"content"', b'"text"', b'"reasoning_content"', b'"reasoning"')
_COUNTS = (b',"usage":', b',"timings":')


@dataclass(frozen=True, slots=True)
class Shape:
    """All of a chunk's event but its token, as the client gets it."""

    head: bytes
    """Up to the quote that opens the token."""
    tail: bytes
    """From the quote that closes it, with the blank line."""
    size: int
    """Of both."""
    counts: bytes
    """How a last field begins that the backend adds and the client is not to get. Empty if there is none."""


def shape_of(received: bytes, passed: bytes, text: str) -> Shape | None:
    """From one event as it came and as it was passed on, and the text that it was found to add."""
    counts = b""
    if passed != received:
        counts = next((each for each in _COUNTS if received.rpartition(each)[0] + b"}" == passed), b"")
        if not counts:
            return None
    head, found, tail = passed.partition(quoted := msgspec.json.encode(text))
    if not found or quoted in tail or not head.rstrip(b": ").endswith(_TEXT_FIELDS):
        return None
    head, tail = head + b'"', b'"%b\n\n' % tail
    return Shape(head, tail, len(head) + len(tail), counts)
