"""The jobs that slurmctld would lose or strand if it started with other settings of the site's."""

import math
import re
from pathlib import Path

from llmgw.agent.slurm import owned
from llmgw.agent.slurm.postponed import JobsInTheWay
from llmgw.host.programs import run
from llmgw.proto.slurm_node import Layout
from llmgw.proto.slurm_site import Partition, Site
from llmgw.slurm import site_lines
from llmgw.util.readable import count, few

_PRESENT = Path("/etc/slurm/slurm.conf")
_DEFAULT_MOST_JOBS = 10_000


def _values(key: str, text: str) -> list[str]:
    return re.findall(rf"^{key}=(\S+)", text, re.MULTILINE)


def _present_text() -> str:
    return _PRESENT.read_text() if owned.is_ours(_PRESENT) else ""


def _present(key: str) -> list[str]:
    return _values(key, _present_text())


def _most_jobs(value: str | None) -> int:
    return int(value) if value and value.isdecimal() else _DEFAULT_MOST_JOBS


def _jobs(*filters: str) -> list[str]:
    return run("squeue", "--all", "--noheader", "--format=%i", *filters).split()


def are_enforced() -> bool:
    """Whether the present files make jobs need an association."""
    return any(value.lower() not in ("0", "none") for value in _present("AccountingStorageEnforce"))


def _minutes(time: str) -> float:
    """Slurm rounds a limit up to whole ones."""
    seconds = site_lines.seconds(time) or math.inf
    return seconds if seconds == math.inf else math.ceil(seconds / 60)


def _present_max_times() -> dict[str, float]:
    found = re.findall(r"^PartitionName=(\S+) .*\bMaxTime=(\S+)", _present_text(), re.MULTILINE)
    return {name: _minutes(time) for name, time in found}


def _max_times(layout: Layout) -> dict[str, float]:
    partitions = site_lines.every_partition(layout.site, layout.partition)
    return {each.name: _minutes(each.options.get("MaxTime", "INFINITE")) for each in partitions}


def shortens_time(layout: Layout) -> bool:
    present = _present_max_times()
    return any(most < present.get(name, 0) for name, most in _max_times(layout).items())


def _too_long(layout: Layout) -> list[str]:
    """The waiting jobs that fit one of their partitions now, and would fit none."""
    present, new, found = _present_max_times(), _max_times(layout), []
    for row in run("squeue", "--all", "--noheader", "--states=PENDING", "--format=%i %l %P").splitlines():
        job, time, partitions = row.split()
        # One with no limit of its own gets the partition's.
        asked = 0 if site_lines.seconds(time) is None else _minutes(time)
        now, then = (max(most.get(name, 0) for name in partitions.split(",")) for most in (present, new))
        if then < asked <= now:
            found.append(job)
    return found


def partitions_that_go(layout: Layout) -> list[str]:
    staying = {each.name for each in site_lines.every_partition(layout.site, layout.partition)}
    return [name for name in _present("PartitionName") if name not in staying]


def with_room_for_saved(layout: Layout, last_run: str) -> Layout | None:
    """A layout in which slurmctld keeps the jobs that it saved under the slurm.conf `last_run`.

    Only a running slurmctld can list them. None if `layout` or the present files will do.
    """
    site = layout.site or Site()
    staying = {each.name for each in site_lines.every_partition(site, layout.partition)}
    going = [name for name in _values("PartitionName", last_run) if name not in staying]
    most = _most_jobs(next(iter(_values("MaxJobCount", last_run)), None))
    shrinks = bool(last_run) and most > _most_jobs(site.options.get("MaxJobCount"))
    forgotten = shrinks and most > _most_jobs(next(iter(_present("MaxJobCount")), None))
    if not forgotten and set(going) <= set(_present("PartitionName")):
        return None
    closed = [Partition(name=name, nodes=[], options={"State": "DRAIN"}) for name in going]
    options = site.options | ({"MaxJobCount": str(most)} if shrinks else {})
    return layout.model_copy(update={"site": Site(options=options, partitions=site.partitions + closed)})


def check(layout: Layout) -> None:
    """A controller that does not answer may have jobs, so that fails too, but only where jobs are at stake."""
    for name in partitions_that_go(layout):
        if jobs := _jobs(f"--partition={name}"):
            raise JobsInTheWay(
                f"Slurm would fail the {count(len(jobs), 'job')} in the partition {name} ({few(jobs)}); "
                "keep it, with State=DRAIN, until the last has ended, or `scancel` them"
            )
    if shortens_time(layout) and (jobs := _too_long(layout)):
        raise JobsInTheWay(
            f"the new MaxTime is too short for {count(len(jobs), 'waiting job')} ({few(jobs)}), which would never "
            "start; wait, or use `scontrol update job ID TimeLimit=TIME` or `scancel`"
        )
    most = _most_jobs(layout.site.options.get("MaxJobCount") if layout.site else None)
    if most < _most_jobs(next(iter(_present("MaxJobCount")), None)):
        held = len(_jobs("--states=all", "--array"))
        if held >= most:
            raise JobsInTheWay(
                f"Slurm holds {count(held, 'job')}, too many for a MaxJobCount of {most}; keep it higher"
            )
