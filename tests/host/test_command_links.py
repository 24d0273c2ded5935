from pathlib import Path

import pytest

from llmgw.host import command_links

ROOT = Path("/opt/llmgw")


@pytest.fixture
def links(tmp_path, monkeypatch):
    command, for_sudo = tmp_path / "local", tmp_path / "sudo"
    monkeypatch.setattr(command_links, "COMMAND", command)
    monkeypatch.setattr(command_links, "FOR_SUDO", for_sudo)
    return command, for_sudo


def test_a_node_of_the_first_release_gets_the_second_link_and_loses_both(links, tmp_path):
    command, for_sudo = links
    command.symlink_to(ROOT / "current/bin/llmgw")
    command_links.make(ROOT)
    assert for_sudo.readlink() == command
    command_links.remove(ROOT)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("gone")], ids=["file", "link"])
def test_anothers_command_is_neither_replaced_nor_removed(links, tmp_path, which, make):
    make(theirs := links[which])
    before = theirs.lstat()
    command_links.make(ROOT)
    command_links.remove(ROOT)
    assert (list(tmp_path.iterdir()), theirs.lstat().st_mtime_ns) == ([theirs], before.st_mtime_ns)
