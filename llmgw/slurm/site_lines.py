"""The lines of slurm.conf that a site's own settings add or change."""

import math
import re
from collections.abc import Mapping

from llmgw.proto.slurm_site import Options, Partition, Site

DEFAULT_TIME = "01:00:00"


def seconds(time: str) -> float | None:
    """Of a time limit in one of Slurm's forms. None if it is none."""
    if time.upper() in ("INFINITE", "UNLIMITED"):
        return math.inf
    found = re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})", time)
    if found is None:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def is_yes(value: str) -> bool:
    return value.lower() in ("yes", "up", "true", "1")


def weighs_priority(options: Options) -> bool:
    return any(key.startswith("PriorityWeight") and value.strip("0") for key, value in options.items())


def has_fair_share(site: Site) -> bool:
    return bool(site.options.get("PriorityWeightFairshare", "").strip("0"))


def needs_associations(site: Site) -> bool:
    """Slurm keeps no usage for a user without one, and with enforcement takes no job of theirs."""
    by_account = any({"AllowAccounts", "DenyAccounts"} & each.options.keys() for each in site.partitions)
    return has_fair_share(site) or "AccountingStorageEnforce" in site.options or by_account


def general(site: Site, own: list[str]) -> list[str]:
    """llmgw's `own` lines, and then the site's. Where both have a list, it gets the items of both.

    Of two items with one name, the site's counts. `site_file` refuses those that must stay.
    """
    options, lines = dict(site.options), []
    if weighs_priority(options):
        # Before 23.11 the default plugin ignores every weight.
        options.setdefault("PriorityType", "priority/multifactor")
    for line in own:
        key, _, value = line.partition("=")
        if key in options:
            items = f"{value},{options.pop(key)}".split(",")
            value = ",".join({item.partition("=")[0].lower(): item for item in items}.values())
        lines.append(f"{key}={value}")
    return lines + [f"{key}={value}" for key, value in options.items()]


def every_partition(site: Site | None, built_in: str) -> list[Partition]:
    """The built-in one first."""
    by_name = {each.name: each for each in (site.partitions if site else [])}
    return [by_name.pop(built_in, Partition(name=built_in)), *by_name.values()]


def _defaults(site: Site, partition: Partition, memory_per_cpu: int) -> Options:
    """Without one for memory, each job would take a whole node's. Without one for time, it would last for ever,
    and so never start before a reservation."""
    longest = partition.options.get("MaxTime", "INFINITE")
    usual = min(DEFAULT_TIME, longest, key=lambda time: seconds(time) or math.inf)
    defaults = {"State": "UP", "DefaultTime": usual, "MaxTime": longest}
    given = site.options | partition.options
    if not given.keys() & {"DefMemPerCPU", "DefMemPerNode"}:
        most = given.get("MaxMemPerCPU", "")
        if most.isdecimal() and int(most):
            memory_per_cpu = min(memory_per_cpu, int(most))
        defaults["DefMemPerCPU"] = str(max(memory_per_cpu, 1))
    return defaults


def partitions(site: Site, built_in: str, memory_per_cpu: Mapping[str, int]) -> list[str]:
    """`memory_per_cpu` has each of Slurm's nodes. slurmctld exits if a partition names any other."""
    lines, has_default = [], any(is_yes(each.options.get("Default", "")) for each in site.partitions)
    for partition in every_partition(site, built_in):
        if partition.nodes is None:
            nodes, listed = list(memory_per_cpu), "ALL"
        else:
            nodes = [name for name in partition.nodes if name in memory_per_cpu]
            # One that is empty stays, or Slurm would fail the jobs that wait in it.
            listed = ",".join(nodes) or '""'
        options = {"PartitionName": partition.name, "Nodes": listed}
        if partition.name == built_in and not has_default:
            options["Default"] = "YES"
        options |= _defaults(site, partition, min((memory_per_cpu[name] for name in nodes), default=1))
        lines.append(" ".join(f"{key}={value}" for key, value in (options | partition.options).items()))
    return lines
