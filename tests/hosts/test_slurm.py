"""Real Slurm beside real engines. The tests build on each other."""

import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import next_release, nvidia, site_slurm
from tests.support.load import steady_load
from tests.support.site_slurm import job_state, state
from tests.support.slurm_room import began, end, set_up_slurm, slurm_node, slurm_room, submit, watching
from tests.support.waiting import until


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    with (
        slurm_room(tmp_path_factory.mktemp("slurm"), shared_cache) as room,
        watching([room.hosts["g1"], room.hosts["g2"]]) as room.seen,
    ):
        yield room


@pytest.fixture
def head(room):
    return room.hosts["head"]


def slurm(room, *arguments, **more):
    return room.run("ctl", "slurm", *arguments, **more)


def busy_and_idle(room):
    (replica,) = room.replicas(state="serving")
    busy = replica["shards"][0]["node"]
    return busy, "g1" if busy == "g2" else "g2"


def restart_server(room):
    room.kill("server")
    room.start_server()


def test_enabling_sets_slurm_up_with_every_node_drained_and_the_key_in_no_history(room, head):
    pid = room.engine_pid()
    set_up_slurm(room)
    until(lambda: [state(head, name) for name in ("g1", "g2")] == ["drained"] * 2, "both nodes to register")
    found = room.ctl("slurm", "status")
    assert (found["enabled"], found["controller"], found["waiting"]) == (True, "head", [])
    assert [(node["node"], node["phase"], node["users"]) for node in found["nodes"]] == [
        ("g1", "llmgw", 1),
        ("g2", "llmgw", 1),
    ]
    assert len({host.run("id -u alice").stdout for host in room.hosts.values()}) == 1
    assert room.engine_pid() == pid
    key = head.run("od -An -tx1 -v /etc/munge/munge.key | tr -d ' \\n'").stdout
    stored = [
        file for name in ("temporal", "store") for file in (room.folder / name).iterdir() if file.is_file()
    ]
    for content in (file.read_bytes() for file in [*stored, room.folder / "server.out"]):
        assert key[:32].encode() not in content
        assert bytes.fromhex(key[:32]) not in content


def test_a_node_is_lent_under_load_runs_a_gpu_job_and_the_model_returns(room, head):
    node, other = busy_and_idle(room)
    job = submit(room, node, "--gres=gpu:1")
    with steady_load(room, 1):
        slurm(room, "lend", node)
    assert until(lambda: began(room, job), "the job") == "alice 0"
    room.run("ctl", "cordon", other)
    room.run("ctl", "scale", "chat", 2, status=1)
    slurm(room, "reclaim", node, "--no-wait")
    until(lambda: slurm_node(room, node)["detail"] == "being taken back: 1 job still running")
    assert node not in [replica["shards"][0]["node"] for replica in room.replicas()]
    end(room, job)
    room.run("ctl", "operations", f"slurm/{node}")
    until(
        lambda: node in [replica["shards"][0]["node"] for replica in room.replicas(state="serving")],
        "the model",
    )
    until(lambda: "COMPLETED" in head.run(f"sacct -nX -j {job} -o state").stdout, "the job's account")
    room.run("ctl", "scale", "chat", 1)
    room.run("ctl", "uncordon", other)
    assert room.seen == {"engine", "job"}


@pytest.mark.long
def test_the_round_trip_ends_the_same_with_the_server_killed_in_each_phase(room):
    node, other = busy_and_idle(room)
    job = submit(room, node, "--gres=gpu:1")
    with steady_load(room, 1):
        # With nowhere to go, the replica holds the node in this phase.
        room.run("ctl", "cordon", other)
        slurm(room, "lend", node, "--no-wait")
        assert slurm_node(room, node)["phase"] == "lending"
        restart_server(room)
        room.run("ctl", "uncordon", other)
        room.run("ctl", "operations", f"slurm/{node}")
    until(lambda: began(room, job), "the job")
    restart_server(room)
    assert slurm_node(room, node)["phase"] == "lent"
    slurm(room, "reclaim", node, "--no-wait")
    restart_server(room)
    assert slurm_node(room, node)["phase"] == "reclaiming"
    assert job_state(room.hosts["head"], job) == "RUNNING"
    end(room, job)
    room.run("ctl", "operations", f"slurm/{node}")
    assert room.node(node)["state"] == "ready"


def test_a_job_that_slips_through_a_manual_resume_is_requeued_and_the_node_drained_again(room, head):
    node, _ = busy_and_idle(room)
    job, host = submit(room, node), room.hosts[node]
    # Frozen, the agent cannot drain the node again before Slurm has sent it the job.
    host.run("kill -STOP $(systemctl show -p MainPID --value llmgw-agent)")
    try:
        head.run(f"scontrol update nodename={node} state=resume")
        until(
            lambda: "Restarts=0" not in head.run(f"scontrol show job {job}").stdout,
            "the job to be turned away",
        )
    finally:
        host.run("kill -CONT $(systemctl show -p MainPID --value llmgw-agent)")
    until(lambda: (state(head, node), job_state(head, job)) == ("drained", "PENDING"))
    assert not began(room, job)
    head.run(f"scancel {job}")


