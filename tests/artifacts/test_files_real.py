"""Projectors, adapters, pooling and architectures, in real llama.cpp."""

import base64
import shutil
import struct

import numpy as np
import pytest

from llmgw.artifacts import weights
from llmgw.engines.llamacpp.architectures import known_by_build
from tests.artifacts import reference
from tests.artifacts.known_models import LLAMACPP_BUILDS, of_llamacpp
from tests.artifacts.models import LLAMA, ignore, lora_matrices, save_llama, save_peft, save_projector
from tests.artifacts.pinning import on_a_node, pin_model
from tests.artifacts.serving import llama_server, logprob_error
from tests.support.cluster import Cluster
from tests.support.waiting import until

pytestmark = pytest.mark.real


@pytest.mark.parametrize("build", LLAMACPP_BUILDS)
def test_the_table_of_architectures_is_current(build):
    assert known_by_build()[int(build)] == set(of_llamacpp(build)), (
        "run python -m tests.artifacts.known_models"
    )


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 16 / 8), ({"use_rslora": True, "lora_alpha": 2}, 2 / 8**0.5)]
)
def test_a_converted_adapter_predicts_like_the_merged_model(cache, tmp_path, settings, scale):
    base, adapter = save_llama(tmp_path / "base"), save_peft(tmp_path / "lora", **settings)
    pinned = pin_model(cache, f"file:{base}", adapters={"sql": f"file:{adapter}"})
    laid_out = on_a_node(cache, pinned, tmp_path / "node")
    config, plain = reference.load(base)
    merged = dict(plain)
    for (layer, module), (a, b) in lora_matrices(LLAMA, 8, 1).items():
        name = f"model.layers.{layer}.{module}.weight"
        merged[name] = plain[name] + scale * b @ a
    ids = np.random.default_rng(5).integers(0, 256, 40).tolist()
    flags = [
        "--lora",
        laid_out.adapters["sql"],
        "--cache-type-k",
        "f32",
        "--cache-type-v",
        "f32",
        "-fa",
        "off",
    ]
    with llama_server(laid_out.entry, *flags) as ask:
        assert logprob_error(ask, config, merged, ids) < 0.05
        assert logprob_error(ask, config, plain, ids) > 0.5


def picture(colour):
    """A square of one colour, as a BMP file in a data URL."""
    pixels = bytes(colour) * 32 * 32
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 32, 32, 1, 24)
    return "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()


@pytest.mark.long
def test_a_cluster_serves_a_projector_and_an_embedding_model_under_any_name(cache, shared_cache, tmp_path):
    folder = save_llama(tmp_path / "checkpoint", max_position_embeddings=1024)
    (blob,) = weights.prepare(cache, weights.pin(cache, f"file:{folder}"), ignore).blobs
    save_projector(tmp_path / "vision/eyes", LLAMA["hidden_size"])
    shutil.copy(cache.path(blob.sha256), tmp_path / "vision/not-an-mmproj")
    unseen = tmp_path / f"sha256-{blob.sha256}"
    embeds = {"name": "embeds", "source": f"shared:{unseen}", "task": "embed", "context": 256}
    with Cluster(tmp_path / "cluster", shared_cache) as cluster:
        cluster.start(["n1"])
        cluster.apply(embeds | {"replicas": 0})
        shutil.copy(cache.path(blob.sha256), unseen)
        cluster.ctl("scale", "embeds", "1")
        cluster.apply({"name": "sees", "source": f"file:{tmp_path}/vision"})
        client = cluster.client()

        def looks_at(colour):
            content = [{"type": "image_url", "image_url": {"url": picture(colour)}}]
            answer = client.chat.completions.create(
                model="sees",
                messages=[{"role": "user", "content": content}],
                max_tokens=1,
                logprobs=True,
                top_logprobs=5,
                logit_bias={"40": 100},
            )
            return [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs]

        red, blue = looks_at((0, 0, 255)), looks_at((255, 0, 0))
        assert looks_at((0, 0, 255)) == pytest.approx(red, abs=0.01)
        assert blue != pytest.approx(red, abs=0.01)

        until(lambda: cluster.replicas("embeds", "serving"), "the embedding model")
        (vector,) = client.embeddings.create(model="embeds", input="a rack").data
        assert len(vector.embedding) == LLAMA["hidden_size"]
