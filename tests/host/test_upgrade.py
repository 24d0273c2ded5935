"""The guard and the releases in a folder of their own. Real systemd runs them in tests/hosts/test_node_life.py."""

import errno
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack

import pytest

from llmgw.host import machine, systemd
from llmgw.host.upgrade import trial, unit
from llmgw.host.upgrade.guard import Guard
from llmgw.host.upgrade.releases import Releases
from llmgw.host.upgrade.trial import GUARD_UNIT, Trials
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.tasks import in_background
from tests.support.waiting import until

PYTHON = sys.executable


class Node:
    """Its agent is a `sleep` in the current release."""

    def __init__(self, root, monkeypatch, stack):
        self.root, self._patch, self._stack = root, monkeypatch, stack
        self.releases, self.started, self.agent = Releases(root), [], None
        self.trials = Trials(self.releases)
        self.guard = Guard(self.trials)
        for name in ("old", "new"):
            self.add(name)
        self.releases.switch("old")
        (root / "units").mkdir()
        self.unit, self.loaded = root / "units/llmgw-agent.service", "old unit of run\n"
        self.unit.write_text(self.loaded)
        monkeypatch.setattr(systemd, "UNITS", root / "units")
        monkeypatch.setattr("llmgw.host.upgrade.releases.HOOKS", root / "hooks")
        monkeypatch.setattr(systemd, "systemctl", self.systemctl)
        monkeypatch.setattr(
            systemd, "journal_tail", lambda *_: "before\nStarted it.\nboom\nllmgw-agent.service: x"
        )
        self.systemctl("restart", "llmgw-agent.service")

    def add(self, name):
        (folder := self.root / "releases" / name / "bin").mkdir(parents=True)
        shutil.copy(shutil.which("sleep"), folder / "sleep")
        (folder / "python").write_text(f'#!/bin/sh\necho "{name} unit of $4"\n')
        (folder / "python").chmod(0o755)

    def run_from(self, name):
        process = subprocess.Popen([self.root / "releases" / name / "bin/sleep", "600"])
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def systemctl(self, *arguments):
        if arguments == ("daemon-reload",):
            self.loaded = self.unit.read_text()
        if arguments == ("restart", "llmgw-agent.service"):
            if self.agent:
                self.agent.kill()
            self.agent = self.run_from(name := self.releases.current())
            self._patch.setattr(sys, "executable", str(self.root / "releases" / name / "bin/python"))
            assert self.loaded == f"{name} unit of run\n", "a release starts under its own unit"
            self.started.append(name)
        return f"MainPID={self.agent.pid}"

    def try_new(self, patience=600):
        self.trials.arm("one", "new", patience, "run")
        watching = in_background(self.guard.watch)
        until(lambda: "new" in self.started)
        return watching

    @property
    def guarded(self):
        return (systemd.UNITS / GUARD_UNIT).exists()


