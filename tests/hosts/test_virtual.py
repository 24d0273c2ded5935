"""What only a kernel of its own can show, with real agents: cgroups, NFS and a reboot."""

import re

import pytest

from llmgw.artifacts import bundle, conda
from llmgw.artifacts.cache import Cache
from llmgw.proto.names import ENGINES
from tests.support import nvidia, virtual_hosts
from tests.support.room import room_in
from tests.support.site_slurm import job_state, state
from tests.support.virtual_hosts import VirtualLab
from tests.support.waiting import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

PATIENCE = 900
HOME = "/shared/home/alice"
DEVICES = "c /dev/nvidia0 0666 - - - 195:0\nc /dev/nvidia1 0666 - - - 195:1\n"
# No driver is behind the devices, so one that the job may open gives another error than one that it may not.
OPEN_GPUS = "for gpu in 0 1; do cat /dev/nvidia$gpu 2>&1 | sed 's/.*: //'; done"
ALLOWED, DENIED = "No such device or address", "Operation not permitted"
# It never ends by itself. From SIGTERM on, it notes each second that it is given.
TRAIN = """#!/bin/bash
trap 'warned=$SECONDS' TERM
echo began >$1
while :; do
    sleep 1
    [[ -z $warned ]] || echo $((SECONDS - warned)) >>$1
done
"""


def ctl(room, *arguments):
    """A command's own wait would be too short."""
    room.run("ctl", *arguments, "--no-wait")


def finish(room, operation):
    def ended():
        found = room.admin.get(f"/operations/{operation}")
        assert found["state"] in ("running", "done"), found
        return found["state"] == "done"

    until(ended, operation, PATIENCE)


@pytest.fixture(scope="module")
def room(bundle_folder, tmp_path_factory, shared_cache):
    if reason := virtual_hosts.obstacle():
        pytest.skip(reason)
    release = bundle.build(Cache(shared_cache), conda.host_platform(), lambda _: None).release
    with VirtualLab(tmp_path_factory.mktemp("virtual")) as lab:
        # Unpacked already, which would take them minutes.
        _, node = lab.boot("head", "g1", binds={f"/opt/llmgw/releases/{release}": bundle_folder})
        node.write("/usr/bin/nvidia-smi", nvidia.script(nvidia.gpus(2)), 0o755)
        node.write("/etc/tmpfiles.d/gpus.conf", DEVICES)
        node.run("systemd-tmpfiles --create gpus.conf")
        with room_in(lab, shared_cache, timings={"join": "10m"}) as room:
            room.add(*lab.hosts, "--no-node-exporter", "--disable-engine", ",".join(ENGINES), "--no-wait")
            for host in lab.hosts:
                finish(room, f"onboard/{host.address}")
            room.run("ctl", "accounts", "add", "alice")
            ctl(room, "slurm", "shared", "/shared", "--server", "head")
            ctl(room, "slurm", "users", "llmgw")
            ctl(room, "slurm", "enable", "--controller", "head", "--nodes", "g1")
            finish(room, "slurm")
            lend(room)
            yield room


@pytest.fixture
def head(room):
    return room.lab.hosts[0]


@pytest.fixture
def node(room):
    return room.lab.hosts[1]


def lend(room):
    ctl(room, "slurm", "lend", "g1")
    finish(room, "slurm/g1")


def submit(head, script, options=""):
    command = f"runuser -u alice -- sbatch --parsable --chdir={HOME} {options}"
    return head.run(command, input=f"#!/bin/bash\n{script}\n").stdout.strip()


def output_of(head, script, options=""):
    job = submit(head, script, options)
    until(lambda: job_state(head, job) in ("COMPLETED", "FAILED"), "the job", PATIENCE)
    return head.read(f"{HOME}/slurm-{job}.out").splitlines()


def test_a_job_can_open_only_the_gpus_that_it_was_given(head):
    assert output_of(head, OPEN_GPUS) == [DENIED, DENIED]
    assert output_of(head, OPEN_GPUS, "--gres=gpu:1") == [ALLOWED, DENIED]
    assert output_of(head, f"srun bash <<'END'\n{OPEN_GPUS}\nEND", "--gres=gpu:2") == [ALLOWED, ALLOWED]


def test_the_shared_path_is_nfs_and_a_nodes_root_cannot_read_a_home(head, node):
    assert node.run("findmnt -no FSTYPE,SOURCE /shared").stdout.split() == ["nfs4", f"{head.address}:/shared"]
    assert output_of(head, "umask 077; hostname >secret; echo written") == ["written"]
    assert head.run(f"stat -c %U {HOME}/secret; cat {HOME}/secret").stdout == "alice\ng1\n"
    assert "Permission denied" in node.run(f"cat {HOME}/secret", check=False).stderr


# Slurm kills what is left of a batch script as soon as its shell ends, so a shell with a child needs a trap.
@pytest.mark.parametrize(
    "script",
    ["trap wait TERM; ./train {log} & wait", "srun ./train {log}; echo after"],
    ids=["child", "step"],
)
def test_a_requeue_warns_the_jobs_program_and_leaves_it_until_killwait(room, head, script, tmp_path):
    kill_wait = int(re.search(r"^KillWait += (\d+)", head.run("scontrol show config").stdout, re.M)[1])
    head.write(f"{HOME}/train", TRAIN, 0o755)
    log = f"{HOME}/{tmp_path.name}"
    lend(room)
    job = submit(head, script.format(log=log), "--gres=gpu:1")
    try:
        until(lambda: head.run(f"cat {log}", check=False).stdout, "the job", PATIENCE)
        ctl(room, "slurm", "reclaim", "g1", "--deadline", "1s")
        finish(room, "slurm/g1")
        until(lambda: job_state(head, job) == "PENDING", "the requeue", PATIENCE)
    finally:
        head.run(f"scancel {job}")
    _, *seconds = head.read(log).split()
    assert seconds, "SIGTERM did not reach the program, or SIGKILL came with it"
    assert int(seconds[-1]) > kill_wait * 0.75


def test_a_lent_node_that_reboots_comes_back_mounted_and_confined(room, head, node):
    lend(room)
    node.reboot()
    until(lambda: state(head, "g1") == "idle", "the node to take jobs", PATIENCE)
    assert output_of(head, OPEN_GPUS, "--gres=gpu:1") == [ALLOWED, DENIED]
    ctl(room, "slurm", "reclaim", "g1")
    finish(room, "slurm/g1")
    assert room.node("g1")["state"] == "ready"
