import os
import signal

import psutil
import pytest

from llmgw.agent.ledger import Entry
from llmgw.agent.runners import Runners
from llmgw.proto.runner import SPEC_FILE, GpuUse, RunnerSpec
from llmgw.runner.supervisor import WAITING
from llmgw.util.errors import Refused
from tests.runner.harness import alive
from tests.support.waiting import until


def with_a_runaway(site, prefix="", **more):
    script = f"setsid --fork {prefix} sh -c 'echo $$ >pid; mv pid runaway; exec sleep 600'; exec sleep 600"
    runner = site.ready(command=["/bin/sh", "-c", script], rank=1, **more)
    until((runner.folder / "runaway").exists)
    return runner, int((runner.folder / "runaway").read_text())


def test_a_rank_that_dies_is_not_restarted_and_leaves_not_even_a_worker_that_hides(site):
    runner, runaway = with_a_runaway(site, "env -i")
    assert runner.ask(body={}).status == 503
    os.kill(runner.status.pid, signal.SIGKILL)
    status = runner.reaches("failed")
    assert (status.detail, status.restarts) == ("rank 1: the engine was killed by SIGKILL", 0)
    assert not psutil.pid_exists(runaway)


def test_a_rank_whose_runner_was_killed_is_cleared_away_and_never_started_alone(site):
    runners = Runners(site.folder)
    runners.ledger.claim("r1", Entry(model="m"), {})
    runner, runaway = with_a_runaway(site, folder=runners.folder("r1"))
    engine = runner.status.pid
    runner.process.kill()
    runner.process.wait()
    runners.revive("127.0.0.1")
    assert runners.reports()["r1"].status.state == "failed"
    assert not (alive(engine) or alive(runaway) or runners.alive("r1"))
    spec = RunnerSpec.model_validate_json((runner.folder / SPEC_FILE).read_bytes())
    with pytest.raises(Refused, match="rank 1: its runner ended"):
        runners.start("r1", Entry(model="m"), {}, lambda _: spec)


def test_engines_that_share_a_gpu_load_one_after_the_other(site):
    use = GpuUse(uuids=["GPU-1"], turns=site.folder)
    first = site.prepare("r1", files=["loading"], gpus=use).start()
    until(lambda: first.status and first.status.pid)
    second = site.prepare("r2", gpus=use).start()
    assert second.reaches("loading", detail=WAITING).pid is None
    (first.folder / "loading").unlink()
    second.reaches("ready")
