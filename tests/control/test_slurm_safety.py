"""Changes to Slurm that must not cost a job: a node's hardware, and the munge key."""

import hmac
import time

import pytest

from llmgw.control.access import accounts
from llmgw.control.slurm import cluster, convergence, handover, lines, munge_key, status
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.accounts import NewAccount
from llmgw.proto.slurm import (
    EnableRequest,
    MembersRequest,
    ReclaimRequest,
    Shared,
    SharedRequest,
    UsersRequest,
)
from llmgw.proto.slurm_node import Hardware
from llmgw.slurm import conf
from llmgw.store import nodes, slurm
from llmgw.util.errors import Refused
from tests.control.test_slurm import GPU, comply, lend, report, room  # noqa: F401
from tests.support.slurm_steps import advance_slurm
from tests.support.stored import add_node

SECOND = GPU.model_copy(update={"index": 1, "minor": 4, "uuid": "GPU-b"})
SICK = SECOND.model_copy(update={"unusable": "it has 1 new uncorrectable ECC error"})


def told(db, id="head"):
    return ClusterSnapshot.read(db).desired_setup(id)


def line(db):
    return conf.node_line(told(db).layout.members[0])


def converge(db, *ids, **more):
    for id in ids:
        given = told(db, id)
        fields = {"applied": given.digest, "tried": given.digest, "key_number": given.key_number}
        report(db, id, **fields | more)
    return advance_slurm(db)


def has(db, *gpus, **more):
    """As the server takes a report from a."""
    lines.remember(db, "a")
    add_node(db, "a", gpus=list(gpus), **more)
    cluster.follow_node(db, nodes.get(db, "a"))
    return comply(db, "a")


@pytest.fixture
def busy(db, state):
    """a is lent, and has a job."""
    has(db, GPU, SECOND)
    converge(db, "head", "a", "b")
    converge(db, "head", "a", "b")
    lend(db, state, "a")
    assert comply(db, "a").want == "open"
    report(db, "a", jobs=1, state="MIXED", key_number=0)


@pytest.mark.parametrize("from_last_release", [False, True])
@pytest.mark.parametrize("gpus", [[GPU, SICK], [GPU], [GPU, SECOND.model_copy(update={"minor": 5})]])
def test_a_busy_nodes_gpus_stay_as_they_are_in_slurm_until_its_last_job_has_ended(
    db, busy, gpus, from_last_release
):
    before = told(db)
    if from_last_release:
        slurm.save(db, slurm.member(db, "a"), line=None)
    closed = has(db, *gpus)
    assert (closed.want, closed.requeue, told(db)) == ("closed", False, before)
    for jobs in (1, None):
        report(db, "a", jobs=jobs, state="MIXED+DRAIN", key_number=0)
        assert (comply(db, "a"), told(db)) == (None, before)
    report(db, "a", jobs=0, key_number=0)
    assert comply(db, "a") is None
    assert told(db).layout != before.layout
    converge(db, "a")
    assert comply(db, "a") is None
    converge(db, "head")
    assert (comply(db, "a") is None) == (SICK in gpus)


def test_a_gpu_that_recovers_under_a_job_changes_nothing(db, busy):
    before = told(db)
    has(db, GPU, SICK)
    assert (has(db, GPU, SECOND).want, told(db)) == ("open", before)


def test_memory_and_cpus_wait_for_the_last_job_too_and_an_address_does_not(db, busy):
    assert has(db, GPU, SECOND, address="127.0.0.2") is None
    assert "NodeAddr=127.0.0.2 CPUs=2 " in line(db)
    smaller = Hardware(hostname="a", cpus=1, memory_mib=600, version="22.05")
    report(db, "a", jobs=1, state="MIXED", hardware=smaller)
    assert (comply(db, "a").want, "CPUs=2 " in line(db)) == ("closed", True)
    handover.reclaim(db, "test", ReclaimRequest(nodes=["a"]))
    comply(db, "a")
    comply(db, "a")
    assert "CPUs=1 " in line(db)


