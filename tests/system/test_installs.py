"""Real servers, agents, uv and Python. The wheels and nvidia-smi are stand-ins."""

import hashlib
import os
import subprocess

import pytest

from llmgw.agent.installs import Installs
from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.config import yamlfile
from llmgw.engines import cuda
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.waiting import until
from tests.support.wheels import BROKEN_KERNEL, Indexes

BALLAST = 8 * 2**20
VLLM = "/operations/install/n1/vllm"


@pytest.fixture
def indexes(tmp_path, shared_cache):
    shared = Cache(shared_cache)
    conda.fetch(shared, cuda.PYTHON, conda.host_platform(), lambda _: None)
    with Indexes(tmp_path) as server:
        yield server.stock(BALLAST)
    # The stand-in torch names this test's folder, so it is of no use afterwards.
    for path, content in server.files.items():
        if "/torch-" in path:
            shared.path(hashlib.sha256(content).hexdigest()).unlink(missing_ok=True)


def engine(cluster, name="vllm"):
    return cluster.node("n1").get("engines", {}).get(name, {})


def in_use(cluster, name="vllm"):
    installs = Installs(cluster.node_dir("n1"))
    return installs.prefix(name, installs.current()[name].prefix)


def reaches(cluster, state, name="vllm"):
    def there():
        view = engine(cluster, name)
        assert view.get("state") != "failed" or state == "failed", view
        return view.get("state") == state and view

    return until(there, f"{name} to be {state}", 200)


@pytest.mark.long
def test_an_install_outlives_its_server_and_its_agent_and_then_follows_the_operator_and_the_driver(
    new_cluster, indexes, tmp_path
):
    cards = gpus(2)
    cards[0].unlisted_memory = cards[1].unlisted_memory = 80000
    smi = NvidiaSmi(tmp_path / "nvidia-smi", cards)
    indexes.stall = "torch"
    cluster = new_cluster(engines={"vllm": {}}, **indexes.settings)
    cluster.start_server()
    cluster.issue("n1", own_cache=True, nvidia_smi=str(smi.path), disable_engines=["llamacpp"])
    umask = os.umask(0o077)
    cluster.start_agent("n1")
    os.umask(umask)

    until(lambda: engine(cluster), "the node")
    half = until(
        lambda: (t := (view := cluster.get(VLLM)).get("transfer")) and t["done"] > BALLAST / 3 and view,
        "bytes",
    )
    assert half["step"] == "fetching vllm 0.32.0 (cu13)" and half["transfer"]["total"] > BALLAST
    cluster.kill("server")
    indexes.asked.clear()
    indexes.go_on.set()
    cluster.start_server()
    until(lambda: list(cluster.node_dir("n1").glob("engines/vllm/0.32.0-*/*")), "the unpacking", 200)
    cluster.kill("n1")
    assert [start > BALLAST / 3 for _, start in indexes.asked] == [True]
    assert Installs(cluster.node_dir("n1")).current() == {}
    cluster.start_agent("n1")

    until(lambda: "waiting for one h100 GPU" in cluster.get(VLLM)["step"], "the wait for room", 200)
    assert indexes.proofs == []
    cards[1].unlisted_memory = 0
    smi.show(cards)
    view = reaches(cluster, "ready")
    assert (view["version"], view["build"], view["gpu_classes"]) == ("0.32.0", "cu13", ["h100"])
    assert indexes.proofs == [("2.13.0", cards[1].uuid)]
    first = in_use(cluster)
    assert [path for path in [first.parent, *first.rglob("*")] if not path.stat().st_mode & 0o004] == []

    assert "auto, cu13, cu129, none" in cluster.run("ctl", "engine-build", "n1", "vllm", "x", status=2).stderr
    view = cluster.ctl("engine-build", "n1", "vllm", "cu129")["view"]
    assert (view["state"], view["build"], view["chosen_by"]) == ("ready", "cu129", "admin")
    assert indexes.proofs[-1][0] == "2.13.0+cu129"
    for prefix, version in [(first, "0.32.0"), (in_use(cluster), "0.32.0+cu129")]:
        assert subprocess.check_output([prefix / "bin/vllm"], text=True, env={}).strip() == version

    cluster.run("ctl", "engine-build", "n1", "vllm", "auto")
    assert in_use(cluster) == first
    smi.driver = "570.86.15"
    smi.recover()
    until(lambda: engine(cluster)["build"] == "cu129", "the build for the older driver")
    assert "580" in cluster.run("ctl", "engine-build", "n1", "vllm", "cu13", status=1).stderr


@pytest.mark.long
def test_a_choice_redirects_an_install_and_one_that_fails_or_has_no_wheel_leaves_the_old_one_in_use(
    new_cluster, indexes, tmp_path
):
    smi = NvidiaSmi(tmp_path / "nvidia-smi", gpus(1))
    indexes.add(indexes.vllm("0.31.0", BROKEN_KERNEL))
    indexes.release("0.31.0", [])
    indexes.stall = "/torch-2.13.0-"
    cluster = new_cluster(engines={"vllm": {}, "sglang": {}}, **indexes.settings)
    cluster.start_server()
    cluster.issue("n1", nvidia_smi=str(smi.path), disable_engines=["llamacpp"])
    cluster.start_agent("n1")
    until(lambda: any(path.endswith("torch-2.13.0-py3-none-any.whl") for path, _ in indexes.asked), "torch")
    cluster.run("ctl", "engine-build", "n1", "vllm", "cu129")
    assert [version for version, _ in indexes.proofs] == ["2.13.0+cu129"]
    indexes.go_on.set()
    assert reaches(cluster, "ready", "sglang")["version"] == "0.5.23"
    assert os.access(in_use(cluster, "sglang") / "bin/sglang", os.X_OK)
    old = in_use(cluster)

    cluster.kill("n1")
    cluster.kill("server")
    cluster.settings["engines"]["vllm"] = {"by_gpu_class": {"h100": "0.31.0"}}
    cluster.config.write_text(yamlfile.dump(cluster.settings))
    cluster.start_server()
    view = reaches(cluster, "unsupported")
    assert "no CUDA 12.9 wheel" in view["detail"] and view["version"] == "0.32.0"
    cluster.run("ctl", "engine-build", "n1", "vllm", "auto", "--no-wait")
    cluster.start_agent("n1")
    view = reaches(cluster, "failed")
    assert "no kernel image" in view["detail"]
    assert (view["version"], view["build"], in_use(cluster)) == ("0.32.0", "cu129", old)


def test_prefetch_leaves_nothing_of_a_build_to_download(new_cluster, indexes, tmp_path):
    cluster, models = new_cluster(**indexes.settings), tmp_path / "models.yaml"
    models.write_text("models: []")
    prefetch = ["prefetch", "--no-bundle", "-f", models, "--engine"]
    assert "vllm:cu13" in cluster.run(*prefetch, "vllm:auto", status=2).stderr
    assert "vllm 0.32.0 (cu129)" in cluster.run(*prefetch, "vllm:cu129").stderr
    indexes.asked.clear()
    cluster.run(*prefetch, "vllm:cu129", "--glibc", "2.39")
    assert indexes.asked == []
