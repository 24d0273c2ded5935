"""The runs of every release are taken over or started again. `python -m tests.fixtures` records a history."""

import base64
import gzip
import json
import re

import pytest
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner
from temporalio.workflow import NondeterminismError

from llmgw.worker.control import WORKFLOWS, workflow_runner
from llmgw.worker.sweep import is_outdated
from llmgw.workflows.operation import Operation
from tests.fixtures import HISTORIES

FILES = sorted(HISTORIES.glob("*/*.json.gz"))


def history_in(file):
    recorded = json.loads(gzip.decompress(file.read_bytes()))
    return WorkflowHistory.from_json(recorded["id"], recorded["history"])


def replayer(runner):
    return Replayer(workflows=WORKFLOWS, workflow_runner=runner, data_converter=pydantic_data_converter)


def start_of(file):
    return history_in(file).events[0].workflow_execution_started_event_attributes


def taken_over():
    return [file for file in FILES if not is_outdated(start_of(file).workflow_type.name, start_of(file).memo)]


def test_every_workflow_has_a_recorded_history_of_its_present_revision():
    missing = {each.__name__ for each in WORKFLOWS} - {start_of(f).workflow_type.name for f in taken_over()}
    assert not missing, "add a scene to tests/workflows/scenes.py, and run `python -m tests.fixtures`"


def test_the_replicas_of_every_release_are_taken_over_as_they_run():
    assert {file for file in FILES if file.name.startswith("Replica")} <= set(taken_over())


async def test_every_history_that_is_not_started_again_replays():
    files = taken_over()

    async def histories():
        for file in files:
            yield history_in(file)

    results = await replayer(workflow_runner()).replay_workflows(histories(), raise_on_replay_failure=False)
    failed = {str(file): results.replay_failures.get(history_in(file).run_id) for file in files}
    assert {name: error for name, error in failed.items() if error} == {}, "raise its revision in `KINDS`"


async def test_a_workflow_that_has_changed_its_steps_fails_the_replay(monkeypatch):
    async def elsewhere(self, _, call, argument):
        return await self.local_activity(call, argument)

    monkeypatch.setattr(Operation, "on_node", elsewhere)
    (file, *_) = (each for each in taken_over() if each.name == "InstallEngine.json.gz")
    with pytest.raises(NondeterminismError):
        await replayer(UnsandboxedWorkflowRunner()).replay_workflow(history_in(file))


def test_no_history_holds_a_secret_or_a_local_path():
    for file in FILES:
        text = gzip.decompress(file.read_bytes())
        text += b"".join(base64.b64decode(data) for data in re.findall(rb'"data": "([^"]*)"', text))
        assert re.findall(rb"PRIVATE KEY|llmgw-[\w-]{30,}|/(?:tmp|home|root|work)/", text) == [], file.name


@pytest.mark.parametrize("kind", ["SlurmCluster", "SlurmHandover"])
async def test_an_outdated_run_that_gets_a_task_before_it_is_started_again_neither_spins_nor_raises(kind):
    """Its recorded reads lack the fields that this release has added."""
    history = history_in(HISTORIES / "0.1.0" / f"{kind}.json.gz")
    result = await replayer(workflow_runner()).replay_workflow(history, raise_on_replay_failure=False)
    assert isinstance(result.replay_failure, NondeterminismError | None)
