"""Real engines on a real GPU: `make test-gpu`."""

import os

import psutil
import pytest

from llmgw.host.nvidia import Fault, Smi
from tests.support.cluster import CHAT, EMBED, Cluster
from tests.support.waiting import until

INSTALL, LOAD = 7200, 1800


def cards():
    reading = Smi(None).read(60)
    if isinstance(reading, Fault) or not reading.cards:
        why = reading if isinstance(reading, Fault) else "it has no nvidia-smi"
        pytest.exit(f"`make test-gpu` needs an NVIDIA GPU, and this machine shows none: {why}", returncode=1)
    return reading.cards


def on_gpus():
    return {pid: card.gpu.uuid for card in cards() for pid, _ in card.processes}


def used():
    return sum(card.used_memory or 0 for card in cards())


@pytest.fixture(scope="module")
def started(tmp_path_factory, shared_cache):
    cards()
    with Cluster(tmp_path_factory.mktemp("gpu"), shared_cache, github="https://github.com") as cluster:
        yield cluster.start()


@pytest.fixture(params=["llamacpp", "vllm", "sglang"])
def engine(request, started):
    def settled():
        view = started.node("n1")["engines"].get(request.param)
        return view if view and view["state"] != "installing" else None

    view = until(settled, f"the install of {request.param}", INSTALL)
    assert view["state"] == "ready", view
    return request.param


@pytest.fixture
def cluster(started):
    """Each test ends by showing that a stop gives the memory back."""
    before = used()
    yield started
    for model in started.get("/models"):
        started.run("ctl", "scale", model["name"], 0, "--no-wait")
    until(lambda: all(r["state"] == "failed" for r in started.get("/replicas")), "every stop", 300)
    assert used() - before < 2**30


def serve(cluster, engine, sources, **profile):
    profiles = [{"engine": engine, "gpus": 1, **profile}]
    models = [
        {"name": name, "source": source, "context": 256, "profiles": profiles}
        for name, source in sources.items()
    ]
    cluster.apply(*models, flags=["--no-wait"])
    for name in sources:
        until(
            lambda name=name: cluster.replicas(name, "serving") or cluster.replicas(name, "failed"),
            name,
            LOAD,
        )
        assert cluster.replicas(name, "serving"), cluster.replicas(name)
    return [cluster.replicas(name, "serving")[0]["shards"][0] for name in sources]


def test_an_engine_installs_and_answers_from_the_gpu_without_root(engine, cluster):
    name = f"org/{engine}:whole"
    (shard,) = serve(cluster, engine, {name: CHAT})
    answer = cluster.client().completions.create(
        model=name, prompt="The capital of France is", max_tokens=8, temperature=0
    )
    assert "Paris" in answer.choices[0].text
    leader = psutil.Process(shard["pid"])
    assert leader.uids().real != 0
    assert {each.pid for each in (leader, *leader.children(recursive=True))} & on_gpus().keys()


def test_two_small_models_share_one_gpu(engine, cluster):
    chat, other = f"{engine}-chat", f"{engine}-other"
    # SGLang cannot pool as this embedding model needs.
    embeds = engine != "sglang"
    first, second = serve(cluster, engine, {chat: CHAT, other: EMBED if embeds else CHAT}, gpu_memory="4GiB")
    assert first["gpus"] == second["gpus"]
    assert cluster.answers(chat)
    if embeds:
        assert len(cluster.client().embeddings.create(model=other, input="Hi").data[0].embedding) == 384
    else:
        assert cluster.answers(other)
    for shard in (first, second):
        sizes = [size for card in cards() for pid, size in card.processes if os.getpgid(pid) == shard["pid"]]
        assert sum(size or 0 for size in sizes) < 5 * 2**30
