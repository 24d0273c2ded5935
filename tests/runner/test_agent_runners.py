import signal
import subprocess
import sys

import pytest

from llmgw.agent.ledger import Entry
from llmgw.agent.runners import Runners
from tests.support.waiting import until


@pytest.fixture
def runners(site):
    runners = Runners(site.folder)
    runners.ledger.claim("r1", Entry(model="m"), {})
    yield runners
    runners.halt_all()


@pytest.mark.parametrize("end", [Runners.halt_all, lambda runners: runners.stop("r1")], ids=["halt", "stop"])
def test_a_runner_that_has_yet_to_take_its_lock_is_ended_too(site, runners, end):
    runner = site.prepare(folder=runners.folder("r1"))
    slow = [sys.executable, "-c", "import time; print(flush=True); time.sleep(600)", *runner.command[1:]]
    with subprocess.Popen(slow, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as starting:
        try:
            starting.stdout.readline()
            end(runners)
            assert starting.poll() in (-signal.SIGINT, -signal.SIGTERM)
        finally:
            starting.kill()


def test_a_runner_of_the_same_name_in_another_folder_is_left_alone(site, runners):
    site.prepare(folder=runners.folder("r1"))
    stranger = site.ready()
    runners.stop("r1")
    assert (stranger.process.poll(), stranger.status.state) == (None, "ready")


def test_a_runner_that_could_not_be_revived_is_tried_again(site, runners, monkeypatch):
    site.prepare(folder=runners.folder("r1"))
    away = site.node.folder.rename(site.folder / "away")
    runners.revive("127.0.0.1")
    assert runners.reports()["r1"].status.state == "failed"
    assert runners.missing() == []

    away.rename(site.node.folder)
    monkeypatch.setattr("llmgw.agent.runners.RETRY_AFTER", 0)
    runners.revive("127.0.0.1")
    until(lambda: runners.reports()["r1"].status.state == "ready", "the runner")
