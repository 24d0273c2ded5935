"""enroot's packages and pyxis' source, from NVIDIA's releases.

No digest is built in, because NVIDIA's repositories publish none. The operator supplies each.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from llmgw.artifacts import conda, web
from llmgw.artifacts import github as releases
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.artifacts.transfer import WrongDigest
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.slurm_node import ContainerFiles
from llmgw.util.errors import BadInput, Refused, did_you_mean

ENROOT_VERSION = "4.1.2"
PYXIS_VERSION = "0.24.0"
PYXIS = f"pyxis-{PYXIS_VERSION}.tar.gz"
PYXIS_PATH = f"NVIDIA/pyxis/archive/refs/tags/v{PYXIS_VERSION}.tar.gz"

Family = Literal["deb", "rpm"]

_FAMILIES: tuple[Family, ...] = ("deb", "rpm")
_SOURCE_LIMIT = 32 * 2**20
_CAPS = "enroot+caps"


def package(platform: str, family: Family, name: str = "enroot") -> str:
    """Its file's name in the release."""
    conda.check_platform(platform)
    if family == "deb":
        return f"{name}_{ENROOT_VERSION}-1_{conda.DEBIAN_ARCHITECTURES[platform]}.deb"
    return f"{name}-{ENROOT_VERSION}-1.el8.{conda.MACHINES[platform]}.rpm"


def _digests(given: Mapping[str, str]) -> dict[str, str]:
    known = [PYXIS]
    known += [package(p, f, name) for p in conda.MACHINES for f in _FAMILIES for name in ("enroot", _CAPS)]
    digests = {}
    for name, digest in given.items():
        if name not in known:
            raise BadInput(
                f"--sha256 names {name[:80]!r}, which llmgw does not download"
                + (did_you_mean(name, known) or f"; the files are {', '.join(known)}")
            )
        digests[name] = digest.strip().lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digests[name]):
            raise BadInput(f"the digest of {name} is not 64 hexadecimal digits; `sha256sum FILE` prints it")
    return digests


def _ask_for(names: list[str], remarks: str = "") -> BadInput:
    flags = " ".join(f"--sha256 {name}=DIGEST" for name in names)
    sources = []
    if names != [PYXIS]:
        sources.append(
            f"enroot's files are at https://github.com/NVIDIA/enroot/releases/tag/v{ENROOT_VERSION}"
        )
    if PYXIS in names:
        sources.append(f"{PYXIS} is https://github.com/{PYXIS_PATH}")
    return BadInput(
        "these files run as root on every machine, and llmgw has no digest of them from NVIDIA, so you supply "
        f"each: `llmgw ctl slurm containers on {flags}`. {', and '.join(sources)}. Take the digest that the "
        f"release's page shows, or run `sha256sum` on a copy that you trust{remarks}"
    )


def check_digests(given: Mapping[str, str], platforms: Iterable[str]) -> None:
    """Either family's package will do for a platform here. `fetch` asks for the one that a machine needs."""
    digests = _digests(given)
    bare = [p for p in sorted(set(platforms)) if not any(package(p, f) in digests for f in _FAMILIES)]
    missing = [package(platform, "deb") for platform in bare] + ([] if PYXIS in digests else [PYXIS])
    if bare:
        raise _ask_for(
            missing,
            f". Machines with dnf need {package(bare[0], 'rpm')} instead. To let users import images from "
            f"registries, also give the digest of {package(bare[0], 'deb', _CAPS)}",
        )
    if missing:
        raise _ask_for(missing)


def fetch(
    cache: Cache,
    github: str,
    platform: str,
    family: Family,
    given: Mapping[str, str],
    on_transfer: OnTransfer,
) -> ContainerFiles:
    digests = _digests(given)
    enroot, caps = package(platform, family), package(platform, family, _CAPS)
    if missing := [name for name in (enroot, PYXIS) if name not in digests]:
        raise _ask_for(missing)
    release = releases.Release(github, "NVIDIA/enroot", f"v{ENROOT_VERSION}")

    def get(name: str) -> Blob:
        blob = obtain(name)
        # Pruning keeps the packages that a note names.
        cache.remember("containers", blob.sha256, blob)
        return blob

    def obtain(name: str) -> Blob:
        held = cache.path(digests[name])
        if held.is_file():
            cache.verify([Blob(name=name, size=held.stat().st_size, sha256=digests[name])], on_transfer)
        if held.is_file() or cache.pull(digests[name], name, on_transfer):
            return Blob(name=name, size=held.stat().st_size, sha256=digests[name])
        try:
            if name == PYXIS:
                beat = Meter(name, None, on_transfer).beat
                return with_heartbeats(lambda: cache.put(name, _source(github, digests[name])), beat)
            return releases.fetch(cache, release, name, on_transfer, sha256=digests[name], retry_now=True)
        except WrongDigest:
            raise Refused(
                f"{name} does not have the digest {digests[name]} and was discarded; check the digest, and "
                f"give it again with `llmgw ctl slurm containers on --sha256 {name}=DIGEST`"
            ) from None

    return ContainerFiles(
        enroot=get(enroot), pyxis=get(PYXIS), enroot_caps=get(caps) if caps in digests else None
    )


def kinds(given: Mapping[str, str]) -> list[tuple[str, Family]]:
    """The platforms and families that `given` has an enroot for."""
    digests = _digests(given)
    found = [(p, f) for p in conda.MACHINES for f in _FAMILIES if package(p, f) in digests]
    check_digests(digests, [] if found else [conda.host_platform()])
    return found


def _source(github: str, sha256: str) -> bytes:
    """GitHub packs a tag's archive as it sends it, so its size is not known ahead as a release file's is."""
    releases.check_base(github)
    content = bytearray()
    with web.new_client() as client, web.get(client, f"{github.rstrip('/')}/{PYXIS_PATH}", PYXIS) as response:
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > _SOURCE_LIMIT:
                raise Refused(
                    f"{PYXIS} is larger than {_SOURCE_LIMIT // 2**20} MiB; check the mirror or proxy that sent it"
                )
    if hashlib.sha256(content).hexdigest() != sha256:
        raise WrongDigest(PYXIS)
    return bytes(content)
