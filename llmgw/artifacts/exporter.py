"""Prometheus' node exporter, from its makers' release. conda-forge has none."""

import gzip
import tarfile
import zlib

from llmgw.artifacts import conda
from llmgw.artifacts import github as releases
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.proto.files import Blob, OnTransfer
from llmgw.util.errors import Refused
from llmgw.util.files import explained

VERSION = "1.12.1"
REPOSITORY = "prometheus/node_exporter"

_PROGRAM = "node_exporter"
_SIZE_LIMIT = 128 * 2**20


def fetch(
    cache: Cache, platform: str, github: str, on_transfer: OnTransfer, *, retry_now: bool = False
) -> Blob:
    """The program itself."""
    conda.check_platform(platform)
    folder = f"{_PROGRAM}-{VERSION}.linux-{conda.DEBIAN_ARCHITECTURES[platform]}"
    release = releases.Release(github, REPOSITORY, f"v{VERSION}")
    archive = releases.fetch(cache, release, f"{folder}.tar.gz", on_transfer, retry_now=retry_now)
    program = cache.recall("exporter", archive.sha256, Blob)
    if program is None or cache.verify([program], on_transfer):
        beat = Meter(f"unpacking {archive.name}", None, on_transfer).beat
        program = with_heartbeats(
            lambda: cache.put(_PROGRAM, _take(cache, archive, f"{folder}/{_PROGRAM}")), beat
        )
        cache.remember("exporter", archive.sha256, program)
    return program


def _take(cache: Cache, archive: Blob, name: str) -> bytes:
    with explained(cache.root):
        try:
            with tarfile.open(cache.path(archive.sha256), "r:gz") as tar:
                for entry in tar:
                    wanted = entry.name == name and entry.isfile() and entry.size <= _SIZE_LIMIT
                    if wanted and (file := tar.extractfile(entry)):
                        return file.read()
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError):
            pass
    raise Refused(
        f"{archive.name} is not an archive that holds {name}; check `github` in the server's configuration"
    )
