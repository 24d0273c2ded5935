import os
import shutil
import socket
import subprocess
import sys
import tarfile
from importlib import metadata

import pytest

from llmgw.artifacts import bundle, bundle_child, bundle_releases, bundle_source, conda
from llmgw.artifacts.bundle_source import SITE
from llmgw.artifacts.cache import Cache
from llmgw.util.errors import BadInput, Refused, Unavailable
from tests.support.caches import copy_finished
from tests.support.cluster import Cluster
from tests.support.github import StandInGitHub

ELF_MACHINES = {"linux-64": 62, "linux-aarch64": 183}
BUILD = """
import sys
from llmgw.artifacts import bundle, cache, conda
bundle.KEPT = 2
print(bundle.build(cache.Cache(sys.argv[1]), conda.host_platform(), lambda _: None).model_dump_json())
"""


def test_the_pins_are_the_installed_versions_of_what_llmgw_needs_to_run():
    pins = dict(pin.split("==") for pin in bundle_source.dependencies()["pins"])
    assert pins["pydantic-core"] == metadata.version("pydantic-core")
    assert not {"pytest", "openai", "llmgw"} & set(pins)


def test_an_unknown_platform_is_bad_input(cache):
    with pytest.raises(BadInput, match="linux-aarch64"):
        bundle.build(cache, "../osx-64", lambda _: None)


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "UV_DEFAULT_INDEX"])
def test_the_sites_index_is_asked_and_its_faults_are_told_apart(tmp_path, monkeypatch, variable):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "no_proxy": "*",
        "NO_PROXY": "*",
        "UV_HTTP_RETRIES": "0",
        "UV_NO_CONFIG": "1",
    }.items():
        monkeypatch.setenv(name, value)
    request = {"platform": "linux-64", "python": sys.executable, "required": ["rich"], "pins": []}
    with StandInGitHub(tmp_path / "index") as index:
        monkeypatch.setenv(variable, index.url.replace("//", "//user:secret@"))
        for index.status, kind in ((None, Refused), (503, Unavailable)):
            with pytest.raises(kind) as refusal:
                bundle_child._install_wheels(request, tmp_path, tmp_path / "prefix")
            assert "secret" not in str(refusal.value)
    assert set(index.asked) == {"/rich/"}


@pytest.mark.real
@pytest.mark.parametrize(
    "platform",
    [pytest.param(each, marks=[pytest.mark.long] * (each != conda.host_platform())) for each in ELF_MACHINES],
)
def test_a_bundle_is_all_of_its_platform_compiled_and_free_of_the_builders_paths(shared_cache, platform):
    cache = Cache(shared_cache)
    built = bundle.build(cache, platform, lambda _: None)
    names, machines = set(), set()
    with tarfile.open(cache.path(built.blob.sha256)) as archive:
        for entry in archive:
            names.add(entry.name)
            if entry.isfile():
                content = archive.extractfile(entry).read()
                assert bytes(cache.root) not in content, entry.name
                if content.startswith(b"\x7fELF"):
                    machines.add(content[18])
    assert machines == {ELF_MACHINES[platform]}
    assert {"bin/llmgw", "bin/python", "bin/uv", "lib/libstdc++.so.6", "lib/libssl.so.3"} <= names
    for folder in ("lib/python3.12/json", f"{SITE}/grpc", f"{SITE}/llmgw"):
        assert f"{folder}/__pycache__/__init__.cpython-312.pyc" in names
    assert not [name for name in names if name.endswith((".a", ".h")) or "libtcl" in name]


@pytest.mark.real
@pytest.mark.long
def test_edits_rebuild_from_a_copied_cache_with_no_network_and_old_bundles_go(shared_cache, cache, tmp_path):
    shared, platform = Cache(shared_cache), conda.host_platform()
    bundle.build(shared, platform, lambda _: None)
    copy_finished(shared.root, cache.root, ["notes"])
    python = conda.fetch(shared, bundle.PYTHON, platform, lambda _: None)
    for part in [*python.packages, *{e.base.key: e.base for e in bundle._entries(shared, platform)}.values()]:
        shutil.copy(shared.path(part.blob.sha256), cache.folder("blobs"))
    source = tmp_path / "checkout" / "llmgw"
    shutil.copytree(bundle_source.PACKAGE, source, ignore=shutil.ignore_patterns("__pycache__"))

    def build(text):
        (source / "edited.py").write_text(text)
        env = {"PYTHONPATH": str(source.parent), "https_proxy": proxy, "http_proxy": proxy}
        done = subprocess.run(
            [sys.executable, "-P", "-c", BUILD, cache.root], env=env, stdout=subprocess.PIPE
        )
        return bundle.Bundle.model_validate_json(done.stdout)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        first = build("EDIT = 1")
        written = cache.path(first.blob.sha256).stat().st_mtime_ns
        assert build("EDIT = 1") == first
        assert cache.path(first.blob.sha256).stat().st_mtime_ns == written
        second, third = build("EDIT = 2"), build("EDIT = 3")
        assert len({each.release for each in (first, second, third)}) == 3
        assert [cache.has(each.blob) for each in (first, second, third)] == [False, True, True]
        assert build("EDIT = 1") == first
    taken = ["tar", "-xzOf", cache.path(third.blob.sha256), f"{SITE}/llmgw/edited.py"]
    assert subprocess.run(taken, capture_output=True, check=True).stdout == b"EDIT = 3"
    shutil.rmtree(cache.root)


@pytest.mark.real
@pytest.mark.long
def test_prefetch_writes_releases_and_only_warns_of_a_missing_exporter(shared_cache, cache, tmp_path):
    releases = tmp_path / "releases"
    (tmp_path / "models.yaml").write_text("models: []")
    with Cluster(tmp_path / "cluster", shared_cache) as cluster:
        prefetch = ["prefetch", "-f", tmp_path / "models.yaml"]
        assert "warning: no node exporter" in cluster.run(*prefetch, "--releases", releases).stderr
        assert "node " not in cluster.run(*prefetch, "--no-bundle").stderr
        assert "--no-bundle" in cluster.run(*prefetch, "--no-bundle", "--releases", releases, status=2).stderr
    received = bundle_releases.obtain(cache, conda.host_platform(), str(releases), lambda _: None)
    assert Cache(shared_cache).has(received.blob)
    for folder in (releases, cache.root):
        shutil.rmtree(folder)
