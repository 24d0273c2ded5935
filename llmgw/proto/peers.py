"""How nodes get files from each other: what they tell a server, and what they ask of a peer.

Nodes share whole sets of files, such as one model's weights or one engine's packages, and all fetch a set's files in
the order of their digests.
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.names import NodeId, Sha256

HELLO = "/llmgw.Peer/Hello"
"""On a node: an empty request, then an empty reply."""
SEND = "/llmgw.Peer/Send"
"""On a node: a `PeerRequest`, then the file's pieces, each in one message."""

PIECE = 2**20
"""A file is checked and passed on in pieces of this size."""
DIGESTS_AT_ONCE = 64
ASK_EVERY = 2.0
MOST_SETS = 1000
MOST_AVOIDED = 64

SetId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}-[0-9a-f]{16}$")]
Port = Annotated[int, Field(ge=1024, le=65535)]
ByteCount = Annotated[int, Field(ge=0, lt=2**50)]
Origin = Literal["peer", "server"]


def set_id(digests: Iterable[str]) -> str:
    """It begins with the first file's digest, by which a server tells who may ask about the set."""
    ordered = sorted(set(digests))
    return f"{ordered[0]}-{hashlib.sha256(''.join(ordered).encode()).hexdigest()[:16]}"


def next_ask(fetching_for: float) -> float:
    """Sooner at first, while nodes that start together are still being put in order."""
    return min(max(fetching_for / 4, 0.25), ASK_EVERY)


def first_file(files: SetId) -> str:
    return files.partition("-")[0]


class Peer(Message):
    """A node that others can fetch from."""

    node: str
    address: str


class Progress(Message):
    """Tells a server how far a node has got with a set, and asks where it should fetch the rest."""

    files: SetId
    size: ByteCount
    position: ByteCount
    """It has all of the set's bytes before this one."""
    received: ByteCount
    """Unlike `position`, this does not jump over the files that it had already."""
    port: Port | None = None
    """Where it serves. The host is not the node's to name: it is the address that the call came from."""
    avoid: list[NodeId] = Field(default_factory=list, max_length=MOST_AVOIDED)


class Source(Message):
    """Answers a `Progress`."""

    peer: Peer | None = None
    """None for the server."""


class Offer(Message):
    """Tells a server which sets a node has whole."""

    sets: list[SetId] = Field(default_factory=list, max_length=MOST_SETS)
    port: Port | None = None
    received: dict[Origin, ByteCount] = Field(default_factory=dict)
    """Since its last offer."""


class PeerRequest(Message):
    """Asks a node for a file of a set, from one of its pieces on."""

    files: SetId
    sha256: Sha256
    piece: int = Field(ge=0, lt=2**30)


class Admission(Message):
    """Asks a server whether the node that has this key may be sent these files."""

    fingerprint: Sha256
    digests: list[Sha256] = Field(min_length=1, max_length=30_000)