@pytest.mark.parametrize("gpu", [SICK, SECOND.model_copy(update={"minor": None})])
@pytest.mark.parametrize("force", [False, True])
def test_a_node_with_a_gpu_left_out_is_not_lent(db, state, gpu, force):
    has(db, GPU, gpu)
    outcome = lend(db, state, "a", "b", force=force)
    assert (outcome.lent, "its GPU 1 " in outcome.refused["a"]) == (["b"], True)


def test_a_lend_under_way_stops_short_when_a_gpu_is_left_out(db, state):
    lend(db, state, "a")
    assert has(db, GPU, SICK) is None
    assert "GPU 1 is unusable" in status.of_handover(db, "a")[1]


def test_output_is_appended_once_every_agent_writes_that_setting(db):
    def appends():
        return "JobFileAppend=1" in conf.files(told(db).layout, conf.Hooks("", "", ""))["slurm.conf"]

    converge(db, "head", "a")
    assert not appends()
    converge(db, "b")
    assert appends()


def key(db, id="head"):
    return munge_key.add_to(told(db, id), "secret").munge_key


FIRST_KEY = hmac.digest(b"secret", b"munge", "sha512").hex()


def remove_b(db):
    cluster.change_members(db, "test", MembersRequest(remove=["b"]))


@pytest.mark.parametrize("leave", [remove_b, lambda db: cluster.forget_node(db, "b")])
def test_the_key_changes_for_all_at_one_moment_once_those_with_jobs_have_answered(db, busy, leave):
    cluster.set_shared(db, "test", SharedRequest(shared=Shared(path="/s", server="head")))
    assert (key(db), len(told(db).shared.clients)) == (FIRST_KEY, 2)
    leave(db)
    converge(db, "head")
    assert (key(db), told(db, "b"), len(told(db).shared.clients)) == (FIRST_KEY, None, 1)
    converge(db, "a", applied=None, error="no NFS")
    assert FIRST_KEY != key(db) == key(db, "a")
    assert told(db, "a").key_in == pytest.approx(slurm.settings(db).key_from - time.time(), abs=2)
    second = key(db)
    converge(db, "head", "a")
    assert key(db) == second


def test_the_key_waits_for_a_lent_node_that_is_silent_or_old_and_the_status_says_so(db, busy):
    nodes.set_presence(db, "a", "lost")
    remove_b(db)
    converge(db, "head")
    assert (key(db), list(status.errors(db))) == (FIRST_KEY, ["a"])
    nodes.set_presence(db, "a", "here")
    report(db, "b", applied="", key_number=0)
    for _ in range(2):
        converge(db, "head")
        converge(db, "a", key_number=None)
    assert (key(db), "waits for a: its agent is too old" in status.status(db).detail) == (FIRST_KEY, True)
    converge(db, "a")
    converge(db, "head", "a")
    assert key(db) != FIRST_KEY


def test_the_key_stays_if_a_node_was_lent_since_the_change_was_decided(db):
    converge(db, "head")
    slurm.configure(db, key_due=True)
    report(db, "head", applied=told(db, "head").digest, key_number=0)
    before, advance = slurm.settings(db).key_number, convergence.prepare_key_change(db)
    assert ClusterSnapshot.read(db).key_can_change
    slurm.save(db, slurm.member(db, "a"), phase="lent")
    advance(db)
    assert slurm.settings(db).key_number == before


def test_a_silent_node_that_is_not_lent_holds_up_no_key(db):
    nodes.set_presence(db, "a", "lost")
    remove_b(db)
    converge(db, "head")
    converge(db, "head")
    assert FIRST_KEY != key(db) == key(db, "a")


