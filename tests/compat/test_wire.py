import json
from dataclasses import replace

import pytest
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from llmgw import __version__
from llmgw.activities.node.dispatch import dispatcher
from llmgw.activities.support import implements
from llmgw.agent.ledger import Ledger
from llmgw.proto.calls import OFFER_RANK, ShardSpec
from llmgw.proto.reports import NodeReport
from llmgw.runner.status import read_status
from tests.compat.wire import FORMATS, recorded, samples

RECORDED = recorded()
TODAY = RECORDED.get(__version__, {})


def within(new, old):
    """`new` without the fields that `old` lacks: what a reader of the older release sees of it."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: within(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(within, new, old))
    return new


def from_the_future(parsed, sent):
    """Adds a field to every model in it."""
    if isinstance(parsed, BaseModel):
        return {"later": {"x": 1}} | {key: from_the_future(getattr(parsed, key), sent[key]) for key in sent}
    if isinstance(parsed, dict):
        return {key: from_the_future(parsed[key], sent[key]) for key in sent}
    return list(map(from_the_future, parsed, sent)) if isinstance(parsed, list) else sent


@pytest.mark.parametrize("release", RECORDED)
def test_what_a_release_wrote_is_still_read_and_what_it_reads_is_still_written(release):
    for name, sample in RECORDED[release].items():
        assert name in FORMATS, f"{release} still uses the {name}"
        written = FORMATS[name].model_validate_json(json.dumps(sample)).model_dump(mode="json")
        assert within(written, sample) == sample, name


def test_this_releases_formats_are_recorded():
    assert samples() == TODAY, (
        "if this version is unreleased, run `python -m tests.compat.wire`; else raise it"
    )


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.startswith("argument")])
def test_a_later_releases_fields_are_passed_over(name):
    parsed = FORMATS[name].model_validate_json(json.dumps(TODAY[name]))
    assert FORMATS[name].model_validate_json(json.dumps(from_the_future(parsed, TODAY[name]))) == parsed


def test_an_unknown_engine_or_runner_state_costs_a_node_no_report():
    sent = json.loads(json.dumps(TODAY["report"]))
    sent["engines"]["later"] = {"version": "1"}
    sent["machine"]["disabled_engines"] = ["later", "vllm"]
    sent["shards"]["text"]["status"]["state"] = "asleep"
    report = NodeReport.model_validate_json(json.dumps(sent))
    assert (list(report.engines), report.machine.disabled_engines) == (["llamacpp"], ["vllm"])
    assert report.shards["text"].status.state == "loading"


def test_an_agent_that_was_rolled_back_adopts_the_later_releases_files(tmp_path):
    (tmp_path / "status.json").write_text(json.dumps(TODAY["status.json"] | {"state": "asleep", "later": 1}))
    assert read_status(tmp_path / "status.json").runner_pid == TODAY["status.json"]["runner_pid"]
    (tmp_path / "ledger.json").write_text(json.dumps(TODAY["ledger.json"] | {"later": 1}))
    Ledger(tmp_path).mark_stopped("other")
    assert Ledger(tmp_path).read().replicas["text"].gpus == {"text": 2}


class Echo:
    @implements(OFFER_RANK)
    async def offer_rank(self, shard: ShardSpec) -> ShardSpec:
        return shard


async def send(name, argument):
    environment = ActivityEnvironment()
    environment.info = replace(environment.info, activity_type=name)
    given = [RawValue(Payload(data=json.dumps(argument).encode()))]
    return await environment.run(dispatcher("n1", "0.1.0-abc", Echo()), given)


async def test_an_activity_takes_a_later_servers_argument_even_with_a_new_key_in_its_profile():
    sent = TODAY["argument of offer_rank"]
    parsed = ShardSpec.model_validate_json(json.dumps(sent))
    assert "later" in (later := from_the_future(parsed, sent))["profile"]
    assert await send("offer_rank", later) == parsed


@pytest.mark.parametrize(
    ("name", "words"), [("later", "does not know the step later"), ("offer_rank", "cannot read the step")]
)
async def test_a_step_that_an_agent_cannot_take_fails_at_once_and_names_the_fix(name, words):
    with pytest.raises(
        ApplicationError, match=f"0.1.0-abc, which {words}.*`llmgw node upgrade n1`"
    ) as raised:
        await send(name, {"replica": 7})
    assert raised.value.non_retryable
