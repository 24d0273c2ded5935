"""The server's half of Slurm's workflows."""

import time
from functools import partial

from sqlalchemy import Connection
from temporalio import activity

from llmgw.activities.control.signals import AUTHOR, fresh, run_command
from llmgw.activities.support import implements, in_thread
from llmgw.artifacts import containers
from llmgw.artifacts.transfer import WrongDigest
from llmgw.control.cluster import Cluster
from llmgw.control.slurm import convergence, handover, lending, schedules
from llmgw.proto import slurm as calls
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import Signalled, Status
from llmgw.proto.slurm import ClusterIntent, Confirmation, HandoverIntent, LendRequest, ReclaimRequest
from llmgw.store import decisions, slurm
from llmgw.store.decisions import Change
from llmgw.util.errors import LlmgwError, Unavailable

FETCH_ATTEMPTS = 6
"""They span about 15 seconds. The workflow tries again after that, but the status then shows the error."""


class Slurm:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._store = cluster.store

    @implements(calls.READ_SLURM)
    async def read_slurm(self, _: Ref) -> ClusterIntent:
        cache = self._cluster.cache
        if known := (await self._store.read(slurm.settings)).container_files.values():
            if self._store.shared:
                # Another server may have downloaded them, and here they would count as lost.
                blobs = [
                    blob for files in known for blob in (files.enroot, files.pyxis, files.enroot_caps) if blob
                ]
                await in_thread(partial(cache.gather, blobs))
            await self._store.write(
                convergence.forget_lost_files, lambda digest: cache.path(digest).is_file()
            )
        while True:
            if intent := await self._store.write(await self._store.read(convergence.prepare_advance)):
                return intent

    @implements(calls.FETCH_CONTAINERS)
    async def fetch_containers(self, intent: ClusterIntent) -> None:
        cache, github = self._cluster.cache, self._cluster.config.github
        digests = (await self._store.read(slurm.settings)).digests
        for kind in intent.needs_files:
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
    async def read_handover(self, ref: Ref) -> HandoverIntent:
        intent = await self._store.write(handover.advance, ref.subject)
        return intent.model_copy(update={"read_at": time.time()})

    @implements(calls.RECORD_CONFIRMATION)
    async def record_confirmation(self, confirmation: Confirmation) -> None:
        await self._store.write(handover.confirm, confirmation)

    @implements(calls.RUN_SCHEDULE)
    async def run_schedule(self, ref: Ref) -> Status:
        standing = await decisions.commit(
            self._store, schedules.prepare_run, self._cluster.config, ref.subject
        )
        return standing.model_copy(update={"read_at": time.time()})

    @implements(calls.OBEY_HANDOVER_SIGNAL)
    async def obey_handover_signal(self, signal: Signalled) -> str:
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
                handover.reclaim(db, AUTHOR, ReclaimRequest(nodes=[node], reason=reason), sent)
            elif refused := lend(db).refused:
                return f"refused the signal lend: {refused[node]}"
            return f"obeyed the signal {signal.name} for {node}"

        return follow
