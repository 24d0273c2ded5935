"""The Debian systems that test hosts boot from. Each is built once for its recipe."""

import hashlib
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llmgw.util.files import locked, private_dir
from tests.support import debian
from tests.support.places import cache_folder

PACKAGES = [
    "systemd",
    "systemd-sysv",
    "dbus",
    "libpam-systemd",
    "openssh-server",
    "sudo",
    "iproute2",
    "procps",
]
# Installed, because unpacking them on every host would take minutes, but disabled and with no key.
SLURM = ["slurmd", "slurmctld", "slurm-client", "slurmdbd", "munge", "mariadb-server"]
DISABLED = ["slurmd", "slurmctld", "slurmdbd", "munge", "mariadb", "mariadb.socket"]
# The hosts' only apt source, so that a test can remove one of these and see it installed again.
OFFERED = ["slurmd", "slurmctld", "slurm-client", "slurmdbd", "munge"]

# What this machine needs: a file or program, and the package that brings it.
TOOLS = {
    "debootstrap": "debootstrap",
    "/usr/share/keyrings/debian-archive-keyring.gpg": "debian-archive-keyring",
    "systemd-nspawn": "systemd-container",
    "ip": "iproute2",
    "ssh": "openssh-client",
}

RECIPE = """
debootstrap --variant=minbase {suite} root ${{LLMGW_TEST_MIRROR:-}}
mount -t proc proc root/proc
chroot root sh -eux <<'END'
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
apt-get update </dev/null
apt-get install --yes --no-install-recommends {packages} </dev/null
systemctl disable {disabled}
rm /etc/munge/munge.key
mkdir /srv/packages
cd /srv/packages
apt-get download {offered} </dev/null
for deb in *.deb; do
    dpkg-deb --field "$deb"
    echo "Filename: ./$deb"
    echo "Size: $(stat --format %s "$deb")"
    echo "SHA256: $(sha256sum <"$deb" | head --bytes 64)"
    echo
done >Packages
cd /tmp
apt-get download prometheus-node-exporter </dev/null
apt-get clean
echo 'deb [trusted=yes] file:/srv/packages ./' >/etc/apt/sources.list
rm -r /usr/sbin/policy-rc.d /etc/ssh/ssh_host_* /var/lib/apt/lists/* /var/lib/dbus/machine-id
useradd --create-home --shell /bin/bash admin
echo 'admin ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin
chmod 440 /etc/sudoers.d/admin
systemctl mask console-getty.service getty-static.service apt-daily.timer apt-daily-upgrade.timer
truncate --size 0 /etc/resolv.conf
END
mv root/tmp/prometheus-node-exporter_*.deb node-exporter.deb
"""


@dataclass(frozen=True)
class System:
    suite: str
    more_packages: tuple[str, ...] = ()
    more_disabled: tuple[str, ...] = ()

    @property
    def recipe(self):
        return RECIPE.format(
            suite=self.suite,
            packages=" ".join([*PACKAGES, *SLURM, *self.more_packages]),
            disabled=" ".join([*DISABLED, *self.more_disabled]),
            offered=" ".join(OFFERED),
        )


# With Slurm 22.05 and 24.11.
DEBIAN_12 = System("bookworm")
DEBIAN_13 = System("trixie")
# With a kernel for virtual machines, NFS and three firewalls. These bring Python along.
DEBIAN_13_FULL = System(
    "trixie",
    ("linux-image-cloud-amd64", "nfs-kernel-server", "firewalld", "ufw", "nftables"),
    ("nfs-server", "nfs-blkmap", "rpcbind", "rpcbind.socket", "firewalld", "ufw", "nftables"),
)


@dataclass(frozen=True)
class Root:
    tree: Path
    exporter_deb: Path


def _missing():
    return [package for tool, package in TOOLS.items() if not (shutil.which(tool) or Path(tool).is_file())]


def _on_debian():
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return False
    return "debian" in [release["ID"], *release.get("ID_LIKE", "").split()]


def obstacle():
    """Why this machine cannot run test hosts, or None."""
    if os.geteuid() != 0:
        return "test hosts need root; run `sudo make test`"
    if _missing() and not _on_debian():
        return f"test hosts need {', '.join(_missing())}, which the tests install only on Debian and Ubuntu"
    probe = subprocess.run(["unshare", "--mount", "--net", "--pid", "--fork", "true"], capture_output=True)
    if probe.returncode:
        return f"test hosts need namespaces, which are denied here: {probe.stderr.decode().strip()}"
    return None


def _run(command, folder):
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C", "TMPDIR": "/tmp"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        umask=0o022,
    )
    output = done.stdout.decode(errors="replace")
    assert done.returncode == 0, f"could not prepare the test hosts:\n{output[-4000:]}"


@cache
def prepare(system):
    """Installs the tools and builds the root, unless an earlier run has."""
    # Private, because the tree holds setuid programs that get no updates.
    home = private_dir(cache_folder() / "test-hosts")
    built = home / hashlib.sha256(f"{platform.machine()}{system.recipe}".encode()).hexdigest()[:16]
    with locked(built.with_suffix(".lock")):
        debian.install(*_missing(), unless=lambda: not _missing())
        if not built.exists():
            partial = built.with_suffix(".partial")
            _run(["rm", "-rf", "--one-file-system", partial], home)
            partial.mkdir()
            # In namespaces of its own, no mount and no process outlives the build.
            _run(["unshare", "--mount-proc", "--pid", "--kill-child", "sh", "-euc", system.recipe], partial)
            partial.rename(built)
    return Root(built / "root", built / "node-exporter.deb")
