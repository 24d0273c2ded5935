"""Reading a file from another node, which is not trusted."""

import hashlib
from collections.abc import Generator, Iterator

import grpc

from llmgw.clients.channel import dial_peer
from llmgw.clients.files import FileSources
from llmgw.proto import agent_api, peers
from llmgw.proto.files import Blob
from llmgw.proto.peers import DIGESTS_AT_ONCE, PIECE, Peer, PeerRequest
from llmgw.security.credentials import Credentials
from llmgw.util.errors import Unavailable

DIAL_WITHIN = 3.0
_DIGEST = hashlib.sha256().digest_size


class PeerFailed(Unavailable):
    """A peer did not give what it was asked for. Another source may."""

    def __init__(self, peer: Peer, what: str) -> None:
        super().__init__(f"{peer.node} at {peer.address} {what}")
        self.node = peer.node


class WrongPiece(PeerFailed):
    """A peer has sent other bytes than the server has."""


def _digests(blob: Blob, first: int, servers: FileSources) -> Iterator[bytes]:
    """Those of the file's pieces, from the `first` on."""
    if blob.size <= PIECE:
        yield bytes.fromhex(blob.sha256)
        return
    batch = b""
    for piece in range(first, -(-blob.size // PIECE)):
        at = piece % DIGESTS_AT_ONCE * _DIGEST
        if piece == first or at == 0:
            request = agent_api.FetchRequest(sha256=blob.sha256, offset=piece * PIECE)
            # No limit, since the server may have to repair its copy first.
            batch = servers.ask(agent_api.DIGESTS, request, timeout=None)
        yield batch[at : at + _DIGEST]


class PeerLink:
    """A connection to a peer that has proved its name."""

    def __init__(self, peer: Peer, credentials: Credentials) -> None:
        self.peer = peer
        self._channel = dial_peer(peer, credentials)
        self._send: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(peers.SEND)
        hello: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(peers.HELLO)
        try:
            hello(b"", timeout=DIAL_WITHIN)
        except grpc.RpcError as error:
            # One that is busy can be reached. It refuses the first file.
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                self.close()
                raise PeerFailed(peer, "cannot be reached") from None

    def close(self) -> None:
        """Also ends a read on another thread."""
        self._channel.close()

    def read(self, files: str, blob: Blob, offset: int, servers: FileSources) -> Generator[bytes]:
        """Gives only bytes that it has checked against the servers' digests."""
        first, skip = divmod(offset, PIECE)
        request = PeerRequest(files=files, sha256=blob.sha256, piece=first).model_dump_json().encode()
        try:
            pieces = self._send(request)
        except ValueError:
            raise PeerFailed(self.peer, "is no longer connected") from None
        try:
            for digest in _digests(blob, first, servers):
                if hashlib.sha256(piece := next(pieces, b"")).digest() != digest:
                    raise WrongPiece(self.peer, f"sent wrong bytes of {blob.name}")
                yield piece[skip:]
                skip = 0
        except grpc.RpcError as error:
            raise PeerFailed(self.peer, f"did not give {blob.name}: {str(error.details())[:200]!r}") from None
        finally:
            pieces.cancel()
