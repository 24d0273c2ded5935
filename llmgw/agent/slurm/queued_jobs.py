"""The jobs that slurmctld would lose if it started with other settings of the site's."""

import re
from pathlib import Path

from llmgw.agent.slurm import owned
from llmgw.host.programs import run
from llmgw.proto.slurm_node import Layout
from llmgw.slurm import site_lines
from llmgw.util.errors import Refused
from llmgw.util.readable import count, few

_PRESENT = Path("/etc/slurm/slurm.conf")
_DEFAULT_MOST_JOBS = 10_000


def _present(key: str) -> list[str]:
    return re.findall(rf"^{key}=(\S+)", _PRESENT.read_text(), re.MULTILINE) if owned.is_ours(_PRESENT) else []


def _most_jobs(value: str | None) -> int:
    return int(value) if value and value.isdecimal() else _DEFAULT_MOST_JOBS


def _jobs(*filters: str) -> list[str]:
    return run("squeue", "--all", "--noheader", "--format=%i", *filters).split()


def partitions_that_go(layout: Layout) -> list[str]:
    staying = {each.name for each in site_lines.every_partition(layout.site, layout.partition)}
    return [name for name in _present("PartitionName") if name not in staying]


def check(layout: Layout) -> None:
    """A controller that does not answer may have jobs, so that fails too, but only where jobs are at stake."""
    for name in partitions_that_go(layout):
        if jobs := _jobs(f"--partition={name}"):
            raise Refused(
                f"Slurm would fail the {count(len(jobs), 'job')} in the partition {name} ({few(jobs)}); "
                "keep it, with State=DRAIN, until the last has ended"
            )
    most = _most_jobs(layout.site.options.get("MaxJobCount") if layout.site else None)
    if most < _most_jobs(next(iter(_present("MaxJobCount")), None)):
        held = len(_jobs("--states=all", "--array"))
        if held >= most:
            raise Refused(
                f"Slurm holds {count(held, 'job')}, too many for a MaxJobCount of {most}; keep it higher"
            )
