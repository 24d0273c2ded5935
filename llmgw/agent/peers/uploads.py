"""The port at which a node sends its files to other nodes."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from math import inf
from typing import BinaryIO, cast

import grpc
import psutil
from pydantic import ValidationError

from llmgw.agent.peers.held import HeldSets
from llmgw.artifacts.cache import Cache
from llmgw.clients.channel import LISTENER_OPTIONS, rotating
from llmgw.clients.files import FileSources
from llmgw.host.network import PortInUse, listen_on
from llmgw.proto import agent_api, peers
from llmgw.proto.address import Address
from llmgw.proto.files import Blob
from llmgw.proto.peers import PIECE, Admission, PeerRequest
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Role
from llmgw.security.keys import Holder
from llmgw.util.errors import LlmgwError, NotFound, Refused, Unavailable

log = logging.getLogger(__name__)

MOST_UPLOADS = 6
"""A server gives a node one reader for each set. The rest is for other sets and servers, and for changes of source."""
ADMITTED_FOR = 10.0
LOOK_EVERY = 0.01


def _yield_the_disk() -> None:
    """Its CPU priority stays: a thread that waited for a core while it held the GIL would make reports late."""
    with suppress(psutil.Error, OSError):
        psutil.Process(threading.get_native_id()).ionice(psutil.IOPRIO_CLASS_BE, 7)


class Uploads(grpc.GenericRpcHandler):
    """Sends the files that this node has, or is getting, to the nodes that a server says may have them."""

    def __init__(
        self, cache: Cache, held: HeldSets, credentials: Credentials, servers: Callable[[], FileSources]
    ) -> None:
        self._cache, self._held, self._credentials, self._servers = cache, held, credentials, servers
        self._admitted_until: dict[tuple[str, str], float] = {}
        self._server: grpc.Server | None = None
        self.address: Address | None = None

    def listen(self, host: str, port: int) -> None:
        self.close()
        threads = ThreadPoolExecutor(MOST_UPLOADS, initializer=_yield_the_disk)
        options = (*LISTENER_OPTIONS, ("grpc.max_receive_message_length", 4096))
        server = grpc.server(threads, [self], options=options, maximum_concurrent_rpcs=MOST_UPLOADS)
        try:
            # First by itself, since gRPC gives no reason for a failure.
            listen_on(Address(host, port), "`peer_port` in agent.yaml").close()
            server.add_secure_port(str(Address(host, port)), rotating(self._credentials))
        except (PortInUse, RuntimeError):
            taken, port = port, server.add_secure_port(str(Address(host, 0)), rotating(self._credentials))
            log.info("port %d is in use, so other nodes fetch files from this one at %d", taken, port)
        server.start()
        self._server, self.address = server, Address(host, port)

    def close(self) -> None:
        if self._server:
            self._server.stop(None).wait()
        self._server = self.address = None

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[bytes, bytes] | None":
        if handler_call_details.method == peers.SEND:
            return grpc.unary_stream_rpc_method_handler(self._send)
        if handler_call_details.method == peers.HELLO:
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")
        return None

    def _send(self, body: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = Holder.of(cast("list[bytes]", context.auth_context()["x509_pem_cert"])[0])
        try:
            request = PeerRequest.model_validate_json(body)
            self._admit(caller, request.files)
            blob = next((b for b in self._held.files_of(request.files) if b.sha256 == request.sha256), None)
            if blob is None:
                raise Refused("that file is not of that set")
            for piece in self._pieces(blob, request):
                if not context.is_active():
                    return
                self._admit(caller, request.files)
                if piece:
                    yield piece
                else:
                    time.sleep(LOOK_EVERY)
        except (Refused, ValidationError) as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except (LlmgwError, OSError) as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def _admit(self, caller: Holder, files: str) -> None:
        """Asks a server again and again, so that a revoked node loses a transfer that is under way."""
        key, now = (caller.fingerprint, files), time.monotonic()
        if self._admitted_until.get(key, -inf) > now:
            return
        digests = [blob.sha256 for blob in self._held.files_of(files)]
        refusal = Refused(f"this node has no such files for {caller.identity.name}")
        if caller.identity.role != Role.NODE or not digests:
            raise refusal
        with closing(self._servers()) as servers:
            try:
                servers.ask(agent_api.ADMIT, Admission(fingerprint=caller.fingerprint, digests=digests))
            except NotFound:
                raise refusal from None
        current = {each: until for each, until in self._admitted_until.copy().items() if until > now}
        self._admitted_until = current | {key: time.monotonic() + ADMITTED_FOR}

    def _pieces(self, blob: Blob, request: PeerRequest) -> Iterator[bytes | None]:
        """None while the next one has yet to arrive. The open file outlasts its renaming, and its removal."""
        offset = request.piece * PIECE
        coming = True
        while (file := self._open(blob)) is None:
            if not coming:
                raise Unavailable(f"this node no longer has {blob.name}")
            coming = self._held.is_fetching(request.files)
            yield None
        with file:
            # So that the upload does not push the pages of a serving engine out of memory.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_NOREUSE)
            while offset < blob.size:
                size, coming = min(PIECE, blob.size - offset), self._held.is_fetching(request.files)
                if os.fstat(file.fileno()).st_size >= offset + size:
                    yield os.pread(file.fileno(), size, offset)
                    offset += size
                elif coming:
                    yield None
                else:
                    raise Unavailable(f"this node has stopped fetching {blob.name}")

    def _open(self, blob: Blob) -> BinaryIO | None:
        for path in (self._cache.path(blob.sha256), self._cache.partial_path(blob.sha256)):
            with suppress(FileNotFoundError):
                return path.open("rb", buffering=0)
        return None
