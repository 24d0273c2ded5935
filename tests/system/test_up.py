"""`llmgw up`, and the ways of installing it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import psutil
import pytest
from uv import find_uv_bin

from tests.support.cluster import alive, chat_model, free_port
from tests.support.hub import StandInHub
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


def streamed_text(curl_line, tokens=4):
    curl_line = curl_line.replace('"max_tokens": 64', f'"max_tokens": {tokens}')
    output = subprocess.run(
        f"{curl_line} -sS --noproxy '*'", shell=True, capture_output=True, text=True
    ).stdout
    events = [line.removeprefix("data: ") for line in output.splitlines() if line]
    assert events[-1] == "[DONE]", output
    return "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events[:-1])


def test_up_serves_a_model_stops_everything_on_ctrl_c_and_keeps_the_state(new_cluster):
    cluster = new_cluster()
    curl = cluster.up("--nodes", 2)
    assert len(streamed_text(curl, 64).split()) > 3
    assert [(node["id"], node["state"]) for node in cluster.ctl("nodes")] == [
        ("local-1", "ready"),
        ("local-2", "ready"),
    ]

    assert "already runs" in cluster.run("up", "--dir", cluster.folder, status=1).stderr
    unconfigured = cluster.run("ctl", "replicas", "--json", env={"LLMGW_CONFIG": ""})
    (replica,) = json.loads(unconfigured.stdout)

    killed = cluster.child_of_up("server", "run")
    killed.kill()
    until(lambda: not alive(killed.pid) and cluster.get("/nodes"), "`up` to start the server again")

    family = psutil.Process(cluster.processes["up"].pid).children(recursive=True)
    assert replica["shards"][0]["pid"] in [process.pid for process in family]
    assert cluster.kill("up", signal.SIGINT) == 0
    assert [process for process in family if alive(process.pid)] == []

    assert cluster.up("--nodes", 2) == curl
    assert streamed_text(curl)
    assert [each["id"] for each in cluster.replicas()] == [replica["id"]]


@pytest.mark.long
def test_up_starts_a_node_again_that_was_removed(new_cluster):
    cluster = new_cluster()
    cluster.up("--no-model")
    cluster.run("node", "remove", "local-1", "--uninstall")
    assert cluster.ctl("nodes") == []
    cluster.kill("up", signal.SIGINT)
    cluster.up("--no-model")
    assert [(node["id"], node["state"]) for node in cluster.ctl("nodes")] == [("local-1", "ready")]


@pytest.mark.long
def test_a_smaller_up_also_starts_the_nodes_that_hold_replicas(new_cluster):
    cluster = new_cluster()
    cluster.up("--nodes", 3, "--no-model")
    cluster.apply(chat_model(replicas=2))
    placed = {replica["id"] for replica in cluster.replicas()}
    holders = {replica["shards"][0]["node"] for replica in cluster.replicas()}
    cluster.kill("up", signal.SIGINT)

    assert streamed_text(cluster.up())
    assert {replica["id"] for replica in cluster.replicas(state="serving")} == placed
    running = {f"local-{n}" for n in (1, 2, 3) if cluster.child_of_up(f"local-{n}/agent.yaml")}
    assert running == holders | {"local-1"}


@pytest.mark.parametrize("flag", ["--listen", "--admin-listen", "--agent-listen"])
def test_a_taken_port_is_named_and_changes_nothing(new_cluster, tmp_path, flag):
    ports = {each: free_port() for each in ("--listen", "--admin-listen", "--agent-listen")}
    flags = [f"{each}=127.0.0.1:{port}" for each, port in ports.items()]
    with socket.create_server(("127.0.0.1", ports[flag])):
        done = new_cluster().run("up", "--dir", tmp_path / "new", *flags, status=1)
    assert f"port {ports[flag]} is already in use" in done.stderr
    assert flag in done.stderr
    assert not (tmp_path / "new").exists()


def test_an_admin_listener_off_loopback_needs_admin_remote(new_cluster):
    cluster = new_cluster(admin_listen=f"0.0.0.0:{free_port()}")
    assert "admin_remote" in cluster.run("server", "run", status=2).stderr
    assert not (cluster.folder / "admin.token").exists()


def test_unknown_and_gated_models_are_refused_and_profiles_are_off(new_cluster, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "m.gguf").write_bytes(b"GGUF")
    with StandInHub() as hub:
        hub.add("org/gated", tmp_path / "repo", access="gated")
        cluster = new_cluster(env=hub.env | {"HF_TOKEN": ""})
        assert cluster.up("--no-model", "--nodes", 0).count("/v1/models") == 1
        assert "org/missing" in cluster.apply({"name": "a", "source": "hf:org/missing"}, status=1).stderr
        assert "HF_TOKEN" in cluster.apply({"name": "a", "source": "hf:org/gated"}, status=1).stderr
    assert cluster.ctl("models") == []
    token = {"Authorization": f"Bearer {(cluster.folder / 'admin.token').read_text().strip()}"}
    profile = httpx.get(f"{cluster.admin_url}/debug/pprof/profile", headers=token, trust_env=False)
    assert (profile.status_code, "debug_pprof" in profile.text) == (404, True)


@pytest.mark.long
def test_a_prefetched_cache_needs_no_network_and_only_downloads_ask_the_proxy(new_cluster):
    asked = []
    with socket.create_server(("127.0.0.1", 0)) as proxy:

        def refuse_all():
            while True:
                try:
                    connection, _ = proxy.accept()
                except OSError:
                    return
                with connection:
                    asked.append(connection.recv(4096).split()[1].decode())

        threading.Thread(target=refuse_all, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
        proxied = {spelling: address for name in names for spelling in (name, name.upper())}
        cluster = new_cluster()
        cluster.run("prefetch")
        cluster.env |= proxied | {"no_proxy": "", "NO_PROXY": "", "HF_ENDPOINT": "https://hub.invalid"}
        assert streamed_text(cluster.up())
        assert cluster.run("ctl", "logs", "chat").stdout
    assert set(asked) == {"hub.invalid:443"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
@pytest.mark.long
def test_a_full_disk_is_named_and_loses_nothing(new_cluster, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    try:
        cluster = new_cluster(state_dir=str(disk))
        cluster.start_server()
        cluster.run("ctl", "keys", "create", "before")
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)
        assert "is full" in cluster.run("ctl", "keys", "create", "during", status=1).stderr
        assert (
            "is full"
            in cluster.run("up", "--dir", disk / "more", "--no-model", *_free_ports(), status=1).stderr
        )
        (disk / "filler").unlink()
        cluster.run("ctl", "keys", "create", "after")
        assert [key["name"] for key in cluster.ctl("keys", "list")] == ["before", "after"]
        cluster.kill("server")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def _free_ports():
    return [f"--{name}=127.0.0.1:{free_port()}" for name in ("listen", "admin-listen", "agent-listen")]


@pytest.mark.long
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_outside_the_checkout_gives_a_working_up(new_cluster, tmp_path, form):
    def run(*command):
        subprocess.run(command, cwd=source, check=True, env=os.environ | {"UV_SYSTEM_CERTS": "1"})

    uv, source = find_uv_bin(), tmp_path / "source"
    leave = shutil.ignore_patterns(".venv", ".git", "__pycache__", ".*_cache")
    shutil.copytree(ROOT, source, ignore=leave)
    if form == "wheel":
        run(uv, "build", "-q", "--wheel", "--python", sys.executable, "--out-dir", tmp_path)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "test")
        requirement = f"git+file://{source}"
    run(uv, "venv", "-q", "--python", sys.executable, tmp_path / "env")
    run(uv, "pip", "install", "-q", "--python", tmp_path / "env", requirement)
    shutil.rmtree(source)
    cluster = new_cluster()
    assert streamed_text(cluster.up(program=[tmp_path / "env" / "bin" / "llmgw"]))
