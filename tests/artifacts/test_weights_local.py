"""`file:` and `shared:` sources, and how a node lays weights out."""

import os
from contextlib import suppress

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmgw.artifacts import weights
from llmgw.artifacts.layout import lay_out
from llmgw.proto.weights import ServedWeights
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable
from tests.artifacts.models import ignore, save_gguf, save_llama
from tests.artifacts.pinning import examine

SECRET = "root:$6$hunter2:19000:0:99999:7:::\n"


@pytest.mark.parametrize("named", ["models/m-00001-of-00002.gguf", "models"])
def test_a_node_gets_every_part_under_its_name_and_nothing_else(cache, tmp_path, named):
    folder = save_gguf(tmp_path / "models/m.gguf", parts=2).parent
    parts = {path.name: path.read_bytes() for path in folder.iterdir()}
    (folder / "notes.txt").write_text(SECRET)
    served = weights.prepare(cache, weights.pin(cache, f"file:{tmp_path / named}"), ignore)
    for _ in range(2):
        assert lay_out(cache, served, tmp_path / "node").entry == tmp_path / "node/m-00001-of-00002.gguf"
    assert {path.name: path.read_bytes() for path in (tmp_path / "node").glob("[!.]*")} == parts

    cache.path(served.blobs[1].sha256).unlink()
    with pytest.raises(Unavailable, match=r"m-00002-of-00002.gguf"):
        lay_out(cache, served, tmp_path / "node")


def plant(path, kind, tmp_path):
    (tmp_path / "shadow").write_text(SECRET)
    path.unlink(missing_ok=True)
    if kind == "fifo":
        os.mkfifo(path)
    else:
        path.symlink_to({"secret": tmp_path / "shadow", "device": "/dev/zero", "loop": path}[kind])


@pytest.mark.parametrize("kind", ["secret", "fifo", "device", "loop"])
@pytest.mark.parametrize(
    "name", ["m.gguf", "config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"]
)
def test_what_only_has_a_model_files_name_is_neither_taken_nor_shown(cache, tmp_path, name, kind):
    folder = save_llama(tmp_path / "model")
    plant(folder / name, kind, tmp_path)
    for path in (folder, folder / name):
        with pytest.raises(Refused) as refusal:
            examine(cache, f"file:{path}")
        assert "hunter2" not in str(refusal.value)
        assert "root:" not in str(refusal.value)


def test_a_secret_swapped_in_with_the_same_size_and_time_is_not_copied(cache, tmp_path):
    path = save_gguf(tmp_path / "m.gguf")
    (file,) = (pinned := weights.pin(cache, f"file:{path}")).files
    path.write_text(SECRET.ljust(file.size))
    os.utime(path, ns=(file.mtime_ns, file.mtime_ns))
    with pytest.raises(BadInput, match="not a GGUF file"):
        weights.prepare(cache, pinned, ignore)
    assert not any(path.stat().st_size for path in cache.root.rglob("*") if path.is_file())


@pytest.mark.parametrize("scheme", ["file", "shared"])
def test_a_file_that_changed_since_the_pin_is_refused(cache, tmp_path, scheme):
    path = save_gguf(tmp_path / "m.gguf")
    pinned = examine(cache, f"{scheme}:{path}")
    save_gguf(path, values=8)
    with pytest.raises(Refused, match="has changed since the model was applied"):
        weights.prepare(cache, pinned, ignore)


def test_once_copied_a_file_is_no_longer_needed(cache, tmp_path):
    pinned = examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf')}")
    served = weights.prepare(cache, pinned, ignore)
    (tmp_path / "m.gguf").unlink()
    assert weights.prepare(cache, pinned, ignore) == served
    with pytest.raises(NotFound, match="does not exist on the server"):
        examine(cache, pinned.source)


def test_a_shared_file_is_not_copied(cache, tmp_path):
    path = save_gguf(tmp_path / "shared/m.gguf")
    served = weights.prepare(cache, examine(cache, f"shared:{path.parent}"), ignore)
    assert served == ServedWeights(entry=str(path))
    assert lay_out(cache, served, tmp_path / "node").entry == path
    assert not cache.root.exists()


def test_the_node_checks_a_shared_file_that_the_server_cannot_see(cache, tmp_path):
    first, second = (tmp_path / f"m-0000{part}-of-00002.gguf" for part in (1, 2))
    served = weights.prepare(cache, examine(cache, f"shared:{first}"), ignore)
    save_gguf(tmp_path / "m.gguf", parts=2)
    assert lay_out(cache, served, tmp_path / "node").entry == first
    for kind, words in (("secret", "is not a GGUF file"), ("fifo", "is not a regular file")):
        plant(second, kind, tmp_path)
        with pytest.raises(BadInput, match=f"{second} {words}"):
            lay_out(cache, served, tmp_path / "node")
    second.unlink()
    with pytest.raises(NotFound, match=f"{second} is not on this node"):
        lay_out(cache, served, tmp_path / "node")


def test_a_split_is_refused_by_a_later_part_or_under_other_names(cache, tmp_path):
    save_gguf(tmp_path / "m.gguf", parts=2)
    with pytest.raises(BadInput, match=r"name m-00001-of-00002.gguf"):
        examine(cache, f"file:{tmp_path}/m-00002-of-00002.gguf")
    renamed = (tmp_path / "m-00001-of-00002.gguf").rename(tmp_path / "whole.gguf")
    with pytest.raises(BadInput, match="needs all its parts"):
        examine(cache, f"file:{renamed}")


@pytest.mark.parametrize("kept", [30, 300, -1])
def test_a_file_cut_short_is_refused(cache, tmp_path, kept):
    path = save_gguf(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(BadInput, match="cut short"):
        examine(cache, f"file:{path}")


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"architecture": "novel\x1b[2J"}, r'architecture "novel\\u001b'),
        ({"architecture": "clip"}, "projector"),
        ({"edit": lambda writer: writer.add_type("adapter")}, "adapter"),
    ],
)
def test_a_gguf_file_that_cannot_be_served_is_refused(cache, tmp_path, how, words):
    with pytest.raises(Refused, match=words):
        examine(cache, f"file:{save_gguf(tmp_path / 'm.gguf', **how)}")


def test_a_gguf_model_that_pools_is_for_embedding(cache, tmp_path):
    path = save_gguf(tmp_path / "m.gguf", edit=lambda writer: writer.add_pooling_type(gguf.PoolingType.LAST))
    assert examine(cache, f"file:{path}").task == "embed"


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.integers(4, 1100), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused_and_never_crashes(cache, tmp_path, damage):
    path = save_gguf(tmp_path / "m.gguf", values=64)
    content = bytearray(path.read_bytes())
    for position, value in damage.items():
        content[position] = value
    path.write_bytes(content)
    with suppress(Refused):
        assert examine(cache, f"file:{path}").served_size == len(content)
