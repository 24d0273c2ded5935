"""The server's half of Slurm's workflows."""

import time
from functools import partial

from sqlalchemy import Connection
from temporalio import activity

from llmgw.activities.control.operations import read_intent
from llmgw.activities.control.signals import AUTHOR, fresh, run_command
from llmgw.activities.support import implements, in_thread
from llmgw.artifacts import containers
from llmgw.artifacts.transfer import WrongDigest
from llmgw.control.cluster import Cluster
from llmgw.control.slurm import (
    convergence,
    handover,
    handover_status,
    handover_steps,
    lending,
    lines,
    schedules,
)
from llmgw.control.slurm.auto import steps as auto
from llmgw.proto import slurm_calls as calls
from llmgw.proto.calls import Ref
from llmgw.proto.files import Blob
from llmgw.proto.maintenance import Signalled, Status
from llmgw.proto.slurm import LendRequest, ReclaimRequest
from llmgw.proto.slurm_calls import ClusterStatus, Confirmation, DemandStatus, HandoverStatus
from llmgw.store import decisions, slurm
from llmgw.store.decisions import Change
from llmgw.util.errors import LlmgwError, Unavailable

FETCH_ATTEMPTS = 6
"""They span about 15 seconds. The workflow tries again after that, but the status then shows the error."""


