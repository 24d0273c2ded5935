"""Real rattler against a channel of tiny packages on loopback; conda-forge itself in the last test."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.util.errors import NotFound, Refused, Unavailable
from tests.artifacts.models import ignore
from tests.support.waiting import until

PLATFORM = conda.host_platform()
PLACEHOLDER = "/opt/anaconda1anaconda2anaconda3"


def package(folder, name, depends):
    record = {"name": name, "version": "1", "build": "0", "build_number": 0, "subdir": PLATFORM}
    record["depends"] = depends
    files = {f"bin/{name}": b"a program", f"etc/{name}": PLACEHOLDER.encode()}
    paths = [{"_path": path, "path_type": "hardlink", "size_in_bytes": len(files[path])} for path in files]
    paths[1] |= {"prefix_placeholder": PLACEHOLDER, "file_mode": "text"}
    files["info/index.json"] = json.dumps(record).encode()
    files["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1}).encode()
    archive = folder / f"{name}-1-0.tar.bz2"
    with tarfile.open(archive, "w:bz2") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    content = archive.read_bytes()
    return archive.name, record | {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


@pytest.fixture
def channel(tmp_path, monkeypatch):
    """Gives a function that takes the channel down."""
    root = tmp_path / "channel"
    offered = {
        "app": ["lib"],
        "lib": ["__glibc >=2.17"],
        "modern": ["__glibc >=2.34"],
        "gpu": ["__cuda >=12"],
    }
    for subdir, packages in ((PLATFORM, offered), ("noarch", {})):
        (root / subdir).mkdir(parents=True)
        records = dict(package(root / subdir, *each) for each in packages.items())
        (root / subdir / "repodata.json").write_text(
            json.dumps({"info": {"subdir": subdir}, "packages": records})
        )
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(conda, "CHANNEL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def take_down():
        server.shutdown()
        server.server_close()

    yield take_down
    take_down()


def test_a_moved_cache_installs_with_no_network_for_any_newer_glibc(cache, channel, tmp_path):
    lock = conda.fetch(cache, ["app"], PLATFORM, ignore)
    conda.tool(cache, ["app"], ignore)
    assert "127.0.0.1" not in lock.model_dump_json()
    channel()
    moved = Cache(cache.root.rename(tmp_path / "another site"))
    assert conda.fetch(moved, ["app"], PLATFORM, ignore, glibc="2.100") == lock
    prefix = conda.tool(moved, ["app"], ignore)
    assert (prefix / "etc/lib").read_text() == str(prefix)
    with pytest.raises(Unavailable, match="llmgw prefetch"):
        conda.fetch(moved, ["modern"], PLATFORM, ignore)


def test_the_machine_decides_which_packages_can_be_had(cache, channel):
    assert conda.fetch(cache, ["modern"], PLATFORM, ignore, glibc="2.36").packages
    with pytest.raises(NotFound, match=r"no modern .* glibc 2\.28"):
        conda.fetch(cache, ["modern"], PLATFORM, ignore)
    assert conda.fetch(cache, ["gpu"], PLATFORM, ignore, cuda="12.9").packages
    with pytest.raises(NotFound):
        conda.fetch(cache, ["gpu"], PLATFORM, ignore)


def test_overlapping_installs_agree_and_prefixes_share_their_files(cache, channel, tmp_path):
    lock = conda.fetch(cache, ["app"], PLATFORM, ignore)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: conda.install(cache, lock, tmp_path / name, ignore), "aab"))
    assert (tmp_path / "a/bin/app").samefile(tmp_path / "b/bin/app")
    assert (tmp_path / "b/etc/app").read_text() == str(tmp_path / "b")
    seen = []
    conda.install(cache, lock, tmp_path / "a", seen.append)
    assert seen == []


def test_a_half_finished_install_and_a_damaged_unpacked_package_are_made_whole(cache, channel, tmp_path):
    lock, prefix = conda.fetch(cache, ["app"], PLATFORM, ignore), tmp_path / "prefix"

    def cancel_at_the_end(transfer):
        if (prefix / ".llmgw-installed").exists():
            raise TimeoutError

    with pytest.raises(TimeoutError):
        conda.install(cache, lock, prefix, cancel_at_the_end)
    conda.install(cache, lock, prefix, ignore)
    assert (prefix / "bin/app").read_text() == "a program"

    (unpacked,) = cache.root.glob("unpacked/*/app-*/bin")
    shutil.rmtree(unpacked)
    conda.install(cache, lock, tmp_path / "second", ignore)
    assert (tmp_path / "second/bin/app").read_text() == "a program"


def test_a_folder_that_is_someone_elses_is_left_alone(cache, channel, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/notes").write_text("mine")
    with pytest.raises(Refused, match="did not install"):
        conda.install(cache, conda.fetch(cache, ["app"], PLATFORM, ignore), tmp_path / "home", ignore)
    assert list((tmp_path / "home").iterdir()) == [tmp_path / "home/notes"]


def test_a_full_disk_is_not_taken_for_a_dead_network(channel, tmp_path):
    script = (
        f"from llmgw.artifacts import cache, conda; conda.CHANNEL = {conda.CHANNEL!r}\n"
        "conda.tool(cache.Cache('small'), ['app'], lambda transfer: None)"
    )
    (tmp_path / "small").mkdir()
    private = ["unshare", "-Urm", "sh", "-c"]
    mount = "mount -t tmpfs -o size=4k none small && head -c 4096 /dev/zero > small/filler"
    if subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("this machine gives no mount namespace")
    command = [*private, f'{mount} && exec "$0" -c "$1"', sys.executable, script]
    last = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True).stderr.splitlines()[-1]
    assert last.startswith("llmgw.util.errors.Refused: the disk that holds")


def test_the_child_process_dies_with_its_parent(tmp_path):
    (tmp_path / "forever.py").write_text(
        "import os, threading\n"
        "from llmgw.artifacts import child\n"
        "from llmgw.proto.files import Transfer\n"
        "child.serve(lambda _, tell: tell(Transfer(what='', done=os.getpid())) or threading.Event().wait())\n"
    )
    script = (
        "from llmgw.artifacts import child\n"
        "child.run('forever', {}, 'waiting', lambda t: t.done and print(t.done, flush=True))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(ended, "the child to end")


@pytest.mark.real
def test_temporal_comes_from_conda_forge_and_runs(shared_cache):
    prefix = conda.tool(Cache(shared_cache), ["temporalio-cli ==1.7.0"], ignore)
    assert "temporal version" in subprocess.check_output([prefix / "bin/temporal", "--version"], text=True)