@pytest.fixture
def node(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield Node(tmp_path, monkeypatch, stack)


def test_a_release_that_would_refuse_the_nodes_settings_stops_before_anything_restarts(node):
    settings = node.root / "agent.yaml"
    script = (
        "import pathlib, runpy, llmgw.proto.onboarding as places; "
        f"places.AGENT_CONFIG = pathlib.Path({str(settings)!r}); "
        f"runpy.run_module({unit.MODULE!r}, run_name='__main__')"
    )
    python = node.root / "releases/new/bin/python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([PYTHON, "-c", script])} "$4"\n')
    settings.write_text("node: a\nservers:\n\t- head\n")
    with pytest.raises(Refused, match=r"agent\.yaml, line 3: YAML allows no tab"):
        node.trials.arm("one", "new", 600, "run")
    assert (node.started, node.releases.current(), node.guarded) == (["old"], "old", False)

    settings.write_text("node: a\nservers:\n  - head\n")
    node.trials.arm("one", "new", 600, "run")
    assert node.guarded


def test_a_kept_release_stays_and_a_repeated_order_changes_nothing(node):
    watching = node.try_new()
    assert f"{node.root}/releases/old/bin/python" in (systemd.UNITS / GUARD_UNIT).read_text()
    with pytest.raises(Unavailable, match="has yet to end"):
        node.trials.arm("two", "new", 600, "run")
    with pytest.raises(Refused, match="had ended"):
        node.trials.keep("two")
    for _ in range(2):
        node.trials.arm("one", "new", 600, "run")
        node.trials.keep("one")
        watching.result(60)
    assert (node.started, node.trials.report().state, node.guarded) == (["old", "new"], "kept", False)
    assert [file.read_text() for file in systemd.UNITS.iterdir()] == ["new unit of run\n"]


def test_a_release_that_is_not_kept_in_time_is_rolled_back_and_can_no_longer_be_kept(node):
    node.try_new(patience=0.01).result(60)
    assert (node.started, node.trials.read().cause, node.guarded) == (["old", "new", "old"], "timeout", False)
    with pytest.raises(Refused, match="had ended"):
        node.trials.keep("one")


def test_a_crashed_agent_is_rolled_back_with_its_last_words(node):
    watching = node.try_new()
    node.agent.kill()
    watching.result(60)
    assert (node.started[-1], node.trials.read().why) == ("old", "the new agent stopped: boom")


def test_a_full_disk_does_not_keep_the_old_agent_from_coming_back(node, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    watching = node.try_new()
    with monkeypatch.context() as patch:
        with node.releases.turn():
            patch.setattr(trial, "write_atomic", full)
        node.agent.kill()
        assert isinstance(watching.exception(60), OSError)
        assert node.started == ["old", "new", "old"]
    node.guard.watch()
    assert (node.started, node.trials.read().state) == (["old", "new", "old"], "undone")


@pytest.mark.parametrize(
    ("state", "link"), [("armed", "old"), ("trying", "old"), ("trying", "new"), ("undoing", "new")]
)
def test_after_a_reboot_at_any_point_the_link_is_back_before_the_agent_starts(node, monkeypatch, state, link):
    node.trials.arm("one", "new", 600, "run")
    node.trials.write(node.trials.read(), state=state)
    node.releases.switch(link)
    if link == "new":
        unit.switch(link)
    monkeypatch.setattr(machine, "boot_id", lambda: "another")
    node.guard.before()
    assert (node.releases.current(), node.loaded) == ("old", "old unit of run\n")
    node.guard.watch()
    assert (node.started, node.trials.read().state, node.guarded) == (["old"], "undone", False)


def test_nothing_is_switched_if_the_guard_cannot_start(node, monkeypatch):
    def systemctl(*arguments):
        if arguments == ("restart", GUARD_UNIT):
            raise Refused("no guard")

    monkeypatch.setattr(systemd, "systemctl", systemctl)
    with pytest.raises(Refused, match="no guard"):
        node.trials.arm("one", "new", 600, "run")
    assert (node.releases.current(), node.trials.read(), node.guarded) == ("old", None, False)


def test_nothing_is_switched_to_a_release_whose_python_does_not_run(node):
    (node.releases.folder / "new/bin/python").write_text("#!/bin/sh\necho too old a glibc >&2; exit 1\n")
    with pytest.raises(Refused, match="new does not run here: too old a glibc"):
        node.trials.arm("one", "new", 600, "run")
    assert (node.releases.current(), node.trials.read(), node.guarded) == ("old", None, False)


def test_only_releases_that_nothing_uses_are_removed(node):
    for name in ("runner", "hooked", "unused"):
        node.add(name)
    runner = node.run_from("runner")
    (node.root / "hooks").mkdir()
    (node.root / "hooks/prolog").write_text(f"exec {node.root}/releases/hooked/bin/llmgw\n")
    watching = node.try_new()
    assert node.trials.tidy(0) == []
    node.trials.keep("one")
    watching.result(60)
    assert node.trials.tidy(3600) == []
    assert node.trials.tidy(0) == ["unused"]
    runner.kill()
    runner.wait()
    assert node.trials.tidy(0) == ["runner"]
    assert sorted(path.name for path in node.releases.folder.iterdir()) == ["hooked", "new", "old"]


def test_an_archive_that_breaks_off_leaves_no_release(node, tmp_path):
    with tarfile.open(archive := tmp_path / "bundle", "w:gz") as tar:
        tar.add(node.root / "releases/old/bin", "bin")
    node.releases.unpack(archive, "whole")
    assert (node.releases.folder / "whole/bin/sleep").is_file()
    archive.write_bytes(archive.read_bytes()[:-2000])
    with pytest.raises(Refused, match="cannot unpack half"):
        node.releases.unpack(archive, "half")
    assert sorted(path.name for path in node.releases.folder.iterdir()) == ["new", "old", "whole"]
