"""Leaves a failed backend out until it answers a probe, and keeps checking endpoints."""

import asyncio
import time

import msgspec

from llmgw.gateway import endpoints
from llmgw.gateway.apis import Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.refusals import BACKENDS_OWN
from llmgw.gateway.table import Table
from llmgw.gateway.validity import NoAnswer, read_answer
from llmgw.proto.runner import HEALTH_PATH
from llmgw.relay.errors import UpstreamError

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 2.0
TIMEOUT = 30.0


class Prober:
    """Leaves failed backends out until they answer a probe, and checks each endpoint now and then."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._probing: dict[Backend, asyncio.Task[None]] = {}
        self._doubted: dict[Backend, str] = {}
        self._watching: dict[Backend, asyncio.Task[None]] = {}
        table.on_change.append(self._check_doubted)
        table.on_change.append(self._watch_endpoints)

    def _watch_endpoints(self) -> None:
        listed = {backend for backend in self._table.backends if not backend.is_replica}
        for backend in self._watching.keys() - listed:
            self._watching.pop(backend).cancel()
        for backend in listed - self._watching.keys():
            self._watching[backend] = asyncio.create_task(_watch(backend))

    def _check_doubted(self) -> None:
        doubted = {
            backend: model.route.model
            for model in self._table.models.values()
            if model.route.doubted
            for backend in model.backends
            if backend.name in model.route.doubted
        }
        for backend in doubted.keys() - self._doubted.keys():
            self.suspect(backend, "the server cannot reach it", doubted[backend], None)
        self._doubted = doubted

    def suspect(self, backend: Backend, why: str, model: str, api: Api | None) -> None:
        """One that failed a request of `api` must compute a token: a hung engine still answers a health check.

        `why` is logged, so it must hold nothing that the backend said.
        """
        backend.failed(why)
        if backend not in self._probing:
            self._probing[backend] = asyncio.create_task(self._until_answered(backend, model, api))

    def close(self) -> None:
        for task in (*self._probing.values(), *self._watching.values()):
            task.cancel()

    async def _until_answered(self, backend: Backend, model: str, api: Api | None) -> None:
        pause = FIRST_PAUSE
        try:
            while backend in self._table.backends:
                await asyncio.sleep(pause)
                if await _answers(backend, backend.model or model, api):
                    backend.answered()
                    return
                pause = min(2 * pause, LONGEST_PAUSE)
        finally:
            del self._probing[backend]


async def _watch(backend: Backend) -> None:
    while True:
        if backend.down:
            backend.failed_check = ""  # It is being probed already.
        elif doubt := backend.doubt:
            model, api, why = doubt
            if await _answers(backend, backend.model or model, api):
                backend.served(time.monotonic())
            elif backend.doubt:
                backend.failed_check = why
        else:
            backend.failed_check = await endpoints.check(backend)
        await asyncio.sleep(endpoints.EVERY)


async def _answers(backend: Backend, model: str, api: Api | None) -> bool:
    if api is not None:
        request = b"POST", backend.base + api.path, msgspec.json.encode(api.probe | {"model": model})
    else:
        request = b"GET", HEALTH_PATH.encode() if backend.is_replica else backend.base + b"/models", b""
    try:
        async with asyncio.timeout(TIMEOUT):
            with await backend.pool.request(*request) as response:
                body = await response.read_up_to(2**20)
        if api is not None and response.status < 300 and read_answer(body, api.answer_holds).is_error:
            return False
    except (UpstreamError, TimeoutError, NoAnswer):
        return False
    # To refuse the probe itself is an answer too. An endpoint need not have a list of models, and the request
    # that failed may have been for an API that the model lacks, to which llama.cpp answers 501.
    answered = response.status < 500 or response.status == 501
    return answered and (api is None or response.status not in BACKENDS_OWN)
