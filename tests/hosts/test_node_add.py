"""What can go wrong on the way to a node, and the ways in that ssh allows."""

import os
import pty
import select
import subprocess

import httpx
import pytest

from llmgw.artifacts import bundle, bundle_releases, conda
from llmgw.artifacts.cache import Cache
from tests.support.cluster import LLMGW
from tests.support.github import StandInGitHub, program_in, publish_exporter
from tests.support.hosts import Lab
from tests.support.room import room_in
from tests.support.waiting import until

QUICKLY = ("--no-serve", "--no-node-exporter")


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    with Lab(tmp_path_factory.mktemp("add")) as lab:
        lab.boot("a", "b", "spare")
        with lab.inside():
            github = StandInGitHub(lab.folder.parent / "github")
        with github, room_in(lab, shared_cache, timings={"join": "20s"}, github=github.url) as room:
            room.github = github
            yield room


def refusal(room, *arguments):
    return room.add(*arguments, *QUICKLY, status=1).stderr


@pytest.mark.parametrize(
    ("harm", "mend", "words"),
    [
        (
            "mv /home/admin/.ssh /tmp/ssh",
            "mv /tmp/ssh /home/admin/.ssh",
            ["refused the key", "authorized_keys"],
        ),
        (
            "echo 'admin ALL=(ALL) ALL' >/etc/sudoers.d/zz",
            "rm /etc/sudoers.d/zz",
            ["wants a password", "NOPASSWD"],
        ),
        (
            """sed -i '1s/^/command="echo Please login as ubuntu" /' /home/admin/.ssh/authorized_keys""",
            """sed -i '1s/^command="[^"]*" //' /home/admin/.ssh/authorized_keys""",
            ["banner", "Please login as ubuntu", "another user"],
        ),
        ("mount -t tmpfs -o size=1m tmpfs /opt", "umount /opt", ["is full", "free some space"]),
    ],
    ids=["refused key", "sudo wants a password", "banner", "full disk"],
)
def test_each_fault_has_its_own_message_and_fix(room, harm, mend, words):
    host = room.lab.hosts[2]
    host.run(harm)
    try:
        said = refusal(room, host)
    finally:
        host.run(mend)
    assert [word for word in words if word not in said] == []
    assert "trying again" not in said
    assert not room.node("spare")


@pytest.mark.long
def test_a_wrong_user_a_closed_port_and_a_missing_key_file_are_told_apart(room):
    address = room.lab.hosts[1].address
    as_sudo = room.add(address, status=1, env={"SUDO_USER": "someone"}).stderr
    assert "did not let someone in" in as_sudo
    assert "--ssh-user" in as_sudo
    assert f"new host key for {address}" in as_sudo
    assert "port 2 is closed" in refusal(room, f"admin@{address}:2")
    assert "cannot read --identity" in refusal(room, f"admin@{address}", "--identity", "/no/such/key")


@pytest.mark.long
def test_doctors_problem_stops_it_unless_it_is_ignored_and_no_join_points_to_the_journal(room):
    host, nowhere = room.lab.hosts[2], ("--server", f"{room.lab.address}:2")
    stopped = refusal(room, host, *nowhere)
    assert "server:" in stopped
    assert "--ignore-checks" in stopped
    assert host.run("test -e /etc/llmgw/agent.yaml", check=False).returncode == 1
    assert "journalctl -u llmgw-agent" in refusal(room, host, *nowhere, "--ignore-checks")


@pytest.mark.long
def test_a_supplied_llamacpp_that_cannot_run_fails_the_command(room):
    host, agent_api = room.lab.hosts[2], f"{room.lab.address}:{room.agent_api.rpartition(':')[2]}"
    flags = ("--server", agent_api, "--serve", "--llamacpp-bin", "/no/llama-server", "--ignore-checks")
    assert "spare has joined, but" in room.add(host, *flags, status=1).stderr


def _plug_in_adapters(host):
    port = "/srv/ib/mlx5_0/ports/1"
    values = {
        "link_layer": "InfiniBand",
        "state": "4: ACTIVE",
        "rate": "400 Gb/sec (4X NDR)",
        "sm_lid": "0x1",
    }
    for name, value in (values | {"gids/0": "fe80:0000:0000:00a1:0000:0000:0000:0001"}).items():
        host.write(f"{port}/{name}", value + "\n")


def _at_a_terminal(room, arguments, prompt, answer):
    outer, inner = pty.openpty()
    process = subprocess.Popen([*LLMGW, *arguments], env=room.env, stdin=inner, stdout=inner, stderr=inner)
    screen, answered = "", 0

    def ended():
        nonlocal screen, answered
        over = process.poll() is not None
        while select.select([outer], [], [], 0)[0]:
            screen += os.read(outer, 2**16).decode(errors="replace")
        if screen.count(prompt) > answered:
            answered += 1
            os.write(outer, f"{answer}\n".encode())
        return over

    until(ended, "the command to end", 300)
    os.close(outer), os.close(inner)
    assert process.returncode == 0, screen
    return screen


