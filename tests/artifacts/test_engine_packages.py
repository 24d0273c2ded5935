import hashlib
import os
import shutil
import subprocess

import pytest

from llmgw.artifacts import conda, engine_packages, package_sets, proof, wheels
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.transfer import WrongDigest
from llmgw.config.server import ServerConfig
from llmgw.engines import cuda, toolchain
from llmgw.engines.builds import version_of
from llmgw.engines.llamacpp import builds as llamacpp
from llmgw.engines.vllm import builds as vllm
from llmgw.proto.installs import Target, Unsupported
from llmgw.util.errors import Refused, Unavailable
from tests.support.wheels import Indexes, wheel


def quiet(_):
    pass


def target(engine="vllm", version="0.32.0", build="cu13", glibc="2.36"):
    return Target(engine=engine, version=version, build=build, platform="linux-64", glibc=glibc)


@pytest.fixture
def indexes(tmp_path):
    with Indexes(tmp_path) as server:
        yield server.stock()


@pytest.fixture
def fetch(tmp_path, indexes):
    def fetch(wanted, **settings):
        cache, config = Cache(tmp_path / "cache"), ServerConfig(**indexes.settings | settings)
        return package_sets.fetch(cache, *engine_packages.resolve(cache, config, wanted, quiet), quiet)

    return fetch


def test_cu129_takes_the_listed_wheel_and_only_torch_from_pytorchs_index_and_then_needs_no_network(
    fetch, indexes
):
    blobs = fetch(target(build="cu129"))
    assert [blob.name for blob in blobs] == [
        "small-1.0-py3-none-any.whl",
        "torch-2.13.0+cu129-py3-none-any.whl",
        "vllm-0.32.0+cu129-cp38-abi3-manylinux_2_31_x86_64.whl",
    ]
    assert blobs[1].sha256 == hashlib.sha256(indexes.torch("2.13.0+cu129")[1]).hexdigest()
    indexes.asked.clear()
    assert (fetch(target(build="cu129", glibc="2.41")), indexes.asked) == (blobs, [])


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (target(build="cu129", glibc="2.28"), "no CUDA 12.9 wheel .* glibc 2.28. Upgrade"),
        (target(build="cu129", version="0.30.0"), "404 for the release v0.30.0.* Upgrade"),
        (target(version="0.99"), "engines.vllm.version"),
    ],
)
def test_what_is_not_published_for_the_machine_is_unsupported(fetch, wanted, words):
    with pytest.raises(Unsupported, match=words):
        fetch(wanted)


def test_a_wheel_that_is_not_the_published_one_is_refused(fetch, indexes):
    path = "/simple/small/small-1.0-py3-none-any.whl"
    indexes.files[path] = indexes.files[path][::-1]
    with pytest.raises(WrongDigest):
        fetch(target())


def test_an_indexs_password_is_used_and_kept_out_of_errors_and_the_cache(fetch, indexes, tmp_path):
    indexes.login = b"me:sesame"
    address = indexes.settings["package_index"]
    with pytest.raises(Unavailable, match="package_index") as refusal:
        fetch(target(), package_index=address.replace("//", "//me:barley@"))
    assert "barley" not in str(refusal.value)
    assert len(fetch(target(), package_index=address.replace("//", "//me:sesame@"))) == 3
    assert not [f for f in (tmp_path / "cache").rglob("*") if f.is_file() and b"sesame" in f.read_bytes()]


@pytest.mark.real
def test_an_install_that_was_cut_while_unpacking_is_completed_and_a_hanging_proof_is_ended(
    fetch, tmp_path, shared_cache
):
    shared, cache, prefix = Cache(shared_cache), Cache(tmp_path / "cache"), tmp_path / "a prefix"
    blobs = fetch(target())
    conda.install(shared, conda.fetch(shared, cuda.PYTHON, conda.host_platform(), quiet), prefix, quiet)
    wheels.install(cache, blobs, prefix, quiet)
    site = prefix / "lib/python3.12/site-packages"
    (prefix / wheels.JOURNAL).write_text(blobs[0].sha256)
    (site / "vllm-0.32.0.dist-info/RECORD").unlink()
    (site / "vllm/_custom_ops.py").unlink()
    kept = (site / "small/__init__.py").stat()
    wheels.install(cache, blobs, prefix, quiet)
    assert os.path.samestat(kept, (site / "small/__init__.py").stat())
    assert subprocess.check_output([prefix / vllm.PROGRAM], text=True, env={}) == "0.32.0\n"
    proof.computes("vllm", prefix, "GPU-1", "computing", quiet)

    name, content = wheel(
        "vllm", "0.32.0", {"vllm/_custom_ops.py": "import time; time.sleep(600)"}, script=True
    )
    (prefix / wheels.JOURNAL).unlink()
    wheels.install(cache, [cache.put(name, content)], prefix, quiet)
    with pytest.raises(Refused, match="did not end"):
        proof.computes("vllm", prefix, "GPU-1", "computing", quiet, seconds=0.5)
    shutil.rmtree(prefix)


@pytest.mark.real
def test_llamacpp_runs_the_proofs_model_and_fails_the_proof_when_it_cannot_use_the_gpu(shared_cache):
    prefix = conda.tool(Cache(shared_cache), [llamacpp.packages(llamacpp.DEFAULT_VERSION, "cpu").spec], quiet)
    proof.computes("llamacpp", prefix, None, "computing", quiet)
    with pytest.raises(Refused, match="CUDA0"):
        proof.computes("llamacpp", prefix, "GPU-1", "computing", quiet)


@pytest.mark.real
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_real_default_sets_resolve_to_hashed_wheels_for_cuda_13(engine, shared_cache, tmp_path):
    cache = Cache(tmp_path)
    (tmp_path / "uv").symlink_to(Cache(shared_cache).folder("uv"))
    wanted = target(engine, version_of(engine, "cu13", None), glibc="2.34")
    _, listed = engine_packages.resolve(cache, ServerConfig(), wanted, quiet)
    versions = dict(each.name.split("-")[:2] for each in listed)
    assert versions[engine] == wanted.version
    assert versions["nvidia_cuda_runtime"].startswith("13.")
    assert all(each.sha256 for each in listed)
    specs = cuda.PYTHON + toolchain.packages(each.name for each in listed)
    lock = conda.solve(Cache(shared_cache), specs, "linux-64", quiet)
    tools = {package.record["name"]: package.record["version"] for package in lock.packages}
    assert tools["cuda-nvcc-impl"].split(".")[:2] == versions["nvidia_cuda_runtime"].split(".")[:2]
    print("Python and compilers,", sum(package.blob.size for package in lock.packages), "bytes")
    print(len(listed), "wheels,", sum(each.size or 0 for each in listed), "bytes")


@pytest.mark.real
@pytest.mark.parametrize(("build", "needs"), [("cuda129", "12.9"), ("cuda130", "13.0")])
def test_the_real_cuda_builds_of_llamacpp_solve(build, needs, shared_cache):
    specs = [llamacpp.packages(llamacpp.default_version(build), build).spec]
    lock = conda.solve(Cache(shared_cache), specs, "linux-64", quiet, cuda=needs)
    records = {package.record["name"]: package.record for package in lock.packages}
    assert records["llama.cpp"]["build"].startswith(build)
    assert records["cuda-version"]["version"] == needs
    print(records["llama.cpp"]["version"], sum(package.blob.size for package in lock.packages), "bytes")
