import os
import subprocess

from llmgw.util.files import locked
from tests.support.places import cache_folder


def turn_at_apt():
    """A second `apt-get update` would fail rather than wait, and a package may be only half unpacked."""
    return locked(cache_folder() / "apt.lock")


def install(*packages, unless):
    # One unreachable source fails the update, though the packages may well be had from the others.
    script = 'apt-get update; apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "$@"'
    with turn_at_apt():
        if unless():
            return
        done = subprocess.run(
            ["sh", "-c", script, "sh", *packages],
            env=os.environ | {"DEBIAN_FRONTEND": "noninteractive", "TMPDIR": "/tmp"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            umask=0o022,
        )
    assert done.returncode == 0, f"install {', '.join(packages)}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
