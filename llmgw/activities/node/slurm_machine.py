"""Slurm on this machine as a whole: its desired setup, how far it has met that, and who has the node."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from llmgw.activities.node.gpu_reader import GpuReader
from llmgw.agent.context import AgentContext
from llmgw.agent.slurm import containers, daemons, munge, shared, site_check, taken_ids, users
from llmgw.agent.slurm.access import Access
from llmgw.agent.slurm.job_accounts import JobAccounts
from llmgw.agent.slurm.postponed import Postponed
from llmgw.agent.slurm.queue_reader import QueueReader
from llmgw.agent.slurm.reconciler import Reconciler
from llmgw.host.gpu_memory import SLACK
from llmgw.host.nvidia import Fault
from llmgw.proto.base import Message
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.slurm_node import DesiredSetup, DesiredState, SlurmReport, UnixLogin
from llmgw.util.errors import LlmgwError, Refused, Unavailable
from llmgw.util.files import explain, private_dir, write_atomic
from llmgw.util.readable import format_size

DRIFT_EVERY = 5.0
Ask = Callable[[], DesiredSetup | None]


class _Kept(Message):
    """The last desired setup and its outcome, kept on disk for an agent that starts with no server."""

    orders: DesiredSetup | None = None
    report: SlurmReport = SlurmReport()


class SlurmMachine:
    """Converges this machine on its desired setup, applies its desired state, and observes both."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._state = private_dir(context.config.data_dir / "slurm")
        self._file = self._state / "orders.json"
        self._baseline = self._state / "gpu-memory.json"
        self._gpus = GpuReader(context.config)
        self._converging = threading.Lock()
        try:
            self._kept = _Kept.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            self._kept = _Kept()
        self._seen, self._seen_at = self._kept.report, -DRIFT_EVERY
        self._reconciler = Reconciler(context.config.data_dir, lambda: self._kept.orders, self._clear_out)
        self.queue_reader = QueueReader(lambda: self._kept.orders)
        self.job_accounts = JobAccounts(lambda: self._kept.orders)
        self._access = Access(context.config.data_dir, lambda: self._kept.orders)

    def _keep(self, setup: DesiredSetup | None, **report: object) -> None:
        self._kept = _Kept(orders=setup, report=self._kept.report.model_copy(update=report))
        self._seen_at = -DRIFT_EVERY
        write_atomic(self._file, self._kept.model_dump_json())

    def converge(self, ask: Ask, on_transfer: OnTransfer, last_attempt: bool = True) -> None:
        """What waiting may mend is reported only by the last attempt, since a report fails the operator's command."""
        # Asked inside the lock, so that of two attempts the later one has the newer setup.
        with self._converging:
            setup = ask()
            key_moment = time.monotonic() + (setup.key_in if setup else 0)
            digest, earlier = setup.digest if setup else "", self._kept.orders
            try:
                if setup is None:
                    self._leave(earlier)
                    notes = []
                else:
                    if setup.existing:
                        # It may have been away for the `disable` that came between.
                        self._leave(earlier)
                    elif os.geteuid() == 0:
                        # Before all else, which can take minutes or fail on a full disk.
                        self._switch_key(setup, key_moment)
                    self._keep(setup, applied=None)
                    notes = [] if setup.existing else self._meet(setup, on_transfer)
            except (LlmgwError, OSError) as raised:
                error = explain(raised)
                if last_attempt or not isinstance(error, Unavailable):
                    self._keep(setup or earlier, applied=None, tried=digest, error=str(error)[-2000:])
                raise error from None
            self._keep(
                setup, applied=digest, tried=digest, error="", notes=[note[:2000] for note in notes[:20]]
            )

    def _switch_key(self, setup: DesiredSetup, moment: float) -> None:
        # The daemons' part starts munge too, and reports what is wrong with it.
        with suppress(LlmgwError):
            munge.switch(munge.parse(setup.munge_key), self._state, moment)

    def _meet(self, setup: DesiredSetup, on_transfer: OnTransfer) -> list[str]:
        """One part's failure holds up no other: a missing NFS server must not keep a removed user unlocked."""
        if os.geteuid() != 0:
            raise Refused("the agent must run as root to set up Slurm; add the machine with `llmgw node add`")
        notes: list[str] = []

        def file_of(blob: Blob) -> Path:
            self._context.fetch([blob], blob.name, on_transfer)
            return self._context.cache.path(blob.sha256)

        failures: list[LlmgwError] = []
        parts: list[Callable[[], None]] = [
            lambda: users.lock(setup.removed_logins),
            lambda: self._keep(
                setup, uid_clashes=taken_ids.clashes(setup.users), local_ids=taken_ids.local(setup.users)
            ),
            lambda: shared.converge(setup.shared, self._state),
            lambda: notes.extend(users.converge(setup.users, self._state, self._access.is_open())),
            lambda: daemons.converge(setup, self._state),
            lambda: self._check(setup),
            lambda: containers.converge(setup.containers, file_of, bool(self._context.gpus), self._state),
        ]
        for part in parts:
            try:
                part()
            except LlmgwError as error:
                failures.append(error)
        self._keep(setup, postponed=bool(failures) and all(isinstance(each, Postponed) for each in failures))
        if failures:
            kind = Unavailable if all(isinstance(each, Unavailable) for each in failures) else Refused
            raise kind("; ".join(dict.fromkeys(map(str, failures))))
        return notes

    def _check(self, setup: DesiredSetup) -> None:
        last = self._kept.report.verdict
        if setup.trial and not (last and last.id == setup.trial.id):
            self._keep(setup, verdict=site_check.verdict(setup.trial, setup.is_controller))

    def _leave(self, earlier: DesiredSetup | None) -> None:
        if earlier and not earlier.existing and os.geteuid() == 0:
            daemons.leave(self._state)
            containers.converge(None, lambda blob: self._context.cache.path(blob.sha256), False, self._state)
            shared.converge(None, self._state)
            self._keep(earlier, uid_clashes=[], local_ids=[], postponed=False)

    def apply(self, desired: DesiredState, ask: Ask, tick: Callable[[], None]) -> None:
        # With a site's own Slurm, a take-back can arrive before the first setup, and must know the node's name.
        if self._kept.orders is None:
            with self._converging:
                if self._kept.orders is None and (setup := ask()):
                    self._keep(setup)
        if desired.want == "open" and not self._context.runners.ledger.read().slurm.has_node:
            write_atomic(self._baseline, json.dumps(self._gpu_memory()))
        self._reconciler.apply(desired, tick)
        if desired.want == "open":
            self._access.keep()

    def _clear_out(self) -> str | None:
        """The last step of a take-back. Gives what it must still wait for."""
        self._access.clear()
        return self._gpu_memory_held()

    def _gpu_memory(self) -> dict[str, int]:
        if not self._context.gpus:
            return {}
        reading = self._gpus.read()
        if isinstance(reading, Fault):
            raise Unavailable(f"nvidia-smi must say how much GPU memory is in use, but {reading}")
        return {card.gpu.uuid: card.used_memory or 0 for card in reading.cards if card.gpu.uuid}

    def _gpu_memory_held(self) -> str | None:
        """Against what was in use when the node was lent, which was not the jobs' doing."""
        # A site's Slurm may have the node with no lend of ours, and with replicas that were there before.
        if not self._baseline.exists() or self._context.runners.ledger.read().replicas:
            return None
        try:
            before, now = json.loads(self._baseline.read_bytes()), self._gpu_memory()
        except Unavailable as error:
            return str(error)
        for uuid, used in now.items():
            if (excess := used - before.get(uuid, 0)) > SLACK:
                return f"{uuid} still has {format_size(excess)} more in use than when it was lent"
        return None

    def keep(self) -> None:
        """Also with no setup: a slurmd of the site's that a take-back switched off must come back."""
        self._reconciler.keep()

    def keep_access(self) -> None:
        self._access.keep()

    def observe(self) -> SlurmReport:
        kept = self._kept
        if time.monotonic() - self._seen_at >= DRIFT_EVERY:
            self._seen_at = time.monotonic()
            self._seen = self._as_it_is(kept)
        observed = self._reconciler.observe() if kept.orders and kept.orders.name else None
        with suppress(LlmgwError, OSError):
            number = self._context.runners.ledger.read().slurm.posture.number
            observed = observed and observed.model_copy(update={"number": number})
        key_number = kept.orders.key_number if kept.orders else 0
        return self._seen.model_copy(update={"tenancy": observed, "key_number": key_number})

    def _as_it_is(self, kept: _Kept) -> SlurmReport:
        setup = kept.orders
        if setup is None or setup.existing:
            return kept.report
        units, has_containers = daemons.observe(setup), containers.ready(self._state)
        mounted = shared.observe(setup.shared) if setup.shared else None
        drifted = any(state != "active" for state in units.values())
        drifted |= mounted == "missing" and setup.shared is not None and setup.shared.role != "present"
        drifted |= setup.containers is not None and not has_containers
        with suppress(LlmgwError, OSError):
            drifted |= taken_ids.local(setup.users) != kept.report.local_ids
        seen = {
            "applied": None if drifted else kept.report.applied,
            "hardware": daemons.hardware(),
            "packaging": "deb" if shutil.which("apt-get") else "rpm",
            "daemons": units,
            "shared": mounted,
            "users": sum(not user.locked for user in setup.users.users) if setup.users else None,
            "accounts": [UnixLogin(**dict(user)) for user in setup.users.users] if setup.users else None,
            "containers": has_containers,
        }
        # Converging can succeed each time while a daemon dies just after it.
        if (failed := [unit for unit, state in units.items() if state == "failed"]) and not kept.report.error:
            seen["error"] = f"{failed[0]} has failed; see `journalctl -u {failed[0]}` there"
        return kept.report.model_copy(update=seen)
