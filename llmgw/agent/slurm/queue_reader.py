"""Reads Slurm's queue for the whole cluster, on the one machine that is told to."""

import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from llmgw.agent.slurm.commands import Commands, parsed
from llmgw.proto.slurm_node import DesiredSetup
from llmgw.proto.slurm_queue import Queue
from llmgw.slurm import listings
from llmgw.slurm.listings import Config
from llmgw.slurm.queue import Look, may_wait_for_nodes
from llmgw.util.errors import LlmgwError

T = TypeVar("T")

EVERY = 2.0
REST = 4
"""A slow controller or a long queue gets this many times a look's own duration between looks."""
LONGEST_REST = 30.0
PATIENCE = 15.0
SELDOM = 15.0
"""For Slurm's settings, and for changes to the nodes that a waiting job excludes."""
STALE_AFTER = 60.0
NOT_THE_READER = Queue(error="it has yet to start reading it")


class QueueReader:
    """Looks at the queue every few seconds. A job counts as waiting for nodes once two looks in a row say so."""

    def __init__(self, setup_of: Callable[[], DesiredSetup | None]) -> None:
        self._setup_of = setup_of
        self._queue: Queue | None = None
        self._read_at = self._due = self._seldom_due = 0.0
        self._config: Config | None = None
        self._exclusions: dict[str, str] = {}
        self._since: dict[str, float] | None = None
        """When each job was first seen waiting. None unless the last look succeeded."""

    def latest(self) -> Queue | None:
        """None on a machine that has never read it."""
        queue = self._queue
        if queue and not queue.error and time.monotonic() - self._read_at > STALE_AFTER:
            return Queue(error=f"its last look at the queue is more than {STALE_AFTER:.0f} s old")
        return queue

    def keep(self) -> None:
        setup, began = self._setup_of(), time.monotonic()
        if setup is None or not setup.reads_queue:
            # A report cannot take a section back, so the old queue must be replaced.
            self._queue, self._since = self._queue and NOT_THE_READER, None
            return
        if began < self._due:
            return
        try:
            queue = self._look(setup)
        except LlmgwError as error:
            queue, self._since = Queue(error=str(error)[:2000]), None
        except ValueError as error:
            queue, self._since = Queue(error=f"llmgw cannot read Slurm's answer: {error}"[:2000]), None
        ended = time.monotonic()
        failed = queue is not None and bool(queue.error)
        self._due = max(began + EVERY, ended + (0 if failed else min(REST * (ended - began), LONGEST_REST)))
        if queue is not None:
            self._read_at, self._queue = ended, queue

    def _look(self, setup: DesiredSetup) -> Queue | None:
        """None after a first look, which would pass for a queue in which nothing waits."""
        commands = Commands(
            None if setup.existing else setup.controller_address, PATIENCE, **listings.VARIABLES
        )

        def rows(command: Callable[[str], list[str]], parse: Callable[[str, str], T]) -> T:
            end = f"#{secrets.token_hex(6)}"
            return parsed(lambda text: parse(text, end), commands.run(*command(end)))

        now, earlier = time.monotonic(), self._since
        jobs = rows(listings.jobs_command, listings.jobs)
        self._since = {
            job.number: (earlier or {}).get(job.number, now)
            for job in jobs
            if may_wait_for_nodes(job, time.time())
        }
        if earlier is None and self._since:
            return None
        waited = {number: now - since for number, since in self._since.items() if since < now}
        if self._config is None or earlier is None or now >= self._seldom_due:
            self._config = parsed(listings.config, commands.run("scontrol", "show", "config"))
            self._exclusions, self._seldom_due = {}, now + SELDOM
        if not waited.keys() <= self._exclusions.keys():
            self._exclusions = rows(listings.exclusions_command, listings.exclusions)
        reserved = commands.run("scontrol", "--oneliner", "show", "reservation") if waited else ""
        return Look(
            now=time.time(),
            jobs=jobs,
            nodes=rows(listings.nodes_command, listings.nodes),
            config=self._config,
            reservations=parsed(listings.reservations, reserved),
            exclusions=self._exclusions,
            waited=waited,
            own=None if setup.own_nodes is None else frozenset(setup.own_nodes),
        ).queue()
