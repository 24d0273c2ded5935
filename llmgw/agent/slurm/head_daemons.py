"""The controller's daemons: slurmctld, and slurmdbd with its database."""

from pathlib import Path

from llmgw.agent.slurm import accounting, job_accounts, owned, public_files, queued_jobs, units
from llmgw.agent.slurm.postponed import JobsInTheWay
from llmgw.host.programs import attempt, failure, run
from llmgw.proto.slurm_node import Layout
from llmgw.slurm import conf, site_lines
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import write_atomic

ETC = Path("/etc/slurm")
UNITS = ("slurmctld", "slurmdbd", "mariadb")
"""In the order in which they stop."""

_SOCKET = "mariadb.socket"
_KNOWN = "llmgw-nodes"
_LAST_RUN = "llmgw-slurm.conf"
"""The file under which the state beside it was saved. It outlasts a `disable`, as the queue does."""
_DATABASE_SETTINGS = (Path("/etc/mysql/mariadb.conf.d/99-llmgw.cnf"), Path("/etc/my.cnf.d/zz-llmgw.cnf"))
_GRANT = (
    f"CREATE DATABASE IF NOT EXISTS {conf.DATABASE};"
    f"CREATE USER IF NOT EXISTS '{conf.USER}'@'localhost' IDENTIFIED VIA unix_socket;"
    f"GRANT ALL ON {conf.DATABASE}.* TO '{conf.USER}'@'localhost';"
)


def adopt() -> None:
    units.adopt("slurmctld")
    units.adopt("slurmdbd")
    # A MariaDB that the site runs is shared, and never configured or stopped.
    if not units.is_ours("mariadb") and not any(map(_in_use, ("mariadb", _SOCKET))):
        units.adopt("mariadb")


def _in_use(unit: str) -> bool:
    return units.is_active(unit) or units.is_enabled(unit)


def _close_database_port() -> None:
    """Debian's package enables a socket unit, which listens on every interface whatever MariaDB is told."""
    if units.is_ours("mariadb") and _in_use(_SOCKET):
        units.systemctl("disable", "--now", _SOCKET)


def _accounting(state: Path) -> None:
    _close_database_port()
    if units.is_ours("mariadb"):
        settings = "[mysqld]\nskip-networking\ninnodb_lock_wait_timeout=900\ninnodb_buffer_pool_size=256M\n"
        for path in _DATABASE_SETTINGS:
            if path.parent.is_dir():
                owned.put(path, conf.HEADER + settings)
    units.start("mariadb")

    owned.put(ETC / "slurmdbd.conf", conf.accounting(), 0o600, conf.USER)
    # As its own user from the start, since that is who MariaDB must see on the socket.
    service = f"User={conf.USER}\nRuntimeDirectory=llmgw-slurmdbd\nPIDFile=\n"
    applied = units.Applied(state, "slurmdbd", conf.accounting(), units.configure("slurmdbd", "", service))
    if not applied.holds() or not units.is_active("slurmdbd"):
        done = attempt("mysql", "--protocol=socket", "--user=root", "--execute", _GRANT)
        if why := failure(done):
            raise Refused(
                f"cannot make Slurm's accounting database ({why}); "
                "let root into MariaDB by its socket, or put its password in /root/.my.cnf"
            )
    units.start("slurmdbd", again=not applied.holds(), ready=lambda: units.listening(conf.ACCOUNTING_PORT))
    applied.record()


def write(files: dict[str, str]) -> bool:
    changes = [owned.put(ETC / name, text) for name, text in files.items()]
    return any(changes)


def _answers() -> bool:
    return units.listening(conf.CONTROLLER_PORT) and not attempt("scontrol", "show", "config").returncode


def _spare_jobs(layout: Layout) -> None:
    """slurmctld aborts a node's GPU jobs when it starts with other GPUs for it.

    The server changes them only for an empty node, but a restored store may not know of a job.
    """
    if not owned.is_ours(ETC / "gres.conf") or not units.is_active("slurmctld"):
        return
    present = (ETC / "gres.conf").read_text().splitlines()
    for member in layout.members:
        old = [line for line in present if line.startswith(f"NodeName={member.name} ")]
        if old and old != conf.gres_lines(member):
            query = ("squeue", "--all", "--noheader", "--format=%A", f"--nodelist={member.name}")
            # A controller that does not answer may have jobs, so that fails too.
            if run(*query).strip():
                raise Unavailable(
                    f"the GPUs of {member.name} have changed, and telling Slurm would abort its jobs; "
                    f"this waits until they have ended, and `llmgw ctl slurm reclaim {member.name}` keeps new ones out"
                )


