"""A whole cluster that release 0.1.0 made, with work under way, is taken over by this one."""

import os
import subprocess

import pytest

from llmgw import __version__
from tests.support import first_release
from tests.support.cluster import LLMGW, QUICK_CHAT, chat_model, free_port
from tests.support.load import steady_load
from tests.support.room import Room, prefetch, use_red_hats_sudo_path
from tests.support.site_slurm import job_state
from tests.support.slurm_room import began, boot_with_gpus, end, set_up_slurm, submit
from tests.support.waiting import until

AGENT = "$(systemctl show -p MainPID --value llmgw-agent)"
UNDER_WAY = ["hold/rack:r1", "drain/g1", "slurm/g2", "install/g3/llamacpp"]


@pytest.fixture
def room(lab, tmp_path, shared_cache):
    # Apart, so that the other tests never meet what that release stored.
    cache, old = shared_cache / "first-release", first_release.check_out(tmp_path / "old")
    (models := tmp_path / "models.yaml").write_text(f"models: [{{name: chat, source: '{QUICK_CHAT}'}}]")
    environment = os.environ | old | {"LLMGW_CACHE": str(cache)}
    (config := tmp_path / "prefetch.yaml").write_text(f"github: http://127.0.0.1:{free_port()}")
    subprocess.run([*LLMGW, "prefetch", "-f", models, "--config", config], env=environment, check=True)
    prefetch(cache)
    hosts = boot_with_gpus(lab, tmp_path, "g1", "g2", "g3")
    with lab.inside(), Room(lab, cache) as room:
        room.hosts, room.this_release = {host.name: host for host in hosts}, dict(room.env)
        room.env |= old
        room.start(nodes=())
        yield room


def states(room):
    return [room.admin.get(f"/operations/{id}")["state"] for id in UNDER_WAY]


def releases(room):
    return {node["release"].partition("-")[0] for node in room.get("/nodes")}


def engines(room):
    return {each["shards"][0]["node"]: each["shards"][0]["pid"] for each in room.replicas(state="serving")}


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_hold_a_drain_a_lend_and_an_install_carry_on_and_then_the_nodes_upgrade(room):
    head, g1, g2, g3 = room.hosts.values()
    room.add(head, "--no-serve", "--no-node-exporter")
    room.add(g1, g2, "--no-node-exporter")
    room.run("ctl", "label", "g1", "llmgw.io/rack=r1")
    room.apply(chat_model(replicas=2))
    set_up_slurm(room)
    old_engines, job = engines(room), submit(room, "g2")
    assert set(old_engines) == {"g1", "g2"}

    # The replicas have nowhere to go until g3 has its engine.
    room.run("ctl", "cordon", "g2")
    room.run("ctl", "facility", "hold", "rack:r1", "--drain", "--reason", "new PDU", "--no-wait")
    room.run("ctl", "drain", "g1", "--no-wait")
    room.run("ctl", "slurm", "lend", "g2", "--no-wait")
    room.run("ctl", "uncordon", "g2")
    room.add(g3, "--no-node-exporter", "--no-wait")
    until(lambda: room.node("g3"), "g3 to join", 300)
    g3.run(f"kill -STOP {AGENT}")
    assert (states(room), releases(room)) == (["running"] * 4, {"0.1.0"})

    with steady_load(room, 1):
        room.kill("server")
        room.env = room.this_release
        room.start_server()
        assert (states(room), engines(room)) == (["running"] * 4, old_engines)
        g3.run(f"kill -CONT {AGENT}")
        for id in [*UNDER_WAY, f"onboard/{g3.address}"]:
            room.run("ctl", "operations", id)
    assert room.admin.get("/operations/hold/rack:r1")["step"].endswith("g1 (its agent is too old)")
    until(lambda: began(room, job), "the job")
    serving = room.replicas(state="serving")
    assert [each["shards"][0]["node"] for each in serving] == ["g3", "g3"]

    use_red_hats_sudo_path(g1)
    assert "command not found" in g1.ssh("sudo llmgw --version").stderr
    # The onboarding of g3 began again on the new server, which installed its own release.
    assert "3 upgraded, 1 had the release already" in room.run("node", "upgrade", "--all").stderr
    assert releases(room) == {__version__}
    assert __version__ in g1.ssh("sudo llmgw --version").stdout
    assert [each["shards"] for each in room.replicas()] == [each["shards"] for each in serving]
    assert job_state(head, job) == "RUNNING"
    end(room, job)
    room.run("ctl", "slurm", "reclaim", "g2")
    room.run("ctl", "facility", "release", "rack:r1")
    held = room.run("ctl", "facility", "hold", "rack:r1", "--drain")
    assert held.stderr.strip().endswith("on its 1 node")
    assert room.answers()
