"""Running a program for a bounded time."""

import os
import subprocess
from collections.abc import Mapping

from llmgw.util.errors import Unavailable


def attempt(
    *command: str, seconds: float = 30, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    # Slurm's variables would point its commands at another cluster.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    # timeout ends the whole process group; subprocess would leave apt's helpers holding the pipe.
    return subprocess.run(
        ["timeout", "--kill-after=5", str(seconds), *command],
        env={**inherited, "LC_ALL": "C", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        umask=0o022,
        check=False,
    )


def failure(done: subprocess.CompletedProcess[str]) -> str | None:
    if done.returncode in (124, 137):
        return f"it took over {done.args[2]} s"
    said = " ".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-3:])[-500:]
    return (said or f"it ended with status {done.returncode}") if done.returncode else None


def run(*command: str, seconds: float = 30) -> str:
    done = attempt(*command, seconds=seconds)
    if why := failure(done):
        raise Unavailable(f"`{' '.join(command)}` failed: {why}")
    return done.stdout
