import hashlib
import os
import random
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmgw.artifacts.cache import default_root
from llmgw.proto.files import Blob
from llmgw.util.errors import BadInput, Refused, Unavailable
from tests.artifacts.models import ignore
from tests.support.waiting import until

CONTENT = random.Random(0).randbytes(100_000)
BLOB = Blob(name="model.gguf", size=len(CONTENT), sha256=hashlib.sha256(CONTENT).hexdigest())


class Cancelled(Exception):
    pass


class Source:
    def __init__(self, content=CONTENT):
        self.content, self.offsets = content, []

    def __call__(self, offset):
        self.offsets.append(offset)
        return (self.content[at : at + 1000] for at in range(offset, len(self.content), 1000))


def cancel_after(beats):
    seen = []

    def on_transfer(transfer):
        seen.append(transfer)
        if len(seen) > beats:
            raise Cancelled

    return on_transfer


def test_the_root_comes_from_the_variable_then_the_setting_then_the_user(monkeypatch):
    monkeypatch.setenv("LLMGW_CACHE", "/a")
    assert default_root(Path("/b")) == Path("/a")
    monkeypatch.delenv("LLMGW_CACHE")
    assert default_root(Path("/b")) == Path("/b")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert default_root(None) == Path("/var/cache/llmgw")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("XDG_CACHE_HOME", "/c")
    assert default_root(None) == Path("/c/llmgw")


def test_a_digest_cannot_name_a_file_outside_the_cache(cache):
    with pytest.raises(BadInput):
        cache.path("../" + "0" * 61)


def test_an_empty_file_is_a_blob_too(cache):
    blob = Blob(name="empty", size=0, sha256=hashlib.sha256().hexdigest())
    assert cache.receive(blob, Source(b""), ignore).read_bytes() == b""


def test_a_transfer_killed_midway_resumes_and_counts_from_there(cache):
    script = f"""
import random, sys, threading
from llmgw.artifacts.cache import Cache
from llmgw.proto.files import Blob
def read_from(offset):
    yield random.Random(0).randbytes(100_000)[:1234]
    threading.Event().wait()
Cache(sys.argv[1]).receive({BLOB!r}, read_from, lambda transfer: None)
"""
    with subprocess.Popen([sys.executable, "-c", script, cache.root]) as process:
        try:
            until(lambda: cache.held(BLOB) == 1234)
        finally:
            process.kill()
    assert not cache.has(BLOB)
    source, seen = Source(), []
    assert cache.receive(BLOB, source, seen.append).read_bytes() == CONTENT
    assert source.offsets == [1234]
    assert (seen[0].done, seen[-1].done) == (1234, BLOB.size)


@pytest.mark.parametrize(
    "left", [b"x" * 500, b"x" * len(CONTENT), CONTENT + b"x"], ids=["short", "full", "long"]
)
def test_a_bad_partial_file_is_discarded_and_fetched_again(cache, left):
    (cache.folder("partial") / BLOB.sha256).write_bytes(left)
    source = Source()
    assert cache.receive(BLOB, source, ignore).read_bytes() == CONTENT
    assert source.offsets[-1] == 0


@pytest.mark.parametrize("content", [b"x" + CONTENT[1:], CONTENT + b"more"], ids=["changed", "longer"])
def test_wrong_bytes_are_never_kept(cache, content):
    with pytest.raises(Unavailable, match="wrong sha256"):
        cache.receive(BLOB, Source(content), ignore)
    assert cache.held(BLOB) == 0


def test_a_source_that_ends_early_loses_nothing(cache):
    with pytest.raises(Unavailable, match="ended after 5000"):
        cache.receive(BLOB, Source(CONTENT[:5000]), ignore)
    assert cache.held(BLOB) == 5000


def test_overlapping_calls_fetch_once(cache):
    source = Source()
    with ThreadPoolExecutor(6) as pool:
        paths = set(pool.map(lambda _: cache.receive(BLOB, source, ignore), range(6)))
    assert [path.read_bytes() for path in paths] == [CONTENT]
    assert source.offsets == [0]


def test_the_beat_goes_on_and_can_cancel_while_another_holds_the_lock(cache):
    with cache.lock(BLOB.sha256, lambda: None), pytest.raises(Cancelled):
        cache.receive(BLOB, Source(), cancel_after(2))


def test_the_beat_goes_on_and_can_cancel_while_the_source_is_silent(cache):
    speak = threading.Event()
    with pytest.raises(Cancelled):
        cache.receive(BLOB, lambda offset: speak.wait() and [], cancel_after(2))
    speak.set()
    assert cache.receive(BLOB, Source(), ignore).read_bytes() == CONTENT


def test_a_file_larger_than_the_free_space_is_refused_before_it_is_asked_for(cache, tmp_path):
    source = Source()
    with pytest.raises(Refused, match=r"too full for model.gguf"):
        cache.receive(BLOB.model_copy(update={"size": 2 * shutil.disk_usage(tmp_path).total}), source, ignore)
    assert source.offsets == []


def test_a_disk_that_fills_midway_is_named(cache, monkeypatch):
    real = Path.open
    full = Path("/dev/full")
    monkeypatch.setattr(
        Path, "open", lambda path, mode, **how: real(full if mode == "ab" else path, mode, **how)
    )
    with pytest.raises(Refused, match=f"the disk that holds {cache.root} is full"):
        cache.receive(BLOB, Source(), ignore)


def test_memory_does_not_grow_with_the_file(cache):
    blob = Blob(name="zeros", size=2**26, sha256=hashlib.sha256(bytes(2**26)).hexdigest())
    tracemalloc.start()
    try:
        cache.receive(blob, lambda offset: (bytes(2**18) for _ in range(256)), ignore).unlink()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_what_an_agent_imports_loads_nothing_heavy():
    script = "import sys; from llmgw.artifacts import cache, conda, layout; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "llmgw.artifacts.conda" in loaded
    assert not loaded & {"numpy", "gguf", "rattler", "huggingface_hub", "httpx"}
