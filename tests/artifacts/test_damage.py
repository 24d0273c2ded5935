"""Cached files that are damaged, deleted, or looked at by other users."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from llmgw.artifacts import weights, weights_fetch
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.layout import lay_out
from llmgw.runner import weights as runner_weights
from llmgw.util.errors import NotFound, Refused
from tests.artifacts.models import LLAMA, ignore, save_gguf, save_llama, save_peft
from tests.artifacts.pinning import pin_model
from tests.support.rot import rot


def read(cache, served):
    return [cache.path(blob.sha256).read_bytes() for blob in served.all_blobs]


@pytest.fixture
def server(tmp_path):
    return Cache(tmp_path / "cache", tmp_path / "state/weights")


@pytest.mark.parametrize("engine", ["llamacpp", "vllm"])
def test_every_damaged_file_is_fetched_or_converted_again(cache, source_of, tmp_path, engine):
    lora = source_of(save_peft(tmp_path / "lora", LLAMA))
    pinned = pin_model(cache, source_of(save_llama(tmp_path / "model")), adapters={"sql": lora})
    served = weights.prepare(cache, pinned, ignore, engine)
    sound = read(cache, served)
    # With the converter's input, which would otherwise give a wrong model under a digest of its own.
    for path in cache.root.glob("blobs/*"):
        rot(path)
    assert weights.prepare(cache, pinned, ignore, engine) == served
    assert read(cache, served) == sound
    assert not list(cache.root.glob("damaged/*"))


def test_a_copy_outlives_its_original_and_the_cache(server, tmp_path):
    content = (path := save_gguf(tmp_path / "m.gguf")).read_bytes()
    pinned = weights.pin(server, f"file:{path}")
    served = weights.prepare(server, pinned, ignore)
    path.unlink()
    shutil.rmtree(server.root)
    assert weights.prepare(server, pinned, ignore) == served
    assert read(server, served) == [content]


def test_a_damaged_only_copy_is_set_aside_until_its_original_is_back(server, tmp_path):
    content = (path := save_gguf(tmp_path / "m.gguf")).read_bytes()
    pinned = weights.pin(server, f"file:{path}")
    (blob,) = (served := weights.prepare(server, pinned, ignore)).blobs
    rot(server.path(blob.sha256))
    rot(path)
    with pytest.raises(NotFound, match=r"damaged or missing, and .* is no longer the same"):
        weights.prepare(server, pinned, ignore)
    path.unlink()
    with pytest.raises(NotFound, match=r"does not exist. Put the original back"):
        weights.prepare(server, pinned, ignore)
    assert (server.kept.root / "damaged" / blob.sha256).stat().st_size == len(content)

    path.write_bytes(content)
    assert weights.prepare(server, pinned, ignore) == served
    assert read(server, served) == read(server.kept, served) == [content]


def test_a_new_converter_loses_no_model_whose_original_is_gone(server, tmp_path, monkeypatch):
    pinned = weights.pin(server, f"file:{save_llama(tmp_path / 'model')}")
    served = weights.prepare(server, pinned, ignore)
    shutil.rmtree(tmp_path / "model")
    monkeypatch.setattr(weights_fetch, "_CONVERTER_VERSION", weights_fetch._CONVERTER_VERSION + 1)
    assert weights.prepare(server, pinned, ignore) == served


def test_a_runner_reads_the_weights_again_before_every_start_but_the_first(cache, tmp_path):
    served = weights.prepare(cache, weights.pin(cache, f"file:{save_gguf(tmp_path / 'm.gguf')}"), ignore)
    laid_out = lay_out(cache, served, tmp_path / "replica/weights")
    runner_weights.record(tmp_path / "replica", laid_out.digests)
    rot(laid_out.entry)
    runner_weights.verify(tmp_path / "replica")
    with pytest.raises(Refused, match=r"m.gguf is damaged on this node"):
        runner_weights.verify(tmp_path / "replica")
    rot(laid_out.entry)
    runner_weights.verify(tmp_path / "replica")


@pytest.mark.skipif(os.geteuid() != 0, reason="it reads as another user")
def test_no_other_user_can_read_a_cached_model_also_of_release_0_1_0(tmp_path):
    def readable():
        files = [path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size]
        assert len(files) > 2
        script = 'for file; do if [ -r "$file" ]; then echo "$file"; fi; done'
        return subprocess.check_output(["sh", "-c", script, "sh", *files], user=65534, group=65534).split()

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        cache = Cache(Path(folder, "cache"))
        for path in (save_gguf(tmp_path / "m.gguf"), save_llama(tmp_path / "model")):
            weights.prepare(cache, weights.pin(cache, f"file:{path}"), ignore)
        (cache.folder("partial") / "unfinished").write_text("weights")
        assert readable() == []
        for path in (cache.root, *cache.root.rglob("*")):
            path.chmod(0o755)
        assert readable()
        cache.make_private()
        assert readable() == []
