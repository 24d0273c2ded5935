"""A separate Temporal: getting in, and the queue that each server has there."""

import asyncio
import logging
import shutil
from types import SimpleNamespace

import grpc
import pytest
from sqlalchemy import select
from temporalio import activity
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from llmgw.activities.control.joining import Joining
from llmgw.activities.control.operations import Bookkeeping
from llmgw.activities.support import activities_of
from llmgw.clients.channel import dial
from llmgw.config.server import ServerConfig
from llmgw.config.services import TemporalSettings
from llmgw.control.nodes import onboarding
from llmgw.proto.calls import CONTROL_QUEUE, node_queue, server_queue
from llmgw.proto.calls import NAMESPACE as NODES_NAMESPACE
from llmgw.proto.onboarding import LOG_IN, AddRequest, onboard_ref
from llmgw.security.authority import Authority
from llmgw.server.agent_api.temporal_link import TemporalLink
from llmgw.server.upstream import Upstream
from llmgw.store import operations
from llmgw.store.tables.events import events
from llmgw.util.errors import BadInput, Refused
from llmgw.workflows import onboard_node
from tests.support.agent_apis import agent_apis
from tests.support.cluster import free_port
from tests.support.pki import credentials_for
from tests.support.temporal import API_KEY, NAMESPACE, Front, Temporal

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def temporal(tmp_path_factory, shared_cache):
    with Temporal(tmp_path_factory.mktemp("temporal"), shared_cache) as server:
        yield server


def link_to(settings):
    alone = SimpleNamespace(config=ServerConfig(), store=SimpleNamespace(shared=False))
    return TemporalLink(alone, Upstream(TemporalSettings(**settings)))


async def complaint(settings, caplog):
    caplog.clear()
    await (link := link_to(settings)).check()
    await link.close()
    return caplog.text


async def test_a_key_alone_gets_in_and_the_log_names_what_is_wrong(temporal, tmp_path, caplog):
    with Front(tmp_path, temporal, certificate=False) as front:
        assert await complaint(front.settings, caplog) == ""
        said = await complaint(front.settings | {"api_key": "sesame"}, caplog)
        assert "check `temporal.api_key`" in said and "sesame" not in said
        said = await complaint(front.settings | {"namespace": "typo"}, caplog)
        assert "temporal operator namespace create --namespace typo" in said and API_KEY not in said
        assert "check `temporal.address` and `temporal.tls`" in await complaint(
            front.settings | {"tls": True}, caplog
        )


