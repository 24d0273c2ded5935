"""The queue's reader, against real Slurm. Only the node `real` has a slurmd; the others are drained lines."""

import pytest

from llmgw.proto.slurm_queue import Queue
from llmgw.slurm.demand import Demand
from tests.support import site_slurm
from tests.support.hosts import Lab
from tests.support.waiting import until

SETTINGS = """\
GresTypes=gpu
KillWait=45
NodeName=x[01-03] NodeAddr=127.0.0.[2-4] Sockets=2 CoresPerSocket=8 RealMemory=8000 Gres=gpu:a100:4 \
Features=ib,amd State=DRAIN Reason="llmgw: not lent"
NodeName=y1 NodeAddr=127.0.0.5 CPUs=16 RealMemory=8000 Gres=gpu:2 State=DRAIN Reason="llmgw: not lent"
NodeName=y2 NodeAddr=127.0.0.6 CPUs=16 RealMemory=8000 Gres=gpu:2 State=DRAIN Reason="bad | fan"
PartitionName=gpu Nodes=x[01-03],y[1-2] DefMemPerCPU=100 DefaultTime=10
PartitionName=whole Nodes=x[02-03] DefMemPerCPU=100 DefaultTime=10 OverSubscribe=EXCLUSIVE
PartitionName=off Nodes=y1 State=DOWN
"""
OURS = ["y2", "y1", "x01", "x02", "x03"]
READ = """

from llmgw.agent.slurm import queue_reader
from llmgw.proto.slurm_node import DesiredSetup
queue_reader.EVERY = queue_reader.REST = 0
setup = DesiredSetup(digest="", existing=True, name=None, reads_queue=True, own_nodes={own})
reader = queue_reader.QueueReader(lambda: setup)
while True:
    reader.keep()
    if reader.latest():
        break
print(reader.latest().model_dump_json())
"""


@pytest.fixture(scope="module")
def cluster(unpacked, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("queue")) as lab:
        (host,) = lab.boot("a", binds={"/bundle": unpacked})
        host.run("mknod /dev/nvidia0 c 195 0; mknod /dev/nvidia1 c 195 1")
        host.write("/etc/slurm/gres.conf", "NodeName=real Name=gpu Type=t4 File=/dev/nvidia[0-1]\n")
        hardware = {"real": "RealMemory=100 Gres=gpu:t4:2"}
        site_slurm.set_up(host, {"real": host}, SETTINGS, hardware, resources="CR_CPU_Memory")
        yield host


@pytest.fixture
def host(cluster):
    yield cluster
    cluster.run("scancel --user=admin")
    until(lambda: not cluster.run("squeue -h").stdout, "an empty queue")


def read(host, own=OURS):
    return Queue.model_validate_json(host.run("/bundle/bin/python -I -", input=READ.format(own=own)).stdout)


def submit(host, options):
    return site_slurm.submit(host, "sleep 1000", options)


def drawn(queue):
    demand, nodes = Demand(queue, []), []
    while match := next(demand.matches(OURS), None):
        demand.give(match)
        nodes += match.nodes
    return " ".join(sorted(nodes))


ASKS = {
    "--gres=gpu": "y1",
    "--gres=gpu:a100:2 -N2": "x01 x02",
    "--gpus=6": "x01 y1",
    "--gpus=a100:6 -N2-3": "x01 x02",
    "--gpus-per-task=4 -n3": "x01 x02 x03",
    "--gpus-per-socket=2 --sockets-per-node=2": "x01",
    "--gpus-per-node=1 --mem=5000 --array=1-2": "x01 y1",
    "--gpus-per-node=1 --mem=0 --array=1-2": "x01 y1",
    "--gpus=1 --cpus-per-gpu=9 --array=1-2": "x01 y1",
    "--gpus=1 --exclusive --array=1-3": "x01 x02 y1",
    "--gpus=1 -p whole": "x02",
    "--gpus=1 -w x03": "x03",
    "--gpus=1 -x 'y1,x[01-02]'": "x03",
    "--gpus=1 -C 'ib&(amd|ib)'": "x01",
    "--gpus=1 --array=1-100%3": "x01 y1",
    "--gres=gpu:2 --array=1-999:3,1000": "x01 x02 x03 y1",
    "--gpus=1 : -p gpu -N2 --gres=gpu:4": "x01 x02 y1",
    "--gres=gpu:4 -N3 : -p gpu --gres=gpu:4": "",
    "--gpus=2 -J 'a|b\x1f\n1\x1fRUNNING' --comment='x\n\x1f'": "y1",
    "--gpus=1 -w y2": "",
    "-n 2": "",
}


def test_each_way_of_asking_draws_the_nodes_that_fit(host):
    jobs = {options: submit(host, f"-p gpu {options}") for options in ASKS}
    queue = read(host)
    assert (queue.error, queue.kill_wait, queue.pending) == ("", 45, len(ASKS) + 3 + 2 + 99 + 333)
    found = {
        options: drawn(queue.model_copy(update={"waiting": [w for w in queue.waiting if w.first == job]}))
        for options, job in jobs.items()
    }
    assert found == ASKS


def test_jobs_that_no_node_would_help_are_pending_and_no_demand(host):
    held = submit(host, "-p gpu --gpus=1 --hold")
    for options in (f"-p gpu -d afterok:{held}", "-p gpu --begin=now+1hour", "-p off"):
        submit(host, f"--gpus=1 {options}")
    queue = read(host)
    assert (queue.pending, drawn(queue)) == (4, ""), queue.waiting


def test_running_jobs_use_up_their_node_and_their_arrays_throttle(host):
    once = submit(host, "-w real --mem=10 --gres=gpu:1 --no-requeue")
    array = submit(host, "--mem=10 --gres=gpu:1 --array=1-9%3")
    until(lambda: len(host.run("squeue -h -t R").stdout.splitlines()) == 2, "two jobs")
    queue = read(host, [*OURS, "real"])
    running = [
        (job.id, job.nodes, job.gpus, job.can_requeue, job.ends_by - job.started_at) for job in queue.running
    ]
    assert running == [(once, ["real"], 1, False, 600), (f"{array}_1", ["real"], 1, True, 600)]
    assert {job.user for job in queue.running} == {"admin"}
    assert (queue.pending, [kind.count for kind in queue.waiting]) == (8, [2])
    assert queue.nodes["real"].gpus_in_use == {"t4": 2}
    as_the_sites = read(host)
    assert (as_the_sites.running, drawn(as_the_sites)) == ([], "y1")


@pytest.mark.parametrize(
    ("options", "expected"), [("-t 10", "x01"), ("-t 40", "x02"), ("--reservation=class", "x03")]
)
def test_a_job_keeps_out_of_reservations_that_it_would_run_into(host, options, expected):
    host.run(
        "scontrol show res class || {"
        " scontrol create res Reservation=class Nodes=x03 Start=now Duration=99 Users=admin;"
        " scontrol create res Reservation=later Nodes=x01 Start=now+30minutes Duration=99 Users=root; }"
    )
    submit(host, f"-p gpu --gres=gpu:4 {options}")
    assert drawn(read(host)) == expected


def test_commands_that_fail_give_an_error_and_no_empty_queue(cluster):
    script = "import os; os.environ['PATH'] = '/nowhere'" + READ.format(own=None)
    queue = Queue.model_validate_json(cluster.run("/bundle/bin/python -I -", input=script).stdout)
    assert "cannot run squeue" in queue.error
