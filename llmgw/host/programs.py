"""Running a program for a bounded time."""

import os
import pwd
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from llmgw.util.errors import Refused, Unavailable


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


def system_user(name: str, advice: str) -> pwd.struct_passwd:
    """The user of this name, which is made, with no home and no shell, if there is none."""
    with suppress(KeyError):
        return pwd.getpwnam(name)
    options = ["--system", "--user-group", "--no-create-home", "--home-dir=/nonexistent"]
    command = ["useradd", *options, "--shell=/usr/sbin/nologin", "--", name]
    done = attempt(*command, seconds=120, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
    try:
        # Whatever useradd said: another process may have made the user meanwhile.
        return pwd.getpwnam(name)
    except KeyError:
        raise Refused(f"cannot make the user {name} ({failure(done)}); {advice}") from None
