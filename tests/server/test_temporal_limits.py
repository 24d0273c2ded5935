"""What a large fleet needs of Temporal, on the real one."""

import asyncio
import sqlite3
from contextlib import closing

import grpc
import pytest
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api

from llmgw.server.embedded import process
from tests.support.temporal import NAMESPACE, Temporal
from tests.workflows import scenes
from tests.workflows.world import world_on

pytestmark = pytest.mark.real


@pytest.mark.long
@pytest.mark.parametrize(("settings", "refused"), [({}, range(1, 801)), (process._SETTINGS, [0])])
async def test_2000_polls_stay_open_only_with_our_settings(tmp_path, shared_cache, settings, refused):
    poll = api.PollActivityTaskQueueRequest(namespace=NAMESPACE, task_queue=TaskQueue(name="nodes"))
    with Temporal(tmp_path, shared_cache, dynamic=settings) as temporal:
        async with grpc.aio.insecure_channel(temporal.address, [("grpc.enable_http_proxy", 0)]) as channel:
            service = api.WorkflowServiceStub(channel)
            calls = [service.PollActivityTaskQueue(poll, timeout=20) for _ in range(2000)]
            codes = await asyncio.gather(*(call.code() for call in calls))
    assert codes.count(grpc.StatusCode.RESOURCE_EXHAUSTED) in refused


async def test_a_database_with_another_number_of_shards_keeps_it_and_works(tmp_path, shared_cache):
    """As a Compose volume of 0.1.0 has. The development server asks for 1, so the stored number is changed."""
    with Temporal(tmp_path / "temporal", shared_cache) as temporal:
        temporal.kill()
        with closing(sqlite3.connect(temporal.folder / "temporal.db")) as db, db:
            (stored,) = db.execute("SELECT data FROM cluster_metadata_info").fetchone()
            # The cluster's name, and then the number of shards.
            changed = stored.replace(b"active\x10\x01", b"active\x10\x04")
            db.execute("UPDATE cluster_metadata_info SET data = ?", [changed])
        temporal.start()
        async with world_on(temporal, tmp_path / "state") as world:
            info = await world.client.workflow_service.get_cluster_info(api.GetClusterInfoRequest())
            assert info.history_shard_count == 4
            await scenes.install(world)
