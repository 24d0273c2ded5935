"""The process that gathers, compiles and packs a bundle."""

import gzip
import os
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from llmgw.artifacts import bundle_source, bundle_trim, child
from llmgw.artifacts.bundle_source import SITE
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.conda import DEFAULT_GLIBC, MACHINES
from llmgw.proto.files import OnTransfer
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import CHUNK, read_file
from llmgw.util.linux import die_with_parent

# Fixed, so that the same files give the same archive; and in the past, so that tar warns of no clock.
_MODIFIED = 1_700_000_000
_DISK_BLOCK = 4096
_LEVEL = 5


def _install_wheels(request: dict[str, Any], work: Path, prefix: Path) -> None:
    from uv import find_uv_bin

    platform = request["platform"]
    for name in ("required", "pins"):
        (work / f"{name}.txt").write_text("\n".join(request[name]))
    command = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--cache-dir=uv"]
    command += ["--python", request["python"], "--target", str(prefix / SITE), "--only-binary=:all:"]
    command += [f"--python-platform={MACHINES[platform]}-manylinux_{DEFAULT_GLIBC.replace('.', '_')}"]
    command += ["--link-mode=hardlink", "-r", "required.txt", "-c", "pins.txt"]
    done = child.program(command, work, child.uv_environment())
    if done.returncode == 0:
        # Where the `uv` package looks for it.
        (prefix / SITE / "bin" / "uv").replace(prefix / "bin" / "uv")
        return
    said = child.uv_message(done.stdout, work)
    if "No solution found" in said:
        raise Refused(
            f"the package index lacks a wheel that llmgw needs on {platform}: {said}; "
            "check UV_DEFAULT_INDEX and PIP_INDEX_URL, or give `node add` a ready bundle with --releases"
        )
    raise Unavailable(
        f"cannot get llmgw's dependencies for {platform}: {said}; check the network, HTTPS_PROXY and "
        "PIP_INDEX_URL, or copy in a cache that `llmgw prefetch` filled"
    )


def _compile(python: str, root: Path, invalidation: str) -> None:
    """By hash, since the archive's times are not the files' own."""
    sources = sorted(str(path.relative_to(root)) for path in root.rglob("*.py"))
    command = [python, "-I", "-B", "-m", "compileall", "-qq", "-f", f"--invalidation-mode={invalidation}"]
    # Not compileall's own workers: they would outlive a cancelled build.
    count = min(len(os.sched_getaffinity(0)), 8)
    running = []
    for index in range(count):
        listing = root.with_name(f"sources-{index}.txt")
        listing.write_text("\n".join(sources[index::count]))
        running.append(subprocess.Popen([*command, "-i", listing], cwd=root, preexec_fn=die_with_parent))
    # Status 1 is a file that does not compile, such as a template. It is left to fail if it is ever imported.
    if min(process.wait() for process in running) < 0:
        raise Unavailable(
            "compiling the bundle was ended by a signal; check that this machine has free memory"
        )


def _tar(root: Path, paths: list[Path]) -> Iterator[bytes]:
    """Entries with no end mark, so that more can follow."""
    for path in paths:
        entry = tarfile.TarInfo(str(path.relative_to(root)))
        entry.mtime, entry.mode = _MODIFIED, 0o755
        if path.is_symlink():
            entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
        elif path.is_dir():
            entry.type = tarfile.DIRTYPE
        else:
            status = path.stat()
            entry.size = status.st_size
            entry.mode = 0o755 if status.st_mode & 0o100 or path.parent == root / "bin" else 0o644
        yield entry.tobuf(tarfile.GNU_FORMAT)
        if entry.size:
            yield from read_file(path)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)


def _pack(root: Path, archive: BinaryIO, *, last: bool) -> int:
    """Appends the folder, and returns the room that it takes on a disk."""
    paths = sorted(root.rglob("*"))
    with gzip.GzipFile("", "wb", _LEVEL, archive, mtime=0) as packed:
        packed.writelines(_tar(root, paths))
        if last:
            packed.write(bytes(2 * tarfile.BLOCKSIZE))
    sizes = (path.lstat().st_size if path.is_file() else 1 for path in paths)
    return sum(size + -size % _DISK_BLOCK for size in sizes)


def _handle(request: dict[str, Any], _: OnTransfer) -> object:
    cache, work = Cache(Path(request["cache"])), Path(request["work"])
    made: dict[str, object] = {}
    with (work / "archive").open("wb") as archive:
        if request["do"] == "base":
            root = work / "python"
            _install_wheels(request, work, root)
            bundle_trim.trim(root)
            _compile(request["python"], root, "unchecked-hash")
            made["unpacked_size"] = _pack(root, archive, last=False)
        else:
            root, files = work / "own", bundle_source.files()
            for name, content in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(content)
            # Checked, so that a file which is mended on a node takes effect.
            _compile(request["python"], root, "checked-hash")
            with cache.path(request["base"]).open("rb") as base:
                shutil.copyfileobj(base, archive, CHUNK)
            made = {"unpacked_size": _pack(root, archive, last=True), "source": bundle_source.digest(files)}
    return made | {"blob": cache.adopt(work / "archive", "bundle.tar.gz", lambda: None).model_dump()}


if __name__ == "__main__":
    child.serve(_handle)
