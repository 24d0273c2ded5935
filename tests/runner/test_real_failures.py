"""Failures of the real engines."""

import gguf
import pytest

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from tests.support.cluster import CHAT
from tests.support.real_engines import checkpoints, cpu
from tests.support.real_engines.node import cluster_with
from tests.support.waiting import until

pytestmark = pytest.mark.real


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_with_too_small_a_cache_says_so_once_and_leaves_its_whole_log(tmp_path):
    with cluster_with("vllm", tmp_path) as cluster:
        model = {"name": "m", "source": CHAT, "context": 8192}
        profile = {"engine": "vllm", "gpus": 1, "args": ["--kv-cache-memory-bytes", "20000000"]}
        cluster.apply(model | {"profiles": [profile]}, flags=["--no-wait"])
        (replica,) = until(lambda: cluster.replicas("m", "failed"), "the failure", 600)
        assert replica["restarts"] == 0
        row = cluster.run("ctl", "replicas").stdout.splitlines()[1]
        assert "KV cache too small" in row and "8192 tokens" in row and "Fix: lower `context`" in row
        assert "KV cache is needed" in replica["log_tail"].splitlines()[-1]
        until(lambda: not list(cluster.node_dir("n1").glob("replicas/*")), "the release")
        log = cluster.run("ctl", "logs", replica["id"]).stdout
        assert (
            log.index("Loading weights") < log.index("KV cache is needed") < log.index("See root cause above")
        )


@pytest.mark.sglang
def test_sglang_with_damaged_weights_says_so_once(site, tmp_path):
    (weights := tmp_path / "weights").mkdir()
    for file in checkpoints.download(CHAT).iterdir():
        (weights / file.name).write_bytes(
            file.read_bytes()[: 100_000 if file.suffix == ".safetensors" else None]
        )
    command = [
        cpu.program("sglang"),
        "-m",
        "sglang.launch_server",
        "--model-path",
        weights,
        "--host",
        "127.0.0.1",
    ]
    runner = site.prepare(
        command=list(map(str, command)), env=cpu.environment("sglang"), engine="sglang"
    ).start()
    status = until(lambda: (now := runner.status) and now.state != "loading" and now, "the failure", 600)
    assert (status.state, status.failure) == ("failed", "node")
    assert status.detail.startswith("the weights are damaged")


def test_llamacpp_names_an_unknown_architecture_and_a_bad_value(site, tmp_path, shared_cache):
    llama_server = (
        conda.tool(Cache(shared_cache), ["llama.cpp 9222 cpu*"], lambda _: None) / "bin/llama-server"
    )
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "novel")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    command = [
        str(llama_server),
        "--offline",
        "--host",
        "engine.sock",
        "--model",
        str(tmp_path / "model.gguf"),
    ]
    for name, args, cause in [
        ("r1", [], "unknown model architecture: 'novel'. Fix: "),
        ("r2", ["--cache-type-k", "private"], "the value of --cache-type-k is missing or wrong. Fix: "),
    ]:
        status = site.prepare(name, command=command + args, engine="llamacpp").start().reaches("failed")
        assert (status.failure, status.restarts) == ("model", 0)
        assert status.detail.startswith(cause)
