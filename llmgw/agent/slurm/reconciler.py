"""The node's half of lending it to Slurm and taking it back. It needs no llmgw server."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from llmgw.agent.ledger import Lease, Ledger
from llmgw.agent.slurm import gate, steps
from llmgw.agent.slurm.awake import Awake
from llmgw.agent.slurm.controller import Controller
from llmgw.agent.slurm.handover import Outcome, Round
from llmgw.proto.base import Message
from llmgw.proto.slurm_node import DEFAULT_KILL_WAIT, DesiredSetup, DesiredState, ObservedState
from llmgw.slurm.states import Job, Node
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.files import explain, private_dir, write_atomic

log = logging.getLogger(__name__)

GIVE_UP_AFTER = 5.0
"""Seconds without the controller, after which a take-back goes on without it."""
SILENT_AFTER = 15.0
"""Seconds for which Slurm must call a node unresponsive. It does so for a moment after each resume."""
IDLE_PACE = (5.0, 10.0)
RECHECK = 60.0
"""For what costs the controller more than a look at the node: its jobs, its reservation and the settings."""


class Overtaken(Refused):
    """A newer desired state has come."""


class _Known(Message):
    """The node's place in Slurm. It is kept on disk, since a take-back may have no server or controller to ask."""

    name: str
    existing: bool
    address: str | None = None
    spool: Path | None = None
    kill_wait: float = DEFAULT_KILL_WAIT


