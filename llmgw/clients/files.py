"""Reading a cached file through an agent API."""

from collections.abc import Iterator, Sequence

import grpc

from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api
from llmgw.proto.files import Blob
from llmgw.security.credentials import Credentials
from llmgw.util.errors import NotFound, Unavailable

# Asking again would not bring the file back. A new attempt of the operation downloads it again.
_FINAL = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.PERMISSION_DENIED)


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

    def read(self, blob: Blob, offset: int) -> Iterator[bytes]:
        causes, final = list[str](), False
        for server in list(self._servers):
            if server not in self._servers:
                break
            if server not in self._channels:
                self._channels[server] = dial_blocking(server, self._credentials)
            fetch: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channels[server].unary_stream(
                agent_api.FETCH
            )
            try:
                for chunk in fetch(
                    agent_api.FetchRequest(sha256=blob.sha256, offset=offset).model_dump_json().encode()
                ):
                    offset += len(chunk)
                    yield chunk
                return
            except grpc.RpcError as error:
                causes.append(f"{server}: {error.details()}")
                final = final or error.code() in _FINAL
                # To the back, so that the next file does not wait for it again.
                self._servers.sort(key=server.__eq__)
        raise (NotFound if final else Unavailable)(
            f"cannot fetch {blob.name} from the server {'; '.join(causes)}"
        )
