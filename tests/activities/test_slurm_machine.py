"""A machine's failures at its setup: those that waiting may mend, and the others."""

import errno
from types import SimpleNamespace

import pytest

from llmgw.activities.node import slurm_machine
from llmgw.agent.ledger import Ledger
from llmgw.agent.slurm.access import Access
from llmgw.proto.slurm_node import DesiredSetup
from llmgw.util.errors import LlmgwError, Refused, Unavailable

SETUP = DesiredSetup(digest="d", existing=False, name=None, munge_key="ab" * 32)


@pytest.fixture
def failures():
    return {}


@pytest.fixture
def machine(tmp_path, monkeypatch, failures):
    """None of its parts touches this machine."""

    def part(name):
        def converge(*_):
            if name in failures:
                raise failures[name]
            return []

        return converge

    for name in ("shared", "users", "daemons", "containers"):
        monkeypatch.setattr(getattr(slurm_machine, name), "converge", part(name))
    monkeypatch.setattr(slurm_machine.munge, "switch", part("munge"))
    monkeypatch.setattr(slurm_machine.SlurmMachine, "_as_it_is", lambda _, kept: kept.report)
    monkeypatch.setattr("os.geteuid", lambda: 0)
    config = SimpleNamespace(data_dir=tmp_path, nvidia_smi="absent")
    ledger = Ledger(tmp_path)
    return slurm_machine.SlurmMachine(
        SimpleNamespace(config=config, gpus=[], runners=SimpleNamespace(ledger=ledger))
    )


def test_a_passing_failure_is_tried_again_and_reported_only_if_it_lasts(machine, failures):
    failures["daemons"] = Unavailable("the mirror does not answer")
    for last_attempt, reported in ((False, ""), (True, "the mirror does not answer")):
        with pytest.raises(Unavailable):
            machine.converge(lambda: SETUP, None, last_attempt)
        assert (machine.observe().applied, machine.observe().error) == (None, reported)
    failures.clear()
    machine.converge(lambda: SETUP, None, False)
    assert (machine.observe().applied, machine.observe().error) == ("d", "")


def test_a_lasting_failure_is_reported_at_once(machine, failures):
    failures |= {"shared": Unavailable("no NFS"), "daemons": Refused("it has a Slurm of its own")}
    with pytest.raises(Refused):
        machine.converge(lambda: SETUP, None, False)
    assert machine.observe().error == "no NFS; it has a Slurm of its own"


def test_the_munge_key_is_switched_even_if_the_orders_cannot_be_stored(machine, monkeypatch):
    switched = []

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(slurm_machine.munge, "switch", lambda key, *_: switched.append(key.hex()))
    monkeypatch.setattr(slurm_machine, "write_atomic", full)
    with pytest.raises((LlmgwError, OSError)):
        machine.converge(lambda: SETUP, None, False)
    assert switched == [SETUP.munge_key]


@pytest.mark.parametrize("serves", [False, True])
def test_a_controller_that_is_not_lent_takes_logins_only_if_it_serves_no_model(tmp_path, serves):
    setup = SETUP.model_copy(update={"is_controller": True, "logins_follow_lend": serves})
    assert Access(tmp_path, lambda: setup).is_open() != serves