async def test_a_certificate_alone_gets_in_and_a_renewed_one_needs_no_restart(temporal, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    own = credentials_for(Authority(tmp_path / "stranger"), tmp_path / "own", "gateway", "llmgw")
    with Front(tmp_path, temporal, api_key=None) as front:
        files = {"cert": own.certificate, "key": own.key}
        link = link_to(front.settings | {"tls": front.settings["tls"] | files})
        await link.check()
        assert "cannot use Temporal" in caplog.text
        shutil.copy(front.client.certificate, own.certificate)
        await link.check()
        assert "is not the PEM key of" in caplog.text
        shutil.copy(front.client.key, own.key)
        await link.check()
        assert "answers again" in caplog.text
        await link.close()


SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"


async def test_a_server_cut_off_from_temporal_gives_its_nodes_tasks_through_another(
    temporal, tmp_path, postgres
):
    async def queue_a_task():
        client = await Client.connect(temporal.address, namespace=NAMESPACE)
        await client.start_workflow("Any", id="detour", task_queue="detour")
        service = client.workflow_service
        task = await service.poll_workflow_task_queue(
            api.PollWorkflowTaskQueueRequest(namespace=NAMESPACE, task_queue=TaskQueue(name="detour"))
        )
        step = {
            "activity_id": "1",
            "activity_type": {"name": "step"},
            "task_queue": {"name": node_queue("n1")},
        }
        command = {
            "command_type": "COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK",
            "schedule_activity_task_command_attributes": step | {"start_to_close_timeout": {"seconds": 600}},
        }
        await service.respond_workflow_task_completed(
            api.RespondWorkflowTaskCompletedRequest(
                namespace=NAMESPACE, task_token=task.task_token, commands=[command]
            )
        )

    def ask(channel, name, request):
        return channel.unary_unary(SERVICE + name)(request.SerializeToString(), timeout=60)

    poll = api.PollActivityTaskQueueRequest(namespace=NODES_NAMESPACE, task_queue={"name": node_queue("n1")})
    cut_off = temporal.settings | {"address": f"127.0.0.1:{free_port()}"}
    with postgres.blank_store() as url:
        async with (
            agent_apis(tmp_path, url, cut_off, temporal.settings) as (a, b),
            dial(a.address, a.node) as node,
        ):
            link, waiting = a.agent_api._link, ask(node, "PollActivityTaskQueue", poll)
            async with asyncio.timeout(60):
                while not link._direct._calls:
                    await asyncio.sleep(0.01)
            await link.check()
            assert await waiting.code() == grpc.StatusCode.UNAVAILABLE

            await queue_a_task()
            task = api.PollActivityTaskQueueResponse.FromString(
                await ask(node, "PollActivityTaskQueue", poll)
            )
            assert task.activity_type.name == "step"
            answer = api.RespondActivityTaskCompletedRequest(task_token=task.task_token)
            assert await ask(node, "RespondActivityTaskCompleted", answer).code() == grpc.StatusCode.OK
            await link.check()
            said = await a.store.read(lambda db: db.scalars(select(events.c.what)).all())
            assert sum("cannot reach Temporal" in what and what.endswith(b.address) for what in said) == 1

            # Cut off too, the other does not take this one's detour for a way of its own.
            theirs = b.agent_api._link
            working, theirs._direct = theirs._direct, link._direct
            await theirs.check()
            await link.check()
            assert (link._detour, theirs._detour) == (None, None)
            theirs._direct = working


async def test_a_server_on_another_temporal_is_refused_though_the_namespace_has_the_same_name(
    temporal, tmp_path, postgres, shared_cache
):
    with postgres.blank_store() as url, Temporal(tmp_path / "other", shared_cache) as other:
        with pytest.raises(Refused, match="uses another Temporal cluster") as refusal:
            async with agent_apis(tmp_path, url, temporal.settings, temporal.settings, other.settings):
                pass
        # The second, on the same Temporal as the first, got in.
        assert (tmp_path / "server2").exists() and "stop every server first" in str(refusal.value)


def test_tls_files_that_cannot_work_are_refused_at_the_start(tmp_path):
    (tmp_path / "junk").write_text("junk")
    for name, words in (("junk", "is not a PEM certificate"), ("missing", "No such file")):
        with pytest.raises(BadInput, match=words):
            link_to({"address": "127.0.0.1:1", "tls": {"ca": tmp_path / name}})


@pytest.mark.parametrize(
    ("took_it", "logs_in", "patience"), [("a", "server-a", 300), ("dead", "control", 0.5)]
)
async def test_the_server_that_took_node_add_logs_in_unless_it_is_down(
    temporal, state, monkeypatch, took_it, logs_in, patience
):
    monkeypatch.setattr(onboard_node, "SERVER_GONE_AFTER", patience)

    @activity.defn(name=LOG_IN.name)
    async def log_in(_):
        raise ApplicationError(activity.info().task_queue, non_retryable=True)

    (adding,) = await state.store.write(onboarding.add, "test", AddRequest(addresses=["127.0.0.1"]), took_it)
    client = await Client.connect(
        temporal.address, namespace=NAMESPACE, data_converter=pydantic_data_converter
    )
    control = Worker(
        client,
        task_queue=CONTROL_QUEUE,
        workflows=[onboard_node.OnboardNode],
        activities=[log_in, *activities_of(Bookkeeping(state), Joining(state))],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    async with control, Worker(client, task_queue=server_queue("a"), activities=[log_in]):
        ref = onboard_ref(adding.address)
        await asyncio.wait_for(
            client.execute_workflow(ref.kind, ref, id=took_it, task_queue=CONTROL_QUEUE), 200
        )
    operation = await state.store.read(operations.get, ref.id)
    assert operation.step == logs_in
    assert any("is down" in note for note in operation.notes) == (took_it == "dead")
