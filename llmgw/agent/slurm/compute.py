"""slurmd, and what it finds on this machine."""

import os
import re
import shutil
import time
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from llmgw.agent.slurm import gate, public_files, units
from llmgw.agent.slurm.postponed import ControllerBehind
from llmgw.host import systemd
from llmgw.host.programs import attempt, run
from llmgw.proto.slurm_node import Hardware, Layout, Member
from llmgw.slurm import conf, versions
from llmgw.util.errors import Refused, Unavailable

PROGRAM = Path("/usr/sbin/slurmd")
FETCHED = Path(conf.SPOOL, "conf-cache")
FETCHED_LINK = Path("/run/slurm/conf")
_AGENT = "X-AgentFolder="
_CONTROLLER_SECONDS = 30


def _cgroups_work() -> bool:
    root = Path("/sys/fs/cgroup")
    # In a container the controllers are listed, but devices cannot be confined.
    if Path("/run/systemd/container").exists():
        return False
    if not (root / "cgroup.controllers").exists():
        return all(
            os.access(root / name, os.W_OK) for name in ("cpuset", "cpuacct", "devices", "freezer", "memory")
        )
    folders = [Path("/usr/lib64/slurm"), *Path("/usr/lib").glob("*/slurm-wlm")]
    return (
        {"cpu", "cpuset", "memory"} <= set((root / "cgroup.controllers").read_text().split())
        and any((folder / "cgroup_v2.so").exists() for folder in folders)
        and Path("/run/dbus/system_bus_socket").exists()
    )


@lru_cache(maxsize=1)
def _measured(_program: int, hostname: str) -> Hardware:
    found = dict(re.findall(r"(\w+)=(\S+)", run(str(PROGRAM), "-C")))
    version = run(str(PROGRAM), "-V").strip().rpartition(" ")[2]
    names = {
        "cpus": "CPUs",
        "boards": "Boards",
        "sockets_per_board": "SocketsPerBoard",
        "cores_per_socket": "CoresPerSocket",
        "threads_per_core": "ThreadsPerCore",
        "memory_mib": "RealMemory",
    }
    fields = {field: int(found[key]) for field, key in names.items() if found.get(key, "").isdecimal()}
    try:
        return Hardware.model_validate(
            {**fields, "hostname": hostname.partition(".")[0], "version": version, "cgroups": _cgroups_work()}
        )
    except ValidationError as error:
        wrong = ", ".join(str(each["loc"][0]) for each in error.errors())
        raise Refused(f"Slurm finds no usable {wrong} on this machine; see what `slurmd -C` prints") from None


def hardware() -> Hardware | None:
    try:
        installed = PROGRAM.stat().st_ctime_ns
    except FileNotFoundError:
        return None
    try:
        return _measured(installed, os.uname().nodename)
    except Unavailable:
        # Its package is unpacked before its libraries are ready.
        return None


def is_off() -> bool:
    """`gate.slurmd_is_off`, for a caller that does not know the agent's folder."""
    try:
        lines = units.drop_in("slurmd").read_text().splitlines()
    except FileNotFoundError:
        return False
    folders = (line.removeprefix(_AGENT).replace("%%", "%") for line in lines if line.startswith(_AGENT))
    return any(gate.slurmd_is_off(Path(folder)) for folder in folders)


def _wait_for_controller(layout: Layout, *, slurmd_works: bool) -> None:
    """Until it has this machine's slurm.conf. A slurmd started sooner would fetch the old one."""
    own = hardware()
    if own and (why := versions.mismatch(own.version, layout.controller_version or "")):
        raise Refused(why)
    deadline = time.monotonic() + _CONTROLLER_SECONDS
    while True:
        found = re.search(r"^HASH_VAL\s*= (\w+)", attempt("scontrol", "show", "config").stdout, re.MULTILINE)
        if found and found[1] == "Match":
            return
        if time.monotonic() >= deadline:
            break
        time.sleep(0.3)
    if found:
        raise (ControllerBehind if slurmd_works else Unavailable)(
            "the controller answers, but has not taken the new configuration; "
            "its line in `llmgw ctl slurm status` says what it waits for"
        )
    raise Unavailable(
        f"the controller at {layout.controller_address}:{conf.CONTROLLER_PORT} does not answer; see its line in "
        "`llmgw ctl slurm status`, and check that the port is open and the clocks agree"
    )


def _has_fetched(files: dict[str, str], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not public_files.holds(FETCHED / "slurm.conf", files["slurm.conf"]):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def _need_devices(member: Member) -> None:
    """slurmd would wait 20 seconds for them, and exit without saying why."""
    devices = [Path(f"/dev/nvidia{gpu.minor}") for gpu in member.gpus]
    if not all(device.exists() for device in devices):
        attempt("nvidia-smi", "-L", seconds=60)
    if missing := [str(device) for device in devices if not device.exists()]:
        raise Unavailable(
            f"slurmd cannot run without {', '.join(missing)}; see why `nvidia-smi` does not find that GPU"
        )


def converge(member: Member, layout: Layout, hooks: conf.Hooks, state: Path) -> None:
    data_dir = state.absolute().parent
    gate.install(data_dir)
    # The package's unit silently skips a slurmd that has no slurm.conf of its own.
    conditions = f"ConditionPathExists=\n{_AGENT}{systemd.literal(data_dir)}\n"
    options = f"--conf-server {layout.controller_address}:{conf.CONTROLLER_PORT} -N {member.name}"
    service = f"EnvironmentFile=\nEnvironment={systemd.quoted(f'SLURMD_OPTIONS={options}')}\n"
    # A stopping slurmd waits minutes for a controller that is away. Killing it spares its jobs.
    service += "TimeoutStopSec=5\n"
    if member.gpus:
        # After a boot the devices appear only once a program has asked the driver.
        service += "ExecStartPre=-/bin/sh -c 'timeout 60 nvidia-smi -L >/dev/null 2>&1'\n"
    unit = units.configure("slurmd", conditions, service)
    if gate.slurmd_is_off(data_dir):
        return
    units.enable("slurmd")
    _need_devices(member)

    files, own = conf.files(layout, hooks), (conf.node_line(member), conf.gres_lines(member))
    started = units.Applied(state, "slurmd", unit, conf.settings(layout, hooks), own)
    restart = not started.holds() or not units.is_active("slurmd")
    if restart or not _has_fetched(files, 0):
        _wait_for_controller(layout, slurmd_works=not restart)
        # Other nodes' lines arrive with the controller's reconfigure, unless slurmd was out of reach then.
        restart = restart or not _has_fetched(files, 3)
    if gate.slurmd_is_off(data_dir):
        units.stop("slurmd")
        return
    try:
        units.start("slurmd", again=restart, ready=lambda: units.listening(conf.NODE_PORT))
    finally:
        # A take-back may have switched it off meanwhile, and that must win.
        if gate.slurmd_is_off(data_dir):
            units.stop("slurmd")
    started.record()


def stop() -> None:
    if units.is_ours("slurmd"):
        units.stop("slurmd")
        # Slurm's commands would go on reading these.
        FETCHED_LINK.unlink(missing_ok=True)
        shutil.rmtree(FETCHED, ignore_errors=True)
