"""Nodes follow demand between real engines and real Slurm. After `slurm auto on`, no test gives a command."""

import pytest

from tests.support import slurm_demand as demand
from tests.support.load import steady_load
from tests.support.site_slurm import job_state
from tests.support.slurm_demand import phases, said, serving
from tests.support.slurm_room import slurm_room, watching
from tests.support.waiting import until

PATIENCE = 150


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    with (
        slurm_room(tmp_path_factory.mktemp("demand"), shared_cache, on_gpus=True) as room,
        watching([room.hosts[id] for id in demand.NODES]),
    ):
        room.apply(demand.growing_model(up_after="1s"))
        demand.use_own_slurm(room)
        demand.follow_demand(room, notice=120)
        yield room


def wait(condition, what):
    until(condition, what, timeout=PATIENCE)


def lend_and_take_back(room, after_each_step=lambda: None):
    job, head = demand.submit(room), room.hosts["head"]
    after_each_step()
    wait(lambda: phases(room) != ["llmgw", "llmgw"], "a lend")
    after_each_step()
    wait(lambda: said(room, job) == ["started"], "the job")
    assert (phases(room)[1], serving(room)) == ("llmgw", 1)
    after_each_step()
    with demand.spike(room):
        wait(lambda: "reclaiming" in phases(room), "a take-back")
        after_each_step()
        wait(lambda: said(room, job) == ["started", "saving"], "the job's notice")
        assert serving(room) == 1
        demand.let_save(room, job)
        after_each_step()
        wait(lambda: len(room.replicas()) == 2, "a second replica")
        after_each_step()
        wait(lambda: serving(room) == 2, "the second replica to serve")
        assert (job_state(head, job), said(room, job)) == ("PENDING", ["started", "saving", "saved"])
    return job


def finishes_later(room, job, after_each_step=lambda: None):
    wait(lambda: phases(room) != ["llmgw", "llmgw"], "another lend")
    after_each_step()
    wait(lambda: job_state(room.hosts["head"], job) == "COMPLETED", "the job's second run")
    assert said(room, job) == ["started", "saving", "saved", "resumed from step 41"]


def test_a_queued_job_gets_a_node_and_a_spike_takes_it_back_with_notice(room):
    with steady_load(room, 1):
        room.job = lend_and_take_back(room)
    decisions = room.get("/slurm")["auto"]["decisions"]
    assert [each["action"] for each in decisions] == ["recall", "lend"]


@pytest.mark.long
def test_that_job_finishes_after_the_spike_and_its_idle_node_comes_back(room):
    with steady_load(room, 1):
        finishes_later(room, room.job)
    until(lambda: phases(room) == ["llmgw", "llmgw"], "the idle node", timeout=2 * PATIENCE)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_same_with_the_server_killed_at_each_step(room):
    def restart_server():
        room.kill("server")
        room.start_server()

    with steady_load(room, 1):
        finishes_later(room, lend_and_take_back(room, restart_server), restart_server)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_same_in_a_sites_own_slurm(room):
    room.run("ctl", "slurm", "disable")
    demand.use_sites_slurm(room)
    demand.follow_demand(room, notice=30)
    with steady_load(room, 1):
        finishes_later(room, lend_and_take_back(room))