class Slurm:
    """The activities of Slurm's workflows that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._store = cluster.store

    def _is_cached(self, blob: Blob) -> bool:
        return self._cluster.cache.path(blob.sha256).is_file()

    async def _container_files(self) -> list[Blob]:
        return convergence.blobs_of((await self._store.read(slurm.settings)).container_files.values())

    @implements(calls.READ_SLURM)
    async def read_slurm(self, ref: Ref) -> ClusterStatus:
        status = await read_intent(self._store, ref, convergence.read)
        lost = not all(map(self._is_cached, await self._container_files()))
        return status.model_copy(update={"files_lost": lost})

    @implements(calls.RECOVER_FILES)
    async def recover_files(self, _: Ref) -> None:
        if self._store.shared:
            # Another server may have downloaded them.
            await in_thread(partial(self._cluster.cache.gather, await self._container_files()))
        await self._store.write(convergence.forget_lost_files, self._is_cached)

    @implements(calls.TURN_SLURM_OFF)
    async def turn_slurm_off(self, _: Ref) -> None:
        await self._store.write(convergence.turn_off)

    @implements(calls.CHANGE_MUNGE_KEY)
    async def change_munge_key(self, _: Ref) -> None:
        await self._store.write(await self._store.read(convergence.prepare_key_change))

    @implements(calls.LOAD_PYXIS)
    async def load_pyxis(self, _: Ref) -> None:
        await self._store.write(await self._store.read(convergence.prepare_pyxis))

    @implements(calls.CONFIRM_HARDWARE)
    async def confirm_hardware(self, _: Ref) -> None:
        await self._store.write(await self._store.read(convergence.prepare_hardware))

    @implements(calls.GRANT_FILES)
    async def grant_files(self, _: Ref) -> None:
        await self._store.write(convergence.grant_files)

    @implements(calls.FETCH_CONTAINERS)
    async def fetch_containers(self, status: ClusterStatus) -> None:
        cache, github = self._cluster.cache, self._cluster.config.github
        digests = (await self._store.read(slurm.settings)).digests
        for kind in status.needs_files:
            platform = kind.partition("/")[0]
            family: containers.Family = "deb" if kind.endswith("/deb") else "rpm"
            try:
                files = await in_thread(partial(containers.fetch, cache, github, platform, family, digests))
            except LlmgwError as error:
                passes = isinstance(error, Unavailable) and not isinstance(error, WrongDigest)
                if passes and activity.info().attempt < FETCH_ATTEMPTS:
                    raise
                await self._store.write(convergence.keep_files, kind, digests, str(error), passes)
            else:
                await self._store.write(convergence.keep_files, kind, digests, files)

    @implements(calls.READ_HANDOVER)
    async def read_handover(self, ref: Ref) -> HandoverStatus:
        return await read_intent(
            self._store, ref, lambda db, generation: handover_status.read(db, ref.subject, generation)
        )

    @implements(calls.CALL_OFF_LEND)
    async def call_off_lend(self, ref: Ref) -> None:
        await self._store.write(handover_steps.call_off_lend, ref.subject)

    @implements(calls.OPEN_NODE)
    async def open_node(self, ref: Ref) -> None:
        await self._store.write(handover_steps.ask_for, ref.subject, "open")

    @implements(calls.MARK_LENT)
    async def mark_lent(self, ref: Ref) -> None:
        await self._store.write(handover_steps.mark_lent, ref.subject)

    @implements(calls.CLOSE_NODE)
    async def close_node(self, ref: Ref) -> None:
        await self._store.write(handover_steps.ask_for, ref.subject, "closed")

    @implements(calls.END_WINDOW)
    async def end_window(self, ref: Ref) -> None:
        await self._store.write(handover_steps.end_window, ref.subject)

    @implements(calls.APPLY_DEADLINE)
    async def apply_deadline(self, ref: Ref) -> None:
        await self._store.write(handover_steps.ask_for, ref.subject, "ours")

    @implements(calls.MARK_RETURNED)
    async def mark_returned(self, ref: Ref) -> None:
        await self._store.write(handover_steps.mark_returned, ref.subject)

    @implements(calls.TAKE_UP_HARDWARE)
    async def take_up_hardware(self, ref: Ref) -> None:
        await self._store.write(lines.take_up, ref.subject)

    @implements(calls.RECORD_CONFIRMATION)
    async def record_confirmation(self, confirmation: Confirmation) -> None:
        await self._store.write(handover_steps.record_confirmation, confirmation)

    @implements(calls.READ_DEMAND)
    async def read_demand(self, ref: Ref) -> DemandStatus:
        config = self._cluster.config
        return await read_intent(self._store, ref, lambda db, generation: auto.read(db, config, generation))

    @implements(calls.ACT_ON_DEMAND)
    async def act_on_demand(self, _: Ref) -> None:
        await decisions.commit(self._store, auto.prepare, self._cluster.config)

    @implements(calls.RUN_SCHEDULE)
    async def run_schedule(self, ref: Ref) -> Status:
        status = await decisions.commit(self._store, schedules.prepare_run, self._cluster.config, ref.subject)
        return status.model_copy(update={"read_at": time.time()})

    @implements(calls.HANDLE_HANDOVER_SIGNAL)
    async def handle_handover_signal(self, signal: Signalled) -> str:
        return await run_command(
            self._store, signal, lambda sent: decisions.commit(self._store, self._prepare, signal, sent)
        )

    def _prepare(self, db: Connection, signal: Signalled, sent: float) -> Change[str]:
        node, lend = signal.to.subject, None
        given = signal.argument.get("reason") if isinstance(signal.argument, dict) else None
        reason = given[:500].replace("\0", "") if isinstance(given, str) else ""
        if signal.name != "reclaim":
            lend = lending.prepare(
                db, self._cluster.config, AUTHOR, LendRequest(nodes=[node], reason=reason), at=sent
            )

        def follow(db: Connection) -> str:
            if not (fresh(db, signal.to.id, sent) and fresh(db, lending.window_of(node), sent)):
                return f"left {node} alone: the signal {signal.name} is older than the last command for it"
            if lend is None:
                if not handover.reclaim(
                    db, AUTHOR, ReclaimRequest(nodes=[node], reason=reason), sent
                ).operations:
                    return f"left {node} alone: Slurm does not have it"
            elif (outcome := lend(db)).refused:
                return f"refused the signal lend: {outcome.refused[node]}"
            elif not outcome.lent:
                return f"left {node} alone: it is lent already"
            return f"handled the signal {signal.name} for {node}"

        return follow