class Reconciler:
    """Runs rounds until the node is in its desired state, and now and then after that to keep it there."""

    def __init__(
        self,
        data_dir: Path,
        setup_of: Callable[[], DesiredSetup | None],
        gpu_memory_free: Callable[[], str | None],
    ) -> None:
        self._data_dir = data_dir
        self._setup_of = setup_of
        self._gpu_memory_free = gpu_memory_free
        self._ledger = Ledger(data_dir)
        self._file = data_dir / "slurm" / "tenant.json"
        self._known: _Known | None = None
        with suppress(OSError, ValidationError):
            self._known = _Known.model_validate_json(self._file.read_bytes())
        self._turn = threading.Lock()
        self._awake = Awake()
        self._observed = ObservedState()
        self._held: DesiredState | None = None
        self._met: int | None = None
        """The number of `_held`, but steady during a round."""
        self._spared: DesiredState | None = None
        self._signs: object = None
        self._changed_at = self._due = 0.0
        self._failing_since: float | None = None
        self._responded_at: float | None = None
        self._config_read: tuple[DesiredState, float] | None = None
        self._listed: tuple[object, float, list[Job]] | None = None
        self._reserved: tuple[DesiredState, float] | None = None

    def apply(self, desired: DesiredState, tick: Callable[[], None]) -> None:
        """Returns once `desired` holds, or raises `Overtaken`. If `tick` raises, `keep` carries on with it.

        `open` holds also while Slurm's operators keep the node out of service, which `observe` then says.
        """
        self._ledger.expect(desired)
        looked = False
        while True:
            if (newest := self._ledger.read().slurm.posture) != desired:
                raise Overtaken(f"desired state {desired.number} was overtaken by {newest.number}")
            tick()
            if self._turn.acquire(timeout=0.2):
                try:
                    self._advance(at_once=not looked)
                    looked = True
                    if self._held == desired:
                        return
                finally:
                    self._turn.release()
                time.sleep(0.1)

    def keep(self) -> None:
        """Mostly reads a file and a folder, but takes seconds while the controller is away."""
        if self._turn.acquire(blocking=False):
            try:
                self._advance(at_once=False)
            finally:
                self._turn.release()

    def observe(self) -> ObservedState:
        try:
            has_it = self._ledger.read().slurm.has_node
            return self._observed.model_copy(update={"slurm_has_it": has_it, "met": self._met})
        except (LlmgwError, OSError) as error:
            return ObservedState(slurm_has_it=True, waiting=str(error)[:2000])

    def _advance(self, at_once: bool) -> None:
        try:
            self._try(at_once)
            self._stay_awake()
        except (LlmgwError, OSError) as error:
            said = explain(error)
            self._observed = self._observed.model_copy(update={"waiting": str(said)[:2000], "jobs": None})
            self._held = None
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + 2
        self._met = self._held.number if self._held else None

    def _stay_awake(self) -> None:
        known, setup = self._known, self._setup_of()
        if not (known and known.existing and known.spool) or self._failing_since:
            return
        try:
            self._awake.keep(Controller(known.name, None, patience=8), member=bool(setup and setup.existing))
        except LlmgwError as error:
            if setup and setup.existing:
                log.warning("cannot keep Slurm's power saving away from this node: %s", error)
            # It may have stopped half way, and the next round puts the drain and the reservations right.
            self._reserved, self._due = None, 0.0

    def _try(self, at_once: bool) -> None:
        try:
            state = self._ledger.read()
        except (LlmgwError, OSError):
            self._drain_blindly()
            raise
        lease, desired = state.slurm, state.slurm.posture
        if not (known := self._membership(lease)):
            free = not lease.has_node
            if lease.cleared or (lease.has_node and steps.find(None) == []):
                # If it joins a cluster again, it may come with jobs that have every right to finish.
                free = self._ledger.take_from_slurm(desired, cleared=False)
            self._held = desired if desired.want == "ours" and free else None
            self._observed = ObservedState(
                waiting="" if self._held else "it has not been told its name in Slurm yet"
            )
            self._signs = self._failing_since = None
            return
        # What can be seen here costs the controller nothing, and says when to ask it.
        here = None if desired.want == "open" or not known.spool else steps.find(known.spool)
        ended = None if desired.want == "open" else gate.last_end(self._data_dir)
        replicas = 0 if desired.want == "ours" else len(state.replicas)
        signs = (desired, known.name, replicas, here, ended, set(gate.jobs_turned_away(self._data_dir)))
        if signs != self._signs:
            self._signs, self._changed_at = signs, time.monotonic()
        elif not at_once and time.monotonic() < self._due:
            return
        self._held = None
        outcome = self._run_round(known, lease)
        self._held = desired if outcome.holds else None
        self._due = time.monotonic() + self._pause(outcome, any(step.working for step in here or []))

    def _pause(self, outcome: Outcome, working: bool) -> float:
        recent = time.monotonic() - self._changed_at
        connecting = self._observed.state and not self._observed.connected and recent < SILENT_AFTER
        if connecting or gate.jobs_turned_away(self._data_dir):
            return 1.0 if outcome.holds or recent > 5 else 0.2
        if outcome.holds or (working and recent > 2 * GIVE_UP_AFTER):
            # Uneven, so that nodes that started together do not ask together.
            return random.uniform(*IDLE_PACE)
        if recent < 5 and not working:
            return 0.2
        return 1.0 if recent < 60 else 3.0

    def _membership(self, lease: Lease) -> _Known | None:
        setup = self._setup_of()
        if setup is None or setup.name is None:
            # A site's slurmd is llmgw's to switch on again, even after `slurm disable`.
            owed = self._known and self._known.existing and gate.slurmd_is_off(self._data_dir)
            return self._known if lease.has_node or owed else None
        same = self._known and (self._known.name, self._known.existing) == (setup.name, setup.existing)
        known = _Known(
            name=setup.name,
            existing=setup.existing,
            address=None if setup.existing else setup.controller_address,
        )
        if self._known and same:
            known = self._known.model_copy(update={"address": known.address})
        self._remember(known)
        return known

    def _remember(self, known: _Known) -> None:
        if known != self._known:
            private_dir(self._file.parent)
            write_atomic(self._file, known.model_dump_json())
            self._known = known

    def _new_round(self, known: _Known, lease: Lease) -> Round:
        # A slow controller gets its time, except while a take-back waits for it.
        hurried = lease.posture.want != "open" and not lease.cleared
        controller = Controller(known.name, known.address, patience=3 if hurried else 8)
        return Round(
            *(self._data_dir, known.name, known.existing, known.spool, known.kill_wait, lease, controller),
            list_jobs=lambda node: self._jobs(controller, node, lease),
            gpu_memory_free=self._gpu_memory_free,
        )

    def _run_round(self, known: _Known, lease: Lease) -> Outcome:
        round_, desired = self._new_round(known, lease), lease.posture
        early = round_.prepare()
        if desired.want == "ours" and round_.never_started():
            self._ledger.take_from_slurm(desired, cleared=False)
            round_.lease = Lease(posture=desired)
            # At once. The next round asks the controller, so that the node is drained before slurmd starts.
            if self._spared != desired:
                self._spared, self._observed = desired, ObservedState(jobs=0)
                return Outcome(True)
        began = time.monotonic()
        try:
            self._read_config(round_, known)
            outcome = round_.with_controller(lambda start: self._reserve(round_, start))
            self._failing_since = None
        except LlmgwError as error:
            self._failing_since = self._failing_since or began
            self._config_read, self._listed, self._reserved = None, None, None
            given_up = time.monotonic() - self._failing_since >= GIVE_UP_AFTER
            outcome = round_.without_controller(error, given_up)
            if not given_up and round_.jobs is None:
                # The controller restarts whenever a node is added, which is not worth a report.
                return early or outcome
        outcome = early or outcome
        self._show(round_, outcome)
        return outcome

    def _read_config(self, round_: Round, known: _Known) -> None:
        """Ahead of need, since a take-back may find the controller silent."""
        desired, now = round_.lease.posture, time.monotonic()
        read_for, at = self._config_read or (None, 0.0)
        if known.spool and read_for == desired and (not round_.lease.has_node or now - at < RECHECK):
            return
        round_.spool, round_.kill_wait = round_.controller.spool(), round_.controller.kill_wait()
        self._remember(known.model_copy(update={"spool": round_.spool, "kill_wait": round_.kill_wait}))
        self._config_read = (desired, now)

    def _show(self, round_: Round, outcome: Outcome) -> None:
        node, now = round_.node, time.monotonic()
        if node and node.responds:
            self._responded_at = now
        lately = self._responded_at is not None and now - self._responded_at < SILENT_AFTER
        self._observed = ObservedState(
            connected=node is not None and lately,
            state=node.shown(silent=not lately and "NOT_RESPONDING" in node.flags) if node else "",
            jobs=round_.jobs,
            waiting=outcome.waiting[:2000],
        )

    def _jobs(self, controller: Controller, node: Node, lease: Lease) -> list[Job]:
        """squeue fetches every job of the cluster, so it runs only when this node's may have changed."""
        here = steps.find(self._known.spool if self._known else None)
        if not node.busy and here == []:
            self._listed = None
            return []
        signs, now = (node, here, lease.posture), time.monotonic()
        evicting = lease.posture.requeue or lease.cleared
        if evicting or not self._listed or self._listed[0] != signs or now - self._listed[1] > RECHECK:
            self._listed = (signs, now, controller.jobs())
        return self._listed[2]

    def _reserve(self, round_: Round, start: float | None) -> None:
        desired, now = round_.lease.posture, time.monotonic()
        made_for, at = self._reserved or (None, 0.0)
        if made_for == desired and (start is None or now - at < RECHECK):
            return
        round_.controller.reserve(start)
        self._reserved = (desired, now)

    def _drain_blindly(self) -> None:
        """With no ledger to say that jobs are welcome, they are not."""
        if time.monotonic() >= self._due and (known := self._membership(Lease())):
            with suppress(LlmgwError):
                round_ = self._new_round(known, Lease())
                round_.node = round_.controller.node()
                round_.keep_drained()
