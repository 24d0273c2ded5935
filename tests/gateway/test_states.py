"""A request's way through its states, in a gateway that runs in this process."""

import asyncio
import json
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest

from llmgw.engines.registry import DIALECTS
from llmgw.gateway import media
from llmgw.gateway.admission import Admission
from llmgw.gateway.app import App
from llmgw.gateway.attempt import HELD_WHOLE
from llmgw.gateway.http import HttpServer
from llmgw.gateway.limits import Limits
from llmgw.gateway.request import Request
from llmgw.gateway.states import TRANSITIONS, State
from llmgw.gateway.table import Table
from llmgw.proto.routes import RouteTable
from llmgw.proto.traffic import NO_MODEL
from tests.gateway.harness import HELLO, KEY, entry, route
from tests.gateway.scripted import DONE, DROP, HANG, Script, Whole, chunk, counts
from tests.runner.harness import Site
from tests.support.waiting import eventually

ANSWER = Whole({"choices": [{}], "usage": counts(2, 1)})
LARGE = Whole({"usage": counts(2, 1), "choices": ["x" * 2 * HELD_WHOLE]})
END = [chunk("b", finish="stop"), DONE]
NO_OPTIONS = Whole({"error": {"message": "unknown field stream_options"}}, 400)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("states")) as site:
        yield site


class LocalGateway:
    """Its one key may have one request open, and each of its backends has one slot."""

    def __init__(self, site):
        limits, context = Limits(newer_table=0, any_backend=60), site.gateway.client_context()
        self.script = Script(site)
        self.table = Table(lambda: context, limits)
        self.admission = Admission(self.table, any_backend=limits.any_backend)
        self.server = HttpServer(App(self.table, self.admission, limits), limits)
        self.sock = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{self.sock.getsockname()[1]}"
        self.http = httpx.AsyncClient(base_url=url, headers={"x-api-key": KEY}, trust_env=False, timeout=30)
        self.states = []

    def serve(self, *answers, engine="vllm", backends=2, **limits):
        self.script.answers += answers
        chat = route("chat", *(self.script.backend(engine, slots=1) for _ in range(backends)))
        keys = [entry(KEY, concurrent=1, **limits)]
        self.table.replace(RouteTable(routes=[chat], keys=keys, dialects=DIALECTS))

    async def post(self, **fields):
        return await self.http.post(
            "/v1/chat/completions", json={"model": "chat", "messages": HELLO} | fields
        )

    async def reaches(self, state):
        async with asyncio.timeout(30):
            while state not in self.states:
                await asyncio.sleep(0.01)

    def outcomes(self, model="chat"):
        """Also checks that no request holds a slot, a place in the queue or a part of the key's limit."""
        shared = self.admission.shared
        for counters in (shared.keys, shared.backends):
            assert not any(counters.words[row] for _, row in counters.rows())
        assert not any(demand.in_flight or demand.queued for demand in self.admission.demand().values())
        return self.admission.meter.batch().models[model].requests


@pytest.fixture
async def local(site, monkeypatch):
    local, move = LocalGateway(site), Request._move

    def recording(request, event):
        move(request, event)
        local.states.append(request._state)

    monkeypatch.setattr(Request, "_move", recording)
    await local.server.listen(local.sock, None)
    yield local
    await local.http.aclose()
    local.server.stop(0)
    await local.server.finish()
    local.table.replace(RouteTable())
    # In a thread: a backend that is in a handshake with a probe stops only if the loop goes on.
    await asyncio.to_thread(local.script.close)


PATHS = {
    "a whole answer": (False, [[ANSWER]], "queued sent done", "ok"),
    "a large answer": (False, [[LARGE]], "queued sent forwarding done", "ok"),
    "a bad request": (False, [[Whole(status=400)]], "queued sent done", "rejected"),
    "a retry": (False, [[Whole(status=500)], [ANSWER]], "queued sent queued sent done", "ok"),
    "two failures": (False, [[Whole(status=500)]] * 2, "queued sent queued sent done", "failed"),
    "a cut stream": (True, [[chunk("a"), DROP], END], "queued sent streaming resuming streaming done", "ok"),
    "a cut tool call": (
        True,
        [[chunk(delta={"tool_calls": [{}]}), DROP]],
        "queued sent streaming done",
        "failed",
    ),
}


