import os
import signal
import subprocess

import pytest

from llmgw.host import power, probe
from llmgw.host.inventory import Intervals, Inventory
from llmgw.host.probe import NoAnswer, Probe
from llmgw.proto.agent_config import AgentConfig
from llmgw.util.files import write_atomic
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.waiting import until

MIB = 2**20


@pytest.fixture
def smi(tmp_path):
    return NvidiaSmi(tmp_path / "smi", gpus(2))


@pytest.fixture
def watch(tmp_path, smi):
    started = []

    def start(engines=(), patience=30.0, **settings):
        config = AgentConfig(
            node="n1", servers=["127.0.0.1"], data_dir=tmp_path, nvidia_smi=smi.path, **settings
        )
        inventory = Inventory(config, lambda: engines, Intervals(gpus=0.02, patience=patience, others=0.02))
        started.append((inventory, inventory.start()))
        return inventory

    yield start
    for inventory, watchers in started:
        inventory.stop()
        for watcher in watchers:
            watcher.result(60)


def test_an_agent_that_starts_with_a_hanging_nvidia_smi_has_its_gpus_and_the_problem(smi, watch):
    earlier = watch()
    earlier.await_first_look(60)
    earlier.stop()
    smi.hang()
    inventory = watch(patience=0.5)
    assert inventory.state.gpus == earlier.state.gpus != []
    assert inventory.state.problems
    until(lambda: "gave no answer" in inventory.state.problems[0])
    smi.recover()
    until(lambda: not inventory.state.problems)


def test_a_program_that_cannot_be_killed_is_not_started_again_until_it_ends(smi, monkeypatch):
    smi.hang()
    runner = Probe()
    # No test can put a process into an uninterruptible sleep, so the signal is lost in its place.
    monkeypatch.setattr(probe.os, "killpg", lambda *_: None)
    with pytest.raises(NoAnswer, match="gave no answer"):
        runner.run([smi.path], 0.1)
    (pid,) = until(lambda: smi.hung_pids)
    with pytest.raises(NoAnswer, match=f"stuck in the kernel .pid {pid}"):
        runner.run([smi.path], 0.1)
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    smi.recover()
    assert runner.run([smi.path, "-q", "-x"], 30).status == 0


def test_endless_output_is_cut_off():
    with pytest.raises(NoAnswer, match="more than 8 MiB"):
        Probe().run(["yes"], 60)


def test_memory_is_foreign_unless_its_process_is_in_an_engines_group(smi, watch):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as engine,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=engine.pid) as worker,
    ):
        cards = gpus(2, processes={engine.pid: 1024, worker.pid: 4096, os.getpid(): 2048})
        cards[0].unlisted_memory = 520
        cards[1].name, cards[1].memory = "NVIDIA GB10", None
        smi.show(cards)
        inventory = watch(engines=[engine.pid])
        inventory.await_first_look(60)
        state = inventory.state
    assert [(load.foreign_memory, load.power_draw) for load in state.loads] == [
        (2560 * MIB, 70),
        (2048 * MIB, 70),
    ]
    assert state.unified == 5120 * MIB


def test_a_supplied_engine_has_a_problem_until_it_can_be_run(tmp_path, watch):
    program = tmp_path / "llama-server"
    inventory = watch(llamacpp_bin=program, vllm_bin=tmp_path / "vllm", disable_engines=["vllm"])
    inventory.await_first_look(60)
    assert list(inventory.supplied) == ["llamacpp"]
    assert "No such file" in inventory.supplied["llamacpp"].problem
    write_atomic(program, "#!/bin/sh\necho 'version: 9100 (0a1b2c3)' >&2\n", 0o755)
    until(lambda: not inventory.supplied["llamacpp"].problem)
    assert inventory.supplied["llamacpp"].version == "9100"


@pytest.mark.parametrize(
    ("tool", "output", "watts"),
    [
        (
            "ipmitool",
            "  Instantaneous power reading:   1834 Watts\n  Power reading state is:  activated",
            1834,
        ),
        (
            "ipmitool",
            "  Instantaneous power reading:   1834 Watts\n  Power reading state is:  deactivated",
            None,
        ),
        ("ipmitool", "  Instantaneous power reading:   0 Watts", None),
        ("ipmitool", "DCMI request failed", None),
        ("ipmi-dcmi", "Current Power   : 412 Watts\nPower Measurement   : Active", 412),
    ],
)
def test_the_machines_draw_is_known_only_where_its_controller_measures(
    tmp_path, monkeypatch, tool, output, watts
):
    write_atomic(tmp_path / tool, f"#!/bin/sh\necho '{output}'\n", 0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert power.measure(Probe()) == watts
