"""The ledger, the gate and the reconciler where no Slurm is needed. tests/hosts has the rest."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmgw.agent.ledger import Entry, Ledger
from llmgw.agent.slurm import gate, reconciler, steps, switch
from llmgw.agent.slurm.reconciler import Overtaken, Reconciler
from llmgw.proto.slurm_node import DesiredSetup, DesiredState
from llmgw.util.errors import Refused, Unavailable

OPEN, OURS = DesiredState(want="open", number=1), DesiredState(want="ours", number=2)
ENTRY = Entry(model="m")


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "it's a $dir"
    gate.turned_away(folder).mkdir(parents=True)
    return folder


@pytest.fixture
def ledger(data):
    return Ledger(data)


def passes(data):
    script = gate.scripts(data)[gate.PROLOG]
    done = subprocess.run(
        ["/bin/sh", "-c", script], env={"SLURM_JOB_ID": "7", "PATH": ""}, capture_output=True
    )
    return done.returncode == 0


def lend(ledger):
    ledger.expect(OPEN)
    return ledger.give_to_slurm(OPEN)


def test_the_gate_admits_jobs_only_between_a_lend_and_the_last_look_of_a_take_back(data, ledger):
    assert not passes(data)
    assert list(gate.jobs_turned_away(data)) == [7]
    ledger.mark_stopped('{"slurm":{"admits":true,')
    ledger.expect(OPEN)
    assert not passes(data)
    ledger.give_to_slurm(OPEN)
    ledger.expect(OURS)
    assert passes(data)
    ledger.shut_gate(OURS)
    assert not passes(data)
    assert ledger.read().slurm.has_node


def test_a_damaged_ledger_opens_nothing(data, ledger):
    lend(ledger)
    file = data / "ledger.json"
    file.write_bytes(file.read_bytes()[:-5])
    assert not passes(data)
    node = Reconciler(data, lambda: None, lambda: None)
    with pytest.raises(Unavailable, match="is damaged"):
        node.apply(OURS, lambda: None)
    node.keep()
    assert (node.observe().slurm_has_it, node.observe().jobs) == (True, None)


def test_replicas_and_slurm_exclude_each_other(ledger):
    ledger.claim("one", ENTRY, {})
    assert lend(ledger) == 1
    assert not ledger.read().slurm.has_node
    ledger.release("one")
    assert lend(ledger) == 0
    with pytest.raises(Refused, match="Slurm has this node"):
        ledger.claim("two", ENTRY, {})
    ledger.expect(OURS)
    assert ledger.take_from_slurm(OURS)
    ledger.claim("two", ENTRY, {})


def test_of_a_lend_and_a_claim_that_race_exactly_one_wins(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        for attempt in range(10):
            (folder := tmp_path / str(attempt)).mkdir()
            ledger = Ledger(folder)
            ledger.expect(OPEN)
            for each in [
                pool.submit(ledger.give_to_slurm, OPEN),
                pool.submit(ledger.claim, "one", ENTRY, {}),
            ]:
                each.exception()
            assert ledger.read().slurm.has_node != bool(ledger.read().replicas)


def test_an_overtaken_desired_state_changes_nothing(data, ledger):
    ledger.expect(OURS)
    before = ledger.read()
    with pytest.raises(Overtaken):
        Reconciler(data, lambda: None, lambda: None).apply(OPEN, lambda: pytest.fail("it must not wait"))
    ledger.give_to_slurm(OPEN)
    assert ledger.read() == before

    newest = DesiredState(want="open", number=3)
    ledger.expect(newest)
    ledger.give_to_slurm(newest)
    ledger.shut_gate(OURS)
    assert not ledger.take_from_slurm(OURS)
    assert passes(data)


@pytest.fixture
def bare(data, monkeypatch, tmp_path):
    """A reconciler with no Slurm, which cannot reach this machine's own, nor its systemd."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(switch, "slurmd_runs", lambda: False)
    monkeypatch.setattr(steps, "find", lambda _: [])
    monkeypatch.setattr(reconciler, "GIVE_UP_AFTER", 0)
    return Reconciler(data, lambda: DesiredSetup(digest="", existing=False, name="n1"), lambda: None)


def cancel_when(condition):
    def tick():
        if condition():
            raise InterruptedError

    return tick


def test_a_lend_waits_for_the_last_replica_and_says_so(bare, ledger):
    ledger.claim("one", ENTRY, {})
    with pytest.raises(InterruptedError):
        bare.apply(OPEN, cancel_when(lambda: bare.observe().waiting))
    assert (bare.observe().waiting, bare.observe().slurm_has_it) == ("1 replica still to stop", False)
    ledger.release("one")
    bare.keep()
    assert (bare.observe().slurm_has_it, bare.observe().jobs) == (True, None)
    assert "cannot run scontrol" in bare.observe().waiting


def test_a_node_on_which_slurm_never_started_is_llmgws_in_one_round(bare, ledger, data):
    lend(ledger)
    rounds = iter([False, True])
    bare.apply(OURS, cancel_when(lambda: next(rounds)))
    assert not bare.observe().slurm_has_it
    assert not gate.slurmd_is_off(data)


def test_a_socket_left_by_a_crash_is_no_step_and_a_finished_batch_step_does_not_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    here = tmp_path.relative_to(tmp_path)
    monkeypatch.setattr("psutil.Process.children", lambda *_: [])
    (script := tmp_path / "job00012" / "slurm_script").parent.mkdir()
    script.touch()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"gpu_1_12.{steps.BATCH}")
        listener.listen()
        assert [(step.job, step.working) for step in steps.find(here)] == [(12, True)]
        script.unlink()
        assert [(step.job, step.working) for step in steps.find(here)] == [(12, False)]
    assert steps.find(here) == []
