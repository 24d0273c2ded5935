"""Settings that change under running jobs, on real Slurm."""

import pytest

from tests.hosts.test_slurm_daemons import site, starts  # noqa: F401
from tests.support.waiting import until

pytestmark = pytest.mark.long


def test_a_job_that_already_runs_gets_the_new_notice_and_no_daemon_restarts(site):  # noqa: F811
    site.lend()
    number = site.submit("trap 'date +%s >warned' TERM; while :; do date +%s >>alive; sleep 0.2; done")
    until(lambda: site.node.run("cat /tmp/alive", check=False).stdout, "the job to start")
    before = starts(site.head, "slurmctld") + starts(site.node, "slurmd")
    layout = site.orders(site.head).layout.model_copy(update={"kill_wait": 4, "srun_ports": True})
    for host in site.names:
        assert site.call(host, "converge", layout=layout)["error"] is None
    assert starts(site.head, "slurmctld") + starts(site.node, "slurmd") == before
    assert "JobState=RUNNING" in site.job(number)

    port = site.head.run("srun --immediate=30 printenv SLURM_SRUN_COMM_PORT").stdout
    assert 60001 <= int(port) <= 60999
    site.head.run(f"scontrol requeuehold {number}")
    until(lambda: "JobState=PENDING" in site.job(number), "the job to be killed")
    warned, last = map(int, site.node.run("cat /tmp/warned; tail -1 /tmp/alive").stdout.split())
    assert 2 <= last - warned < 15
    site.head.run(f"scancel {number}")
