"""Three bare machines become nodes, and then live as nodes do. The tests build on each other."""

import json
import shlex
import subprocess

import grpc
import pytest

from llmgw import __version__
from llmgw.clients.channel import dial_blocking
from llmgw.config import yamlfile
from llmgw.proto import agent_api
from llmgw.proto.agent_config import AgentConfig
from llmgw.security.credentials import Credentials
from tests.support import next_release
from tests.support.cluster import chat_model, tokens_in
from tests.support.hosts import Lab
from tests.support.load import steady_load
from tests.support.room import left_after_uninstall, leftovers, room_in, use_red_hats_sudo_path
from tests.support.waiting import until

PKI = "/var/lib/llmgw-agent/pki"
TRIAL = "/opt/llmgw/upgrade.json"
GUARD = "/etc/systemd/system/llmgw-upgrade-guard.service"


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    timings = {"unreachable_after": "10s", "lost_after": "20s", "upgrade_settle": "1s"}
    with Lab(tmp_path_factory.mktemp("life")) as lab:
        lab.boot("n1", "n2", "n3")
        with room_in(lab, shared_cache, timings=timings) as room:
            yield room


def serving_host(room):
    (replica,) = room.replicas(state="serving")
    return next(host for host in room.lab.hosts if host.name == replica["shards"][0]["node"])


def test_three_hosts_join_and_serve_a_model_with_no_route_out(room):
    done = room.add(*room.lab.hosts, "--label", "team=nlp", "--disable-engine", "sglang")
    rows = [line.split()[:3] for line in done.stdout.splitlines()[1:]]
    assert rows == [[host.address, host.name, "ok"] for host in room.lab.hosts]
    assert done.stderr.count("warning: no node exporter") == 3
    for host in room.lab.hosts:
        assert host.run("ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub").stdout.split()[1] in done.stderr
        assert host.run("command -v python3 || ip route get 192.0.2.1", check=False).returncode != 0
        node = room.node(host.name)
        assert (node["state"], node["address"]) == ("ready", host.address)
        assert node["engines"]["llamacpp"]["state"] == "ready"
    room.apply(chat_model(replicas=3))
    assert sorted(replica["shards"][0]["node"] for replica in room.replicas()) == ["n1", "n2", "n3"]
    assert room.answers()
    room.run("ctl", "scale", "chat", 1)


def test_a_nodes_key_is_on_the_node_and_nowhere_else(room):
    host = room.lab.hosts[0]
    assert host.run(f"stat -c %a {PKI}/tls.key").stdout == "600\n"
    secret = host.read(f"{PKI}/tls.key").splitlines()[2].encode()
    assert not [file for file in room.folder.rglob("*") if file.is_file() and secret in file.read_bytes()]


def test_adding_a_node_again_during_a_stream_cuts_nothing_and_keeps_what_was_set(room):
    host, pid = serving_host(room), room.engine_pid()
    room.run("ctl", "cordon", host.name, "--reason", "new fans")
    agent, certificate = host.run("systemctl show -p MainPID llmgw-agent").stdout, host.read(f"{PKI}/tls.crt")
    stream = room.stream(60)
    next(stream)
    # Frozen, the engine cannot finish the answer before the command has.
    host.run(f"kill -STOP {pid}")
    done = room.run("node", "add", host.address, "--label", "llmgw.io/rack=07", "--no-node-exporter")
    host.run(f"kill -CONT {pid}")
    assert tokens_in(stream) == 60
    assert f"{host.name} is cordoned" in done.stdout
    assert host.run("systemctl show -p MainPID llmgw-agent").stdout != agent
    assert host.read(f"{PKI}/tls.crt") != certificate
    assert room.engine_pid() == pid
    node = room.node(host.name)
    assert node["labels"] == {"team": "nlp", "llmgw.io/rack": "07"}
    assert [(claim["owner"], claim["reason"]) for claim in node["claims"]] == [("operator", "new fans")]
    config = yamlfile.parse(host.read("/etc/llmgw/agent.yaml").encode(), AgentConfig, name="agent.yaml")
    assert config.disable_engines == ["sglang"]
    assert room.answers()
    room.run("ctl", "uncordon", host.name)


