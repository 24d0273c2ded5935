"""The admin API, called without ever holding up the screen."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel

from llmgw.cli.client import Admin
from llmgw.proto.actions.action import Action, Answer
from llmgw.util.errors import LlmgwError
from llmgw.util.tasks import off_loop

T = TypeVar("T")
Json = dict[str, Any]


class Link:
    """Each call has a daemon thread, so a server that hangs delays neither the keys nor quitting."""

    def __init__(self, connect: Callable[[], Admin]) -> None:
        self._connect = connect
        self._admin = connect()

    @property
    def address(self) -> str:
        return self._admin.base_url

    async def get(self, path: str, **query: object) -> Any:
        return await off_loop(lambda: self._call(lambda admin: admin.get(path, **query)))

    async def post(self, path: str, body: Json) -> Any:
        return await off_loop(lambda: self._call(lambda admin: admin.post(path, body)))

    async def perform(self, action: Action[Any, T], request: BaseModel, *, dry: bool) -> Answer[T]:
        return await off_loop(lambda: self._call(lambda admin: admin.perform(action, request, dry=dry)))

    def _call(self, call: Callable[[Admin], T]) -> T:
        try:
            return call(self._admin)
        except LlmgwError:
            # A server that comes back may have a new token. One that came through a pipe cannot be read twice.
            with suppress(LlmgwError):
                self._admin = self._connect()
            raise