def test_a_file_server_that_is_replaced_has_left_and_a_member_that_controls_has_not(db):
    add_node(db, "files", serve=False)
    cluster.change_members(db, "test", MembersRequest(add=["head"]))
    cluster.change_members(db, "test", MembersRequest(remove=["head"]))
    for server in ("a", "files"):
        cluster.set_shared(db, "test", SharedRequest(shared=Shared(path="/s", server=server)))
    assert not slurm.settings(db).key_due
    cluster.set_shared(db, "test", SharedRequest(shared=None))
    assert slurm.settings(db).key_due


def test_slurm_that_is_enabled_again_has_another_key_and_a_sites_own_has_none(db):
    for existing in (False, True):
        cluster.disable(db, "test")
        advance_slurm(db)
        cluster.enable(db, "test", EnableRequest(controller="head", nodes=["a", "b"], existing=existing))
        assert key(db, "a") != FIRST_KEY
    cluster.forget_node(db, "b")
    assert (key(db, "a"), slurm.settings(db).key_due) == ("", False)


def test_a_restored_store_keeps_the_controllers_later_key(db):
    report(db, "a", key_number=9)
    assert key(db) == FIRST_KEY
    report(db, "head", key_number=7, first=True)
    assert told(db, "a").key_number == 7


def share(db, **shared):
    cluster.set_shared(db, "test", SharedRequest(shared=Shared(**shared) if shared else None))


@pytest.mark.parametrize("source", [{"server": "b"}, {"nfs": "127.0.0.9:/s"}])
def test_the_shared_path_stays_while_jobs_may_use_it(db, busy, source):
    share(db, path="/s", **source)
    for jobs in (1, None):
        report(db, "a", jobs=jobs, state="MIXED")
        share(db, path="/s", **source)
        for other in ({}, {"path": "/t", **source}, {"path": "/s", "server": "head"}):
            with pytest.raises(Refused, match="would lose /s: a "):
                share(db, **other)
    report(db, "a", jobs=0)
    share(db)


def test_a_file_server_that_jobs_use_is_removed_only_once_it_is_lost(db, busy):
    share(db, path="/s", server="b")
    with pytest.raises(Refused, match="would lose /s"):
        cluster.forget_node(db, "b")
    nodes.set_presence(db, "b", "lost")
    cluster.forget_node(db, "b")


def test_a_controller_that_serves_is_closed_to_accounts_unless_they_are_let_in(db):
    cluster.set_users(db, "test", UsersRequest(users="llmgw"))
    converge(db, "head")
    assert not told(db).logins_follow_lend
    add_node(db, "head", serve=True)
    converge(db, "head", "a", "b")
    converge(db, "head", "a", "b")
    assert told(db).logins_follow_lend
    assert "--controller-logins" in status.status(db).detail
    cluster.set_users(db, "test", UsersRequest(users="llmgw", controller_logins=True))
    assert not told(db).logins_follow_lend


def test_a_removed_account_is_locked_also_after_the_site_has_taken_over_the_users(db):
    for login in ("ana", "ben"):
        accounts.add(db, "test", NewAccount(login=login))
    accounts.remove(db, "test", "ana")
    assert (told(db).users, told(db).removed_logins) == (None, ["ana"])


@pytest.mark.parametrize("newcomer", [False, True])
def test_a_node_without_cgroups_is_kept_out_and_the_others_jobs_stay_confined(db, state, newcomer):
    def measured(id, cgroups):
        hardware = Hardware(hostname=id, cpus=2, memory_mib=1000, version="22.05", cgroups=cgroups)
        for _ in range(2):
            report(db, id, hardware=hardware)
            comply(db, id)

    measured("a", True)
    measured("b", True)
    id = "c" if newcomer else "b"
    add_node(db, id, gpus=[GPU])
    cluster.follow_node(db, nodes.get(db, id))
    measured(id, False)
    assert conf.confined(told(db).layout)
    assert "cgroup" in lend(db, state, id).refused[id]
    measured(id, True)
    assert id in [member.name for member in told(db).layout.members]
    assert lend(db, state, id).lent == [id]
