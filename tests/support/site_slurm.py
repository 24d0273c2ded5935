"""A Slurm such as a site sets up by hand, on test hosts. llmgw has written none of it."""

import os
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import until

SPOOL = "/var/spool/site/{name}"

CONF = """\
ClusterName=site
SlurmctldHost={controller.hostname}({controller.address})
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir={spool}
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters={resources}
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
{settings}
{nodes}
PartitionName=batch Nodes=ALL Default=YES DefaultTime=10 State=UP
"""


def set_up(controller, nodes, settings="", hardware=None, resources="CR_CPU"):
    """`nodes` maps names in Slurm to hosts, of four CPUs and `hardware[name]` each. Returns once all take jobs."""
    lines = [
        f"NodeName={name} NodeHostname={host.hostname} NodeAddr={host.address} CPUs=4 "
        + (hardware or {}).get(name, "")
        for name, host in nodes.items()
    ]
    conf = CONF.format(
        controller=controller,
        spool=SPOOL.format(name="%n"),
        settings=settings,
        resources=resources,
        nodes="\n".join(lines),
    )
    key = os.urandom(32).hex()

    def prepare(host):
        host.write("/etc/slurm/slurm.conf", conf)
        host.write("/etc/munge/munge.key", key, 0o400)
        host.run("chown munge: /etc/munge/munge.key; mkdir -p /var/spool/site; systemctl enable --now munge")

    with ThreadPoolExecutor() as pool:
        list(pool.map(prepare, {controller, *nodes.values()}))
        controller.run("systemctl enable --now slurmctld")
        until(lambda: controller.run("scontrol ping", check=False).returncode == 0, "slurmctld")
        list(pool.map(lambda host: host.run("systemctl enable --now slurmd"), nodes.values()))
    until(lambda: all(state(controller, name) == "idle" for name in nodes), "the site's nodes")


def state(host, name):
    """As `sinfo` has it: idle, mixed, draining, drained, and so on, with a star if it does not respond."""
    return host.run(f"sinfo --noheader --nodes={name} --format=%T").stdout.strip()


def reason(host, name):
    return host.run(f"sinfo --noheader --nodes={name} --format=%E").stdout.strip()


def submit(host, script, options=""):
    """As `admin`. Returns the job's id."""
    command = f"runuser -u admin -- sbatch --parsable --chdir=/tmp --output=/dev/null {options}"
    return host.run(command, input=f"#!/bin/sh\n{script}\n").stdout.strip()


def job_state(host, job):
    return host.run(f"squeue --noheader --states=all --jobs={job} --format=%T").stdout.strip()
