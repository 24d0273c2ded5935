"""Has this machine's Slurm check a site's settings, before any daemon of the cluster is given them.

slurmctld has no working option to test a configuration, and exits at much that its parser takes. So the controller
starts a second one for a moment, which has no state, no database and no node.
"""

import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmgw.agent.slurm import accounting, queued_jobs, units
from llmgw.agent.slurm.hooks import HOOKS
from llmgw.host.programs import attempt, failure
from llmgw.proto.slurm_node import Layout, Trial
from llmgw.proto.slurm_site import SLURM_SAYS, Options, Site, Verdict
from llmgw.slurm import conf, versions
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.files import explain

SLURMCTLD = "/usr/sbin/slurmctld"
_SECONDS = 60
_LOOPBACK = "127.0.0.1"
_NEED_DATABASE = (
    *("AccountingStorageEnforce", "AccountingStorageTRES", "PriorityWeightTRES", "TRESBillingWeights"),
    *("QOS", "AllowQos", "DenyQos", "AllowAccounts", "DenyAccounts"),
)
"""The first is checked by the parser, the next three as the file is read, and the rest by `accounting`."""
Outcome = tuple[bool, str]
"""Whether Slurm took the files, and what it printed."""


class _Complaint(Exception):
    """What Slurm has said against the settings."""


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="llmgw-slurm-check-") as name:
        shutil.chown(name, conf.USER)
        yield Path(name)


def _write(folder: Path, files: dict[str, str]) -> dict[str, str]:
    """Gives the environment in which Slurm reads them."""
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o644)
    return {"SLURM_CONF": str(folder / "slurm.conf")}


def _parse(layout: Layout) -> Outcome:
    with _scratch() as folder:
        done = attempt("scontrol", "show", "hostnames", "any", env=_write(folder, conf.files(layout, HOOKS)))
    return not done.returncode, done.stderr


def _without_database(site: Site) -> Site:
    def rest(options: Options) -> Options:
        return {key: value for key, value in options.items() if key not in _NEED_DATABASE}

    partitions = [each.model_copy(update={"options": rest(each.options)}) for each in site.partitions]
    return Site(options=rest(site.options), partitions=partitions)


def _files_apart(layout: Layout, folder: Path, port: int, closed_port: int) -> dict[str, str]:
    """With the real pid file it would end the real slurmctld, and with the nodes' addresses their jobs."""
    apart = {
        "controller_address": _LOOPBACK,
        "members": [member.model_copy(update={"address": _LOOPBACK}) for member in layout.members],
        "site": layout.site and _without_database(layout.site),
    }
    files = conf.files(layout.model_copy(update=apart), HOOKS)
    own = {
        "SlurmctldPort": port,
        "SlurmdPort": closed_port,
        "StateSaveLocation": folder / "state",
        "SlurmctldPidFile": folder / "pid",
        "SlurmctldLogFile": "/dev/null",
    }
    dropped = (*(f"{key}=" for key in own), "AccountingStorage", "SlurmctldParameters=")
    lines = [line for line in files["slurm.conf"].splitlines() if not line.startswith(dropped)]
    lines += [f"{key}={value}" for key, value in own.items()]
    return files | {"slurm.conf": "\n".join(lines) + "\n"}


def _start(layout: Layout) -> Outcome:
    with _scratch() as folder, socket.socket() as closed, tempfile.TemporaryFile() as log:
        closed.bind((_LOOPBACK, 0))
        with socket.create_server((_LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        env = _write(folder, _files_apart(layout, folder, port, closed.getsockname()[1]))
        # Popen's own `user` needs a full fork, which gRPC's threads make unsafe.
        as_slurm = [
            "setpriv",
            f"--reuid={conf.USER}",
            f"--regid={pwd.getpwnam(conf.USER).pw_gid}",
            "--clear-groups",
        ]
        # timeout ends it even if the agent is killed.
        command = ["timeout", "--signal=KILL", str(_SECONDS), *as_slurm, SLURMCTLD, "-D"]
        with subprocess.Popen(
            command,
            env=env | {"PATH": os.defpath, "LC_ALL": "C"},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process:
            try:
                while process.poll() is None and not units.listening(port):
                    time.sleep(0.05)
                answers = process.poll() is None and not failure(attempt("sinfo", "--all", env=env))
                # Before it is ended, at which its helpers complain.
                said = os.pread(log.fileno(), 2**24, 0).decode(errors="replace")
                return answers and process.poll() is None, said
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _complaints(said: str) -> list[str]:
    """Without what names the scratch files, or only misses the database."""
    found = re.findall(r"\b(?:error|fatal): (.*)", re.sub(r"/\S*llmgw-slurm-check-[^/\s]*/", "", said))
    about_file = "(?i)slurmdbd|Unable to process configuration file|Parse error in file|^Parsing error at"
    return list(dict.fromkeys(each.strip() for each in found if not re.search(about_file, each)))


def _ending(said: str) -> str:
    return " ".join(said.split())[-500:]


def _require(step: Callable[[Layout], Outcome], layout: Layout) -> None:
    """Slurm only logs some faults, and goes on without the setting. It also logs errors that are none."""
    works, said = step(layout)
    if works and not _complaints(said):
        return
    works_without, usual = step(layout.model_copy(update={"site": None}))
    if not works_without:
        raise Unavailable(f"Slurm fails here even without them: {_ending(usual)}")
    new = [each for each in _complaints(said) if each not in _complaints(usual)]
    if new or not works:
        raise _Complaint("; ".join(new[:3]) or _ending(said))


def require_readable(layout: Layout, version: str) -> None:
    """This machine's release of Slurm may have come to the cluster after the settings were checked."""
    controllers = layout.controller_version or version
    if not layout.site or versions.release(version) == versions.release(controllers):
        return
    if versions.mismatch(version, controllers):
        return
    try:
        _require(_parse, layout)
    except _Complaint as complaint:
        raise Refused(
            f"Slurm {version} cannot run here; upgrade it, or change the file with `llmgw ctl slurm config set`. "
            f"{SLURM_SAYS}{complaint}"
        ) from None


def verdict(trial: Trial, is_controller: bool) -> Verdict:
    layout = trial.layout
    try:
        if layout.site:
            _require(_parse, layout)
        if layout.site and is_controller:
            accounting.check_names(layout.site)
            _require(_start, layout)
        if is_controller:
            queued_jobs.check(layout)
    except _Complaint as complaint:
        return Verdict(id=trial.id, refusal=str(complaint)[:2000], by_slurm=True)
    except Refused as error:
        return Verdict(id=trial.id, refusal=str(error)[:2000])
    except (LlmgwError, OSError) as error:
        why = explain(error)
        return Verdict(id=trial.id, refusal=f"they cannot be checked: {why}"[:2000])
    return Verdict(id=trial.id)
