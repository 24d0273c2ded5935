"""`python -m tests.gpu.node` against stand-ins, in a Python that can import none of llmgw's dependencies."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.gpu.node_checks import CHECKS
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.places import CHECKOUT

STAND_INS = Path(__file__).with_name("stand_ins")
BARE_PYTHON = [sys.executable, "-S"]


def run(folder, *flags, **env):
    command = [*BARE_PYTHON, "-m", "tests.gpu.node", "--patience", "1", *map(str, flags)]
    env = {"PATH": str(folder), "PYTHONPATH": str(folder)} | env
    done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert not done.stderr, done.stderr
    failed = re.findall(r"(?m)^FAILED +([^:]+):", done.stdout)
    passed = len(re.findall(r"(?m)^ok ", done.stdout))
    assert done.stdout.endswith(f"\n{passed} passed, {len(failed)} failed\n")
    assert done.returncode == (1 if failed else 0)
    return failed, done.stdout


def machine(tmp_path, fault=None, pids="own"):
    (folder := tmp_path / "machine").mkdir()
    uuids = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
    (folder / "machine.json").write_text(json.dumps({"uuids": uuids, "fault": fault, "pids": pids}))
    shutil.copy(STAND_INS / "torch.py", folder)
    command = shlex.join([*BARE_PYTHON, "-m", "tests.gpu.stand_ins.nvidia_smi", str(folder)])
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "nvidia-smi").chmod(0o755)
    return folder


@pytest.mark.parametrize("pids", ["own", "none", "foreign"])
def test_a_sound_machine_passes_also_in_a_container(tmp_path, pids):
    failed, output = run(machine(tmp_path, pids=pids))
    assert not failed and f"{len(CHECKS)} passed" in output, output
    assert ("hides pids" in output) == (pids != "own")
    assert ("confined as uid" in output) == (os.geteuid() == 0)


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        ("another size", ["inventory against nvidia-smi"]),
        ("another capability", ["inventory against torch"]),
        ("closed devices", ["engine user"]),
        ("shows every GPU", ["assignment by UUID"]),
        ("counts backwards", ["assignment by index"]),
        ("wrong product", ["proof"]),
        ("shows no use", ["others' memory", "stop"]),
        ("leaks", ["stop"]),
    ],
)
@pytest.mark.long
def test_each_check_can_fail(tmp_path, fault, checks):
    failed, output = run(machine(tmp_path, fault))
    assert failed == checks, output


def test_it_keeps_to_the_gpus_that_it_is_given(tmp_path):
    failed, output = run(machine(tmp_path), CUDA_VISIBLE_DEVICES="1")
    assert not failed and "GPUs: 1 x" in output


def test_it_says_when_there_is_no_gpu_or_no_torch(tmp_path):
    smi = NvidiaSmi(tmp_path / "smi", [])
    assert "needs a working NVIDIA GPU" in run(tmp_path, "--nvidia-smi", smi.path)[1]
    smi.show(gpus(1))
    failed, output = run(tmp_path, "--nvidia-smi", smi.path)
    assert failed == ["GPUs"] and "has no torch" in output