@pytest.mark.parametrize("case", PATHS)
async def test_each_way_to_the_end_frees_everything_and_is_counted_once(local, case):
    stream, answers, states, outcome = PATHS[case]
    local.serve(*answers)
    await local.post(stream=stream)
    assert (local.states, local.outcomes()) == (states.split(), {outcome: 1})


async def test_an_endpoint_that_refuses_our_field_is_asked_again_on_the_same_slot(local):
    local.serve([NO_OPTIONS], [b"".join(END)], engine=None)
    await local.post(stream=True)
    assert (local.states, local.outcomes()) == (["queued", "sent", "sent", "done"], {"ok": 1})


@pytest.mark.parametrize(
    ("state", "backends", "answer"),
    [
        (State.QUEUED, 0, []),
        (State.SENT, 1, [HANG]),
        (State.STREAMING, 1, [chunk("a"), HANG]),
        (State.RESUMING, 1, [chunk("a"), DROP]),
    ],
)
async def test_a_client_that_leaves_frees_everything_and_is_counted_once(local, state, backends, answer):
    local.serve(answer, backends=backends)
    asking = asyncio.create_task(local.post(stream=True))
    await local.reaches(state)
    asking.cancel()
    await local.reaches(State.DONE)
    assert (local.states[-2:], local.outcomes()) == ([state, State.DONE], {"aborted": 1})


async def test_a_refusal_is_counted_once_and_under_its_model_if_it_has_one(local):
    local.serve([ANSWER], rpm=1)
    assert [(await local.post()).status_code for _ in range(2)] == [200, 429]
    assert local.outcomes() == {"ok": 1, "limited": 1}
    assert (await local.post(model="other")).status_code == 404
    too_large = await local.http.post("/v1/embeddings", headers={"padding": "x" * 100_000})
    assert (too_large.status_code, local.outcomes(NO_MODEL)) == (431, {"rejected": 2})


async def test_requests_that_are_read_in_one_turn_are_held_to_their_keys_limit(local):
    local.serve([ANSWER])
    body = json.dumps({"model": "chat", "messages": HELLO})
    request = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    clients = [await asyncio.open_connection(*local.sock.getsockname()) for _ in range(3)]
    await eventually(lambda: len(local.server.callers) == 3)
    for caller in local.server.callers:
        caller.data_received((request + body).encode())
    statuses = [(await reader.readline()).split()[1] for reader, _ in clients]
    for _, writer in clients:
        writer.close()
    assert (sorted(statuses), local.outcomes()) == ([b"200", b"429", b"429"], {"ok": 1, "limited": 2})


@pytest.mark.parametrize("step", ["_find_backend", "_ask", "_finish"])
async def test_a_fault_in_a_step_frees_everything_and_is_answered(local, monkeypatch, step):
    monkeypatch.setattr(Request, step, Mock(side_effect=RuntimeError))
    local.serve([ANSWER])
    assert ((await local.post()).status_code, local.outcomes()) == (500, {"failed": 1})


async def test_a_fault_in_holding_a_budget_frees_the_keys_limit(local, monkeypatch):
    monkeypatch.setattr(
        local.admission.budgets, "check", lambda *_: Mock(take=Mock(side_effect=RuntimeError))
    )
    local.serve(budgets=[{"payer": "group:lab", "title": "lab", "tokens": 100, "period": "day"}])
    assert ((await local.post()).status_code, local.outcomes()) == (500, {"failed": 1})


async def test_a_body_is_searched_for_links_once_however_often_it_is_sent(local, monkeypatch):
    loads = Mock(wraps=json.loads)
    monkeypatch.setattr(media, "json", SimpleNamespace(loads=loads))
    local.serve([Whole(status=500)], [ANSWER], engine="llamacpp")
    answer = await local.post(messages=[{"role": "user", "content": "http", "source": "a book"}])
    assert (answer.status_code, len(local.script.seen), loads.call_count) == (200, 2, 1)


def test_every_state_can_end_and_nothing_follows_the_end():
    assert [state for state in State if TRANSITIONS[state].get("ended") is not State.DONE] == [State.DONE]
    assert TRANSITIONS[State.DONE] == {}
