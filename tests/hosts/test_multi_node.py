"""One replica on two machines, over stand-ins for vLLM and nvidia-smi. The tests build on each other."""

import json

import pytest

from llmgw.artifacts import weights
from llmgw.artifacts.cache import Cache
from tests.support import gpu_engine, nvidia
from tests.support.cluster import CHAT
from tests.support.hosts import Lab
from tests.support.room import room_in
from tests.support.waiting import until

DATA = "/var/lib/llmgw-agent"
PROFILE = {"engine": "vllm", "nodes": 2, "gpus": 3}


@pytest.fixture(scope="module")
def room(hosts_root, tmp_path_factory, shared_cache):
    cache = Cache(shared_cache)
    weights.prepare(cache, weights.pin(cache, CHAT), lambda _: None, "vllm")
    with Lab(tmp_path_factory.mktemp("ranks")) as lab:
        for number, host in enumerate(lab.boot("n1", "n2"), 1):
            for path, text in gpu_engine.files("/opt/llmgw/current/bin/python", "/opt/engine").items():
                host.write(path, text, 0o755)
            host.write("/usr/bin/nvidia-smi", nvidia.script(nvidia.gpus(3, machine=number)), 0o755)
            for adapter in ("mlx5_0", "mlx5_1"):
                host.write(f"/opt/ib/{adapter}/ports/1/state", "4: ACTIVE")
                host.write(f"/opt/ib/{adapter}/ports/1/link_layer", "InfiniBand")
            host.run("mkdir -p /opt/ib/mlx5_0/device/net/ib0; ip link add ib0 link eth0 type macvlan")
            host.run(f"ip address add 10.78.0.{number}/24 dev ib0; ip link set ib0 up")
        with room_in(lab, shared_cache, timings={"replica_retry": "1s"}) as room:
            flags = [
                "--vllm-bin",
                "/opt/engine/bin/vllm",
                "--fabric",
                "ib-a:mlx5_0,mlx5_1",
                "--ib-root",
                "/opt/ib",
            ]
            flags += ["--disable-engine", "sglang", "--disable-engine", "llamacpp", "--no-node-exporter"]
            room.add(*lab.hosts, *flags)
            yield room


def serving(room):
    """The replica's id, and the host and the engine's pid of each rank."""
    (replica,) = room.replicas(state="serving")
    hosts = {host.name: host for host in room.lab.hosts}
    return replica["id"], [(hosts[shard["node"]], shard["pid"]) for shard in replica["shards"]]


def engine_processes(host):
    return set(
        host.run("grep -ls ^Uid:.$(id -u llmgw-engine) /proc/[0-9]*/status", check=False).stdout.split()
    )


def test_two_ranks_meet_on_their_fabric_and_serve_as_a_user_who_can_read_no_secret(room):
    room.apply({"name": "chat", "source": CHAT, "context": 1024, "profiles": [PROFILE]})
    assert room.answers()
    id, ranks = serving(room)
    for rank, (host, pid) in enumerate(ranks):
        launch = json.loads(host.read(f"{DATA}/replicas/{id}/run/launch.json"))
        meeting = f"--node-rank {rank} --master-addr 10.78.0.{ranks[0][0].name[1]} --master-port 61000"
        assert meeting in " ".join(launch["argv"])
        wanted = {"NCCL_SOCKET_IFNAME": "=ib0", "GLOO_SOCKET_IFNAME": "ib0", "NCCL_IB_HCA": "=mlx5_0,mlx5_1"}
        assert wanted.items() <= launch["env"].items()
        uuids = [gpu.uuid for gpu in nvidia.gpus(3, machine=int(host.name[1]))]
        assert launch["env"]["CUDA_VISIBLE_DEVICES"].split(",") == uuids
        assert f"/proc/{pid}/status" in engine_processes(host)
        readable = (
            f"nsenter -m -t {pid} setpriv --reuid llmgw-engine --regid llmgw-engine --clear-groups test -r"
        )
        files = [
            "pki/tls.key",
            "ledger.json",
            f"replicas/{id}/spec.json",
            f"replicas/{id}/weights/config.json",
        ]
        assert [host.run(f"{readable} {DATA}/{file}", check=False).returncode for file in files] == [
            1,
            1,
            1,
            0,
        ]


@pytest.mark.parametrize("loss", ["rank 1's engine", "rank 0's runner", "rank 1's machine"])
def test_a_lost_rank_takes_the_other_along_and_the_replica_comes_back_whole(room, loss):
    old, ranks = serving(room)
    before = {host: engine_processes(host) for host, _ in ranks}
    assert [len(found) for found in before.values()] == [2, 2]
    host, pid = ranks[int(loss[5])]
    if "engine" in loss:
        host.run(f"kill -KILL {pid}")
    elif "runner" in loss:
        host.run(f"kill -KILL {json.loads(host.read(f'{DATA}/replicas/{old}/status.json'))['runner_pid']}")
    else:
        # It comes back with no address on the fabric, so the ranks must meet on the other network.
        host.reboot()
        del before[host]
    until(lambda: [r for r in room.replicas(state="serving") if r["id"] != old], "a new replica")
    until(room.answers, "an answer")
    assert not any(found & engine_processes(host) for host, found in before.items())


def test_a_stop_keeps_every_rank_until_the_open_requests_have_ended_and_then_leaves_nothing(room):
    id, ((leader, _), (follower, _)) = serving(room)
    script = {"fake": {"gate": "go"}}
    stream = room.client().completions.create(model="chat", prompt="Hi", stream=True, extra_body=script)
    next(stream)
    room.run("ctl", "scale", "chat", 0, "--no-wait")
    until(lambda: '"stopping"' in leader.read(f"{DATA}/replicas/{id}/status.json"), "rank 0 to stop")
    assert id not in json.loads(follower.read(f"{DATA}/ledger.json"))["stopped"]
    leader.run(f"touch {DATA}/replicas/{id}/run/go")
    assert list(stream)[-1].choices[0].finish_reason == "stop"
    until(lambda: not room.replicas(), "the replica's end")
    for host in (leader, follower):
        assert not engine_processes(host)
        assert not json.loads(host.read(f"{DATA}/ledger.json"))["replicas"]


@pytest.mark.long
def test_a_machine_that_stays_off_keeps_no_gpu_of_the_other_reserved(room):
    room.run("ctl", "scale", "chat", 1)
    _, ((leader, _), (follower, _)) = serving(room)
    leader.halt(orderly=False)
    room.run("ctl", "scale", "chat", 0, "--no-wait")
    until(lambda: [shard["node"] for r in room.replicas() for shard in r["shards"]] == [leader.name])
    assert not engine_processes(follower)
