"""An operation whose step keeps failing says so."""

import pytest
from temporalio.exceptions import ApplicationError

from llmgw.api.backend import Backend
from llmgw.api.operations import with_activity
from llmgw.control import operations
from tests.support.waiting import eventually
from tests.workflows.world import Node, world_on

pytestmark = pytest.mark.real

INSTALL = "install/bare/llamacpp"
ERROR = "the connection was reset"


async def test_a_retried_step_shows_its_attempt_and_last_error_until_it_succeeds(
    temporal, tmp_path, monkeypatch
):
    async def fail(self, _):
        raise ApplicationError(ERROR, type="Unavailable")

    async with world_on(temporal, tmp_path / "world") as world:
        backend = Backend(world.cluster, "", world.client)

        async def shown():
            return await with_activity(backend, await world.read(operations.one, INSTALL))

        async def third_attempt():
            return (view := await shown()).attempt >= 3 and view

        with monkeypatch.context() as patch:
            patch.setattr(Node, "install_engine", fail)
            await world.add_node("bare", engines={})
            await world.step(INSTALL, "installing")
            view = await eventually(third_attempt, "the third attempt", timeout=90)
        assert (view.state, view.last_error) == ("running", ERROR)
        assert view.step.endswith(f"(attempt {view.attempt}, trying again after: {ERROR})")

        await world.ended(INSTALL)
        view = await shown()
        assert (view.state, view.attempt, view.last_error) == ("done", 1, "")
