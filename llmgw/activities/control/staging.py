"""The server's half of staging weights."""

import asyncio

from sqlalchemy import Connection

from llmgw.activities.control.downloads import DOWNLOAD_ATTEMPTS
from llmgw.activities.control.operations import read_intent
from llmgw.activities.support import implements, in_thread
from llmgw.control.cache.peers import prepare_weights
from llmgw.control.cluster import Cluster
from llmgw.control.planning import fleet
from llmgw.placement.candidates import could_run
from llmgw.proto import staging as calls
from llmgw.proto.calls import Ref
from llmgw.proto.staging import Delivery, StageIntent, StageTargets, stage_ref
from llmgw.store import models, offers, operations
from llmgw.util.errors import Refused


class Staging:
    """The activities of `StageWeights` that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._store = cluster.store

    @implements(calls.READ_STAGE)
    async def read_stage(self, ref: Ref) -> StageIntent:
        def read(db: Connection, generation: int) -> StageIntent:
            model = models.get(db, ref.subject)
            version = model.version if model and not model.deleted else None
            stage = operations.get(db, ref.id)
            return StageIntent(
                generation=generation,
                model=ref.subject,
                version=version,
                cancelled=bool(stage and stage.cancelled),
            )

        return await read_intent(self._store, ref, read)

    @implements(calls.CHOOSE_TARGETS)
    async def choose_targets(self, intent: StageIntent) -> list[StageTargets]:
        seen = await self._store.read(fleet.snapshot, self._cluster.config)
        model = next((each for each in seen.models if each.name == intent.model), None)
        if model is None:
            return []
        found = await asyncio.to_thread(could_run, seen, model)
        if not found:
            raise Refused(f"no node could run {model.name}; `llmgw ctl explain-placement` says why")
        return [
            StageTargets.model_validate(
                {"model": model.name, "version": model.version, "engine": engine, "nodes": ids}
            )
            for engine, ids in found.items()
        ]

    @implements(calls.PREPARE_STAGE, give_up_after=DOWNLOAD_ATTEMPTS)
    async def prepare_stage(self, targets: StageTargets) -> Delivery:
        weights = (await self._store.read(models.version, targets.model, targets.version)).weights
        assert weights is not None, "only a model with weights is in the planner's fleet"
        served = await in_thread(
            lambda tell: prepare_weights(self._cluster.cache, weights, tell, targets.engine)
        )
        await self._store.write(
            offers.grant_weights, stage_ref(targets.model).id, targets.nodes, weights, served
        )
        return Delivery(model=targets.model, weights=served)
