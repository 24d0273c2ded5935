"""A server's cache, which takes what it lacks from the other servers' before it turns to a source."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import grpc

from llmgw.artifacts import weights as sources
from llmgw.artifacts.cache import Cache, ReadFrom
from llmgw.proto import door
from llmgw.proto.base import Message
from llmgw.proto.errors import LlmgwError, Unavailable
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.weights import ServedWeights, Weights
from llmgw.security.credentials import Credentials
from llmgw.store import cache_notes, servers
from llmgw.store.database import Store
from llmgw.uplink.channel import dial_blocking
from llmgw.uplink.files import Doors

log = logging.getLogger(__name__)

ANSWER_WITHIN = 5.0
# That a source did not answer one server says nothing about another.
_OWN_NOTES = ("silent",)


class PooledCache(Cache):
    def __init__(self, root: Path, store: Store, credentials: Credentials, own_id: str) -> None:
        super().__init__(root)
        self._store, self._credentials, self._own_id = store, credentials, own_id

    def ask_peers(
        self, method: str, request: Message, timeout: float | None = ANSWER_WITHIN
    ) -> Iterator[tuple[str, bytes]]:
        """The address and the answer of each that has one."""
        with self._store.reading() as db:
            peers = [server.address for server in servers.up(db) if server.id != self._own_id]
        for peer in peers:
            try:
                with dial_blocking(peer, self._credentials) as channel:
                    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
                    answer = call(request.model_dump_json().encode(), timeout=timeout)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    log.warning("cannot ask the server at %s (its `advertise`): %s", peer, error.details())
            else:
                yield peer, answer

    def pull(self, sha256: str, name: str, on_transfer: OnTransfer) -> bool:
        """Whether another server gave the file. A copy with the wrong digest is discarded."""
        for peer, size in self.ask_peers(door.HOLDS, door.FetchRequest(sha256=sha256)):
            blob = Blob(name=name, size=int(size), sha256=sha256)
            with closing(Doors([peer], self._credentials)) as doors:
                try:
                    super().receive(blob, partial(doors.read, blob), on_transfer)
                except Unavailable as error:
                    log.warning("the server at %s did not give %s: %s", peer, name, error)
                else:
                    return True
        return False

    def gather(self, blobs: Iterable[Blob], on_transfer: OnTransfer) -> bool:
        return all(self.has(blob) or self.pull(blob.sha256, blob.name, on_transfer) for blob in blobs)

    def receive(self, blob: Blob, read_from: ReadFrom, on_transfer: OnTransfer) -> Path:
        self.gather([blob], on_transfer)
        return super().receive(blob, read_from, on_transfer)

    def find_note(self, kind: str, key: str) -> bytes | None:
        note = self.own_note(kind, key)
        if kind in _OWN_NOTES:
            return note
        with self._store.reading() as db:
            shared = cache_notes.get(db, kind, key)
        # A note that `prefetch` made is in no store until its own server has read it.
        asked = self.ask_peers(door.NOTE, door.NoteRequest(kind=kind, key=key))
        note = note or shared or next((answer for _, answer in asked), None)
        if note and shared is None:
            self._share(kind, key, note)
        return note

    def find_notes(self, kind: str, key: str) -> list[bytes | None]:
        with self._store.reading() as db:
            shared = cache_notes.get(db, kind, key)
        return [shared, self.find_note(kind, key)]

    def keep_note(self, kind: str, key: str, content: bytes) -> None:
        super().keep_note(kind, key, content)
        if kind not in _OWN_NOTES:
            self._share(kind, key, content)

    def _share(self, kind: str, key: str, note: bytes) -> None:
        with self._store.writing() as db:
            cache_notes.put(db, kind, key, note)


def prepare_weights(cache: Cache, weights: Weights, on_transfer: OnTransfer, engine: str) -> ServedWeights:
    """A `file:` source may be on another server's disk. That server then prepares it."""
    try:
        return sources.prepare(cache, weights, on_transfer, engine)
    except LlmgwError as error:
        if not isinstance(cache, PooledCache) or all(part.source.startswith("hf:") for part in weights.parts):
            raise
        causes = [str(error)]
        for peer, refusal in cache.ask_peers(
            door.PREPARE, door.PrepareRequest(weights=weights, engine=engine), None
        ):
            if not refusal:
                return sources.prepare(cache, weights, on_transfer, engine)
            causes.append(f"on the server at {peer}, {refusal.decode()}")
        raise type(error)("; ".join(causes)) from None
