"""Brings the packages of one build of an engine into the cache."""

import re
import zipfile
from email.parser import BytesHeaderParser

from packaging.requirements import Requirement

from llmgw.artifacts import conda, github, package_sets, web
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.package_sets import ListedWheel, Requirements
from llmgw.config.server import ServerConfig
from llmgw.engines import cuda, toolchain
from llmgw.engines.packages import CondaPackage, ReleasedWheel, Wheels
from llmgw.engines.registry import ENGINES
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.installs import EnginePackages, Target, Unsupported
from llmgw.util.errors import NotFound

_BUILT_FOR_ONE_CUDA = ("torch", "torchaudio", "torchcodec", "torchvision")
"""The package index has their CUDA 13 builds under the same names."""


def fetch(cache: Cache, config: ServerConfig, target: Target, on_transfer: OnTransfer) -> EnginePackages:
    wanted = ENGINES[target.engine].builds.packages(target.version, target.build)
    if isinstance(wanted, CondaPackage):
        return _from_conda(cache, target, wanted, on_transfer)
    ask, listed = resolve(cache, config, target, on_transfer)
    wheels = package_sets.fetch(cache, ask, listed, on_transfer)
    specs = cuda.PYTHON + toolchain.packages(wheel.name for wheel in wheels)
    lock = conda.fetch(cache, specs, target.platform, on_transfer, glibc=target.glibc)
    return EnginePackages(target=target, version=target.version, lock=lock, wheels=wheels)


def _from_conda(
    cache: Cache, target: Target, wanted: CondaPackage, on_transfer: OnTransfer
) -> EnginePackages:
    specs, needs = [wanted.spec], wanted.cuda
    if needs:
        try:
            conda.solve(cache, specs, target.platform, on_transfer, glibc=target.glibc, cuda=needs)
        except NotFound as error:
            raise Unsupported(
                f"{error} Change engines.{target.engine}.version in server.yaml, or choose another build"
            ) from None
    lock = conda.fetch(cache, specs, target.platform, on_transfer, glibc=target.glibc, cuda=needs)
    version = next(each.record["version"] for each in lock.packages if each.record["name"] == wanted.name)
    return EnginePackages(target=target, version=version, lock=lock)


def resolve(
    cache: Cache, config: ServerConfig, target: Target, on_transfer: OnTransfer
) -> tuple[Requirements, list[ListedWheel]]:
    """Of the wheels, it downloads only the one from a GitHub release."""
    title, index = str(target), config.package_index
    wanted = ENGINES[target.engine].builds.packages(target.version, target.build)
    assert isinstance(wanted, Wheels), "only wheels are resolved"
    if wanted.released:
        wheel = _released_wheel(cache, config, target, wanted.released, on_transfer)
        torch = _torch_requirements(cache, wheel)
        tied, tied_to = (
            sorted({each.name for each in torch}),
            f"{config.pytorch_index.rstrip('/')}/{wanted.released.torch_build}",
        )
        ask = Requirements(
            title, list(map(str, torch)), target.platform, index, tied=tied, tied_to=tied_to, given=wheel
        )
    else:
        ask = Requirements(
            title, [wanted.requirement], target.platform, index, prereleases=wanted.prereleases
        )
    try:
        return ask, package_sets.resolve(cache, ask, target.glibc, on_transfer)
    except NotFound as error:
        raise Unsupported(
            f"{title} has no set of wheels for {target.platform} with glibc {target.glibc}. Check "
            f"engines.{target.engine}.version in server.yaml, or move to a distribution with a newer glibc. "
            f"uv says: {error}"
        ) from None


def _released_wheel(
    cache: Cache, config: ServerConfig, target: Target, wanted: ReleasedWheel, on_transfer: OnTransfer
) -> Blob:
    release = github.Release(config.github, wanted.repository, wanted.tag)
    try:
        assets = {each.name: each for each in github.assets(cache, release, on_transfer)}
    except NotFound as error:
        raise Unsupported(f"{error}. {wanted.fix}") from None
    names = [name for name in assets if re.fullmatch(wanted.pattern, name)]
    if (name := package_sets.best(names, target.platform, target.glibc)) is None:
        github.forget_assets(cache, release)  # Wheels are often uploaded some time after the release.
        raise Unsupported(
            f"{ENGINES[target.engine].title}'s release {release.tag} has no {wanted.described_as} for "
            f"{target.platform} with glibc {target.glibc}. {wanted.fix}"
        )
    file = ListedWheel(name=name, url=release.url(name), size=assets[name].size, sha256=assets[name].sha256)
    with web.new_client() as client:
        blob = package_sets.describe(cache, client, file, on_transfer)
        web.download(cache, client, name, [(blob, file.url)], on_transfer)
    return blob


def _torch_requirements(cache: Cache, wheel: Blob) -> list[Requirement]:
    with zipfile.ZipFile(cache.path(wheel.sha256)) as archive:
        name = next(each for each in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", each))
        needs = BytesHeaderParser().parsebytes(archive.read(name)).get_all("Requires-Dist", [])
    return [
        each
        for each in map(Requirement, needs)
        if each.name in _BUILT_FOR_ONE_CUDA and "extra" not in str(each.marker)
    ]
