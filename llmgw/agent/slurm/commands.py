"""Slurm's command-line programs, as the agent runs them."""

import os
import subprocess
from collections.abc import Callable, Iterable
from typing import TypeVar

from llmgw.util.errors import Refused, Unavailable

T = TypeVar("T")

SILENT = "Slurm's controller does not answer; look at slurmctld and munge there, and at munge here"
_NO_CONTACT = ("Unable to contact", "timed out", "Zero Bytes", "onfiguration source", "uthentication", "unge")


class Commands:
    """Runs Slurm's commands.

    Raises `Unavailable` when there is no answer within `patience` seconds, and `Refused` for a no.
    """

    def __init__(self, address: str | None, patience: float, **variables: str) -> None:
        self._patience = patience
        # Nothing else is inherited: variables such as SQUEUE_USERS would hide jobs.
        kept = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")
        self._env = {key: os.environ[key] for key in kept if key in os.environ} | {"TZ": "UTC0"} | variables
        if address:
            # Used where slurmd, being off, has left no copy of the configuration.
            self._env["SLURM_CONF_SERVER"] = f"[{address}]" if ":" in address else address

    def run(self, *command: str, ignoring: Iterable[str] = ()) -> str:
        try:
            done = subprocess.run(
                command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=self._patience,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(SILENT) from None
        except OSError as error:
            raise Unavailable(
                f"cannot run {command[0]} ({error.strerror}); Slurm's commands must be on the agent's PATH"
            ) from None
        if not done.returncode:
            return done.stdout
        said = " ".join(f"{done.stdout} {done.stderr}".split())
        if any(words in said for words in ignoring):
            return ""
        if any(words in said for words in _NO_CONTACT):
            raise Unavailable(SILENT)
        raise Refused(f"`{' '.join(command)}` failed: {said[-500:]}")


def parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError:
        raise Unavailable(f"llmgw cannot read this answer of Slurm's: {text[:200]!r}") from None