@pytest.mark.long
def test_a_terminal_is_asked_once_for_a_fabrics_name_and_a_script_never(room):
    a, b, spare = room.lab.hosts
    for host in (a, b, spare):
        _plug_in_adapters(host)
    # Noise from a profile is no reason to fail.
    a.run("sed -i '1i echo Welcome to a' /home/admin/.bashrc")
    flags = ("--ib-root", "/srv/ib", *QUICKLY)
    script = room.add(a, *flags).stderr
    assert "--fabric" in script
    assert "Welcome to a" in script
    assert room.node("a")["fabrics"] == []

    screen = _at_a_terminal(room, room.add_command(a, b, *flags), "Name this fabric", "hall-1")
    assert screen.count("Name this fabric") == 1
    later = room.add(spare, *flags, "--llamacpp-bin", "").stderr
    assert "fabric hall-1, as named for an earlier node" in later
    assert [room.node(name)["fabrics"] for name in ("a", "b", "spare")] == [["hall-1"]] * 3


def test_ssh_config_a_jump_host_a_port_ipv6_and_the_callers_agent_all_apply(room, tmp_path):
    a, b, _ = room.lab.hosts
    b.write("/etc/ssh/sshd_config.d/port.conf", "Port 22\nPort 2222\n")
    b.run("systemctl restart ssh")
    (room.ssh_dir / "config").write_text(
        f"Host far\n HostName {b.address6}\n Port 2222\n User admin\n ProxyJump admin@{a.address}\n"
    )
    env = {"SSH_AUTH_SOCK": f"/proc/{os.getpid()}/fd/{(folder := os.open(tmp_path, os.O_PATH))}/agent"}
    with subprocess.Popen(
        ["ssh-agent", "-D", "-a", env["SSH_AUTH_SOCK"]], stdout=subprocess.DEVNULL
    ) as agent:
        try:
            until((tmp_path / "agent").exists)
            subprocess.run(["ssh-add", "-q", room.lab.identity], env=os.environ | env, check=True)
            done = room.run("node", "add", "far", env=env)
        finally:
            agent.terminate()
            os.close(folder)
    assert f"new host key for [{b.address6}]:2222" in done.stderr
    assert "b is ready" in done.stdout


def test_the_bundle_can_come_from_a_url_and_the_exporter_comes_from_github(room):
    host, cache, platform = room.lab.hosts[0], Cache(room.cache), conda.host_platform()
    publish_exporter(room.github.folder, program_in(room.lab.exporter_deb))
    url = f"{room.github.url}/bundles".replace("//", "//user:hunter2@")
    assert "has no bundle" in refusal(room, host, "--releases", url)
    built = bundle.build(cache, platform, lambda _: None)
    bundle_releases.publish(cache, built, platform, room.github.folder / "bundles")
    done = room.add(host, "--releases", url, "--no-serve", "--node-exporter")
    assert "Installed" in done.stderr
    assert "\nnode_load1 " in httpx.get(f"http://{host.address}:9100/metrics", trust_env=False).text
    history = b"".join(file.read_bytes() for file in room.folder.glob("temporal/*.db*"))
    assert f"onboard/{host.address}".encode() in history
    assert b"hunter2" not in history


def test_two_machines_with_one_hostname_are_refused_naming_both(room):
    (twin,) = room.lab.boot("twin", hostname="a")
    said = refusal(room, twin)
    assert f"two machines are called a: {room.lab.hosts[0].address} and {twin.address}" in said
    assert "already node a" in refusal(room, room.lab.hosts[0], "--node", "renamed")


STEPS = {
    "logging in",
    "installing llmgw",
    "running doctor",
    "dialling its runners' ports",
    "issuing the certificate",
    "starting the agent",
    "setting up the node exporter",
    "waiting for the agent to join",
    "waiting for the engines",
}


@pytest.mark.long
def test_onboarding_finishes_though_the_server_is_killed_at_each_step(room):
    (host,) = room.lab.boot("sturdy")
    left = set(STEPS)

    def operation():
        found = next(
            each for each in room.admin.get("/operations") if each["id"] == f"onboard/{host.address}"
        )
        return (found["state"] != "running" or found["step"] in left) and found

    # A short step can pass between two looks. It is then met in the next round.
    while left:
        room.add(host, "--node", "sturdy", "--no-wait")
        while (found := until(operation, "the next step", 300))["state"] == "running":
            room.kill("server")
            left.remove(found["step"])
            room.start_server()
        assert found["state"] == "done", found
    assert room.node("sturdy")["engines"]["llamacpp"]["state"] == "ready"
