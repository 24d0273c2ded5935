"""A model's `env` and `adapters`, from the file to the real llama.cpp."""

import json

import psutil
import pytest

from tests.artifacts.models import save_gguf_adapter
from tests.support.cluster import QUICK_CHAT, Cluster

SECRET = "hunter2-of-the-engine"
SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("settings")
    adapters = {
        name: f"file:{save_gguf_adapter(folder / f'{seed}.gguf', SMOLLM2, seed=seed)}"
        for seed, name in enumerate(["sql, v2", "legal"])
    }
    with Cluster(folder / "cluster", shared_cache) as cluster:
        cluster.start()
        model = {"name": "chat", "source": QUICK_CHAT, "context": 512, "slots": 1, "engine": "llamacpp"}
        cluster.apply(model | {"args": "--threads=1", "env": {"TOKEN": SECRET}, "adapters": adapters})
        yield cluster


def test_each_adapter_answers_by_its_own_name_and_leaves_the_model_as_it_was(cluster):
    def text(model):
        prompt = "The capital of France is"
        return cluster.client().completions.create(model=model, prompt=prompt, max_tokens=6, temperature=0)

    names = ["chat", "legal", "sql, v2"]
    first = [text(name).choices[0].text for name in names]
    assert "Paris" in first[0]
    assert len(set(first)) == 3
    assert [text(name).choices[0].text for name in reversed(names)] == first[::-1]
    assert sorted(model.id for model in cluster.client().models.list()) == names


def test_the_model_never_goes_on_from_a_prompt_that_an_adapter_computed(cluster):
    asked = {
        "messages": [{"role": "user", "content": "Name three rivers."}],
        "max_tokens": 12,
        "temperature": 0,
    }
    client, answers = cluster.client(), []
    for earlier in ("chat", "legal"):
        client.chat.completions.create(model=earlier, **asked)
        answers.append(client.post("/messages", body=asked | {"model": "chat"}, cast_to=object)["content"])
    assert answers[0] == answers[1]


def test_the_engine_has_the_variable_and_nothing_else_shows_it(cluster):
    assert psutil.Process(cluster.engine_pid()).environ()["TOKEN"] == SECRET
    shown = [cluster.ctl(what) for what in ("models", "replicas", "events", "operations")]
    shown += [cluster.run("ctl", "export").stdout, cluster.run("ctl", "logs", "chat").stdout]
    shown += [cluster.run("ctl", "apply", "-f", cluster.folder / "models.yaml", "--dry-run", "--json").stdout]
    assert SECRET not in json.dumps(shown)
    holders = [
        path.relative_to(cluster.folder)
        for path in cluster.folder.rglob("*")
        if path.is_file() and path.stat().st_size < 2**26 and SECRET.encode() in path.read_bytes()
    ]
    # The store and the replica's private folder have it. Temporal's database and the gateway's table do not.
    assert {path.parts[0] if path.name != "spec.json" else path.name for path in holders} == {
        "models.yaml",
        "store",
        "spec.json",
    }
    temporal = b"".join(path.read_bytes() for path in cluster.folder.glob("temporal/**/*.db*"))
    assert b'"has_env":true' in temporal
