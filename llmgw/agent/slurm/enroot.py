"""Installing enroot, and giving each user folders that need no login session."""

import shutil
import tempfile
from pathlib import Path

from llmgw.agent.slurm import mounts, packages, patience, public_files
from llmgw.util.errors import LlmgwError

FOLDER = Path("/usr/local/lib/llmgw-containers")
RUNTIME = Path("/run/enroot")
DATA = Path("/var/lib/enroot")

_CHOOSER = FOLDER / "own-folder"
_SETTINGS = Path("/etc/enroot/enroot.conf.d/50-llmgw.conf")
_MOUNTS = Path("/etc/enroot/mounts.d/50-llmgw.fstab")
_AT_BOOT = Path("/etc/tmpfiles.d/llmgw-enroot.conf")

# enroot runs this as the user, so it serves a site's own users too, of whom llmgw has no list.
_CHOOSE = f"""#!/bin/bash
{public_files.HEADER}# Prints the caller's private folder under $1.
# Anyone can take a name there first, so only ownership counts.
PATH=/usr/bin:/bin
mine() {{ [[ ! -L $1 && -d $1 && -O $1 && $(stat -c %a -- "$1") == *700 ]]; }}
for folder in "$1/$EUID" "$1/$EUID".*; do
    mine "$folder" && exec echo "$folder"
done
# Names in a fixed order, so that tasks that start together agree on one.
folder=$1/$EUID
for ((n = 1; ; n++)); do
    mkdir -m 700 -- "$folder" 2>/dev/null
    mine "$folder" && exec echo "$folder"
    [[ -e $folder || -L $folder ]] || break
    folder=$1/$EUID.$n
done
echo "cannot make $folder; check that its disk has room" >&2
# With no answer, enroot would fall back on a folder that is not private.
echo /dev/null/enroot
"""


def install(files: dict[str, Path]) -> None:
    """`files` maps the packages' names to their content."""
    with tempfile.TemporaryDirectory(prefix="llmgw-enroot-") as scratch:
        # Package managers tell a file from a package's name by its ending.
        packages.install_files(
            *(Path(shutil.copyfile(path, Path(scratch, name))) for name, path in files.items())
        )


def add_gpu_support() -> None:
    if shutil.which("nvidia-container-cli"):
        return
    try:
        packages.install("nvidia-container-cli")
    except LlmgwError as error:
        raise type(error)(
            "containers need nvidia-container-cli to use this machine's GPUs, and it cannot be installed; add "
            "the package repository of NVIDIA's Container Toolkit, or install libnvidia-container-tools "
            f"yourself ({error})"
        ) from error


def configure(shared: str | None) -> None:
    public_files.put(_CHOOSER, _CHOOSE, 0o755)
    public_files.put(_AT_BOOT, f"{public_files.HEADER}d {RUNTIME} 1777 root root\nd {DATA} 1777 root root\n")
    patience.run("systemd-tmpfiles", "--create", _AT_BOOT, fix=f"check {RUNTIME} and {DATA}")
    # A drop-in, so that what the site has set in enroot.conf comes first.
    public_files.put(
        _SETTINGS,
        f"{public_files.HEADER}ENROOT_RUNTIME_PATH $({_CHOOSER} {RUNTIME})\n"
        f"ENROOT_CACHE_PATH $({_CHOOSER} {DATA})/cache\nENROOT_DATA_PATH $({_CHOOSER} {DATA})/data\n",
    )
    if shared is None:
        _MOUNTS.unlink(missing_ok=True)
    else:
        path = mounts.escaped(mounts.checked(shared))
        options = "x-create=dir,rbind,rw,nosuid,nodev,rslave,nofail"
        public_files.put(_MOUNTS, f"{public_files.HEADER}{path} {path} none {options} 0 -1\n")


def is_set_up() -> bool:
    return bool(shutil.which("enroot")) and all(
        path.exists() for path in (_CHOOSER, _SETTINGS, RUNTIME, DATA)
    )


def remove_settings() -> None:
    """With pyxis. Users' containers stay."""
    for path in (_SETTINGS, _MOUNTS, _AT_BOOT):
        path.unlink(missing_ok=True)
    shutil.rmtree(FOLDER, ignore_errors=True)
