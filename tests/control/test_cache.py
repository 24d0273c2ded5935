"""What is listed, pruned and evicted in a server's cache."""

import asyncio
import dataclasses
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from llmgw.artifacts import contents, pins, weights
from llmgw.artifacts.cache import Cache
from llmgw.control.attention import checks
from llmgw.control.cache import pruning, repair
from llmgw.control.cache.peers import prepare_weights
from llmgw.control.models import changes
from llmgw.host import disk_space
from llmgw.proto.events import EventQuery
from llmgw.proto.reports import InstalledEngine
from llmgw.proto.views import ApplyRequest
from llmgw.server.cache_upkeep import CacheUpkeep
from llmgw.store import events, lost_files, nodes, operations
from llmgw.store import models as stored
from llmgw.util.errors import NotFound, Refused
from tests.artifacts.conftest import hub  # noqa: F401
from tests.artifacts.models import ignore, save_gguf, save_llama
from tests.support.stored import add_node

MIB = 2**20


class Site:
    def __init__(self, state, folder, stand_in):
        self.state, self.folder, self.hub, self.cache = state, folder, stand_in, state.cache
        self._made = 0
        CacheUpkeep(state)
        self.write(add_node, "n1")

    def write(self, change, *arguments):
        with self.state.store.writing() as db:
            return change(db, *arguments)

    def source(self, name, scheme="hf", mib=0):
        """New weights each time."""
        self._made += 1
        path = save_gguf(self.folder / name / "m.gguf", values=mib * MIB // 4 + 32 * self._made)
        self.hub.add(f"org/{name}", path.parent)
        return f"hf:org/{name}" if scheme == "hf" else f"file:{path}"

    def apply(self, name, source):
        request = ApplyRequest(models=[{"name": name, "source": source}])
        return asyncio.run(changes.apply(self.state, "test", request))[0]

    def fetch(self, name, on_transfer=ignore):
        with self.state.store.reading() as db:
            version = stored.current_versions(db)[name]
        (blob,) = prepare_weights(self.cache, version.weights, on_transfer, "llamacpp").blobs
        self.write(stored.note_served, name, version.version)
        return blob

    def serve(self, name, scheme="hf", mib=0):
        self.apply(name, self.source(name, scheme, mib))
        return self.fetch(name)

    def delete(self, name):
        self.write(changes.delete, "test", name)

    def entry(self, blob):
        entries = pruning.view(self.state).entries
        return next(each for each in entries if blob.sha256 in [file.sha256 for file in each.files])

    def prune(self, dry_run=False):
        return pruning.prune(self.state, "ada", dry_run=dry_run)

    def held(self, *blobs):
        return [self.cache.has(blob) for blob in blobs]


@pytest.fixture
def site(state, tmp_path, hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pins, "RETRY_WAITS", ())
    hub.keeps_history = True
    own = Cache(tmp_path / "own cache", state.config.state_dir / "weights")
    return Site(dataclasses.replace(state, cache=own), tmp_path, hub)


@pytest.fixture
def disk(site, monkeypatch):
    """Holds the cache's files and `other` bytes, and `size` bytes beside its reserve."""
    disk = SimpleNamespace(size=20 * MIB, other=0)
    monkeypatch.setattr(disk_space, "LEAST_RESERVE", 10 * MIB)

    def usage(_):
        sizes = [path.stat().st_size for path in site.cache.root.glob("[bp]*/*") if path.exists()]
        return SimpleNamespace(total=30 * MIB, free=disk.size + 10 * MIB - disk.other - sum(sizes))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def test_prune_keeps_what_a_model_a_rollback_or_an_operation_needs(site):
    first, second, third = (site.serve("chat") for _ in range(3))
    deleted, granted = site.serve("old"), site.serve("sent")
    site.delete("old"), site.delete("sent")
    site.write(operations.grant, "stage/sent", ["n1"], {granted.sha256})
    assert (site.entry(second).needed_by, site.entry(third).needed_by) == (["chat (rollback)"], ["chat"])
    assert site.prune(dry_run=True).freed == first.size + deleted.size
    assert site.held(first, deleted) == [True, True]
    assert site.prune().freed == first.size + deleted.size
    assert site.held(first, second, third, deleted, granted) == [False, True, True, False, True]
    last = site.write(events.find, EventQuery())[-1]
    assert last.author == "ada" and "hf:org/old" in last.what


def test_a_converted_model_goes_with_its_input(site):
    site.hub.add("org/model", save_llama(site.folder / "model"))
    site.apply("chat", "hf:org/model")
    site.fetch("chat")
    assert site.prune().removed == []
    site.delete("chat")
    site.prune()
    assert pruning.view(site.state).entries == []


def test_an_only_copy_goes_only_by_name_even_once_its_model_is_forgotten(site):
    only, spare, moved_on = (site.serve(name, "file") for name in ("only", "spare", "moved-on"))
    (site.folder / "only/m.gguf").unlink()
    site.source("moved-on")
    with pytest.raises(Refused, match="needed by only"):
        pruning.remove(site.state, "ada", pruning.RemoveRequest(ids=[site.entry(only).id]))
    for name in ("only", "spare", "moved-on"):
        site.delete(name)
    site.write(stored.forget_deleted, float("inf"))
    assert len(site.prune().only_copies) == 2
    assert site.held(only, spare, moved_on) == [True, False, True]
    assert not site.cache.kept.has(spare)
    pruning.remove(site.state, "ada", pruning.RemoveRequest(ids=[site.entry(only).id]))
    assert not site.cache.has(only) and not site.cache.kept.has(only)


def test_a_copy_is_no_only_copy_once_its_original_is_put_back_and_applied(site):
    blob = site.serve("mine", "file")
    os.utime(path := site.folder / "mine/m.gguf", (1, 1))
    assert site.entry(blob).only_copy
    site.apply("mine", f"file:{path}")
    assert site.fetch("mine") == blob and not site.entry(blob).only_copy


def test_a_copy_of_unknown_origin_counts_as_an_only_copy(site):
    earlier = Cache(site.cache.root)
    (blob,) = weights.prepare(earlier, weights.pin(earlier, site.source("x", "file")), ignore).blobs
    assert site.prune().removed == []
    assert site.entry(blob).only_copy


@pytest.mark.parametrize("cut_off", ["by a setting", "by the network"])
def test_at_a_site_with_no_internet_the_hubs_weights_are_only_copies(site, monkeypatch, cut_off):
    prefetching = Cache(site.cache.root)
    (blob,) = weights.prepare(prefetching, weights.pin(prefetching, site.source("x")), ignore).blobs
    assert not site.entry(blob).only_copy
    monkeypatch.setenv("HF_HUB_OFFLINE", "1") if cut_off == "by a setting" else site.hub.close()
    assert site.prune().removed == []


@pytest.mark.parametrize(
    "cause", ["no internet any more", "an outage", "private", "gated", "history rewritten"]
)
def test_weights_that_the_hub_gave_once_and_would_not_give_again_stay(site, disk, cause):
    blob = site.serve("old")
    site.delete("old")
    assert site.entry(blob).unused
    if cause == "no internet any more":
        site.hub.close()
    elif cause == "an outage":
        site.hub.outage = 503
    elif cause == "history rewritten":
        site.hub.keeps_history = False
        site.source("old")
    else:
        site.hub.add("org/old", site.folder / "old", cause)
    disk.other = disk.size
    pruning.tidy(site.state)
    assert [entry.files for entry in site.prune().only_copies] == [[blob]]
    assert site.cache.has(blob)


def test_a_file_that_came_without_its_note_stays(site):
    blob = site.cache.put("copied in", b"weights")
    assert site.prune().removed == []
    assert site.entry(blob).only_copy


def test_a_full_disk_with_nothing_to_evict_sends_nothing_to_the_hub(site, disk):
    site.serve("chat")
    site.hub.requests.clear()
    disk.other = disk.size
    pruning.tidy(site.state)
    assert site.hub.requests == []


def test_a_lost_only_copy_needs_attention_until_its_original_is_back(site):
    def losses():
        found = site.write(checks.listing, site.state)
        return [(each.severity, each.subject) for each in found if each.kind == "weights_lost"]

    blob = site.serve("mine", "file")
    away = (path := site.folder / "mine/m.gguf").rename(site.folder / "away")
    site.cache.path(blob.sha256).unlink(), site.cache.kept.path(blob.sha256).unlink()
    site.fetch("mine")
    pruning.tidy(site.state)
    assert losses() == [("critical", f"file:{path}")]
    away.rename(path)
    pruning.tidy(site.state)
    assert losses() == []


def test_apply_says_when_it_could_not_ask_the_hub(site):
    site.serve("chat")
    site.hub.close()
    assert "the Hub cannot be reached" in site.apply("chat", "hf:org/chat").notes[0]


def test_a_model_whose_original_is_gone_can_be_applied_again(site):
    site.serve("mine", "file")
    (path := site.folder / "mine/m.gguf").unlink()
    change = site.apply("mine", f"file:{path}")
    assert change.action == "unchanged" and "is gone" in change.notes[0]
    with pytest.raises(NotFound):
        site.apply("mine", f"file:{path}x")


@pytest.mark.parametrize("same_disk", [True, False])
def test_an_only_copy_of_release_0_1_0_is_given_a_place_outside_the_cache(site, monkeypatch, same_disk):
    kept, site.cache.kept = site.cache.kept, None
    blob = site.serve("mine", "file")
    site.cache.kept = kept
    (site.folder / "mine/m.gguf").unlink()
    if not same_disk:
        monkeypatch.setattr(Cache, "link_from", lambda *_: False)
    pruning.tidy(site.state)
    shutil.rmtree(site.cache.root)
    assert site.fetch("mine") == blob and site.cache.has(blob)


def test_a_file_that_a_node_asks_for_is_fetched_again_or_else_asked_of_the_nodes(site):
    from_hub, mine = site.serve("chat"), site.serve("mine", "file")
    for path in (site.cache.path(from_hub.sha256), site.cache.path(mine.sha256), site.folder / "mine/m.gguf"):
        path.unlink()
    shutil.rmtree(site.cache.kept.root / "blobs")
    repair.bring(site.state, from_hub.sha256)
    assert site.cache.has(from_hub)
    with pytest.raises(NotFound, match="Put the original back"):
        repair.bring(site.state, mine.sha256)
    assert site.write(lost_files.every) == [mine]
    # A node that has the file can still start a replica.
    assert site.fetch("mine") == mine


def test_what_another_cluster_on_the_same_cache_needs_stays(site):
    blob = site.serve("chat")
    (other_state := site.folder / "other").mkdir()
    config = site.state.config.model_copy(update={"state_dir": other_state})
    pruning.tidy(dataclasses.replace(site.state, config=config))
    site.delete("chat")
    assert site.prune().removed == []
    other_state.rmdir()
    assert site.prune().freed == blob.size


def test_an_engines_packages_go_once_every_node_has_another_version(site):
    old, both, new, tool = (site.cache.put(name, name.encode()) for name in ("old", "both", "new", "tool"))
    site.cache.remember("github", "key", tool)
    for version, blobs in (("1", [old, both]), ("2", [both, new])):
        contents.record(site.cache, contents.Contents(source="vllm", blobs=blobs, engine=("vllm", version)))
    assert site.prune().removed == []
    node = site.write(nodes.get, "n1")
    site.write(nodes.save, node.model_copy(update={"engines": {"vllm": InstalledEngine(version="2")}}))
    # Nothing shows yet that this site could download them again.
    assert site.prune().removed == []
    weights.prepare(site.cache, weights.pin(site.cache, site.source("x")), ignore)
    site.prune()
    assert site.held(old, both, new, tool) == [False, True, True, True]


def test_a_download_evicts_the_oldest_unused_weights_and_only_as_many_as_it_must(site, disk):
    prefetched = weights.prepare(site.cache, weights.pin(site.cache, site.source("later", mib=4)), ignore)
    older, newer = site.serve("older", mib=6), site.serve("newer", mib=6)
    site.delete("older"), site.delete("newer")
    chat = site.serve("chat", mib=6)
    assert site.held(*prefetched.blobs, older, newer, chat) == [True, False, True, True]
    with pytest.raises(Refused, match=r"too full for .* 10(.0)? ?MiB must stay free"):
        site.serve("huge", mib=12)
    assert site.held(*prefetched.blobs, chat) == [True, True]


def test_of_two_downloads_that_fit_only_alone_one_ends_and_the_other_never_starts(site, disk):
    site.apply("a", site.source("a", mib=12)), site.apply("b", site.source("b", mib=12))
    stall = site.hub.stall("m.gguf", after=MIB)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(site.fetch, "a")
        try:
            assert stall.reached.wait(60)
            with pytest.raises(Refused, match="other downloads need"):
                site.fetch("b")
            assert site.prune().removed == []
        finally:
            stall.release()
        assert site.cache.has(first.result())


def test_a_download_stops_at_the_reserve_when_something_else_takes_the_space(site, disk):
    site.apply("chat", site.source("chat", mib=18))

    def fill(transfer):
        if transfer.done:
            disk.other = 15 * MIB
            stall.release()

    stall = site.hub.stall("m.gguf", after=MIB)
    with pytest.raises(Refused, match="too full"):
        site.fetch("chat", fill)
    assert site.cache.space.usage()[0] > 10 * MIB - disk_space.CHECK_EVERY


def test_a_disk_that_runs_low_is_freed_with_no_download(site, disk):
    blob = site.serve("old", mib=4)
    site.delete("old")
    pruning.tidy(site.state)
    assert site.cache.has(blob)
    disk.other = 10 * MIB
    pruning.tidy(site.state)
    assert not site.cache.has(blob)
