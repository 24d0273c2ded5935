"""enroot, and pyxis built for this machine's Slurm."""

import os
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from llmgw.agent.slurm import enroot, packages, patience, public_files
from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.proto.slurm_node import ContainerFiles
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.files import explain, private_dir, write_atomic

PLUGIN = enroot.FOLDER / "spank_pyxis.so"


class _Record(Message):
    """What has been installed and built for containers, so that it is not done again."""

    enroot: tuple[str, ...] = ()
    """The digests of the packages that were installed."""
    pyxis: str = ""
    slurm: str = ""
    """The Slurm that pyxis was built for."""
    complete: bool = False


def converge(
    setup: ContainerFiles | None, files: Callable[[Blob], Path], has_gpus: bool, state: Path
) -> None:
    """None removes nothing: Slurm may still be loading the plugin, and users' containers are their files."""
    if setup is None:
        return
    try:
        record = _recall(state)
        blobs = [blob for blob in (setup.enroot, setup.enroot_caps) if blob]
        if record.enroot != (digests := tuple(blob.sha256 for blob in blobs)) or not shutil.which("enroot"):
            enroot.install({blob.name: files(blob) for blob in blobs})
            record = _remember(state, record, enroot=digests)
        enroot.configure(setup.shared)
        if has_gpus:
            enroot.add_gpu_support()
        if (record.pyxis, record.slurm) != (setup.pyxis.sha256, _slurm_identity()) or not PLUGIN.exists():
            # Before Slurm is looked at, since its headers may bring a newer one along.
            packages.install("pyxis-build")
            slurm = _slurm_identity()
            _build(files(setup.pyxis), state)
            record = _remember(state, record, pyxis=setup.pyxis.sha256, slurm=slurm)
        _remember(state, record, complete=True)
    except OSError as error:
        raise explain(error) from error


def ready(state: Path) -> bool:
    with suppress(OSError, LlmgwError):
        record = _recall(state)
        present = PLUGIN.exists() and enroot.is_set_up()
        return record.complete and present and record.slurm == _slurm_identity()
    return False


def _recall(state: Path) -> _Record:
    with suppress(FileNotFoundError, ValidationError):
        return _Record.model_validate_json((state / "containers.json").read_bytes())
    return _Record()


def _remember(state: Path, record: _Record, **changes: object) -> _Record:
    if (changed := record.model_copy(update=changes)) != record:
        write_atomic(private_dir(state) / "containers.json", changed.model_dump_json())
    return changed


def _daemon() -> Path:
    if not (found := shutil.which("slurmd") or shutil.which("slurmctld")):
        raise Unavailable(
            "pyxis is built against Slurm, which is not installed yet; see `llmgw ctl slurm status`"
        )
    return Path(found).resolve()


def _slurm_identity() -> str:
    """Changes with every upgrade, and takes no subprocess to learn."""
    found = _daemon().stat()
    return f"{found.st_size} {found.st_mtime_ns}"


def _headers() -> Path:
    """The folder of Slurm's headers. A plugin built with another release's would fail every job."""
    daemon = _daemon()
    include = daemon.parent.parent / "include"
    release = re.search(r"(\d+)\.(\d+)\.\d+", patience.run(daemon, "-V", fix="reinstall Slurm"))
    text = "".join(path.read_text(errors="replace") for path in include.glob("slurm/slurm*.h"))
    number = re.search(r"#\s*define\s+SLURM_VERSION_NUMBER\s+0x([0-9a-fA-F]+)", text)
    if not (release and number) or int(number[1], 16) >> 8 != int(release[1]) << 8 | int(release[2]):
        raise Refused(
            f"{include / 'slurm'} does not hold the headers of the Slurm that is installed; install "
            "libslurm-dev or slurm-devel in the same version as slurmd"
        )
    return include


def _build(source: Path, state: Path) -> None:
    include = _headers()
    with tempfile.TemporaryDirectory(prefix="pyxis-", dir=private_dir(state)) as scratch:
        with suppress(tarfile.TarError, zlib.error, EOFError), tarfile.open(source) as archive:
            archive.extractall(scratch, filter="data")
        if not (makefile := next(Path(scratch).glob("*/Makefile"), None)):
            raise Refused(
                "the file given as pyxis' source is not its archive; check its digest and its mirror"
            )
        patience.run(
            *(
                "make",
                "--silent",
                f"--jobs={min(os.cpu_count() or 1, 8)}",
                "-C",
                makefile.parent,
                PLUGIN.name,
            ),
            env={"CPPFLAGS": f"-I{include}"},
            seconds=600,
            fix="pyxis cannot be built against this Slurm; `llmgw ctl slurm containers off` goes on without it",
        )
        # By renaming: writing over the plugin would crash the jobs that have it mapped.
        public_files.put(PLUGIN, (makefile.parent / PLUGIN.name).read_bytes())
