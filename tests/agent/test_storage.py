import json
import shutil
from types import SimpleNamespace

import pytest

from llmgw.agent import storage
from llmgw.agent.installs import Install, Installs
from llmgw.proto.agent_api import DesiredState
from llmgw.util.errors import Refused
from tests.support.waiting import until

UNIT = storage.SPARE


class Disk:
    """Holds `size` items of one unit each, whatever their files' real sizes."""

    def __init__(self, folder, monkeypatch, size, **more):
        self.folder, self.items = folder, {}
        self.storage = storage.Storage(folder, folder / "cache", **{"settle": 0, **more})
        self.storage.desired = DesiredState(models=frozenset({"live"}), away=False)

        def usage(_):
            return SimpleNamespace(total=size * UNIT, free=(size - len(self.left())) * UNIT)

        monkeypatch.setattr(shutil, "disk_usage", usage)

    def add(self, name, *, install=False):
        path = self.folder / ("engines/llamacpp" if install else "cache/blobs") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir() if install else path.touch()
        latest = max((each.stat().st_ctime_ns for each in self.items.values()), default=0)
        until(lambda: path.touch() or path.stat().st_ctime_ns > latest, "the file system's clock to tick")
        self.items[name] = path
        return path

    def left(self):
        return [name for name, path in self.items.items() if path.exists()]


def test_room_is_made_oldest_first_from_what_no_model_wants_and_only_as_far_as_needed(tmp_path, monkeypatch):
    disk = Disk(tmp_path, monkeypatch, 5)
    for name in ("live-weights", "superseded", "old-install", "deleted-weights"):
        disk.add(name, install=name == "old-install")
    disk.storage.note_weights("live", ["superseded"])
    disk.storage.note_weights("live", ["live-weights"])
    disk.storage.note_weights("deleted", ["deleted-weights"])
    disk.storage.make_room(2 * UNIT, "a model")
    assert disk.left() == ["live-weights", "deleted-weights"]
    disk.storage.make_room(4 * UNIT, "a model")
    assert disk.left() == []


def test_what_runs_or_is_being_fetched_is_never_removed(tmp_path, monkeypatch):
    disk = Disk(tmp_path, monkeypatch, 4)
    (weights := tmp_path / "replicas/r1/weights").mkdir(parents=True)
    (weights / "m.gguf").hardlink_to(disk.add("loaded"))
    program = disk.add("older", install=True) / "bin/llama-server"
    (weights.parent / "spec.json").write_text(json.dumps({"command": [str(program)]}))
    disk.add("newer", install=True)
    Installs(tmp_path).switch("llamacpp", Install(version="1", prefix="newer"))
    disk.add("arriving")
    with disk.storage.fetching(["arriving"]), pytest.raises(Refused, match="too full for a model"):
        disk.storage.make_room(UNIT, "a model")
    assert disk.left() == ["loaded", "older", "newer", "arriving"]


def test_compiled_kernels_go_unless_a_replica_has_that_home(tmp_path, monkeypatch):
    disk = Disk(tmp_path, monkeypatch, 2)
    for name in ("vllm-9", "sglang-9"):
        disk.items[name] = tmp_path / "homes" / name
        (disk.items[name] / ".cache").mkdir(parents=True)
    (replica := tmp_path / "replicas/r1").mkdir(parents=True)
    (replica / "spec.json").write_text(json.dumps({"env": {"HOME": str(disk.items["vllm-9"])}}))
    with pytest.raises(Refused):
        disk.storage.make_room(UNIT, "a model")
    assert disk.left() == ["vllm-9"]


@pytest.mark.parametrize(
    "desired", [None, DesiredState(models=frozenset({"live"}), away=True)], ids=["unheard", "away"]
)
def test_a_node_that_is_away_or_has_no_orders_keeps_the_weights_that_it_will_need(
    tmp_path, monkeypatch, desired
):
    disk = Disk(tmp_path, monkeypatch, 2)
    disk.add("weights"), disk.add("package")
    disk.storage.note_weights("live", ["weights"])
    disk.storage.desired = desired
    with pytest.raises(Refused):
        disk.storage.make_room(UNIT, "an engine")
    assert disk.left() == ["weights"]


def test_tidying_acts_only_when_the_disk_runs_low_and_spares_wanted_and_recent_files(tmp_path, monkeypatch):
    roomy = Disk(tmp_path / "a", monkeypatch, 10)
    roomy.add("package")
    roomy.storage.tidy()
    assert roomy.left() == ["package"]
    for folder, settle, left in (("b", 0, ["weights"]), ("c", 3600, ["weights", "package"])):
        full = Disk(tmp_path / folder, monkeypatch, 1, settle=settle)
        full.add("weights"), full.add("package")
        full.storage.note_weights("live", ["weights"])
        full.storage.tidy()
        assert full.left() == left
