"""One round of bringing the ledger, Slurm and slurmd into line with the desired state.

Slurm has no conditional update, so an operator's drain that lands between the agent's look and its own update is
overwritten. Without cgroup v2, a process that has left its job's process tree is not killed. If it holds GPU memory,
the reclaim waits for it.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llmgw.agent.ledger import Lease, Ledger
from llmgw.agent.slurm import gate, output, steps, switch
from llmgw.agent.slurm.controller import Controller
from llmgw.agent.slurm.requeues import Requeues
from llmgw.slurm.states import Job, Node
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.readable import count, few

TURNED_AWAY_FOR = 15.0
"""Seconds in which Slurm has drained the node and held the job, after the gate has turned one away."""


@dataclass(frozen=True)
class Outcome:
    """Whether the desired state holds after a round, and what the node still waits for."""

    holds: bool
    waiting: str = ""


def _refusal(request: Callable[[], None]) -> str:
    """The controller's no, which unlike its silence is no reason to go on without it."""
    try:
        request()
    except Refused as error:
        return str(error)
    return ""


@dataclass
class Round:
    """One look at the node, and the changes that follow from it.

    The ledger changes only while its desired state is still `lease`'s, so a round that is overtaken does no harm.
    """

    data_dir: Path
    name: str
    existing: bool
    spool: Path | None
    kill_wait: float
    lease: Lease
    controller: Controller
    list_jobs: Callable[[Node], list[Job]]
    gpu_memory_free: Callable[[], str | None]
    node: Node | None = None
    jobs: int | None = None
    left_to_end: list[str] = field(default_factory=list)
    """The jobs that Slurm would not requeue."""

    @property
    def _cancels(self) -> bool:
        """A job that has slipped onto a node of llmgw's cannot stay beside its engines."""
        return self.lease.posture.cancels or self.lease.cleared

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self.data_dir)

    def working(self) -> list[steps.Step] | None:
        found = steps.find(self.spool)
        return None if found is None else [step for step in found if step.working]

    def prepare(self) -> Outcome | None:
        """What needs no controller. An outcome means that the node cannot be Slurm's yet."""
        desired = self.lease.posture
        if desired.want != "ours":
            if replicas := self._ledger.give_to_slurm(desired):
                return Outcome(False, f"{count(replicas, 'replica')} still to stop")
            if desired.want == "open":
                switch.on(self.data_dir)
        elif not self.lease.cleared and self.working() != []:
            # It came with jobs, and no engine may start beside them.
            self._ledger.give_to_slurm(desired)
        self.lease = self._ledger.read().slurm.model_copy(update={"posture": desired})
        return None

    def with_controller(self, reserve: Callable[[float | None], None]) -> Outcome:
        desired = self.lease.posture
        listed = self._look()
        if desired.want == "open" and self.lease.has_node:
            if self.node is None:
                return Outcome(False, self._unknown())
            refusal = _refusal(lambda: reserve(desired.until))
            outcome = Outcome(False, refusal) if refusal else self._open(self.node)
        else:
            outcome = self._empty(listed)
            if desired.want == "ours" and (refusal := _refusal(lambda: reserve(None))):
                outcome = Outcome(outcome.holds, outcome.waiting or refusal)
        steps.wake(self.working() or [])
        self._release_turned_away()
        return outcome

    def _look(self) -> list[Job]:
        self.node = self.controller.node()
        listed = self.list_jobs(self.node) if self.node else []
        here = self.working()
        numbers = {job.number for job in listed} | {step.job for step in here or []}
        self.jobs = len(numbers) if numbers or here is not None else None
        return listed

    def _unknown(self) -> str:
        fix = "give its name with `llmgw ctl slurm nodes add NODE --name NODE=NAME`"
        fix = fix if self.existing else "it is added once it has reported"
        return f"Slurm has no node named {self.name}; {fix}"

    def _theirs(self, node: Node) -> str:
        """Why llmgw leaves the node's state alone, if it does."""
        cause = node.out_because
        if cause == "prolog" and gate.jobs_turned_away(self.data_dir):
            return ""
        if cause == "other" and not self.existing and not node.reason and node.flags <= {"DRAIN"}:
            return ""  # As slurm.conf enters it: an operator has to give a reason.
        if cause in ("prolog", "other"):
            return (
                f"it is out of service in Slurm ({node.reason[:300] or 'no reason given'}), and not by llmgw; "
                f"`scontrol update NodeName={self.name} State=RESUME` ends that"
            )
        return ""

    def _open(self, node: Node) -> Outcome:
        if node.out_because is None:
            return Outcome(True)
        if theirs := self._theirs(node):
            return Outcome(True, theirs)
        if not node.responds:
            return Outcome(False, "the controller has not heard from this node's slurmd")
        if "INVALID_REG" in node.flags:
            return Outcome(False, "Slurm finds less hardware than slurm.conf names; see slurmctld's log")
        self.controller.resume()
        self._look()
        return Outcome(self.node is not None and self.node.out_because is None)

    def keep_drained(self) -> bool:
        """Whether it had to be drained."""
        node = self.node
        if node is None or self._theirs(node) or (node.drained and node.out_because == "llmgw"):
            return False
        self.controller.drain(
            "not lent to Slurm" if self.lease.posture.want == "ours" else "takes no new jobs"
        )
        return True

    def _empty(self, listed: list[Job]) -> Outcome:
        lease, desired = self.lease, self.lease.posture
        # Only a list made after the drain is complete.
        if self.keep_drained():
            listed = self._look()
        if self.node is None and self.existing and switch.slurmd_runs():
            # Under its real name it is not drained, and jobs would go on arriving.
            return Outcome(False, self._unknown())
        if self.node and self.node.out_because is None:
            return Outcome(False, "somebody has resumed it in Slurm")
        note = self._theirs(self.node) if self.node else self._unknown()
        if lease.cleared or (desired.requeue and (lease.has_node or desired.want == "ours")):
            self._evict(listed)
        switch.on(self.data_dir)
        if desired.want == "closed" and not desired.requeue and self.jobs != 0:
            return Outcome(True, note)
        if self.jobs != 0:
            if self.existing and not lease.cleared:
                self._ledger.give_to_slurm(desired)
            # Without a step, a job that the gate will turn away is no reason to keep engines out.
            guarded = not lease.has_node and (lease.cleared or not self.existing) and self.working() == []
            return Outcome(guarded, self._running())
        if lease.admits:
            # A job that passed the gate before this is on the controller's list, so look once more.
            self._ledger.shut_gate(desired)
            self.lease = lease.model_copy(update={"admits": False})
            return self._empty(self._look())
        return self._take(note) if desired.want == "ours" else Outcome(True, note)

    def _evict(self, listed: list[Job]) -> None:
        # These have run to their end, and the controller has yet to hear of it.
        here = steps.find(self.spool) or []
        done = {step.job for step in here if step.is_batch and not step.working}
        jobs = [job for job in listed if job.state != "COMPLETING" and job.number not in done]
        if jobs and not self.controller.appends_output():
            output.keep([run for job in jobs if (run := self.controller.run_of(job))], here)
        requeues, self.left_to_end = Requeues(self.data_dir), []
        for job in listed:
            # Another of its nodes has requeued it.
            if job.state == "COMPLETING" and job.number not in done | requeues.saving().keys():
                requeues.note(job.number, self.kill_wait, requeued=False)
        for job in jobs:
            result = self.controller.requeue(job)
            if result == "impossible" and not self._cancels:
                self.left_to_end.append(job.name)
                continue
            if result == "impossible":
                self.controller.cancel(job)
            requeues.note(job.number, self.controller.kill_wait(), requeued=result == "requeued")

    def _running(self) -> str:
        if self.jobs is None:
            return "slurmstepd runs, and Slurm's spool directory cannot be read to tell for which job"
        running = f"{count(self.jobs, 'job')} still running"
        if self.left_to_end:
            return f"{running}; left to end, since Slurm cannot requeue it: job {few(self.left_to_end)}"
        return running

    def _take(self, note: str) -> Outcome:
        if self.lease.has_node and (held := self.gpu_memory_free()):
            return Outcome(False, held)
        return Outcome(self._ledger.take_from_slurm(self.lease.posture), note)

    def _release_turned_away(self) -> None:
        for number, mark in gate.jobs_turned_away(self.data_dir).items():
            with suppress(FileNotFoundError):
                old = abs(time.time() - mark.stat().st_mtime) > TURNED_AWAY_FOR
                self.controller.release(number)
                # Without the mark, the drain would pass for the work of a prolog of the site's.
                if old and not (self.node and self.node.out_because == "prolog"):
                    mark.unlink()

    def never_started(self) -> bool:
        return self.spool is None and not switch.slurmd_runs() and self.working() == []

    def without_controller(self, error: LlmgwError, given_up: bool) -> Outcome:
        """`given_up` once it has failed for a few seconds on end."""
        lease, desired = self.lease, self.lease.posture
        here = self.working()
        self.node, self.jobs = None, len({step.job for step in here or []}) or None
        if desired.want == "open" or (desired.want == "closed" and not desired.requeue):
            return Outcome(False, str(error))
        is_off = gate.slurmd_is_off(self.data_dir)
        ours = desired.want == "ours" and not lease.has_node and here == [] and not is_off
        if ours and (lease.cleared or not self.existing or self.never_started()):
            return Outcome(True, str(error))
        if here != [] and desired.requeue and not self._cancels:
            left = "left to end, since only the controller can requeue a job"
            return Outcome(False, f"{self._running()}, and {error}; {left}")
        # slurmd must stay on to kill a job that is saving its state, when its time is up.
        saving = any(step.job in Requeues(self.data_dir).saving() for step in here or [])
        ending = (desired.requeue or lease.cleared) and not saving
        if not (given_up or is_off) or (here != [] and not ending):
            return Outcome(False, f"{self._running()}, and {error}" if here != [] else str(error))
        if not (is_off and lease.cleared) or switch.slurmd_runs():
            switch.off(self.data_dir)
        self._ledger.shut_gate(desired)
        # With slurmd gone no step can start, so this look is final.
        if ending and self._cancels and (here := self.working()):
            if self.existing:
                output.keep(output.runs_here(here), here)
            steps.end(here, self.kill_wait)
        here = self.working()
        self.jobs = None if here is None else len({step.job for step in here})
        if self.jobs != 0:
            return Outcome(False, f"{self._running()}, and {error}")
        cause = "is back" if isinstance(error, Unavailable) else "drains the node"
        note = f"slurmd is switched off until the controller {cause}: {error}"
        return self._take(note) if desired.want == "ours" else Outcome(True, note)
