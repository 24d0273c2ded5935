"""A machine's failures at its orders: those that waiting may mend, and the others."""

from types import SimpleNamespace

import pytest

from llmgw.activities.node import slurm_machine
from llmgw.host.ledger import Ledger
from llmgw.proto.errors import Refused, Unavailable
from llmgw.proto.slurm_node import SlurmOrders

ORDERS = SlurmOrders(digest="d", existing=False, name=None, munge_key="ab" * 32)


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
            machine.converge(lambda: ORDERS, None, last_attempt)
        assert (machine.observe().applied, machine.observe().error) == (None, reported)
    failures.clear()
    machine.converge(lambda: ORDERS, None, False)
    assert (machine.observe().applied, machine.observe().error) == ("d", "")


def test_a_lasting_failure_is_reported_at_once(machine, failures):
    failures |= {"shared": Unavailable("no NFS"), "daemons": Refused("it has a Slurm of its own")}
    with pytest.raises(Refused):
        machine.converge(lambda: ORDERS, None, False)
    assert machine.observe().error == "no NFS; it has a Slurm of its own"
