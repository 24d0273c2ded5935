import asyncio
from dataclasses import replace

import pytest
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsResponse
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.service import RPCError, RPCStatusCode
from temporalio.testing import WorkflowEnvironment

from llmgw.artifacts.cache import Cache
from llmgw.control import cancelling
from llmgw.proto.calls import Ref
from llmgw.server.embedded import process
from llmgw.store import operations, signals
from llmgw.store.database import Store
from llmgw.worker import sweep
from tests.support.admin import Listener
from tests.support.waiting import eventually


@pytest.mark.real
def test_an_operation_that_temporal_refuses_holds_up_no_other(tmp_path, shared_cache, caplog, monkeypatch):
    # No worker reads the signals here, so the later replicas would wait their turn.
    monkeypatch.setattr(sweep, "MOST_UNREAD", 100)
    store, good = Store(tmp_path / "db"), {f"good/{number}" for number in range(2 * sweep.AT_ONCE)}
    with store.writing() as db:
        for id in ["a" * 5000, *good]:
            operations.request(db, Ref(id=id, kind="Replica", subject="x"))
    program = process.fetch(Cache(shared_cache), lambda _: None)

    async def scenario():
        async with await WorkflowEnvironment.start_local(
            dev_server_existing_path=str(program), data_converter=pydantic_data_converter
        ) as temporal:
            carrier = sweep.Sweep(store)
            carrier.use(temporal.client)
            running = asyncio.create_task(carrier.run())
            async with asyncio.timeout(30):
                while {each.id async for each in temporal.client.list_workflows()} != good:
                    await asyncio.sleep(0.1)
            running.cancel()

    asyncio.run(scenario())
    store.close()
    assert "Temporal refuses aaaa" in caplog.text


class FlakyTemporal:
    away, namespace = True, "default"

    async def start_workflow(self, *_, **__):
        if self.away:
            raise RPCError("connection refused", RPCStatusCode.UNAVAILABLE, b"")

    @property
    def workflow_service(self):
        return self

    operator_service = workflow_service

    async def list_search_attributes(self, *_, **__):
        raise RPCError("not for this key", RPCStatusCode.PERMISSION_DENIED, b"")

    async def list_workflow_executions(self, *_, **__):
        return ListWorkflowExecutionsResponse()


async def test_while_temporal_is_away_a_running_operation_says_that_it_waits_for_it(state, monkeypatch):
    monkeypatch.setattr(sweep, "POLL_EVERY", 0.01)
    await state.store.write(operations.request, Ref(id="drain/n1", kind="DrainNode", subject="n1/operator"))
    carrier, temporal = sweep.Sweep(state.store), FlakyTemporal()
    listener = Listener(replace(state, temporal_is_away=lambda: carrier.temporal_is_away))
    carrier.use(temporal)
    running = asyncio.create_task(carrier.run())

    async def says(step):
        assert not running.done(), running.exception()
        listed = [each for each in (await api.get("/operations")).json() if each["id"] == "drain/n1"]
        return {each["step"] for each in [*listed, (await api.get("/operations/drain/n1")).json()]} == {step}

    async with listener.api() as api:
        await eventually(lambda: says("queued (waiting for Temporal, which does not answer)"))
        temporal.away = False
        await eventually(lambda: says("queued"))
    running.cancel()


async def test_a_command_that_temporal_refuses_is_kept_and_sent_again(state, monkeypatch):
    class Overloaded(FlakyTemporal):
        async def start_workflow(self, *_, start_signal, **__):
            tried.append(start_signal)
            if len(tried) < 3:
                raise RPCError("too many requests", RPCStatusCode.RESOURCE_EXHAUSTED, b"")

    monkeypatch.setattr(sweep, "POLL_EVERY", 0.01)
    monkeypatch.setattr(sweep, "SIGNAL_AGAIN_AFTER", 0.05)
    tried, ref = [], Ref(id="stage/chat", kind="StageWeights", subject="chat")
    await state.store.write(operations.request, ref)
    await state.store.write(cancelling.cancel, "ann", ref.id)
    carrier = sweep.Sweep(state.store)
    carrier.use(Overloaded())
    running = asyncio.create_task(carrier.run())

    async def delivered():
        return not await state.store.read(signals.waiting)

    await eventually(delivered)
    running.cancel()
    assert tried == ["changed"] * 3


async def test_a_temporal_that_cannot_list_its_runs_still_gets_its_signals(state):
    class Unlisted(FlakyTemporal):
        async def start_workflow(self, *_, id, **__):
            started.set_result(id)

        async def list_workflow_executions(self, *_, **__):
            raise RPCError("the visibility store is down", RPCStatusCode.UNAVAILABLE, b"")

    started, carrier = asyncio.Future(), sweep.Sweep(state.store)
    await state.store.write(operations.request, Ref(id="stage/chat", kind="StageWeights", subject="chat"))
    carrier.use(Unlisted())
    running = asyncio.create_task(carrier.run())
    assert await asyncio.wait_for(started, 60) == "stage/chat"
    running.cancel()
