"""A room in which one model and Slurm's jobs compete for two nodes, and a job that saves its state."""

from contextlib import contextmanager

from tests.support import site_slurm
from tests.support.cluster import ONE_THREAD, chat_model
from tests.support.load import steady_load
from tests.support.slurm_room import slurm_node
from tests.support.waiting import until

WORK = "/shared/work"
NODES = ("g1", "g2")
TARGET = 3

SAVING_JOB = f"""
cd {WORK}; job=$SLURM_JOB_ID
if [ -e $job.state ]; then echo "resumed from step $(cat $job.state)"; exit; fi
trap 'echo saving; until [ -e $job.go ]; do sleep 0.1; done; echo 41 >$job.state; echo saved; exit' TERM
echo started
while :; do sleep 0.1; done
"""


def growing_model(**times):
    """Each replica takes a whole node."""
    replicas = {"min": 1, "max": 2, "target": TARGET, "down_after": "2s", **times}
    return chat_model(replicas=replicas, profiles=[{**ONE_THREAD[0], "gpus": 2}])


def use_own_slurm(room):
    room.hosts["head"].run(f"rm -rf {WORK}; mkdir -m 1777 {WORK}")
    room.run("ctl", "slurm", "enable", "--controller", "head", "--all-nodes")


def use_sites_slurm(room):
    """Its names for the nodes are not llmgw's, and a job's second run erases the output of its first."""
    room.hosts["head"].run(f"rm -rf {WORK}; mkdir -m 1777 {WORK}")
    nodes = {f"site-{id}": room.hosts[id] for id in NODES}
    for host in room.hosts.values():
        host.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-1]\n")
    site_slurm.set_up(room.hosts["head"], nodes, "GresTypes=gpu", dict.fromkeys(nodes, "Gres=gpu:2"))
    names = [word for id in NODES for word in ("--name", f"{id}=site-{id}")]
    room.run("ctl", "slurm", "enable", "--existing", "--controller", "head", "--all-nodes", *names)


def follow_demand(room, notice):
    """A spare would keep both nodes for the model."""
    room.run("ctl", "slurm", "auto", "on", "--spare-gpus", "0", "--notice", f"{notice}s")
    room.run("ctl", "operations", "slurm")


def submit(room, script=SAVING_JOB):
    return site_slurm.submit(room.hosts["head"], script, f"--gres=gpu:1 --output={WORK}/%j.out")


def said(room, job):
    """The job's own lines. Once its second run has erased the first one's, they are in the copy."""
    copy, text = (
        room.hosts["head"].run(f"cat {WORK}/{job}.out{ending}", check=False).stdout
        for ending in (".requeued-*", "")
    )
    whole = text if text.startswith(copy) else copy + text
    return [line for line in whole.splitlines() if line.startswith(("started", "sav", "resumed"))]


def let_save(room, job):
    room.hosts["head"].run(f"touch {WORK}/{job}.go")


def phases(room):
    return sorted(slurm_node(room, id)["phase"] for id in NODES)


def serving(room):
    return len(room.replicas(state="serving"))


@contextmanager
def spike(room):
    """More streams than one replica's target. All of them must end whole."""
    with steady_load(room, TARGET + 1):
        yield


def wait_for_one_idle_node(room):
    until(
        lambda: len(room.replicas()) == serving(room) == 1 and phases(room) == ["llmgw"] * 2, "an idle node"
    )
