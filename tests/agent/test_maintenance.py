"""A node's check, with a stand-in nvidia-smi and engine, and the guard on scripts and reboots."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmgw.activities.node.turns import Turns
from llmgw.agent.installs import Install, Installs
from llmgw.agent.maintenance import check, scripts
from llmgw.host import own_unit, systemd
from llmgw.host.doctor import gpus as doctor_gpus
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.turns import CheckOrder, Permit
from llmgw.util.errors import Refused
from tests.support import nvidia


@pytest.mark.parametrize(
    ("user", "booted", "main"),
    [(1000, True, os.getpid), (0, False, os.getpid), (0, True, os.getppid), (0, True, lambda: 0)],
    ids=["not root", "no systemd", "started beside the unit", "no unit"],
)
def test_an_agent_that_is_not_the_machines_own_runs_no_script_and_never_reboots(
    monkeypatch, tmp_path, user, booted, main
):
    # Every way to a program is a mock, so this machine is safe even if the guard is broken.
    ran = []
    for module in (own_unit, scripts):
        monkeypatch.setattr(module, "run", lambda *command: ran.append(command))
    monkeypatch.setattr(scripts, "is_running", lambda: False)
    monkeypatch.setattr(own_unit, "attempt", lambda *_: SimpleNamespace(stdout=f"{main()}\n"))
    monkeypatch.setattr(own_unit, "os", SimpleNamespace(geteuid=lambda: user, getpid=os.getpid))
    monkeypatch.setattr(systemd, "booted", lambda: booted)
    with pytest.raises(Refused, match="never reboots"):
        own_unit.reboot()
    with pytest.raises(Refused, match="runs no script"):
        scripts.Scripts(tmp_path, "n1").run(Permit(run="1", script="true"), lambda: None)
    assert ran == [] and list(tmp_path.iterdir()) == []


def test_a_run_with_no_end_says_whether_an_earlier_turn_started_it(monkeypatch, tmp_path):
    """In place of systemd-run, the machine goes down as soon as the script has started."""
    monkeypatch.setattr(scripts, "run", lambda *command: Path(command[-2], scripts.STARTED).touch())
    monkeypatch.setattr(scripts, "is_running", lambda: False)
    monkeypatch.setattr(scripts, "own_unit", SimpleNamespace(require=lambda: None))
    ends = [
        scripts.Scripts(tmp_path, "n1").run(Permit(run="1", attempt=attempt, script="true"), lambda: None)
        for attempt in "aab"
    ]
    assert {end.outcome for end in ends} == {"unknown"}
    assert [end.inherited for end in ends] == [False, False, True]


def test_the_check_fails_while_a_script_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(scripts, "is_running", lambda: True)
    context = SimpleNamespace(
        config=SimpleNamespace(data_dir=tmp_path, node="n1"), own_unit=True, inventory=None
    )
    (problem,) = Turns(context)._check(CheckOrder(gpus=[]), lambda _: None).problems
    assert "still runs" in problem


def test_the_check_names_a_gpu_that_is_gone_or_does_not_compute(tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").write_text(nvidia.script(nvidia.gpus(2)))
    smi.chmod(0o755)
    config = AgentConfig(node="n1", servers=["127.0.0.1:1"], data_dir=tmp_path, nvidia_smi=smi)
    gpus = doctor_gpus.survey(config, None).verdict.gpus
    context = SimpleNamespace(config=config, gpus=gpus, installs=Installs(tmp_path))
    uuids, examine = [gpu.uuid for gpu in gpus], check.examine

    def of_the_gpus(expectations):
        """The rest would judge the machine that runs the tests."""
        found = examine(expectations)
        return found.model_copy(update={"checks": [c for c in found.checks if c.name in ("gpus", "driver")]})

    def checked(*more):
        return check.check(context, [*uuids, *more], lambda _: None)

    monkeypatch.setattr(check, "examine", of_the_gpus)
    assert checked("GPU-other").problems == ["the GPU GPU-other is gone"]
    assert checked().problems == [] and "nothing was computed" in checked().notes[0]

    (programs := context.installs.prefix("llamacpp", "one") / "bin").mkdir(parents=True)
    for name in ("llama-server", "llama-bench"):
        fails = f'[ "$CUDA_VISIBLE_DEVICES" = {uuids[0]} ] || {{ echo CUDA error 802; exit 1; }}'
        (programs / name).write_text(f"#!/bin/sh\n{fails}\n")
        (programs / name).chmod(0o755)
    context.installs.switch("llamacpp", Install(version="9222", build="cuda130", prefix="one"))
    assert checked().problems == ["computing on GPU 1 failed with exit code 1: CUDA error 802"]

    smi.write_text(nvidia.failing())
    assert checked().problems[0].startswith("gpus: ")