def test_a_rebooted_node_serves_again(room):
    host = serving_host(room)
    others = [other.name for other in room.lab.hosts if other is not host]
    for other in others:
        room.run("ctl", "cordon", other)
    host.reboot()
    until(room.answers, "an answer from the rebooted node")
    until(lambda: room.replicas(state="serving"))
    assert serving_host(room) is host
    for other in others:
        room.run("ctl", "uncordon", other)


def test_a_removed_nodes_certificate_is_refused_and_the_rebuilt_machine_comes_back(room, tmp_path):
    host, copy = serving_host(room), Credentials(tmp_path)
    for name in ("ca.crt", "tls.crt", "tls.key", "renewal.crt"):
        (tmp_path / name).write_text(host.read(f"{PKI}/{name}"))
    assert "is not lost" in room.run("node", "remove", host.name, status=1).stderr
    host.rebuild()
    until(lambda: room.node(host.name)["state"] == "lost")
    with dial_blocking(room.agent_api.replace("0.0.0.0", "127.0.0.1"), copy) as channel:
        ask = channel.unary_unary("/temporal.api.workflowservice.v1.WorkflowService/GetSystemInfo")
        assert ask(b"")
        room.run("node", "remove", host.name)
        refusal = ask.future(b"").exception()
        assert refusal.details() == "this certificate is revoked"
        assert agent_api.REVOKED in dict(refusal.trailing_metadata())
    copy.certificate.write_bytes(copy.renewal.read_bytes())
    with dial_blocking(room.agent_api.replace("0.0.0.0", "127.0.0.1"), copy) as channel:
        assert (
            channel.unary_unary(agent_api.RENEW).future(b"").exception().code()
            == grpc.StatusCode.UNAUTHENTICATED
        )
    assert not room.node(host.name)
    room.run("ctl", "operations", "model/chat")
    assert serving_host(room) is not host

    refused = room.add(host, status=1).stderr
    assert "has changed" in refused
    subprocess.run(shlex.split(refused.split("`")[1]), check=True, capture_output=True)
    (result,) = json.loads(room.add(host, "--no-serve", "--no-node-exporter", "--json").stdout)
    assert (result["node"], result["ok"]) == (host.name, True)
    assert (room.node(host.name)["state"], room.node(host.name)["engines"]) == ("ready", {})


def releases(room):
    return {node["id"]: node["release"] for node in room.get("/nodes")}


def trial_on(host):
    return json.loads(host.run(f"cat {TRIAL} || echo {{}}").stdout)


def runs(host, release):
    """By the link, by the agent's own program, and by a limit that its unit gave it."""
    limits = host.run("cat /proc/$(systemctl show --value -p MainPID llmgw-agent)/limits", check=False).stdout
    if (f" {next_release.FILES} " in limits) != release.startswith(next_release.VERSION):
        return False
    program = "/proc/$(systemctl show --value -p MainPID llmgw-agent)/exe"
    found = host.run(f"readlink -f /opt/llmgw/current {program}", check=False).stdout.split()
    return len(found) == 2 and all(f"/releases/{release}/" in f"{each}/" for each in found)


def test_agents_on_the_previous_bundle_serve_under_a_newer_server(room, tmp_path_factory):
    room.kill("server")
    room.env |= next_release.write(tmp_path_factory.mktemp("next"))
    room.start_server()
    assert room.get("/openapi.json")["info"]["version"] == next_release.VERSION
    room.run("ctl", "drain", (drained := serving_host(room)).name)
    room.run("ctl", "uncordon", drained.name)
    assert serving_host(room) is not drained
    assert room.answers()
    assert all(release.startswith(f"{__version__}-") for release in releases(room).values())


