"""Reads one set of files from the peer that a server names, or else from the server."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import accumulate

from llmgw.clients.files import FileSources
from llmgw.clients.peers import PeerFailed, PeerLink, WrongPiece
from llmgw.proto import agent_api
from llmgw.proto.files import Blob
from llmgw.proto.peers import MOST_AVOIDED, Origin, Peer, Progress, Source, next_ask, set_id
from llmgw.security.credentials import Credentials
from llmgw.util.errors import LlmgwError, Unavailable
from llmgw.util.tasks import in_background

log = logging.getLogger(__name__)

AVOID_FOR = 60.0
SHUN_FOR = 3600.0
CUT_OFF_AFTER = 2
ASK_EVERY_WHEN_CUT_OFF = 15.0


@dataclass
class Experience:
    """What a node has learnt of its peers, which outlasts one download."""

    shunned: dict[str, float] = field(default_factory=dict)
    """Until when, for each peer that has sent wrong bytes."""
    failed_dials: int = 0
    """In a row."""

    @property
    def cut_off(self) -> bool:
        """A firewall seems to be in the way. Peers are then dialled only while the server is being read."""
        return self.failed_dials >= CUT_OFF_AFTER


class Download:
    """Gives the bytes of a set's files, and changes their source in mid-file when one fails or a server says so."""

    def __init__(
        self,
        blobs: Sequence[Blob],
        servers: Callable[[], FileSources],
        credentials: Credentials,
        experience: Experience,
        port: int | None,
    ) -> None:
        """`blobs` are the whole set, in its order. Others can fetch them from this node at `port`."""
        self.files, self._port = set_id(blob.sha256 for blob in blobs), port
        *starts, self._size = accumulate((blob.size for blob in blobs), initial=0)
        self._starts = {blob.sha256: start for blob, start in zip(blobs, starts, strict=True)}
        self._credentials, self._experience = credentials, experience
        # One for each thread, since it reorders its servers.
        self._servers, self._adviser = servers(), servers()
        self._link: PeerLink | None = None
        self._avoided: dict[str, float] = {}
        self._blamed: list[str] = []
        self._begun: set[str] = set()
        self._position = 0
        self._turn, self._closed = threading.Lock(), threading.Event()
        self.received: Counter[Origin] = Counter()
        self.source: str | None = None
        """In words, once it reads."""

    def close(self, *, whole: bool) -> None:
        if whole:
            self._position = self._size
        self._closed.set()
        self._servers.close()
        if link := self._link:
            link.close()

    def read(self, blob: Blob, offset: int) -> Iterator[bytes]:
        self._position = self._starts[blob.sha256] + offset
        if again := blob.sha256 in self._begun:
            # The whole file was wrong, so the server's copy may be, and the digests that peers were judged by.
            # A server that is asked again repairs its copy.
            for node in self._blamed:
                self._experience.shunned.pop(node, None)
        elif not self._begun:
            if not self._experience.cut_off:
                self._consult()
            in_background(self._keep_consulting)
        self._begun.add(blob.sha256)
        while not self._closed.is_set():
            link = None if again else self._link
            self.source = link.peer.node if link else "the server"
            try:
                with closing(self._chunks(link, blob, offset)) as chunks:
                    for chunk in chunks:
                        offset += len(chunk)
                        self._position += len(chunk)
                        self.received["peer" if link else "server"] += len(chunk)
                        yield chunk
                        if self._link is not link and not again and offset < blob.size:
                            break
                    else:
                        return
            except PeerFailed as failure:
                self._give_up(link, failure)
        raise Unavailable(f"the download of {blob.name} was called off")

    def _chunks(self, link: PeerLink | None, blob: Blob, offset: int) -> Generator[bytes]:
        if link is None:
            return self._servers.read(blob, offset)
        return link.read(self.files, blob, offset, self._servers)

    def _give_up(self, link: PeerLink | None, failure: PeerFailed) -> None:
        with self._turn:
            # A link that was replaced has failed only because it was closed.
            if link is None or link is not self._link or self._closed.is_set():
                return
            log.warning("%s; trying another source", failure)
            self._avoided[link.peer.node] = time.monotonic() + AVOID_FOR
            if isinstance(failure, WrongPiece):
                self._experience.shunned[link.peer.node] = time.monotonic() + SHUN_FOR
                self._blamed.append(link.peer.node)
            self._use(None)
        self._consult()

    def _keep_consulting(self) -> None:
        began, wait = time.monotonic(), 0.0 if self._experience.cut_off else next_ask(0)
        with closing(self._adviser):
            while not self._closed.wait(wait):
                self._consult()
                cut_off = self._experience.cut_off
                wait = ASK_EVERY_WHEN_CUT_OFF if cut_off else next_ask(time.monotonic() - began)
            with self._turn, suppress(LlmgwError):
                self._use(None)
                if self._position == self._size:
                    # That frees its source for the next node.
                    self._ask()

    def _consult(self) -> None:
        """Where no server gives advice, as one of release 0.1.0 does not, the source stays as it is."""
        with self._turn, suppress(LlmgwError):
            while not self._closed.is_set() and (peer := self._ask()) != (self._link and self._link.peer):
                try:
                    self._use(PeerLink(peer, self._credentials) if peer else None)
                except PeerFailed as failure:
                    self._note_unreachable(failure)
                    if not self._experience.cut_off:
                        continue
                    # The peer that it was told to leave may have stalled.
                    self._use(None)
                return

    def _note_unreachable(self, failure: PeerFailed) -> None:
        self._avoided[failure.node] = time.monotonic() + AVOID_FOR
        if not self._experience.cut_off:
            log.warning("%s; if it is up, open that port to the other nodes in its firewall", failure)
        self._experience.failed_dials += 1

    def _ask(self) -> Peer | None:
        now, until = time.monotonic(), self._avoided | self._experience.shunned
        avoid = [node for node in sorted(until, key=until.__getitem__) if until[node] > now]
        progress = Progress(
            files=self.files,
            size=self._size,
            position=self._position,
            received=self.received["peer"] + self.received["server"],
            port=self._port,
            avoid=avoid[-MOST_AVOIDED:],
        )
        peer = Source.model_validate_json(self._adviser.ask(agent_api.SOURCE, progress)).peer
        # With more to avoid than it can name, it would otherwise go round them for ever.
        return None if peer and peer.node in avoid else peer

    def _use(self, link: PeerLink | None) -> None:
        earlier, self._link = self._link, link
        if link:
            self._experience.failed_dials = 0
        if earlier:
            earlier.close()
