"""A node whose disk has no free byte, or no free inode, on a real file system."""

import os
import subprocess
from contextlib import suppress
from itertools import count

import pytest

from llmgw.agent.ledger import Entry
from llmgw.agent.runners import Runners
from llmgw.agent.slurm import gate, switch
from llmgw.proto.agent_api import Certificates
from llmgw.proto.runner import RunnerSpec
from llmgw.proto.slurm_node import DesiredState
from llmgw.security.credentials import Credentials
from llmgw.util import spares
from llmgw.util.errors import Refused, Unavailable
from tests.runner.harness import alive
from tests.support import fake_engine
from tests.support.waiting import until


def fill(disk, inodes=False):
    """Again after each step, as a program that keeps writing takes whatever is freed."""
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with suppress(OSError):
        for number in count() if inodes else ():
            (disk / f"empty{number}").touch()


@pytest.fixture
def runners(disk):
    runners = Runners(disk)
    yield runners
    runners.halt_all()


def start(site, runners, replica):
    spec = RunnerSpec(
        replica=replica, host="127.0.0.1", command=fake_engine.COMMAND, backoff=0.05, pki=site.node.folder
    )
    runners.start(replica, Entry(model="m"), {}, lambda _: spec)
    return ready(runners, replica)


def ready(runners, replica, but=None):
    def look():
        status = runners.reports()[replica].status
        return status.state == "ready" and status.pid != but and status

    return until(look, "the engine")


@pytest.mark.parametrize("inodes", [False, True])
def test_engines_stop_and_their_gpus_are_freed(site, disk, runners, inodes):
    first, second = start(site, runners, "r1"), start(site, runners, "r2")
    fill(disk, inodes)
    restarted = Runners(disk)
    restarted.stop("never-started")
    restarted.stop("r1", at_once=True, tick=lambda: fill(disk, inodes))
    assert (alive(first.pid), alive(second.pid)) == (False, True)
    fill(disk, inodes)
    restarted.stop("r2", tick=lambda: fill(disk, inodes))
    book = restarted.ledger.read()
    assert (alive(second.pid), book.replicas, list(book.stopped)) == (
        False,
        {},
        ["never-started", "r1", "r2"],
    )


def test_an_engine_stops_even_with_no_space_set_aside(site, disk, runners):
    engine = start(site, runners, "r1")
    for spare in spares.spares_of(disk / "ledger.json"):
        spare.unlink()
    fill(disk)
    runners.stop("r1")
    assert (alive(engine.pid), runners.reports(), runners.missing()) == (False, {}, [])


def test_an_engine_stops_with_a_damaged_ledger_whose_gpus_stay_taken(site, disk, runners):
    engine, ledger = start(site, runners, "r1"), disk / "ledger.json"
    sound = ledger.read_bytes()
    ledger.write_bytes(sound[:20])
    with pytest.raises(Unavailable):
        runners.stop("r1", at_once=True)
    assert not alive(engine.pid)
    ledger.write_bytes(sound)


def test_an_engine_and_a_runner_that_die_come_back_and_are_reported(site, disk, runners):
    first = start(site, runners, "r1")
    fill(disk)
    os.kill(first.pid, 9)
    second = ready(runners, "r1", but=first.pid)
    os.kill(second.runner_pid, 9)
    until(runners.missing)
    fill(disk)
    runners.revive("127.0.0.1")
    assert ready(runners, "r1", but=second.pid).port == first.port


def test_a_start_names_the_full_disk_and_can_be_stopped(site, disk, runners):
    fill(disk)
    with pytest.raises(Refused, match=f"the disk that holds {disk}.* is full"):
        start(site, runners, "r1")
    runners.stop("r1")
    assert runners.reports() == {}


def test_the_ledger_takes_any_number_of_stops(disk, runners):
    for number in range(600):
        fill(disk)
        runners.ledger.mark_stopped(name := f"{number:060}")
    assert name in runners.ledger.read().stopped


def test_the_gate_for_jobs_shuts_and_the_node_comes_back(disk, runners):
    def admits():
        prolog = gate.scripts(disk)[gate.PROLOG]
        return not subprocess.run(
            ["sh", "-c", prolog], env={"SLURM_JOB_ID": "1"}, capture_output=True
        ).returncode

    ledger, lend, back = (
        runners.ledger,
        DesiredState(want="open", number=1),
        DesiredState(want="ours", number=2),
    )
    gate.turned_away(disk).mkdir(parents=True)
    fill(disk)
    ledger.expect(lend)
    ledger.give_to_slurm(lend)
    assert admits()
    for step in (ledger.expect, ledger.shut_gate, ledger.take_from_slurm):
        fill(disk)
        step(back)
    assert (admits(), ledger.read().slurm.has_node) == (False, False)


def test_slurmd_is_switched_off_and_later_restored(disk, monkeypatch):
    asked = []
    monkeypatch.setattr(switch, "_systemctl", lambda verb, *_, **__: asked.append(verb) or True)
    monkeypatch.setattr(switch, "slurmd_runs", lambda: False)
    (disk / "slurm").mkdir()
    switch.on(disk)
    fill(disk, inodes=True)
    switch.off(disk)
    assert gate.slurmd_is_off(disk)
    switch.on(disk)
    assert asked == ["is-enabled", "disable", "stop", "enable", "start"]


def test_a_renewed_certificate_is_saved(site, disk):
    old, own = site.node, Credentials(disk / "pki")
    files = (old.authority, old.certificate, old.renewal)
    issued = Certificates(
        **dict(zip(("authority", "certificate", "renewal"), (f.read_text() for f in files), strict=True))
    )
    own.save(issued, old.key.read_bytes())
    own.reserve_space()
    for _ in range(3):
        fill(disk)
        stamp = own.stamp()
        own.save(issued)
        assert own.stamp() != stamp
        assert own.server_context().get_ca_certs() == old.server_context().get_ca_certs()