def _spare_queue(layout: Layout, hooks: conf.Hooks, state: Path) -> None:
    """A job may have come since the site's settings were checked, and a restored store's may be older ones."""
    last_run = Path(conf.saved_state(layout), _LAST_RUN)
    if roomy := queued_jobs.with_room_for_saved(layout, last_run.read_text() if last_run.exists() else ""):
        _run_controller(roomy, hooks, state)
    if queued_jobs.shortens_time(layout):
        units.start("slurmctld", ready=_answers)
    for name in queued_jobs.partitions_that_go(layout):
        units.start("slurmctld", ready=_answers)
        # So that a reconfigure opens it again, if it is to stay after all.
        units.Applied(state, "reconfigure").forget()
        run("scontrol", "update", f"PartitionName={name}", "State=DRAIN")
    try:
        queued_jobs.check(layout)
    except JobsInTheWay as error:
        raise JobsInTheWay(f"the new configuration waits on every machine, because {error}") from None


def converge(layout: Layout, hooks: conf.Hooks, state: Path, logins: list[str]) -> None:
    """For a layout with members: slurmctld does not run without."""
    _accounting(state)
    _spare_jobs(layout)
    _spare_queue(layout, hooks, state)
    associates = layout.site is not None and site_lines.needs_associations(layout.site)
    # First if it can be, because slurmctld finds the associations of queued jobs only as it starts.
    # The database knows the cluster once slurmctld has run.
    early = associates and units.is_active("slurmctld")
    if early:
        accounting.add_users(layout.cluster, logins)
        # Under enforcement, a job is without an association because the site has taken that away.
        if not queued_jobs.are_enforced():
            job_accounts.before_enforcement(layout.cluster)
    _run_controller(layout, hooks, state)
    if associates and not early:
        accounting.add_users(layout.cluster, logins)


def _run_controller(layout: Layout, hooks: conf.Hooks, state: Path) -> None:
    saved = Path(conf.saved_state(layout))
    owned.folder(saved, 0o700, conf.USER)
    record = saved / _KNOWN
    known = set(record.read_text().split()) if record.exists() and (saved / "node_state").exists() else set()
    names = {member.name for member in layout.members}
    new = names - known
    unit = units.configure("slurmctld", "After=slurmdbd.service\n")
    lines = sorted((conf.node_line(each), conf.gres_lines(each)) for each in layout.members)
    site = [layout.site.model_dump_json()] if layout.site else []
    started = units.Applied(state, "slurmctld", unit, conf.settings(layout, hooks), lines, *site)
    final = conf.files(layout, hooks)
    pushed = units.Applied(state, "reconfigure", final)

    # A reconfigure that adds a node ends slurmctld, so it is restarted, which jobs survive. A line's
    # State=DRAIN drains the node at every restart and reconfigure, lent or not, while a line without it
    # keeps the saved state. So the drain is written for a node's first start alone.
    restart = bool(new) or not started.holds()
    if restart:
        started.forget()
    if write(conf.files(layout, hooks, new)) or restart:
        pushed.forget()
    units.start("slurmctld", again=restart, ready=_answers)
    write(final)
    if not public_files.holds(saved / _LAST_RUN, final["slurm.conf"]):
        write_atomic(saved / _LAST_RUN, final["slurm.conf"])
    if not pushed.holds():
        # It also saves the nodes' state, and sends the files to each slurmd.
        run("scontrol", "reconfigure", seconds=90)
        units.start("slurmctld", ready=lambda: _answers() and (saved / "node_state").exists())
    if known != names:
        write_atomic(record, "".join(f"{name}\n" for name in sorted(names)))
    started.record()
    pushed.record()


def stop() -> None:
    _close_database_port()
    for unit in UNITS:
        units.stop(unit)
    # Whoever is a member when it runs again enters drained.
    for record in Path(conf.HOME).glob(f"*/{_KNOWN}"):
        record.unlink()


def leave() -> None:
    """Keeps the database, and the saved state, so that job ids go on from the ones that it holds."""
    stop()
    for path in (ETC / "slurmdbd.conf", *_DATABASE_SETTINGS):
        owned.take_away(path)
    for unit in UNITS:
        units.release(unit)
