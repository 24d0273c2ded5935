"""Programs that the benchmark installs, each in an environment of its own, and the cost of a process."""

import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from signal import SIGINT

import psutil
from uv import find_uv_bin

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.util.files import locked
from tests.support.places import cache_folder


def from_pypi(requirement, program):
    home = cache_folder() / "benchmark"
    home.mkdir(exist_ok=True)
    prefix = home / re.sub(r"[^\w.]+", "-", requirement)
    with locked(home / f"{prefix.name}.lock"):
        if not (prefix / "whole").exists():
            uv = [find_uv_bin(), "--quiet", "--directory", home]
            subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, prefix], check=True)
            subprocess.run([*uv, "pip", "install", "--python", prefix, requirement], check=True)
            (prefix / "whole").touch()
    return prefix / "bin" / program


def from_conda(spec):
    return conda.tool(Cache(cache_folder()), [spec], lambda _: None)


def family(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(processes):
    """User and system time of all their threads. /proc counts only in steps of 10 ms."""
    # The clock that clock_getcpuclockid(3) gives, which Python does not wrap.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def megabytes(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6


def peak_megabytes(processes):
    """The kernel's own high-water mark, which misses no moment."""
    statuses = (Path(f"/proc/{process.pid}/status") for process in processes)
    return sum(int(re.search(r"VmHWM:\s*(\d+)", each.read_text())[1]) for each in statuses) * 1024 / 1e6


@contextmanager
def profiled(pid, file):
    """Samples the process while the block runs. `file` gets folded stacks, for a flame graph."""
    file.parent.mkdir(parents=True, exist_ok=True)
    command = [from_pypi("py-spy==0.4.*", "py-spy"), "record", "--pid", str(pid), "--subprocesses"]
    command += ["--rate", "400", "--nonblocking", "--format", "raw", "--output", file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        try:
            assert spy.stdout.readline(), "py-spy could not attach; run the benchmark as root"
            yield
        finally:
            spy.send_signal(SIGINT)
            spy.communicate()
    lines = Counter()
    for sample in file.read_text().splitlines():
        stack, _, count = sample.rpartition(" ")
        lines[stack.rpartition(";")[2]] += int(count)
    print(f"  {file}, {lines.total()} samples. Time in C counts for the line that called it:")
    for line, count in lines.most_common(20):
        print(f"    {count / lines.total():6.1%}  {line}")
