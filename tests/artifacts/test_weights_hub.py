"""`hf:` sources, against the stand-in Hub."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from llmgw.artifacts import pins, weights
from llmgw.artifacts.cache import Cache
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Shape
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable
from tests.artifacts.models import ignore, save_gguf, save_llama
from tests.artifacts.pinning import examine
from tests.support.hub import TOKEN, StandInHub


@pytest.fixture
def model(hub, tmp_path):
    path = save_gguf(tmp_path / "repo/m-Q8_0.gguf", values=2**20)
    hub.add("org/model", path.parent)
    return path


def served_bytes(cache, pinned, on_transfer=ignore):
    (blob,) = weights.prepare(cache, pinned, on_transfer).blobs
    return cache.path(blob.sha256).read_bytes()


def test_a_pin_names_the_commit_and_the_shape_and_downloads_no_weights(cache, hub, model):
    pinned = weights.pin(cache, "hf:org/model")
    assert pinned.source == f"hf:org/model@{hub.add('org/model', model.parent)}"
    assert (pinned.task, pinned.served_size) == ("generate", model.stat().st_size)
    assert pinned.shape.model_copy(update={"parameters": 0}) == Shape(
        architecture="llama",
        layers=3,
        hidden_size=96,
        heads=6,
        kv_heads=2,
        head_size=16,
        vocabulary=50,
        max_context=1024,
    )
    assert hub.starts(model.name) == []
    hub.requests.clear()
    assert weights.pin(cache, pinned.source) == pinned
    assert hub.requests == []

    save_gguf(model)
    commit = hub.add("org/model", model.parent)
    assert weights.pin(cache, "hf:org/model").source.endswith(commit)


def test_a_mirror_that_lists_only_main_serves_its_commit_and_no_earlier_one(cache, hub, model):
    hub.lists_commits = False
    pinned = weights.pin(cache, "hf:org/model")
    assert served_bytes(cache, pinned) == model.read_bytes()

    save_gguf(model)
    hub.add("org/model", model.parent)
    with pytest.raises(NotFound, match=pinned.source.removeprefix("hf:")):
        examine(cache, pinned.source)


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (["m.gguf"], "", "m.gguf"),
        (["m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-Q2_K.gguf"], "", "m-Q4_K_M.gguf"),
        (["m.q4_k.gguf", "m.q4_k_m.gguf", "m.iq4_k.gguf"], ":Q4_K", "m.q4_k.gguf"),
        (["m-bf16.gguf", "m-f16.gguf"], ":f16", "m-f16.gguf"),
        (["m-UD-Q4_K_XL.gguf", "m-Q4_K_XL.gguf"], ":UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (["Q6_K/m.gguf", "Q8_0/m.gguf"], ":Q6_K", "Q6_K/m.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], ":b-Q8_0", "b-Q8_0.gguf"),
    ],
)
def test_the_quantisation_chooses_the_file(cache, hub, tmp_path, files, quant, chosen):
    for name in files:
        save_gguf(tmp_path / "repo" / name)
    commit = hub.add("org/model", tmp_path / "repo")
    assert [file.name for file in examine(cache, f"hf:org/model@{commit}{quant}").files] == [chosen]


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_with_no_clear_choice_the_refusal_lists_the_choices(cache, hub, tmp_path, quant):
    for name in ("m-Q2_K.gguf", "m-IQ3_XXS.gguf"):
        save_gguf(tmp_path / "repo" / name)
    hub.add("org/model", tmp_path / "repo")
    with pytest.raises(Refused, match="one of IQ3_XXS, Q2_K"):
        examine(cache, f"hf:org/model{quant}")


def test_a_split_model_is_served_whole_or_not_at_all(cache, hub, tmp_path):
    folder = save_gguf(tmp_path / "repo/Q8_0/m-Q8_0.gguf", parts=5).parent
    hub.add("org/model", folder.parent)
    served = weights.prepare(cache, weights.pin(cache, "hf:org/model:q8_0"), ignore)
    assert served.entry == "m-Q8_0-00001-of-00005.gguf"
    received = {blob.name: cache.path(blob.sha256).read_bytes() for blob in served.blobs}
    assert received == {path.name: path.read_bytes() for path in folder.iterdir()}

    (folder / "m-Q8_0-00004-of-00005.gguf").unlink()
    hub.add("org/model", folder.parent)
    with pytest.raises(BadInput, match=r"lacks Q8_0/m-Q8_0-00004-of-00005.gguf"):
        weights.pin(cache, "hf:org/model")


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ("hf:org/other", NotFound, "no org/other.*HF_TOKEN"),
        ("hf:org/model@refs/pr/1x", NotFound, "no revision refs/pr/1x"),
        ("org/model", BadInput, "hf:ORG/REPO"),
    ],
)
def test_an_unknown_source_is_refused_and_leaves_nothing(cache, model, source, kind, words):
    with pytest.raises(kind, match=words):
        weights.pin(cache, source)
    assert not cache.root.exists()


@pytest.mark.parametrize("access", ["gated", "private"])
def test_the_token_opens_a_closed_model_and_goes_only_to_the_hub(cache, hub, model, monkeypatch, access):
    hub.add("org/model", model.parent, access)
    with pytest.raises(Refused, match=r"gated.*set HF_TOKEN in the environment of the llmgw server"):
        weights.pin(cache, "hf:org/model")
    monkeypatch.setenv("HF_TOKEN", TOKEN + "\n")
    assert served_bytes(cache, weights.pin(cache, "hf:org/model")) == model.read_bytes()
    assert {request.authorization for request in hub.requests if request.to_storage} == {None}
    assert not any(TOKEN.encode() in path.read_bytes() for path in cache.root.rglob("*.json"))


def test_a_mangled_token_is_not_shown(cache, model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\nmore")
    with pytest.raises(BadInput) as refusal:
        weights.pin(cache, "hf:org/model")
    assert "secret" not in str(refusal.value)


def test_downloads_go_through_the_proxy(cache, hub, model, monkeypatch):
    with StandInHub() as unused:
        monkeypatch.setenv("HF_ENDPOINT", unused.url)
        monkeypatch.setenv("HTTP_PROXY", hub.url)
        assert served_bytes(cache, weights.pin(cache, "hf:org/model")) == model.read_bytes()
        assert unused.requests == []


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr(pins, "RETRY_WAITS", (0, 0))


def test_a_slow_hub_is_waited_for(cache, hub, model):
    weights.pin(cache, "hf:org/model")
    save_gguf(model)
    commit, hub.delay = hub.add("org/model", model.parent), 3.2
    assert weights.pin(cache, "hf:org/model").source.endswith(commit)


@pytest.mark.parametrize("outage", [503, 429, "silent"])
def test_a_hub_that_fails_is_no_reason_to_keep_an_old_commit(
    cache, hub, model, monkeypatch, no_waits, outage
):
    pinned = weights.pin(cache, "hf:org/model")
    monkeypatch.setattr(pins, "COMMIT_SECONDS", 0.3)
    hub.outage = outage
    with pytest.raises(Unavailable, match="name a cached commit"):
        weights.pin(cache, "hf:org/model")
    assert weights.pin(cache, pinned.source) == pinned


def test_a_short_fault_of_the_hubs_is_ridden_out(cache, hub, model, monkeypatch):
    hub.outage = 503
    monkeypatch.setattr(
        pins, "time", SimpleNamespace(monotonic=float, sleep=lambda _: setattr(hub, "outage", None))
    )
    assert weights.pin(cache, "hf:org/model").files


@pytest.mark.parametrize("outage", [403, 200, "closed"])
def test_a_site_that_is_cut_off_gets_the_cached_commit_and_is_told(cache, hub, model, no_waits, outage):
    pinned, said = weights.pin(cache, "hf:org/model"), []
    if outage == "closed":
        hub.close()
    hub.outage = outage
    assert weights.pin_model(cache, ModelSpec(name="m", source="hf:org/model"), said.append) == pinned
    assert f"stays at the cached commit, {pinned.source}" in said[0]


def test_with_no_earlier_pin_an_outage_is_a_passing_fault(cache, hub, model, no_waits):
    hub.outage = 503
    with pytest.raises(Unavailable):
        weights.pin(cache, "hf:org/model")


def test_the_hubs_own_refusal_is_not_hidden_by_an_earlier_pin(cache, hub, model):
    weights.pin(cache, "hf:org/model")
    hub.add("org/model", model.parent, "private")
    with pytest.raises(NotFound):
        weights.pin(cache, "hf:org/model")


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_cancelled_download_resumes_where_it_was(cache, hub, model, honours_range):
    hub.honours_range = honours_range
    pinned = weights.pin(cache, "hf:org/model")
    stall = hub.stall(model.name, after=1_500_000)

    def cancel(transfer):
        if transfer.done == stall.after:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        weights.prepare(cache, pinned, cancel)
    stall.release()
    seen = []
    assert served_bytes(cache, pinned, seen.append) == model.read_bytes()
    assert hub.starts(model.name) == [0, stall.after]
    assert (min(transfer.done for transfer in seen), seen[-1].done) == (stall.after, model.stat().st_size)


def test_a_dropped_connection_is_taken_up_again_within_the_call(cache, hub, model):
    pinned = weights.pin(cache, "hf:org/model")
    stall = hub.stall(model.name, after=1_500_000)
    received = served_bytes(cache, pinned, lambda t: t.done == stall.after and stall.release(cut=True))
    assert received == model.read_bytes()
    assert hub.starts(model.name) == [0, stall.after]


def test_weights_that_differ_from_their_digest_are_not_served(cache, model):
    pinned = weights.pin(cache, "hf:org/model")
    model.write_bytes(model.read_bytes()[:-4] + b"oops")
    with pytest.raises(Unavailable, match="wrong sha256"):
        weights.prepare(cache, pinned, ignore)


def test_settings_that_differ_from_their_digest_are_not_pinned(cache, hub, tmp_path):
    config = save_llama(tmp_path / "repo") / "config.json"
    hub.add("org/model", config.parent)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 6000.0}))
    with pytest.raises(Unavailable, match=r"config.json .* wrong digest"):
        examine(cache, "hf:org/model")


def test_a_model_is_converted_once_and_a_moved_cache_serves_it_with_no_hub(cache, hub, tmp_path):
    hub.add("org/model", save_llama(tmp_path / "repo", shards=2))
    pinned, seen = weights.pin(cache, "hf:org/model"), []
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: weights.prepare(cache, pinned, seen.append), range(3)))
    (blob,) = results[0].blobs
    assert results == [results[0]] * 3
    assert pinned.served_size < blob.size < pinned.served_size + 20_000
    assert "converting hf:org/model" in {transfer.what for transfer in seen}

    hub.close()
    moved, seen = Cache(cache.root.rename(tmp_path / "another site")), []
    assert weights.prepare(moved, weights.pin(moved, "hf:org/model"), seen.append) == results[0]
    assert seen == []
    assert not any(str(tmp_path) in path.read_text() for path in moved.root.rglob("*.json"))
