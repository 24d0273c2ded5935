"""The node's half of a GPU replica, with real runners over stand-ins for SGLang and nvidia-smi."""

import shlex
import signal

import psutil
import pytest
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from llmgw.activities import support
from llmgw.activities.node import shards
from llmgw.agent.context import AgentContext
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.calls import WAITING, Ref, ShardLaunch, ShardSpec, ShardStop
from llmgw.proto.models import Profile
from llmgw.proto.weights import ServedWeights
from tests.runner import harness
from tests.support import fake_engine
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.waiting import until


def fake_sglang(path):
    serve = shlex.join(fake_engine.COMMAND)
    path.write_text(f'#!/bin/sh\ncase "$*" in *--model-path*) exec {serve} "$@" ;; esac\n')
    path.chmod(0o755)
    return path


async def test_sglang_gets_its_gpus_present_index_and_its_share_and_frees_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "RELEASE_PATIENCE", 0)
    pki, smi = harness.Site(tmp_path), NvidiaSmi(tmp_path / "smi", gpus(2, memory=81920))
    (tmp_path / "config.json").write_text('{"a": 1}')
    settings = {
        "pki": pki.node.folder,
        "nvidia_smi": smi.path,
        "sglang_python": fake_sglang(tmp_path / "python"),
    }
    site = AgentContext(
        AgentConfig(node="n1", servers=["127.0.0.1"], data_dir=tmp_path / "d", engine_user="root", **settings)
    )
    site.inventory.start()
    until(lambda: site.gpus)
    site.inventory.stop()
    # The GPU has moved since the inventory's look, and a neighbour holds half of it.
    smi.show(gpus(2, memory=81920, unlisted_memory=40960)[::-1])
    profile, times = Profile(engine="sglang", gpu_memory="20GiB"), {"load_timeout": 60, "finish_streams": 1}
    shard = ShardSpec(
        replica="r1",
        node="n1",
        model="a:b",
        task="rerank",
        context=64,
        profile=profile,
        gpus=[1],
        backoff=1,
        **times,
    )
    weights = ServedWeights(entry=str(tmp_path), shared_files={"config.json": 8})
    node, run = shards.Shards(site), ActivityEnvironment().run
    runner = harness.Runner(pki, "r1", site.runners.folder("r1"))

    async def leftovers():
        return (await run(node.confirm_empty, Ref(id="drain/n1", kind="DrainNode"))).found

    try:
        await run(node.start_shard, ShardLaunch(shard=shard, weights=weights))
        until(lambda: runner.status.state != "loading")
        assert runner.status.state == "ready", runner.status
        engine = psutil.Process(runner.status.pid)
        assert engine.environ()["CUDA_VISIBLE_DEVICES"] == "0"
        assert engine.cmdline()[-2:] == ["--mem-fraction-static", "0.4250"]

        # A runner that takes its time, as over a long stream, leaves the waiting to the workflow.
        (slow := psutil.Process(runner.status.runner_pid)).suspend()
        with monkeypatch.context() as patch, pytest.raises(ApplicationError) as waiting:
            patch.setattr(support, "PATIENCE", 0.05)
            await run(node.stop_shard, ShardStop(replica="r1"))
        assert waiting.value.type == WAITING and engine.is_running()
        slow.resume()
        until(lambda: site.runners.reports()["r1"].status.state == "stopped")

        with pytest.raises(ApplicationError, match="GPU 1 still has 40 GiB in use"):
            await run(node.stop_shard, ShardStop(replica="r1"))
        assert runner.status.exit_code in (0, -signal.SIGTERM)
        smi.fail()
        with pytest.raises(ApplicationError, match="nvidia-smi must confirm"):
            await run(node.stop_shard, ShardStop(replica="r1"))
        assert "r1" in site.runners.ledger.read().replicas
        assert await leftovers() == ["the engine of r1"]
        smi.show(gpus(2))
        await run(node.stop_shard, ShardStop(replica="r1"))
        assert not site.runners.ledger.read().replicas

        smi.show(gpus(1, memory=81920, unlisted_memory=40960))
        assert await leftovers() == ["40 GiB in use on GPU 0"]
        # As much as a display server takes.
        smi.show(gpus(2, memory=81920, unlisted_memory=500))
        assert await leftovers() == []
        smi.fail()
        with pytest.raises(ApplicationError, match="NVIDIA-SMI has failed") as unknown:
            await leftovers()
        assert unknown.value.non_retryable
    finally:
        runner.close()
        site.runners.halt_all()
