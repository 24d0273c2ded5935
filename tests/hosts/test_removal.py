"""Removing nodes that Slurm has. The tests build on each other."""

import pytest

from tests.support.room import left_after_uninstall
from tests.support.site_slurm import job_state
from tests.support.slurm_room import began, end, set_up_slurm, slurm_room, submit
from tests.support.waiting import until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    with slurm_room(tmp_path_factory.mktemp("removal"), shared_cache) as room:
        set_up_slurm(room)
        yield room


def key(host):
    return host.run("sha256sum </etc/munge/munge.key", check=False).stdout


def test_uninstalling_waits_for_the_job_and_leaves_only_the_users_files(room):
    (replica,) = room.replicas(state="serving")
    node = "g1" if replica["shards"][0]["node"] == "g2" else "g2"
    head, host = room.hosts["head"], room.hosts[node]
    assert "controller" in room.run("node", "remove", "head", "--uninstall", status=1).stderr
    room.run("ctl", "slurm", "lend", node)
    job, old = submit(room, node), key(host)
    until(lambda: began(room, job))
    host.run("touch /shared/home/alice/results")

    room.run("node", "remove", node, "--uninstall", "--no-wait")
    until(lambda: "1 job" in room.get(f"/operations/remove/{node}")["step"], "the removal to wait")
    assert job_state(head, job) == "RUNNING"
    end(room, job)
    room.run("ctl", "operations", f"remove/{node}")

    assert left_after_uninstall(host) == []
    assert host.run("pgrep -x 'slurmd|munged'; id alice; grep -rl llmgw /etc/slurm", check=False).stdout == ""
    assert key(host) != old
    assert host.run("ls /shared/home/alice").stdout.split().count("results") == 1
    assert host.ssh("echo in").stdout == "in\n"
    until(lambda: key(head) != old, "the new munge key")

    room.add(host, "--no-node-exporter")
    until(lambda: key(host) == key(head), "it to join Slurm again")
