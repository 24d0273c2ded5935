"""The operating system, the clock, the disk and the memory."""

import os
import platform
import shutil
from contextlib import suppress
from pathlib import Path

from llmgw.host import machine, systemd
from llmgw.host.doctor.levels import ok, problem, warning
from llmgw.host.probe import NoAnswer, Probe
from llmgw.proto.doctor import Check
from llmgw.util.readable import format_duration, format_size

GIB = 2**30
_SET_CLOCK = "Run `sudo timedatectl set-ntp true`, or set up chrony, here and on the server"


def operating_system() -> Check:
    system, glibc = os.uname(), machine.glibc_version()
    name = system.sysname
    with suppress(OSError):
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    detail = f"{name} on {system.machine}, " + (f"glibc {glibc}" if glibc else "without glibc")
    if system.sysname != "Linux" or system.machine not in ("x86_64", "aarch64") or not glibc:
        return problem("os", detail, "Use a Linux with glibc, on x86_64 or aarch64")
    if tuple(map(int, glibc.split("."))) < (2, 28):
        fix = "Upgrade to Debian 10, Ubuntu 20.04, RHEL 8 or later"
        return warning("os", f"{detail}; vLLM's packages need 2.28", fix)
    return ok("os", detail)


def init(needed: bool) -> Check:
    if systemd.booted():
        return ok("systemd", "running")
    return (problem if needed else warning)(
        "systemd",
        "this machine was not started by systemd, which `llmgw node add` needs",
        "Boot it with systemd, or use `llmgw node issue` and start the agent yourself",
    )


def clock(skew: float | None) -> Check:
    if skew is None:
        with suppress(NoAnswer):
            answer = Probe().run(["timedatectl", "show", "--property=NTPSynchronized"], 2)
            if answer.out.strip() == "NTPSynchronized=no":
                return warning("clock", "not synchronised with a time server", _SET_CLOCK)
        return ok("clock", "not compared with the server's; `llmgw node add` does that")
    detail = f"{format_duration(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the server's"
    if abs(skew) > 60:
        return problem("clock", f"{detail}, so the two would disagree on when things happened", _SET_CLOCK)
    if abs(skew) > 5:
        return warning("clock", detail, _SET_CLOCK)
    return ok("clock", "within 5s of the server's")


def disk(data_dir: Path) -> Check:
    fix = f"Free some space, or mount a larger disk at {data_dir}"
    # os.path, because Path.exists raises where a folder on the way is closed to this user.
    nearest = next(p for p in (data_dir, *data_dir.absolute().parents) if os.path.exists(p))  # noqa: PTH110
    if not nearest.is_dir():
        return problem("disk", f"{nearest} is not a folder", "Move it away, or change data_dir in agent.yaml")
    if os.statvfs(nearest).f_flag & os.ST_RDONLY:
        return problem("disk", f"{nearest} is read-only", f"Mount a disk that can be written at {data_dir}")
    free = shutil.disk_usage(nearest).free
    detail = f"{format_size(free)} free for {data_dir}"
    if free < GIB:
        return problem("disk", f"{detail}, too little for an engine", fix)
    if free < 20 * GIB:
        return warning("disk", f"{detail}, enough only for small models", fix)
    return ok("disk", detail)


def memory() -> Check:
    total = machine.total_memory()
    detail, fix = format_size(total), "Give the machine more memory"
    if total < GIB // 2:
        return problem("memory", f"{detail}, too little for the agent and an engine", fix)
    if total < 2 * GIB:
        return warning("memory", f"{detail}, enough only for the smallest models", fix)
    return ok("memory", detail)
