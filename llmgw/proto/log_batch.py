"""The request log as gateways send it: MessagePack of these classes, since each request pays for its encoding.

Fields go by position. Add a new one at the end, with a default.
"""

import re
from typing import Annotated, Literal

import msgspec

MOST_ENTRIES = 2000
"""In a batch that a gateway makes. With the bounds below, that is far within the agent API's largest message."""
LONGEST_TEXT = 1000
CLIENT_LEFT = 499
"""The status of a request whose client left before its end, as in nginx's log."""

Text = Annotated[str, msgspec.Meta(max_length=LONGEST_TEXT)]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=2**36)]
GapCause = Literal["backlog", "strangers"]
"""`backlog`: no server took the entries, and the gateway had no more room. `strangers`: too many had no valid key."""


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One request that has ended. No field may hold text from the client, or from a backend, which can quote it."""

    key: Text
    """The digest of the key that it came with, if any."""
    model: Text
    id: bytes = b""
    """24 hexadecimal digits: 16 for its arrival in nanoseconds since the epoch, and 8 at random."""
    api: Annotated[bytes, msgspec.Meta(max_length=LONGEST_TEXT)] = b""
    """Its path after `/v1`, if the gateway has such a route."""
    status: Annotated[int, msgspec.Meta(ge=100, le=999)] = 200
    error: Text = ""
    replica: Text = ""
    """The last backend that was chosen for it."""
    failure: Text = ""
    """The last backend that failed it, and how."""
    retries: Annotated[int, msgspec.Meta(ge=0, lt=2**15)] = 0
    continued: bool = False
    prompt_tokens: Tokens = 0
    completion_tokens: Tokens = 0
    cached_tokens: Tokens = 0
    queue: Seconds = 0
    first_token: Seconds | None = None
    total: Seconds = 0
    stranger: bool = False
    """It had no valid key."""


class Gap(msgspec.Struct, array_like=True, gc=False):
    """Counts the requests of a period that the log lacks. Times are seconds since the epoch."""

    cause: GapCause
    since: Seconds
    until: Seconds
    requests: Annotated[int, msgspec.Meta(ge=1, lt=2**53)]


class LogBatch(msgspec.Struct, array_like=True):
    """What a gateway's worker sends at once. A server may be given it twice, and in any order."""

    entries: list[Entry]
    gaps: list[Gap]


encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(LogBatch).decode


_ID = re.compile(rb"[0-9a-f]{24}")


def checked(body: bytes) -> LogBatch:
    """Raises `ValueError` or `msgspec.DecodeError` for a batch that no database could store."""
    batch = decode(body)
    for entry in batch.entries:
        texts = (entry.key, entry.model, entry.api.decode(), entry.error, entry.replica, entry.failure)
        if not _ID.fullmatch(entry.id) or "\0" in "".join(texts):
            raise ValueError("an entry has a malformed id, or a NUL")
    return batch


def arrival_of(id: bytes | str) -> float:
    return int(id[:16], 16) / 1e9
