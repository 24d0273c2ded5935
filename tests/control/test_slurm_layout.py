"""What Slurm's files say, as the machines' agents and Slurm releases allow."""

import pytest

from llmgw.control.actions import slurm_auto
from llmgw.control.attention import checks
from llmgw.control.slurm import cluster, status
from llmgw.proto.ports import RENDEZVOUS_PORTS, RUNNER_PORTS, SRUN_PORTS
from llmgw.proto.slurm import MembersRequest, UsersRequest
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.slurm_node import Hardware
from llmgw.slurm import conf
from llmgw.store import nodes, slurm
from tests.control.test_slurm import GPU, comply, lend, report, room  # noqa: F401
from tests.control.test_slurm_safety import told
from tests.support.stored import add_node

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
    later = ("KillWait=120", "SrunPortRange=60001-60999", "SignalChildrenProcesses=yes")
    assert all(line in written(db) for line in later)
    measured(db, "b", version="24.11.5", key_number=None)
    assert not any(line in written(db) for line in later)


def test_children_are_signalled_only_if_every_slurm_has_that_setting(db):
    measured(db, *MACHINES, version="23.11.4")
    assert "SignalChildrenProcesses=yes" in written(db)
    measured(db, "b", version="23.02.7")
    assert "SignalChildren" not in written(db)


def settle(db):
    for _ in range(2):
        for id, known in slurm.reports(db).items():
            digest = setup.digest if (setup := told(db, id)) else ""
            cluster.follow_report(
                db, id, known.model_copy(update={"applied": digest, "tried": digest}), first=False
            )


def in_files(db):
    return [member.name for member in told(db).layout.members]


def problems(db, state):
    return {each.kind: each for each in checks.listing(db, state) if each.about == "slurm"}


def add(db, id, **hardware):
    add_node(db, id, gpus=[GPU])
    cluster.change_members(db, "test", MembersRequest(add=[id]))
    measured(db, id, **hardware)
    settle(db)


@pytest.mark.parametrize("version", ["25.05.1", "22.05.8"])
def test_a_node_with_the_wrong_slurm_fails_the_command_that_adds_it_and_changes_nothing_for_others(
    db, state, version
):
    measured(db, *MACHINES, version="24.11.5")
    before = written(db)
    add(db, "c", version=version, cgroups=False)
    words = f"it has Slurm {version} and the controller has 24.11.5, which works only with 23.02 to 24.11"
    outcome, said = status.of_cluster(db)
    assert (outcome, f"c cannot run jobs: {words}" in said) == ("failed", True)
    assert written(db) == before
    assert words in status.status(db).nodes[2].error
    assert words in problems(db, state)["slurm_failed"].detail
    lent = lend(db, state, "a", "c")
    assert (lent.lent, words in lent.refused["c"]) == (["a"], True)

    cluster.set_users(db, "test", UsersRequest(users="site"))
    assert status.of_cluster(db)[0] == "done"
    measured(db, "c", version="23.02.7")
    assert (in_files(db), problems(db, state)) == (["a", "b", "c"], {})


def test_a_node_that_reports_before_the_controller_is_compared_once_that_has(db):
    measured(db, "b", version="24.11.5")
    slurm.forget_report(db, "head")
    add_node(db, "c", gpus=[GPU])
    cluster.follow_node(db, nodes.get(db, "c"))
    measured(db, "c", version="21.08.5")
    measured(db, "head", version="24.11.5")
    assert "c" not in in_files(db)
    assert "b" in in_files(db)


def test_a_lent_node_whose_slurm_is_upgraded_keeps_its_line_and_takes_no_new_job(db, state):
    measured(db, *MACHINES)
    lend(db, state, "a")
    assert comply(db, "a").want == "open"
    measured(db, "a", version="24.11.5", jobs=1, state="MIXED", error="check that the port is open")
    assert (in_files(db), slurm.member(db, "a").posture.want) == (["a", "b"], "closed")
    assert "24.11.5" in status.errors(db)["a"]
    measured(db, "head", version="24.11.5")
    assert (comply(db, "a").want, in_files(db)) == ("open", ["a", "b"])
    assert list(status.status(db).incompatible) == ["b"]


def test_the_status_names_the_nodes_for_whose_sake_jobs_are_unconfined(db, state):
    measured(db, *MACHINES, cgroups=False)
    settle(db)
    assert (status.status(db).unconfined_by, problems(db, state)) == (["a", "b"], {})
    measured(db, "a")
    settle(db)
    assert "jobs are unconfined on every node" in status.status(db).detail
    assert status.status(db).detail.endswith("do not work on b")
    assert problems(db, state)["slurm_unconfined"].names == ["b"]
    measured(db, "b")
    add(db, "c", cgroups=False)
    found = status.status(db)
    assert (found.unconfined_by, "unconfined" in found.detail, problems(db, state)) == ([], False, {})
    assert "cannot be lent" in found.nodes[2].notes[0]


def test_sruns_ports_are_its_own_and_among_those_that_linux_picks_from():
    assert 32768 <= RUNNER_PORTS.last < SRUN_PORTS.first <= SRUN_PORTS.last <= 60999 < RENDEZVOUS_PORTS.first


def test_the_machines_whose_old_agents_shorten_the_notice_are_named(db):
    def said():
        return status.status(db).detail, " ".join(slurm_auto._warnings(db, AutoSettings()))

    slurm.configure(db, auto=AutoSettings())
    measured(db, *MACHINES)
    assert not any("notice" in each for each in said())
    measured(db, "b", key_number=None)
    assert all("30s of notice instead of 2m, because the agents of b " in each for each in said())
