"""A server's cache, which takes what it lacks from the other servers' before it turns to a source."""

import logging
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import grpc

from llmgw.artifacts import weights as sources
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.transfer import WrongDigest
from llmgw.artifacts.weights_fetch import Lost
from llmgw.clients.channel import dial_blocking
from llmgw.clients.files import FileSources
from llmgw.proto import agent_api
from llmgw.proto.base import Message
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.weights import ServedWeights, Weights
from llmgw.security.credentials import Credentials
from llmgw.store import cache_notes, servers
from llmgw.store.database import Store
from llmgw.util.errors import LlmgwError, NotFound, Unavailable

log = logging.getLogger(__name__)

ANSWER_WITHIN = 5.0
# That a source did not answer one server says nothing about another.
_OWN_NOTES = ("silent",)


class PooledCache(Cache):
    """A cache that shares its files and notes with the cluster's other servers."""

    def __init__(
        self, root: Path, store: Store, credentials: Credentials, own_id: str, kept: Path | None = None
    ) -> None:
        super().__init__(root, kept)
        self._store, self._credentials, self._own_id = store, credentials, own_id

    def ask_peers(
        self, method: str, request: Message, silent: list[str], timeout: float | None = ANSWER_WITHIN
    ) -> Iterator[tuple[str, bytes]]:
        """The address and the answer of each that has one. Those that fail to answer are added to `silent`."""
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
                    silent.append(f"the server at {peer} did not answer: {error.details()}")
            else:
                yield peer, answer

    def pull(self, sha256: str, name: str, on_transfer: OnTransfer) -> bool:
        return self.pull_noting(sha256, name, on_transfer, [])

    def pull_noting(self, sha256: str, name: str, on_transfer: OnTransfer, silent: list[str]) -> bool:
        """Whether a copy elsewhere gave the file. One with the wrong digest is discarded."""
        if super().pull(sha256, name, on_transfer):
            return True
        for peer, size in self.ask_peers(agent_api.HOLDS, agent_api.FetchRequest(sha256=sha256), silent):
            blob = Blob(name=name, size=int(size), sha256=sha256)
            with closing(FileSources([peer], self._credentials)) as sources:
                try:
                    self.write_twice(blob, partial(sources.read, blob), on_transfer)
                except (Unavailable, NotFound) as error:
                    log.warning("the server at %s did not give %s: %s", peer, name, error)
                    if not isinstance(error, WrongDigest | NotFound):
                        silent.append(str(error))
                else:
                    return True
        return False

    def note_at_hand(self, kind: str, key: str) -> bytes | None:
        with self._store.reading() as db:
            return self.own_note(kind, key) or cache_notes.get(db, kind, key)

    def find_note(self, kind: str, key: str) -> bytes | None:
        note = self.own_note(kind, key)
        if kind in _OWN_NOTES:
            return note
        with self._store.reading() as db:
            shared = cache_notes.get(db, kind, key)
        # A note that `prefetch` made is in no store until its own server has read it.
        asked = self.ask_peers(agent_api.NOTE, agent_api.NoteRequest(kind=kind, key=key), [])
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
    """What nodes are to load. They verify it, so a server reads no file that it is not asked to send."""
    try:
        return bring_weights(cache, weights, on_transfer, engine)
    except Lost:
        # A node that still has the files can go on starting replicas. Any other is told why it cannot.
        return sources.prepare(cache, weights, on_transfer, engine, "none")


def bring_weights(cache: Cache, weights: Weights, on_transfer: OnTransfer, engine: str) -> ServedWeights:
    try:
        return _prepare_anywhere(cache, weights, on_transfer, engine)
    except Lost as lost:
        cache.on_lost(lost.source, lost.blobs)
        raise


def _prepare_anywhere(cache: Cache, weights: Weights, on_transfer: OnTransfer, engine: str) -> ServedWeights:
    """A `file:` source may be on another server's disk. That server then prepares it."""
    try:
        return sources.prepare(cache, weights, on_transfer, engine, "size")
    except LlmgwError as error:
        if not isinstance(cache, PooledCache) or all(part.source.startswith("hf:") for part in weights.parts):
            raise
        causes, silent = [str(error)], list[str]()
        request = agent_api.PrepareRequest(weights=weights, engine=engine)
        for peer, refusal in cache.ask_peers(agent_api.PREPARE, request, silent, None):
            if refusal:
                causes.append(f"on the server at {peer}, {refusal.decode()}")
                continue
            try:
                return sources.prepare(cache, weights, on_transfer, engine, "size")
            except NotFound:
                silent.append(f"the server at {peer} has the files, and did not hand them over")
        if silent:
            raise Unavailable("; ".join([*causes, *silent])) from None
        error.args = ("; ".join(causes),)
        raise
