"""Slurm's configuration files, made from a layout."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from llmgw.proto.ports import SRUN_PORTS
from llmgw.proto.slurm_node import Layout, Member
from llmgw.proto.slurm_site import Site
from llmgw.slurm import site_lines
from llmgw.util.errors import BadInput

HEADER = "# llmgw rewrites this file.\n"
USER = "slurm"
CONTROLLER_PORT = 6817
NODE_PORT = 6818
ACCOUNTING_PORT = 6819
DATABASE = "llmgwslurm"
ACCOUNT = "llmgw"
"""Slurm's account for the users to whom the site has given no other."""
HOME = "/var/lib/llmgw-slurm"
SPOOL = "/var/spool/slurmd"
NEW_REASON = "llmgw: not lent"


@dataclass(frozen=True)
class Hooks:
    """The paths on a machine that Slurm's files refer to."""

    prolog: str
    epilog: str
    pyxis: str


def check_node_name(name: str) -> None:
    if name.upper() in ("ALL", "DEFAULT"):
        raise BadInput(f"Slurm reserves the word {name!r}, so no node of its can have that name; rename it")


def check_names(cluster: str, partition: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", cluster):
        raise BadInput(
            f"{cluster!r} cannot name a Slurm cluster, because it also names database tables; "
            "use up to 40 letters, digits, dashes and underscores"
        )
    if partition.upper() == "DEFAULT":
        raise BadInput(f"Slurm reserves the word {partition!r}; give the partition another name")


def check(layout: Layout) -> None:
    check_names(layout.cluster, layout.partition)
    for member in layout.members:
        check_node_name(member.name)
    if ":" in layout.controller_address:
        raise BadInput(
            f"slurmd cannot fetch its configuration from the IPv6 address {layout.controller_address}; "
            "choose a controller that has an IPv4 address"
        )


def saved_state(layout: Layout) -> str:
    """One folder for each cluster name, because slurmctld refuses the state of another."""
    return f"{HOME}/state-{layout.cluster.lower()}"


def confined(layout: Layout) -> bool:
    """Slurm has one set of plugins for all nodes, and slurmd exits where they cannot work."""
    return bool(layout.members) and all(member.hardware.cgroups for member in layout.members)


def memory_mib(member: Member) -> int:
    """Less than it has: Slurm drains a node that reports less than its line, as a new kernel can."""
    total = member.hardware.memory_mib
    usable = total - min(max(total // 20, 256), 16384)
    # Rounded, so that such a change seldom rewrites the line either.
    return usable // 256 * 256 if usable >= 256 else max(total // 2, 1)


def gpu_types(member: Member) -> dict[int, str]:
    """By device minor. Slurm wants a type for all of a node's GPUs or for none."""
    types = {
        gpu.minor: re.sub(r"[^a-z0-9_.-]+", "_", (gpu.gpu_class or "").lower())[:48].strip("_.-")
        for gpu in member.gpus
    }
    other = "unknown" if any(types.values()) else ""
    return {minor: types[minor] or other for minor in sorted(types)}


def node_line(member: Member) -> str:
    # No NodeHostname: slurmd is told its name, and two machines may have one hostname.
    hardware = member.hardware
    counts = Counter(gpu_types(member).values())
    gres = ",".join(f"gpu:{kind}:{count}" if kind else f"gpu:{count}" for kind, count in counts.items())
    return (
        f"NodeName={member.name} NodeAddr={member.address} CPUs={hardware.cpus} Boards={hardware.boards} "
        f"SocketsPerBoard={hardware.sockets_per_board} CoresPerSocket={hardware.cores_per_socket} "
        f"ThreadsPerCore={hardware.threads_per_core} RealMemory={memory_mib(member)}"
    ) + (f" Gres={gres}" if gres else "")


def gres_lines(member: Member) -> list[str]:
    return [
        f"NodeName={member.name} Name=gpu{f' Type={kind}' if kind else ''} File=/dev/nvidia{minor}"
        for minor, kind in gpu_types(member).items()
    ]


def settings(layout: Layout, hooks: Hooks) -> list[str]:
    """What every daemon reads as it starts."""
    cgroups = confined(layout)
    ipv6 = any(":" in member.address for member in layout.members)
    return [
        f"ClusterName={layout.cluster.lower()}",
        f"SlurmctldHost={layout.controller_hostname}({layout.controller_address})",
        f"SlurmctldPort={CONTROLLER_PORT}",
        f"SlurmdPort={NODE_PORT}",
        "SlurmctldParameters=enable_configless",
        *(["CommunicationParameters=EnableIPv6"] if ipv6 else []),
        f"SlurmUser={USER}",
        f"StateSaveLocation={saved_state(layout)}",
        f"SlurmdSpoolDir={SPOOL}",
        "SlurmctldPidFile=/run/slurmctld.pid",
        "SlurmdPidFile=/run/slurmd.pid",
        "AuthType=auth/munge",
        # A requeued job waits this long before it may start again. The default is two minutes.
        "AuthInfo=cred_expire=20",
        # No slurmd forwards for another, so one that is switched off delays nobody's messages.
        "TreeWidth=65533",
        # A node that was down is used again once it registers. A drain outlasts that.
        "ReturnToService=2",
        "SelectType=select/cons_tres",
        "SelectTypeParameters=CR_Core_Memory",
        "GresTypes=gpu",
        "SchedulerType=sched/backfill",
        "SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=5,nohold_on_prolog_fail",
        f"Prolog={hooks.prolog}",
        f"Epilog={hooks.epilog}",
        # Otherwise a job's other nodes would run the prolog only at its first step there.
        "PrologFlags=Alloc",
        f"ProctrackType=proctrack/{'cgroup' if cgroups else 'linuxproc'}",
        f"TaskPlugin={'task/cgroup,task/affinity' if cgroups else 'task/none'}",
        f"JobAcctGatherType=jobacct_gather/{'cgroup' if cgroups else 'linux'}",
        "AccountingStorageType=accounting_storage/slurmdbd",
        f"AccountingStorageHost={layout.controller_address}",
        f"AccountingStoragePort={ACCOUNTING_PORT}",
        "AccountingStorageTRES=gres/gpu",
    ]


def _live_settings(layout: Layout) -> list[str]:
    """What running daemons take up at a reconfigure."""
    return [
        # Otherwise a requeued job's second run would erase the output of its first.
        *(["JobFileAppend=1"] if layout.append_output else []),
        *([f"SrunPortRange={SRUN_PORTS}"] if layout.srun_ports else []),
        *([f"KillWait={layout.kill_wait}"] if layout.kill_wait is not None else []),
    ]


def partition_lines(site: Site, built_in: str, members: list[Member]) -> list[str]:
    per_cpu = {each.name: memory_mib(each) // each.hardware.cpus for each in members}
    return site_lines.partitions(site, built_in, per_cpu)


def _text(lines: list[str]) -> str:
    return HEADER + "".join(f"{line}\n" for line in lines)


def files(layout: Layout, hooks: Hooks, new: Collection[str] = ()) -> dict[str, str]:
    """By name. The nodes in `new` are drained whenever slurmctld reads these, so it must do so only once."""
    check(layout)
    members = sorted(layout.members, key=lambda member: member.name)
    limits = ["ConstrainCores=yes", "ConstrainRAMSpace=yes", "ConstrainDevices=yes"]
    if layout.signal_children:
        # Otherwise SIGTERM reaches a batch job's shell, and not the program that has state to save.
        limits.append("SignalChildrenProcesses=yes")
    others = {
        "gres.conf": _text([line for member in members for line in gres_lines(member)]),
        "cgroup.conf": _text(limits if confined(layout) else []),
        "plugstack.conf": _text([f"required {hooks.pyxis}"] if layout.pyxis else []),
    }
    drained = f' State=DRAIN Reason="{NEW_REASON}"'
    site = layout.site or Site()
    main = [
        # Slurm compares only slurm.conf between machines. This line makes that speak for every file.
        f"# The other files: {hashlib.sha256(repr(others).encode()).hexdigest()[:16]}",
        *site_lines.general(site, settings(layout, hooks) + _live_settings(layout)),
        *(node_line(member) + (drained if member.name in new else "") for member in members),
        *partition_lines(site, layout.partition, members),
    ]
    # Last, so that whoever sees a new slurm.conf finds the others in place.
    return {**others, "slurm.conf": _text(main)}


def accounting() -> str:
    """slurmdbd.conf. MariaDB knows the user by its socket, so there is no password."""
    return _text(
        [
            "AuthType=auth/munge",
            "DbdHost=localhost",
            f"DbdPort={ACCOUNTING_PORT}",
            f"SlurmUser={USER}",
            "PidFile=/run/llmgw-slurmdbd/slurmdbd.pid",
            "StorageType=accounting_storage/mysql",
            "StorageHost=localhost",
            f"StorageUser={USER}",
            f"StorageLoc={DATABASE}",
        ]
    )
