"""What Slurm's files say, as the machines' agents and Slurm releases allow."""

import pytest

from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.slurm_node import Hardware
from llmgw.slurm import conf
from llmgw.store import slurm
from tests.control.test_slurm import comply, report, room  # noqa: F401
from tests.control.test_slurm_safety import told

MACHINES = ("head", "a", "b")


def measured(db, *ids, version="22.05.8", cgroups=True, key_number=0, **more):
    for id in ids:
        hardware = Hardware(hostname=id, cpus=2, memory_mib=1000, version=version, cgroups=cgroups)
        for _ in range(2):
            report(db, id, hardware=hardware, key_number=key_number, **more)
            if id != "head":
                comply(db, id)


def written(db):
    return "".join(conf.files(told(db).layout, conf.Hooks("", "", "")).values())


@pytest.mark.parametrize(("notice", "wait"), [(120, 120), (0.5, 1), (0, 0), (100_000, 65533)])
def test_a_job_has_its_notice_between_sigterm_and_sigkill_while_nodes_follow_demand(db, notice, wait):
    measured(db, *MACHINES)
    slurm.configure(db, auto=AutoSettings(notice=notice))
    assert f"\nKillWait={wait}\n" in written(db)
    slurm.configure(db, auto=None)
    assert "KillWait" not in written(db)


def test_nothing_is_written_that_an_agent_of_the_first_release_would_leave_out(db):
    slurm.configure(db, auto=AutoSettings())
    measured(db, *MACHINES, version="24.11.5")
    later = ("KillWait=120", "SrunPortRange=60001-63000", "SignalChildrenProcesses=yes")
    assert all(line in written(db) for line in later)
    measured(db, "b", version="24.11.5", key_number=None)
    assert not any(line in written(db) for line in later)


def test_children_are_signalled_only_if_every_slurm_has_that_setting(db):
    measured(db, *MACHINES, version="23.11.4")
    assert "SignalChildrenProcesses=yes" in written(db)
    measured(db, "b", version="23.02.7")
    assert "SignalChildren" not in written(db)
