import pytest

from llmgw.engines.launch import Setting
from llmgw.engines.registry import ENGINES
from llmgw.proto.calls import Rendezvous, ShardSpec
from llmgw.proto.models import ModelSpec, Profile
from llmgw.util.errors import BadInput

MEETING = Rendezvous(host="fd00::1", port=61000, own_address="fd00::2")
SETTING = Setting(
    "/e/bin/x",
    "/w",
    "/h",
    gpus=["GPU-a"],
    gpu_size=80 * 2**30,
    port=61020,
    interface="ib0",
    cuda_home="/e/cuda",
)


def check(profile, **model):
    ENGINES[profile.engine].command.check(ModelSpec(name="m", source="hf:org/model", **model), profile)


def launch(engine, task="generate", rank=0, **profile):
    profile = Profile(engine=engine, **profile)
    check(profile)
    times = {"load_timeout": 1, "backoff": 1, "finish_streams": 1}
    place = {"node": "n", "gpus": [0], "rank": rank, "rendezvous": MEETING if profile.nodes > 1 else None}
    shard = ShardSpec(replica="r", model="-a:b", task=task, context=64, profile=profile, **times, **place)
    return ENGINES[engine].command.launch(shard, SETTING)


@pytest.mark.parametrize(
    ("engine", "profile", "words"),
    [
        ("vllm", {"gpu_memory": "20GiB"}, "--gpu-memory-utilization 0.2375"),
        ("vllm", {"gpu_memory": "20GiB", "gpus": 2}, "--gpu-memory-utilization 0.2250"),
        ("vllm", {"gpu_memory": "80GiB"}, "--gpu-memory-utilization 0.9500"),
        ("vllm", {"nodes": 2, "gpus": 8}, "--tensor-parallel-size 8 --pipeline-parallel-size 2"),
        ("vllm", {"nodes": 2, "gpus": 8, "args": ["-tp", "16"]}, "size 16 --pipeline-parallel-size 1"),
        ("sglang", {"nodes": 2, "gpus": 8, "args": ["--pp-size=4"]}, "--tp-size 4 --pp-size 4"),
        ("vllm", {"gpus": 8, "args": ["-dp", "4"]}, "--tensor-parallel-size 2 --pipeline-parallel-size 1"),
        ("vllm", {"nodes": 2, "gpus": 8, "args": ["-dp", "16"]}, "size 1 --pipeline-parallel-size 1"),
        ("vllm", {"nodes": 2, "gpus": 8, "args": ["-dp", "2"]}, "--data-parallel-rpc-port 61001"),
        ("sglang", {"gpus": 8, "args": ["--dp", "2"]}, "--tp-size 4 --pp-size 1"),
        ("sglang", {"nodes": 2, "gpus": 8, "args": ["--dp", "4", "--enable-dp-attention"]}, "--tp-size 16"),
        ("sglang", {"nodes": 2, "gpus": 8, "args": ["--attn-dp-size", "4"]}, "--tp-size 16"),
        ("sglang", {"nodes": 2, "rank": 1}, "--node-rank 1 --dist-init-addr [fd00::1]:61000"),
        ("sglang", {}, "--dist-init-addr 127.0.0.1:61020"),
        ("sglang", {"task": "embed"}, "--is-embedding"),
        ("vllm", {"task": "rerank"}, "--runner pooling"),
        ("llamacpp", {"task": "rerank"}, "--rerank --batch-size 64"),
    ],
)
def test_the_command_line_follows_the_profile(engine, profile, words):
    assert words in " ".join(launch(engine, **profile).command)


@pytest.mark.parametrize(
    ("engine", "profile", "words"),
    [
        ("vllm", {"args": ["--hos=0.0.0.0"]}, "--host"),
        ("vllm", {"args": ["--api_key", "k"]}, "--api-key"),
        ("vllm", {"args": ["-n2"]}, "use `nodes`"),
        ("vllm", {"args": ["--gpu-memory-utilization", "1"], "gpu_memory": "1GiB"}, "share"),
        ("vllm", {"args": ["-tp", "3"], "gpus": 2}, "must take 2"),
        ("vllm", {"args": ["-pp", "0"]}, "above 0"),
        ("vllm", {"args": ["-dp", "3"], "gpus": 8}, "must take 8"),
        ("vllm", {"args": ["--data-parallel-rank", "1"]}, "only --data-parallel-size"),
        ("vllm", {"gpus": 0}, "needs a GPU"),
        ("sglang", {"args": ["--model", "x"]}, "use `source`"),
        ("sglang", {"args": ["--config", "x.yaml"]}, "--config"),
        ("sglang", {"args": ["--dp-size", "2"], "nodes": 2}, "use `replicas`"),
        ("llamacpp", {"nodes": 2}, "one node"),
    ],
)
def test_args_cannot_take_over_what_llmgw_sets(engine, profile, words):
    with pytest.raises(BadInput, match=words):
        check(Profile(engine=engine, **profile))


@pytest.mark.parametrize(("share", "static"), [(4, 2), (20, 15), (70, 63)])
def test_sglang_keeps_room_to_work_in_within_its_share(share, static):
    assert launch("sglang", gpu_memory=f"{share}GiB").share_of_free[1] == static * 2**30


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_finds_its_installs_compilers_before_the_nodes(engine):
    env = launch(engine).env
    assert (env["PATH"].split(":")[0], env["CUDA_HOME"]) == ("/e/bin", "/e/cuda")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_other_args_come_last(engine):
    args = ["--dtype", "half", "--model-impl=transformers", "--allowed-media-domains", "images.example"]
    assert launch(engine, args=args).command[-5:] == args
