"""A site's own settings and uids, a node of another release, and appended reasons. The tests build on each other."""

import pytest

from tests.support import host_root
from tests.support.hosts import Lab
from tests.support.room import room_in
from tests.support.site_slurm import job_state, state
from tests.support.slurm_room import began, boot_with_gpus, end, slurm_node, submit
from tests.support.waiting import until

pytestmark = pytest.mark.long

SITE = """
PriorityWeightFairshare=10000 PriorityCalcPeriod=1
PriorityWeightTRES=GRES/gpu=10
AccountingStorageEnforce=associations,limits
EnforcePartLimits=ALL
PartitionName=DEFAULT MaxTime=30 TRESBillingWeights="CPU=1,GRES/gpu=16"
PartitionName=long Nodes=g[1-2] MaxTime=2-0
PartitionName=second Nodes=g2
"""


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("slurm")
    with Lab(folder) as lab:
        head, *workers = boot_with_gpus(lab, folder, "g1", "g2")
        with room_in(lab, shared_cache) as room:
            room.add(head, "--no-serve", "--no-node-exporter", "--no-wait")
            room.add(*workers, "--no-node-exporter")
            room.run("ctl", "operations", f"onboard/{head.address}")
            room.hosts = {host.name: host for host in lab.hosts}
            room.run("ctl", "accounts", "add", "alice", "--uid", "2345")
            room.run("ctl", "accounts", "uids", "5000", "5999")
            room.run("ctl", "accounts", "add", "bob")
            slurm(room, "shared", "/shared")
            slurm(room, "users", "llmgw")
            slurm(room, "enable", "--controller", "head", "--all-nodes")
            slurm(room, "lend", "g1")
            yield room


@pytest.fixture
def head(room):
    return room.hosts["head"]


def slurm(room, *arguments, **more):
    return room.run("ctl", "slurm", *arguments, **more)


def configure(room, text, *options, **more):
    (path := room.folder / "site.conf").write_text(text)
    return slurm(room, "config", "set", path, *options, **more)


def partitions(host):
    return set(host.run("sinfo -h -o '%P %l %N'").stdout.strip().splitlines())


def controller(head):
    """It differs after any restart or reconfigure."""
    return head.run("systemctl show -p InvocationID slurmctld; stat -c %y /etc/slurm/slurm.conf").stdout


def test_the_status_says_that_jobs_are_unconfined_and_because_of_which_nodes(room, head):
    assert "proctrack/linuxproc" in head.run("scontrol show config").stdout
    assert "cgroup plugins do not work on g1, g2" in slurm(room, "status").stdout


def test_accounts_have_the_chosen_uids_on_every_machine_and_never_another_users(room, head):
    assert {host.run("id -u alice; id -g bob").stdout for host in room.hosts.values()} == {"2345\n5000\n"}
    assert "the user admin on" in room.run("ctl", "accounts", "add", "cy", "--uid", "1000", status=1).stderr
    room.run("ctl", "accounts", "add", "di", "--uid", "100001")
    room.run("ctl", "operations", "slurm")
    assert slurm_node(room, "g1")["notes"] == [
        "account di is not set up here: /etc/subuid lets admin act as 100001",
    ]

    head.run("usermod --comment wiped bob; usermod -aG llmgw-accounts admin")
    room.run("ctl", "accounts", "remove", "bob")
    room.run("ctl", "operations", "slurm")
    assert head.run("getent passwd bob admin | cut -d: -f7").stdout == "/usr/sbin/nologin\n/bin/bash\n"
    room.run("ctl", "accounts", "add", "bob", "--same-person")
    room.run("ctl", "operations", "slurm")


def test_settings_come_into_force_and_cost_no_job_that_runs_or_waits(room, head):
    running = submit(room, "g1", "--gres=gpu:2", "--time=20")
    until(lambda: began(room, running), "the job")
    waiting, mistaken, too_long = (
        submit(room, "g1", "--gres=gpu:1", options) for options in ("-t 5", "-t 5 -A unknown", "-t 31")
    )
    before = controller(head)
    assert f"too short for 1 waiting job ({too_long})" in configure(room, SITE, status=1).stderr
    head.run(f"scancel {too_long}")
    assert "PartitionName=long Nodes=g1,g2 " in configure(room, SITE, "--dry-run").stdout
    assert controller(head) == before

    configure(room, SITE)
    for host in room.hosts.values():
        assert partitions(host) == {"batch* 30:00 g[1-2]", "long 2-00:00:00 g[1-2]", "second 30:00 g2"}
    assert slurm(room, "config", "show").stdout.strip() == SITE.strip()
    assert "time limit" in head.run("sbatch --time=31 --wrap true", check=False).stderr
    assert (job_state(head, running), job_state(head, waiting)) == ("RUNNING", "PENDING")

    # A job that runs cannot be given an account, and needs one once it waits again.
    head.run(f"rm /shared/home/alice/{running}.began; scontrol requeue {running}")
    for job in (waiting, mistaken, running):
        end(room, job)
        until(lambda job=job: began(room, job), f"job {job} to start")
    until(lambda: "passing" not in head.run("sacctmgr -nP show accounts").stdout, "only lasting accounts")


