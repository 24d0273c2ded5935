"""What an uninstall deletes of the agent's folder."""

import os
import subprocess

import pytest

from llmgw.agent import uninstall
from llmgw.agent.ledger import Ledger
from llmgw.proto.agent_config import AgentConfig
from llmgw.util.files import daemon_lock

OURS = [f"cache/blobs/{'a' * 64}", "engines/vllm/current.json", "homes/vllm-999/kernel", "slurm/orders.json"]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def left_by_uninstall(data, **settings):
    fill(data, OURS)
    with daemon_lock(data / "agent.lock", ""):
        Ledger(data).reserve_space()
    uninstall.remove_data(AgentConfig(node="n", servers=["127.0.0.1:1"], data_dir=data, **settings), [])
    return sorted(str(path.relative_to(data)) for path in data.rglob("*") if path.is_file())


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(uninstall, "OWN_FOLDER", tmp_path / "agent")
    return tmp_path / "agent"


def test_llmgws_own_folder_goes_whole(own):
    fill(own, ["cache/notes/one", "failed/r1.log"])
    left_by_uninstall(own)
    assert not own.exists()


def test_a_folder_that_the_site_uses_too_keeps_the_sites_files(tmp_path):
    theirs = ["cache/hf/model", "engines/sglang/mine", "homes/alice/thesis", "slurm/job.out"]
    fill(tmp_path, theirs)
    assert left_by_uninstall(tmp_path) == theirs


def test_a_named_cache_stays_wherever_it_lies(own):
    fill(own, ["cache/shared/blob"])
    assert left_by_uninstall(own, cache_dir=own / "cache/shared") == ["cache/shared/blob"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_no_mount_is_entered(own):
    (point := own / "engines/disk").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", point], check=True)
    try:
        fill(point, ["theirs"])
        assert left_by_uninstall(own) == ["engines/disk/theirs"]
    finally:
        subprocess.run(["umount", point], check=True)
