"""The distribution's packages, in groups."""

import shutil
from pathlib import Path

from llmgw.host.programs import attempt, failure, run
from llmgw.util.errors import Refused, Unavailable

GROUPS: dict[str, dict[str, list[str]]] = {
    "munge": {"apt": ["munge"], "dnf": ["munge"]},
    "slurm-client": {"apt": ["slurm-client"], "dnf": ["slurm"]},
    "slurmd": {"apt": ["slurmd"], "dnf": ["slurm-slurmd"]},
    "slurmctld": {"apt": ["slurmctld"], "dnf": ["slurm-slurmctld"]},
    "slurmdbd": {"apt": ["slurmdbd"], "dnf": ["slurm-slurmdbd"]},
    "mariadb": {"apt": ["mariadb-server"], "dnf": ["mariadb-server"]},
    "nfs-server": {"apt": ["nfs-kernel-server"], "dnf": ["nfs-utils"]},
    "nfs-client": {"apt": ["nfs-common"], "dnf": ["nfs-utils"]},
    "pyxis-build": {
        "apt": ["gcc", "make", "libc6-dev", "libslurm-dev"],
        "dnf": ["gcc", "make", "glibc-devel", "slurm-devel"],
    },
    "nvidia-container-cli": {"apt": ["libnvidia-container-tools"], "dnf": ["libnvidia-container-tools"]},
}

_LOCK_SECONDS = 300
_DOWNLOAD_SECONDS = 900
_INSTALL_SECONDS = 1800
_UNATTENDED = {
    "DEBIAN_FRONTEND": "noninteractive",
    "NEEDRESTART_SUSPEND": "1",
    # systemctl then ignores the packages' requests to start their daemons. Unlike a policy-rc.d or a
    # mask, this touches nobody else's install, and a crash leaves nothing behind.
    "SYSTEMD_OFFLINE": "1",
}


def manager() -> str:
    if shutil.which("apt-get"):
        return "apt"
    if shutil.which("dnf"):
        return "dnf"
    raise Refused(
        "this machine has neither apt nor dnf; set Slurm up yourself and use `llmgw ctl slurm enable --existing`"
    )


def _missing(*groups: str) -> list[str]:
    kind = manager()
    names = list(dict.fromkeys(name for group in groups for name in GROUPS[group][kind]))
    if kind == "dnf":
        return [name for name in names if attempt("rpm", "--query", "--whatprovides", name).returncode]
    listed = attempt("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n", *names)
    return [name for name in names if f"{name} installed" not in listed.stdout.splitlines()]


def as_shipped(path: Path) -> bool:
    """Whether an rpm brought this file and nobody has changed it. EPEL's Slurm brings a slurm.conf."""
    if not shutil.which("rpm") or attempt("rpm", "--query", "--file", str(path)).returncode:
        return False
    changed = attempt("rpm", "--verify", "--nodeps", "--nomtime", "--file", str(path), seconds=120)
    return changed.returncode in (0, 1) and str(path) not in changed.stdout.split()


def _try(*command: str, seconds: float) -> str | None:
    return failure(attempt(*command, seconds=seconds, env=_UNATTENDED))


def _with_apt(names: list[str]) -> str | None:
    options = [f"DPkg::Lock::Timeout={_LOCK_SECONDS}", "Acquire::Retries=1", "Acquire::http::Timeout=20"]
    options += ["Dpkg::Options::=--force-confdef", "Dpkg::Options::=--force-confold"]
    apt = ["apt-get", "--quiet", "--yes", *(word for option in options for word in ("-o", option))]
    install = [*apt, "install", "--no-install-recommends", "--no-remove", *names]
    # The download comes first and apart: ending it is harmless, and ending an install is not.
    if why := _try(*install, "--download-only", seconds=_DOWNLOAD_SECONDS):
        if "dpkg was interrupted" in why:
            _try("dpkg", "--force-confdef", "--force-confold", "--configure", "-a", seconds=_INSTALL_SECONDS)
        # Its own failure is no verdict: one broken source among several gives one too.
        _try(*apt, "update", seconds=_DOWNLOAD_SECONDS)
        why = _try(*install, "--download-only", seconds=_DOWNLOAD_SECONDS)
    return why or _try(*install, seconds=_INSTALL_SECONDS)


def _with_dnf(names: list[str]) -> str | None:
    options = ["--setopt=install_weak_deps=False", "--setopt=exit_on_lock=False", "--setopt=timeout=20"]
    install = ["dnf", "--assumeyes", *options, "install", *names]
    why = _try(*install, "--downloadonly", seconds=_DOWNLOAD_SECONDS)
    return why or _try(*install, seconds=_INSTALL_SECONDS)


def install(*groups: str) -> None:
    """Installs what is missing, and starts no daemon."""
    if not (names := _missing(*groups)):
        return
    apt = manager() == "apt"
    if why := _with_apt(names) if apt else _with_dnf(names):
        sources = "apt sources" if apt else "dnf repositories (Slurm is in EPEL, which needs CRB)"
        raise Unavailable(
            f"cannot install {', '.join(names)} ({why}); check this machine's {sources}, or install them yourself"
        )
    run("systemctl", "daemon-reload", seconds=90)


def install_files(*files: Path) -> None:
    """Installs .deb or .rpm files, and what they depend on."""
    names = [str(file.absolute()) for file in files]
    if why := _with_apt(names) if manager() == "apt" else _with_dnf(names):
        raise Unavailable(
            f"cannot install {', '.join(file.name for file in files)} ({why}); check that this machine's "
            "repositories have what it depends on"
        )
