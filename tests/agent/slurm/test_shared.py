import os
import threading

import pytest

from llmgw.agent.slurm import mounts, patience, shared
from llmgw.proto.slurm_node import DesiredShare
from llmgw.util.errors import BadInput
from tests.support.waiting import until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "our data"
    folder.mkdir()
    for name in ("MOUNTS", "FSTAB"):
        monkeypatch.setattr(mounts, name, tmp_path / name)
        (tmp_path / name).write_text("/dev/root / ext4 rw 0 0\n")
    return folder


def row(folder):
    return f"files.example.org:/data {mounts.escaped(folder)} nfs4 rw 0 0\n"


def test_a_dead_server_reads_as_missing_and_holds_up_one_thread(folder, monkeypatch):
    mounts.MOUNTS.write_text(row(folder))
    setup = DesiredShare(path=str(folder), role="present")
    back, asked = threading.Event(), []
    monkeypatch.setattr(shared, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(os, "statvfs", lambda path: (asked.append(path), back.wait()))
    try:
        assert [shared.observe(setup) for _ in range(5)] == ["missing"] * 5
        assert until(lambda: asked, "the look") == [folder]
    finally:
        back.set()
    until(lambda: shared.observe(setup) == "mounted", "the path to be back")


def test_the_sites_own_mount_counts_if_it_is_of_the_same_export(folder):
    mounts.MOUNTS.write_text(row(folder))
    setup = [DesiredShare(path=str(folder), role="mount", source=s) for s in ("f:/data/", None, "f:/other")]
    assert [shared.observe(each) for each in setup] == ["mounted", "mounted", "missing"]


def test_stray_files_in_a_mount_point_do_not_pass_for_the_mount(folder, tmp_path):
    (folder / "stray").touch()
    setup = DesiredShare(path=str(folder), role="present")
    assert (shared.observe(setup), shared.withholds(folder / "home", tmp_path)) == ("mounted", None)
    mounts.FSTAB.write_text(row(folder))
    assert shared.observe(setup) == "missing"
    assert shared.withholds(folder / "home", tmp_path) == f"{folder} is in /etc/fstab and is not mounted"


@pytest.mark.parametrize("path", ["/", "//", "data", "/a/../etc", "/a\n/ *(rw)", "/a:b", "/${HOME}", '/a"'])
def test_a_path_that_would_not_stay_text_is_refused(path):
    with pytest.raises(BadInput, match="cannot be used"):
        mounts.checked(path)


def test_an_unexpected_error_is_not_taken_for_a_dead_server():
    with pytest.raises(KeyError):
        patience.within(5, "a look that fails", lambda: {}["absent"])