def test_fair_share_puts_the_user_who_has_used_no_gpu_first(room, head):
    def share(user):
        rows = head.run("sshare -a -n -P -o User,FairShare").stdout.splitlines()
        return float(dict(row.strip().split("|") for row in rows)[user])

    job = submit(room, "g1", "--gres=gpu:2")
    until(lambda: began(room, job), "the job")
    assert "billing=33" in head.run(f"scontrol show job {job}").stdout
    hers, his = (submit(room, "g1", "--gres=gpu:2", user=user) for user in ("alice", "bob"))

    def priority(job):
        return int(head.run(f"squeue -h -j {job} -o %Q").stdout)

    until(lambda: share("alice") < share("bob") and priority(hers) < priority(his), "her use to count", 150)
    end(room, job)
    until(lambda: job_state(head, his) == "RUNNING", "the later job to start first")
    assert job_state(head, hers) == "PENDING"
    head.run(f"scancel {hers} {his}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Prolog=/bin/true", "line 9: Prolog is refused"),
        ("MaxArraySize=many", "line 9: Slurm on head says"),
        ("PriorityMaxAge=soon", "line 9: Slurm on head says"),
        ("PriorityType=priority/missing", "line 9: Slurm on head says"),
        ("PartitionName=x Nodes=ALL State=SIDEWAYS", "line 9: Slurm on head says"),
        ("PartitionName=x Nodes=ALL AllowGroups=nosuchgroup", "line 9: Slurm on head says"),
        ("PartitionName=x Nodes=ALL QOS=gold", "sacctmgr add qos gold"),
        ("PreemptType=preempt/partition_prio", "Slurm on head says"),
    ],
)
def test_a_bad_file_reaches_no_daemon_and_the_last_good_one_stays(room, head, line, words):
    before = controller(head)
    refused = configure(room, SITE + line, status=(2 if line.startswith("Prolog") else 1))
    print(refused.stderr)
    assert words in refused.stderr
    assert controller(head) == before
    assert room.get("/slurm/config")["text"] == SITE
    assert head.run("ls -d /tmp/llmgw-slurm-check-*", check=False).stdout == ""


def test_a_qos_that_the_site_has_made_and_preemption_are_taken(room, head):
    head.run("sacctmgr -i add qos gold")
    more = "PreemptType=preempt/partition_prio PreemptMode=REQUEUE\nAccountingStorageTRES=gres/gpu:h100\n"
    configure(room, SITE + more + "PartitionName=x Nodes=ALL QOS=gold AllowAccounts=llmgw PriorityTier=2")
    assert "QoS=gold" in head.run("scontrol show partition x").stdout


def test_a_partition_outlasts_its_nodes_and_goes_only_once_it_has_no_job(room, head):
    command = "runuser -u alice -- sbatch --parsable --chdir=/tmp -p second --wrap true"
    waiting, running = head.run(command).stdout.strip(), submit(room, "g1", "-p long")
    until(lambda: began(room, running), "the job")
    configure(room, SITE.replace("g[1-2]", "g2"))
    slurm(room, "nodes", "remove", "g2")
    assert "TotalNodes=0" in head.run("scontrol show partition second").stdout.split()
    assert "no node at all" in slurm(room, "config", "show").stderr
    assert (job_state(head, waiting), job_state(head, running)) == ("PENDING", "RUNNING")

    head.run(f"scancel {running}")
    until(lambda: head.run("squeue -h -p long").stdout == "", "the job to end")
    assert f"1 job in the partition second ({waiting})" in slurm(room, "config", "remove", status=1).stderr
    assert job_state(head, waiting) == "PENDING"
    head.run(f"scancel {waiting}")
    slurm(room, "config", "remove")
    assert partitions(head) == {"batch* infinite g1"}


def test_a_node_of_a_release_that_does_not_fit_is_named_and_the_others_go_on(room, head):
    lab = room.lab
    lab.root = host_root.prepare(
        host_root.DEBIAN_13 if lab.system == host_root.DEBIAN_12 else host_root.DEBIAN_12
    )
    (odd,) = lab.boot("odd", binds={"/shared": lab.folder.parent / "shared"})
    room.add(odd, "--no-serve", "--no-node-exporter")
    own, controllers = (host.run("slurmd -V").stdout.split()[-1] for host in (odd, head))
    said = slurm(room, "nodes", "add", "odd", "g2", status=1).stderr
    assert f"odd cannot run jobs: it has Slurm {own} and the controller has {controllers}" in said
    assert "clocks" not in said + slurm(room, "status").stdout
    assert partitions(head) == {"batch* infinite g[1-2]"}

    configure(room, "PartitionName=batch MaxTime=2:00:00")
    job = submit(room, "g1")
    until(lambda: began(room, job), "a job on another node")
    end(room, job)
    slurm(room, "nodes", "remove", "odd")
    assert "odd" not in slurm(room, "status").stdout


def test_a_node_that_the_prolog_drained_and_that_then_went_silent_can_be_lent(room, head):
    node, agent = room.hosts["g2"], "$(systemctl show -p MainPID --value llmgw-agent)"
    head.run("echo SlurmdTimeout=10 >>/etc/slurm/slurm.conf; scontrol reconfigure")
    until(lambda: slurm_node(room, "g2")["connected"], "the node to register")
    job = submit(room, "g2")
    node.run(f"kill -STOP {agent}")
    try:
        head.run("scontrol update nodename=g2 state=resume")
        until(lambda: "Reason=Prolog error" in head.run("scontrol show node g2").stdout, "the prolog")
        node.run("systemctl stop slurmd")
        shown = until(
            lambda: "DOWN" in (said := head.run("scontrol show node g2").stdout) and said, "silence"
        )
        if room.lab.system == host_root.DEBIAN_13:
            assert "Reason=Prolog error : Not responding" in shown
        node.run("systemctl start slurmd")
    finally:
        node.run(f"kill -CONT {agent}")
    until(lambda: room.node("g2")["state"] == "ready" and state(head, "g2") == "drained", "the node")
    slurm(room, "lend", "g2")
    until(lambda: began(room, job), "the job")
