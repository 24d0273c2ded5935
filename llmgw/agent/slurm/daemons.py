"""Brings munge and Slurm's daemons to this machine's desired setup."""

import pwd
from pathlib import Path

from llmgw.agent.slurm import compute, gate, head_daemons, munge, owned, packages, site_check, units
from llmgw.agent.slurm.compute import hardware
from llmgw.agent.slurm.head_daemons import ETC
from llmgw.agent.slurm.hooks import HOOKS
from llmgw.host import systemd
from llmgw.host.programs import run
from llmgw.proto.slurm_node import DesiredSetup, Member
from llmgw.slurm import conf
from llmgw.util.errors import Refused
from llmgw.util.files import explain, private_dir

__all__ = ["converge", "hardware", "leave", "observe"]

_FILES = ("slurm.conf", "gres.conf", "cgroup.conf", "plugstack.conf")
# Debian's. slurmd obeys the controller by its uid, so it must be the same on every machine.
_UID = "64030"


def _member(setup: DesiredSetup) -> Member | None:
    members = setup.layout.members if setup.layout else []
    return next((member for member in members if member.name == setup.name), None)


def _controls(setup: DesiredSetup) -> bool:
    return bool(setup.is_controller and setup.layout and setup.layout.members)


def _sign_of_another_slurm(key: bytes) -> str | None:
    for path in (ETC / "slurm.conf", ETC / "slurmdbd.conf", Path("/etc/slurm-llnl/slurm.conf")):
        if path.exists() and not owned.is_ours(path) and not packages.as_shipped(path):
            return f"llmgw did not write {path}"
    if (fetched := compute.FETCHED_LINK / "slurm.conf").exists() and not owned.is_ours(fetched):
        return f"llmgw did not write {fetched}"
    others = [unit for unit in ("slurmd", "slurmctld", "slurmdbd") if not units.is_ours(unit)]
    for unit, condition in units.states(*others).items():
        if condition == "active":
            return f"llmgw did not start its {unit}"
    return f"{munge.KEY} holds another key" if munge.has_other_key(key) else None


def _add_user() -> None:
    try:
        pwd.getpwnam(conf.USER)
    except KeyError:
        run("groupadd", "--force", "--system", "--gid", _UID, conf.USER)
        account = ["--no-create-home", "--home-dir=/nonexistent", "--shell=/usr/sbin/nologin"]
        run("useradd", "--system", "--uid", _UID, "--gid", conf.USER, *account, conf.USER)


def _converge(setup: DesiredSetup, state: Path) -> None:
    key, layout = munge.parse(setup.munge_key), setup.layout
    if layout:
        conf.check(layout)
    if sign := _sign_of_another_slurm(key):
        raise Refused(
            f"this machine has a Slurm of its own: {sign}. To lend nodes to that Slurm, use "
            "`llmgw ctl slurm enable --existing`; to have llmgw run one, remove it first"
        )
    private_dir(state)
    munge.adopt(key)
    units.adopt("slurmd")
    # slurmd everywhere, because it measures the hardware.
    groups = ["munge", "slurm-client", "slurmd"]
    if setup.is_controller:
        head_daemons.adopt()
        groups += ["slurmctld", "slurmdbd", "mariadb"]
    packages.install(*groups)
    _add_user()
    munge.converge(key, state)

    # A missing layout is an unknown one. It stops nothing that runs, but a fresh package's unit would
    # start at the next boot with its default settings.
    if layout is None:
        if not owned.is_ours(ETC / "slurm.conf"):
            compute.stop()
            head_daemons.stop()
        return
    if _controls(setup):
        logins = [user.login for user in setup.users.users if not user.locked] if setup.users else []
        head_daemons.converge(layout, HOOKS, state, logins)
    else:
        head_daemons.stop()
        if own := hardware():
            site_check.require_readable(layout, own.version)
        # For Slurm's commands. What slurmd fetches is not there on every machine, nor while it is off.
        head_daemons.write(conf.files(layout, HOOKS))
    if member := _member(setup):
        compute.converge(member, layout, HOOKS, state)
    else:
        compute.stop()


def converge(setup: DesiredSetup, state: Path) -> None:
    if setup.existing:
        return
    if not systemd.booted():
        raise Refused("llmgw runs Slurm's daemons with systemd, which does not run here; use another machine")
    try:
        _converge(setup, state)
    except OSError as error:
        raise explain(error) from None


def observe(setup: DesiredSetup) -> dict[str, str]:
    """systemd's state of each unit that should run now."""
    if setup.existing:
        return {}
    wanted = ["munge", *(head_daemons.UNITS if _controls(setup) else ())]
    if _member(setup) and not compute.is_off():
        wanted.append("slurmd")
    return units.states(*wanted)


def leave(state: Path) -> None:
    """Undoes `converge`, but for the packages and the accounting data. A site's own Slurm is left alone."""
    # munge is the first to be adopted and the last to be released.
    if not units.is_ours("munge"):
        return
    try:
        compute.stop()
        units.release("slurmd")
        head_daemons.leave()
        for name in _FILES:
            owned.take_away(ETC / name)
        for path in (gate.PROLOG, gate.EPILOG, *state.glob("applied-*")):
            path.unlink(missing_ok=True)
        munge.leave()
    except OSError as error:
        raise explain(error) from None
    units.systemctl("daemon-reload")