def test_a_release_that_cannot_start_stops_the_roll_and_is_rolled_back(room):
    host, pid, before = serving_host(room), room.engine_pid(), releases(room)
    room.run("ctl", "label", host.name, "llmgw.io/rack=01")
    host.write(next_release.FAULT, "crash")
    done = room.run("node", "upgrade", "--all", "--json", status=1)
    assert f"stopped at {host.name}: the new agent stopped" in done.stderr
    assert "a_module_that_was_left_out" in done.stderr
    first, *rest = json.loads(done.stdout)["nodes"]
    assert (first["node"], first["state"]) == (host.name, "failed")
    assert [node["state"] for node in rest] == ["waiting", "waiting"]
    assert releases(room) == before
    assert runs(host, before[host.name])
    assert not any(trial_on(other) for other in room.lab.hosts if other is not host)
    assert room.engine_pid() == pid
    assert room.answers()


@pytest.mark.parametrize(
    "mishap", ["did not confirm", pytest.param("restarted during the trial", marks=pytest.mark.long)]
)
def test_a_node_whose_new_agent_never_reports_rolls_itself_back(room, mishap):
    host, before = serving_host(room), releases(room)
    earlier = trial_on(host)["attempt"]
    host.write(next_release.FAULT, "hang")
    room.admin.post("/upgrade", {"nodes": [host.name]})
    trial = until(lambda: (now := trial_on(host))["attempt"] != earlier and now, "the trial")
    until(lambda: runs(host, trial["new"]), "the new agent")
    if mishap == "did not confirm":
        # Its time is up. A trial that short from the start would fail a sound release on a busy machine.
        expire = f"""sed -i 's/"deadline":[0-9.]*/"deadline":0/' {TRIAL}"""
        host.run(f"flock /opt/llmgw/setup.lock {expire}")
    else:
        host.halt(orderly=False)
        host.start()
    assert mishap in room.run("ctl", "operations", "upgrade", status=1).stderr
    assert releases(room) == before
    assert runs(host, before[host.name])
    until(lambda: host.run(f"test -e {GUARD}", check=False).returncode, "the guard's removal")
    until(room.answers)
    host.run(f"rm {next_release.FAULT}")


def test_an_upgrade_cuts_no_stream_and_outlives_the_server(room):
    until(lambda: [replica["state"] for replica in room.replicas()] == ["serving"])
    host, pid, before = serving_host(room), room.engine_pid(), releases(room)
    host.run("mkdir /opt/llmgw/releases/0.0.1-unused")
    earlier = trial_on(host).get("attempt")
    stream = room.stream(60)
    next(stream)
    host.run(f"kill -STOP {pid}")
    other = next(each for each in room.lab.hosts if each is not host)
    room.run("node", "upgrade", host.name, other.name, "--no-wait")
    until(lambda: trial_on(host).get("attempt") != earlier, "the trial")
    room.kill("server")
    room.start_server()
    until(lambda: trial_on(host)["state"] == "kept", "the new release")
    host.run(f"kill -CONT {pid}")
    assert tokens_in(stream) == 60
    assert "2 upgraded" in room.run("ctl", "operations", "upgrade").stderr
    new = releases(room)[host.name]
    assert new.startswith(f"{next_release.VERSION}-")
    assert releases(room) == before | {host.name: new, other.name: new}
    assert runs(host, new)
    assert room.engine_pid() == pid
    assert room.answers()
    until(lambda: set(host.run("ls -A /opt/llmgw/releases").stdout.split()) == {before[host.name], new})
    assert room.run("ctl", "nodes").stdout.count(new) == 2
    rows = room.run("node", "upgrade", "--all", "--dry-run").stdout
    assert (rows.count("has it already"), rows.count("would be upgraded")) == (2, 1)


def test_uninstalling_moves_the_replica_and_leaves_nothing_of_llmgws(room):
    host = serving_host(room)
    host.write("/etc/llmgw/notes.txt", "the operator's own\n")
    use_red_hats_sudo_path(host)
    assert host.ssh("sudo llmgw --version").returncode == 0
    assert "/usr/bin/llmgw" in leftovers(host)
    with steady_load(room):
        room.run("node", "remove", host.name, "--uninstall")
    assert not room.node(host.name)
    assert serving_host(room) is not host
    assert left_after_uninstall(host) == ["/etc/llmgw", "/etc/llmgw/notes.txt"]
