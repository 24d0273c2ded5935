"""Reading a cached file through an agent API, and asking about one."""

from collections.abc import Generator, Iterator, Sequence

import grpc

from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api
from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.security.credentials import Credentials
from llmgw.util.errors import LlmgwError, NotFound, Unavailable

ANSWER_WITHIN = 10.0
# Asking again would not bring the file back. A new attempt of the operation downloads it again.
_FINAL = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.PERMISSION_DENIED)


def _failure(what: str, errors: dict[str, grpc.RpcError]) -> LlmgwError:
    kind = NotFound if any(error.code() in _FINAL for error in errors.values()) else Unavailable
    return kind(f"{what} {'; '.join(f'{server}: {error.details()}' for server, error in errors.items())}")


class FileSources:
    """Reads cached files from servers, the best first. When one fails, the next goes on from the same byte."""

    def __init__(self, servers: Sequence[str], credentials: Credentials) -> None:
        self._servers, self._credentials = list(servers), credentials
        self._channels: dict[str, grpc.Channel] = {}

    def close(self) -> None:
        self._servers = []
        for channel in list(self._channels.values()):
            channel.close()

    def wait_for(self, blob: Blob) -> None:
        """Returns once a server has the file, which it fetches again if it must."""
        for _ in self.read(blob, blob.size):
            pass

    def read(self, blob: Blob, offset: int) -> Generator[bytes]:
        errors = {}
        for server, channel in self._in_turn():
            fetch: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(agent_api.FETCH)
            chunks = fetch(
                agent_api.FetchRequest(sha256=blob.sha256, offset=offset).model_dump_json().encode()
            )
            try:
                for chunk in chunks:
                    offset += len(chunk)
                    yield chunk
                return
            except grpc.RpcError as error:
                errors[server] = error
            finally:
                chunks.cancel()
        raise _failure(f"cannot fetch {blob.name} from the server", errors)

    def ask(self, method: str, request: Message, timeout: float | None = ANSWER_WITHIN) -> bytes:
        errors = {}
        for server, channel in self._in_turn():
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            try:
                return call(request.model_dump_json().encode(), timeout=timeout)
            except grpc.RpcError as error:
                errors[server] = error
        raise _failure("cannot ask the server", errors)

    def _in_turn(self) -> Iterator[tuple[str, grpc.Channel]]:
        """One that the caller passes over goes to the back, so that the next call does not wait for it again."""
        for server in list(self._servers):
            if server not in self._servers:
                break
            if server not in self._channels:
                self._channels[server] = dial_blocking(server, self._credentials)
            yield server, self._channels[server]
            self._servers.sort(key=server.__eq__)