def test_a_hold_drains_a_lent_node_in_slurm_and_a_deadline_requeues_its_job(room, head):
    _, node = busy_and_idle(room)
    room.run("ctl", "label", node, "llmgw.io/rack=r9")
    slurm(room, "lend", node)
    job = submit(room, node)
    until(lambda: began(room, job), "the job")
    until(lambda: slurm_node(room, node)["jobs"] == 1)
    assert "has 1 job" in slurm(room, "nodes", "remove", node, status=1).stderr
    room.run("ctl", "facility", "hold", "rack:r9")
    until(lambda: state(head, node) == "draining")
    room.run("ctl", "facility", "release", "rack:r9")
    until(lambda: state(head, node) in ("mixed", "allocated"))
    slurm(room, "reclaim", node, "--deadline", "1s")
    until(lambda: job_state(head, job) == "PENDING")
    head.run(f"scancel {job}")


def ssh(room, name, script, user="alice"):
    options = ["BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "StrictHostKeyChecking=no"]
    options += ["UserKnownHostsFile=/dev/null"]
    command = ["ssh", "-F/dev/null", "-i", room.lab.identity, *(f"-o{each}" for each in options)]
    with room.lab.inside():
        return subprocess.Popen(
            [*command, f"{user}@{room.hosts[name].address}", script], stdin=subprocess.DEVNULL
        )


def run_script(head, node, script, options=""):
    command = f"runuser -u alice -- sbatch --parsable --chdir=/shared/home/alice -w {node} {options}"
    return head.run(command, input=f"#!/bin/sh -e\n{script}\n").stdout.strip()


def output(head, job):
    return head.run(f"cat /shared/home/alice/slurm-{job}.out", check=False).stdout


def test_an_account_can_log_in_to_a_node_only_while_it_is_lent_and_leaves_nothing_running(room):
    serving, node = busy_and_idle(room)
    host = room.hosts[node]
    assert [ssh(room, name, "true").wait() == 0 for name in ("head", serving, node)] == [True, False, False]
    slurm(room, "lend", node)
    session = ssh(room, node, "trap '' TERM HUP; setsid sleep 1001 & sleep 1002")
    until(lambda: host.run("pgrep -cu alice -x sleep", check=False).stdout == "2\n", "the session")
    host.run("systemd-run --uid=admin --unit=theirs sleep 1003")
    slurm(room, "reclaim", node)
    assert host.run("pgrep -u alice -x sleep", check=False).stdout == ""
    assert session.wait(60) != 0
    assert ssh(room, node, "true").wait() != 0
    assert host.ssh("systemctl is-active theirs").stdout == "active\n"
    host.run("systemctl stop theirs")


@pytest.mark.long
def test_a_removed_accounts_sessions_end_and_its_job_goes_on(room, head):
    _, node = busy_and_idle(room)
    room.run("ctl", "accounts", "add", "carol", "--ssh-key", room.lab.identity.with_suffix(".pub"))
    slurm(room, "lend", node)
    until(lambda: all(ssh(room, name, "true", "carol").wait() == 0 for name in ("head", node)), "the user")
    job = submit(room, node, user="carol")
    sessions = [ssh(room, name, f"touch {name}; exec sleep 1004", "carol") for name in ("head", node)]
    marks = f"cd /shared/home/carol; ls head {node} {job}.began"
    until(lambda: head.run(marks, check=False).returncode == 0, "the job and the sessions")
    room.run("ctl", "accounts", "remove", "carol")
    assert all(session.wait(60) != 0 for session in sessions)
    head.run(f"touch /shared/home/carol/{job}.end")
    until(lambda: job_state(head, job) == "COMPLETED", "the job")
    slurm(room, "reclaim", node)


@pytest.mark.long
def test_a_gpu_that_falls_sick_stops_no_job_and_slurm_hears_of_it_once_the_node_is_empty(room, head):
    _, node = busy_and_idle(room)
    host, cards = room.hosts[node], nvidia.gpus(2, machine=int(node[1]))

    def gpus_in_slurm():
        return head.run(f"sinfo -h -n {node} -o %G", check=False).stdout.strip()[-2:]

    slurm(room, "lend", node)
    job = submit(room, node, "--gres=gpu:1")
    until(lambda: began(room, job), "the job")
    cards[0].ecc_volatile = 1
    host.write("/usr/bin/nvidia-smi", nvidia.script(cards), 0o755)
    until(lambda: state(head, node) == "draining", "the node to take no more jobs")
    room.run("ctl", "operations", "slurm")
    assert (job_state(head, job), gpus_in_slurm()) == ("RUNNING", ":2")
    end(room, job)
    until(lambda: job_state(head, job) == "COMPLETED" and gpus_in_slurm() == ":1", "the change")
    slurm(room, "reclaim", node)
    assert "GPU 0 is unusable" in slurm(room, "lend", node, status=1).stderr

    host.write("/usr/bin/nvidia-smi", nvidia.script(nvidia.gpus(2, machine=int(node[1]))), 0o755)
    until(lambda: room.node(node)["state"] == "ready", "the node to be healthy")
    slurm(room, "lend", node)
    job = submit(room, node, "--gres=gpu:2")
    assert until(lambda: began(room, job), "a job on both GPUs") == "alice 0,1"
    end(room, job)
    slurm(room, "reclaim", node)


@pytest.mark.long
def test_the_munge_key_changes_when_a_machine_leaves_and_a_running_job_goes_on(room, head):
    leaving, node = busy_and_idle(room)

    def key(name):
        return room.hosts[name].run("sha256sum </etc/munge/munge.key").stdout

    slurm(room, "lend", node)
    script = "srun sh -c 'echo before; until [ -e rotated ]; do sleep 0.1; done'; srun echo after"
    job = run_script(head, node, script)
    until(lambda: output(head, job), "the job")
    # The key's file system has no room for a second file.
    full = "mount -t tmpfs -o size=4k,mode=700,uid=$(id -u munge) tmpfs /etc/munge"
    keeping_the_key = "cp -a /etc/munge/munge.key /root; {}; cp -a /root/munge.key /etc/munge"
    room.hosts[node].run(keeping_the_key.format(full))
    old, credential = key("head"), room.hosts[leaving].run("munge -n -t 3600").stdout
    slurm(room, "nodes", "remove", leaving)
    until(lambda: old != key("head") == key(node), "the new key")
    room.run("ctl", "operations", "slurm")
    room.hosts[node].run(keeping_the_key.format("umount -l /etc/munge"))
    for name in ("head", node):
        assert "Invalid credential" in room.hosts[name].run("unmunge", check=False, input=credential).stderr
    assert job_state(head, job) == "RUNNING"
    head.run("touch /shared/home/alice/rotated")
    later = run_script(head, node, "srun true")
    until(lambda: {job_state(head, job), job_state(head, later)} == {"COMPLETED"}, "both jobs")
    assert output(head, job) == "before\nafter\n"
    until(lambda: "COMPLETED" in head.run(f"sacct -nX -j {later} -o state").stdout, "the job's account")
    assert ssh(room, leaving, "true").wait() != 0
    slurm(room, "nodes", "add", leaving)
    assert key(leaving) == key("head")
    slurm(room, "reclaim", node)


@pytest.mark.long
def test_a_requeued_job_keeps_the_output_of_its_first_run(room, head):
    _, node = busy_and_idle(room)
    slurm(room, "lend", node)
    job = run_script(head, node, 'echo "run $SLURM_RESTART_COUNT"; test "$SLURM_RESTART_COUNT" || sleep 1000')
    until(lambda: output(head, job), "the job")
    slurm(room, "reclaim", node, "--deadline", "1s")
    slurm(room, "lend", node)
    until(lambda: job_state(head, job) == "COMPLETED", "the second run")
    assert [line for line in output(head, job).splitlines() if line.startswith("run")] == ["run ", "run 1"]
    assert ".requeued" not in head.run("ls /shared/home/alice").stdout
    slurm(room, "reclaim", node)


@pytest.mark.long
def test_a_schedules_window_lends_keeps_a_long_job_out_and_takes_the_node_back(room, head):
    _, node = busy_and_idle(room)
    opens = datetime.now(UTC) + timedelta(seconds=5)
    times = (
        "--from",
        f"{opens:%H:%M:%S}",
        "--to",
        f"{opens + timedelta(seconds=25):%H:%M:%S}",
        "--lead",
        "5s",
    )
    job = submit(room, node, "--time=60")
    said = slurm(room, "schedule", "set", "soon", "--nodes", node, "--days", "daily", *times, "--tz", "UTC")
    assert "would stop no model" in said.stdout
    until(lambda: slurm_node(room, node)["phase"] == "lent", "the window to open")
    assert node in head.run("scontrol show reservation").stdout
    until(lambda: slurm_node(room, node)["phase"] == "llmgw", "the window to close")
    assert not began(room, job)
    assert node not in head.run("scontrol show reservation").stdout
    head.run(f"scancel {job}")


@pytest.mark.long
def test_a_restore_leaves_a_newer_lend_and_user_alone_until_it_is_confirmed(room, head, tmp_path):
    _, node = busy_and_idle(room)
    pid = room.engine_pid()
    room.run("server", "backup", tmp_path / "backup")
    room.run("ctl", "accounts", "add", "bob")
    uid = until(lambda: room.hosts[node].run("id -u bob", check=False).stdout.strip(), "the user")
    slurm(room, "lend", node)
    job = submit(room, node)
    until(lambda: began(room, job), "the job")
    room.kill("server")
    for name in ("store", "authority", "pki"):
        (room.folder / name).rename(tmp_path / name)
    room.run("server", "restore", tmp_path / "backup")
    room.start_server()

    def locked():
        return "nologin" in room.hosts[node].run("getent passwd bob").stdout

    until(lambda: not room.get("/restore")["unheard"], "every node's report")
    seen = room.get("/restore")
    own = {each["kind"]: each["what"] for each in seen["differences"] if each["node"] == node}
    assert (own["lend"], own["user"]) == (
        "it was lent to Slurm after the backup",
        "it has users that the backup lacks: bob",
    )
    assert (seen["paused"], locked(), state(head, node) in ("mixed", "allocated")) == (True, False, True)
    room.run("server", "confirm-restore", "--yes")
    until(lambda: locked() and state(head, node) == "draining", "the take-back")
    assert job_state(head, job) == "RUNNING"
    end(room, job)
    until(lambda: slurm_node(room, node)["phase"] == "llmgw")
    assert room.admin.post("/accounts", {"login": "bob", "same_person": True})["uid"] == int(uid)
    assert room.engine_pid() == pid


@pytest.mark.long
def test_an_upgrade_leaves_a_lent_nodes_job_and_the_controller_running(room, head, tmp_path_factory):
    _, node = busy_and_idle(room)
    slurm(room, "lend", node)
    job = submit(room, node)
    until(lambda: began(room, job), "the job")
    room.kill("server")
    room.env |= next_release.write(tmp_path_factory.mktemp("next"))
    room.start_server()
    room.run("ctl", "operations", "slurm")

    def daemons():
        return [host.run("pgrep -x 'slurmd|slurmctld|munged'").stdout for host in room.hosts.values()]

    before, pid = daemons(), room.engine_pid()
    assert "3 upgraded" in room.run("node", "upgrade", "--all").stderr
    assert (daemons(), room.engine_pid(), job_state(head, job)) == (before, pid, "RUNNING")
    assert (slurm_node(room, node)["phase"], slurm_node(room, node)["jobs"]) == ("lent", 1)
    end(room, job)
    slurm(room, "reclaim", node)
    assert room.node(node)["state"] == "ready"


def test_disable_takes_back_a_lent_node_and_stops_the_daemons(room, head):
    _, node = busy_and_idle(room)
    slurm(room, "lend", node)
    slurm(room, "disable")
    assert (room.node(node)["state"], room.ctl("slurm", "status")["enabled"]) == ("ready", False)
    for host in room.hosts.values():
        assert host.run("pgrep -x 'slurmd|slurmctld'", check=False).stdout == ""


def test_a_sites_own_slurm_is_only_drained_and_resumed_and_its_operators_drain_stands(room, head):
    busy, node = busy_and_idle(room)
    site_slurm.set_up(head, {"site-1": room.hosts[node]})
    files = "find /etc/slurm /etc/munge -type f -exec sha256sum {} + | sort"
    before = [host.run(files).stdout for host in (head, room.hosts[node])]
    earlier = site_slurm.submit(head, "until [ -e /shared/go ]; do sleep 0.1; done")
    until(lambda: job_state(head, earlier) == "RUNNING")
    slurm(room, "enable", "--existing", "--controller", "head", "--nodes", node, "--no-wait")
    until(lambda: f"Slurm has no node named {node}" in slurm_node(room, node)["detail"])
    assert slurm_node(room, node)["phase"] == "reclaiming"
    slurm(room, "nodes", "add", node, "--name", f"{node}=site-1")
    until(lambda: state(head, "site-1") == "draining")
    assert room.node(node)["state"] == "cordoned"
    head.run("touch /shared/go")
    room.run("ctl", "operations", f"slurm/{node}")
    job = site_slurm.submit(head, "true")
    slurm(room, "lend", node)
    until(lambda: job_state(head, job) == "COMPLETED")
    head.run("scontrol update nodename=site-1 state=drain reason='bad memory'")
    slurm(room, "reclaim", node)
    slurm(room, "lend", node, "--no-wait")
    until(lambda: "bad memory" in slurm_node(room, node)["detail"])
    assert (state(head, "site-1"), site_slurm.reason(head, "site-1")) == ("drained", "bad memory")
    assert [host.run(files).stdout for host in (head, room.hosts[node])] == before
    assert busy_and_idle(room)[0] == busy
