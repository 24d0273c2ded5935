"""Keeps `gateway.workers` processes serving one socket."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from llmgw.gateway.shared import Shared
from llmgw.util.errors import Refused
from llmgw.util.linux import die_with_parent

log = logging.getLogger(__name__)

REPLACED = signal.SIGUSR1
"""Like SIGTERM, but another gateway has the port, so there is no hurry to close idle connections."""
STOPS = {signal.SIGTERM, signal.SIGINT, REPLACED}
LEAST_APART = 1.0
"""Between two starts of one worker."""
EXIT_WITHIN = 10.0
"""What a stopping worker may take beyond `finish_streams`, before it is killed."""


def supervise(shared: Shared, sock: socket.socket, work: Callable[[], None], finish_streams: float) -> None:
    """Returns once a stop has ended every worker. Call it before any thread or gRPC channel exists.

    `work` starts with `STOPS` blocked, and unblocks them once it can handle them.
    """
    watched = {*STOPS, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    running: dict[int, int] = {}
    not_before = [0.0] * shared.workers
    kill_at: float | None = None
    while running or kill_at is None:
        now = time.monotonic()
        if kill_at is None:
            for worker in sorted(set(range(shared.workers)) - set(running.values())):
                if now >= not_before[worker]:
                    not_before[worker] = now + LEAST_APART
                    if pid := _start(shared, worker, work):
                        running[pid] = worker
        elif now >= kill_at:
            for pid in running:
                os.kill(pid, signal.SIGKILL)
        caught = signal.sigtimedwait(watched, LEAST_APART)
        if caught and caught.si_signo in STOPS:
            # Or the port would go on taking connections that nobody answers.
            sock.close()
            grace = 0 if caught.si_signo == signal.SIGINT else finish_streams
            kill_at = min(kill_at or float("inf"), time.monotonic() + grace + EXIT_WITHIN)
            for pid in running:
                os.kill(pid, caught.si_signo)
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                worker = running.pop(pid)
                shared.forget(worker)
                if kill_at is None:
                    code = os.waitstatus_to_exitcode(status)
                    how = f"signal {-code}" if code < 0 else f"status {code}"
                    log.warning("worker %d (pid %d) ended with %s; starting another", worker, pid, how)


def _start(shared: Shared, worker: int, work: Callable[[], None]) -> int | None:
    parent = os.getpid()
    try:
        pid = os.fork()
    except OSError as error:
        log.warning("cannot start worker %d yet: %s", worker, error.strerror)
        return None
    if pid == 0:
        shared.worker = worker
        _run_worker(parent, work)
    return pid


def _run_worker(parent: int, work: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        # An orphan finishes its streams and leaves the port to the next gateway.
        die_with_parent(signal.SIGTERM)
        if os.getppid() == parent:
            work()
        status = 0
    except Refused as error:
        log.error("%s", error)
    except BaseException:
        log.exception("a worker failed")
    finally:
        # Returning would run the rest of the supervisor's code in this process.
        os._exit(status)
