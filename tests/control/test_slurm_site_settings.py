"""A site's settings reach no machine until Slurm has taken them."""

import pytest

from llmgw.control.slurm import cluster, site, status
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_site import SLURM_SAYS, Verdict
from llmgw.store import nodes, slurm
from llmgw.util.errors import BadInput, Refused
from tests.control.test_slurm import comply, lend, room  # noqa: F401
from tests.control.test_slurm_layout import MACHINES, add, in_files, measured, settle, written
from tests.control.test_slurm_safety import told
from tests.support.slurm_steps import advance_handover, advance_slurm

FIRST, SECOND = "PartitionName=x Nodes=a", "PartitionName=x Nodes=a\nMaxArraySize=many"


@pytest.fixture(autouse=True)
def ready(db, room):  # noqa: F811
    measured(db, *MACHINES, version="24.11.5")


def judge(db, id, refusal="", trial=None):
    verdict = Verdict(id=trial or told(db, id).trial.id, refusal=refusal, by_slurm=bool(refusal))
    cluster.follow_report(db, id, slurm.report(db, id).model_copy(update={"verdict": verdict}), first=False)
    settle(db)


@pytest.fixture
def in_force(db):
    site.put(db, "ana", FIRST)
    judge(db, "head")


def test_each_release_checks_them_first(db):
    measured(db, "b", version="23.11.4")
    before = written(db)
    site.put(db, "ana", FIRST)
    assert [told(db, id).trial is not None for id in MACHINES] == [True, False, True]
    judge(db, "head")
    assert (written(db), status.of_cluster(db)[0]) == (before, "running")
    judge(db, "b")
    assert "PartitionName=x Nodes=a " in written(db)
    assert (site.view(db).author, told(db).trial, status.of_cluster(db)[0]) == ("ana", None, "done")


def test_the_last_good_ones_stay_and_the_refusal_fails_only_its_own_command(db, in_force):
    before = written(db)
    with pytest.raises(BadInput, match="line 1"):
        site.put(db, "ana", "Prolog=/x")
    site.put(db, "ana", SECOND)
    judge(db, "head", '"many" is not a valid number')
    outcome, said = status.of_cluster(db)
    assert (written(db), outcome, "line 2: Slurm on head says" in said) == (before, "failed", True)
    site.remove(db, "ana")
    assert (written(db), status.of_cluster(db)[0]) == (before, "running")
    judge(db, "head")
    assert "PartitionName=x" not in written(db)


def test_the_verdict_on_one_file_does_not_pass_the_next(db):
    site.put(db, "ana", FIRST)
    earlier = told(db).trial.id
    site.put(db, "ana", SECOND)
    judge(db, "head", trial=earlier)
    assert site.view(db).text is None


def test_they_are_refused_while_they_cannot_be_checked_or_written(db):
    measured(db, "b", version="24.11.5", key_number=None)
    with pytest.raises(Refused, match="agents of b are too old"):
        site.put(db, "ana", FIRST)
    nodes.set_presence(db, "head", "lost")
    with pytest.raises(Refused, match="not being heard from"):
        site.put(db, "ana", FIRST)


def test_an_agent_of_the_first_release_never_takes_a_partition_away(db, in_force):
    add(db, "c", version="24.11.5", key_number=None)
    assert ("PartitionName=x" in written(db), in_files(db)) == (True, ["a", "b"])
    assert "node upgrade" in status.errors(db)["c"]
    measured(db, "head", version="24.11.5", key_number=None)
    assert told(db).layout is None


@pytest.mark.parametrize(("controller", "kept"), [("head", FIRST), ("a", None)])
def test_they_outlast_a_disable_only_for_the_slurm_that_has_checked_them(db, in_force, controller, kept):
    cluster.disable(db, "ana")
    for id in ("a", "b"):
        advance_handover(db, id)
    advance_slurm(db)
    cluster.enable(db, "ana", EnableRequest(controller=controller, all_nodes=True))
    assert site.view(db).text == kept


def test_what_would_not_work_as_meant_is_said(db):
    text = "PriorityWeightFairshare=1\nPartitionName=batch Nodes=a,typo"
    notes = "\n".join(site.put(db, "ana", text).notes)
    for words in ("lacks typo", "No partition has b", "sacctmgr add user", "does not count the GPUs"):
        assert words in notes


def test_a_node_that_cannot_read_the_settings_in_force_is_shown_with_the_line(db):
    site.put(db, "ana", f"{FIRST}\nPreemptExemptTime=5")
    judge(db, "head")
    measured(db, "b", version="23.02.7", error=f"{SLURM_SAYS}unrecognized key: PreemptExemptTime")
    assert status.errors(db)["b"] == "Of line 2 it says: unrecognized key: PreemptExemptTime"


def test_a_node_can_be_lent_to_the_jobs_that_hold_up_a_change(db, state):
    measured(db, "a", version="24.11.5", applied=None, error="no NFS")
    lend(db, state, "a")
    assert comply(db, "a") is None
    measured(db, "a", version="24.11.5", applied=None, error="the controller waits", postponed=True)
    assert slurm.member(db, "a").posture.want == "open"
