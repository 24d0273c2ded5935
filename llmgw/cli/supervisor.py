"""Keeps `up`'s processes running. They are the same commands that systemd would run."""

import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from llmgw.cli.output import say
from llmgw.util.errors import Refused
from llmgw.util.files import private_dir
from llmgw.util.linux import die_with_parent

QUICK_DEATH = 15.0
STOP_PATIENCE = 10.0
LOG_LIMIT = 16 * 2**20


@dataclass
class _Child:
    """One process that the supervisor keeps running."""

    name: str
    arguments: list[str]
    log: Path
    process: "subprocess.Popen[bytes] | None" = None
    started: float = 0.0


class Supervisor:
    """Keeps the processes of `llmgw up` running, and stops them together."""

    def __init__(self, logs: Path) -> None:
        self._logs = private_dir(logs)
        self._children: list[_Child] = []

    def start(self, name: str, *arguments: str | Path) -> None:
        child = _Child(name, [str(argument) for argument in arguments], self._logs / f"{name}.log")
        self._children.append(child)
        self._spawn(child)

    def _spawn(self, child: _Child) -> None:
        if child.log.exists() and child.log.stat().st_size > LOG_LIMIT:
            child.log.replace(child.log.with_suffix(".log.1"))
        with child.log.open("ab") as log:
            child.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "llmgw", *child.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C reaches only `up`, which stops them in order. If `up` is killed, they stop too.
                start_new_session=True,
                preexec_fn=lambda: die_with_parent(signal.SIGTERM),
            )
        child.started = time.monotonic()

    def check(self) -> None:
        """Starts again what has died. One that refuses to start would refuse again, so that ends `up`."""
        for child in self._children:
            status = child.process.poll() if child.process else None
            if status is None:
                continue
            if status > 0 and time.monotonic() - child.started < QUICK_DEATH:
                words = (
                    child.log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("llmgw: ")
                )
                raise Refused(
                    f"{child.name} cannot run: {words or 'is the disk full?'} (its log is {child.log})"
                )
            say(f"{child.name} stopped with status {status}, and starts again; its log is {child.log}")
            self._spawn(child)

    def stop(self) -> None:
        processes = [child.process for child in reversed(self._children) if child.process]
        for process in processes:
            process.send_signal(signal.SIGINT)
        for process in processes:
            try:
                process.wait(STOP_PATIENCE)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
