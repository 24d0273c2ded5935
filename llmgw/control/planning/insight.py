"""Questions for the planner. Each is answered from a snapshot, and holds up no writer."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from llmgw.config.fleet_file import FleetFile
from llmgw.control.cluster import Cluster
from llmgw.control.planning import fleet
from llmgw.placement import dry_run, explain, files, headroom
from llmgw.proto.fleet import Fleet
from llmgw.proto.insight import Explanation, Headroom, Move
from llmgw.store import decisions, models
from llmgw.store.decisions import Change
from llmgw.util.errors import Refused

T = TypeVar("T")


async def _ask(cluster: Cluster, question: Callable[[Fleet], T]) -> T:
    return await asyncio.to_thread(question, await cluster.store.read(fleet.snapshot, cluster.config))


async def with_moves(cluster: Cluster, change: Change[T], *, dry: bool) -> tuple[T, list[Move]]:
    """A dry run is the command itself, made in a copy of the store, so the two cannot disagree."""
    result, after = await cluster.store.read(fleet.rehearse, cluster.config, change)
    if not dry:
        result = await cluster.store.write(change)
    return result, await asyncio.to_thread(dry_run.moves, after, time.time())


async def prepared_with_moves(
    cluster: Cluster, prepare: Callable[[Connection], Change[T]], *, dry: bool
) -> tuple[T, list[Move]]:
    """Like `with_moves`, for a command that decides on a snapshot."""

    def rehearsed(db: Connection) -> Change[tuple[T, Fleet]]:
        change = prepare(db)
        _, after = fleet.rehearse(db, cluster.config, change)
        return lambda db: (change(db), after)

    if dry:
        result, after = await cluster.store.read(lambda db: fleet.rehearse(db, cluster.config, prepare(db)))
    else:
        result, after = await decisions.commit(cluster.store, rehearsed)
    return result, await asyncio.to_thread(dry_run.moves, after, time.time())


async def explanation(cluster: Cluster, name: str) -> Explanation:
    if (await cluster.store.read(models.require, name)).spec.endpoints:
        raise Refused(f"{name} is served by `endpoints` that llmgw does not run, so nothing is placed for it")
    return await _ask(cluster, lambda seen: explain.explain(seen, name, time.time()))


async def room(cluster: Cluster) -> list[Headroom]:
    return await _ask(cluster, lambda seen: headroom.headroom(seen, time.time()))


async def export(cluster: Cluster) -> FleetFile:
    seen, stored = await cluster.store.read(lambda db: (fleet.snapshot(db, cluster.config), models.every(db)))
    specs = {model.name: model.spec for model in stored}
    file = await asyncio.to_thread(files.to_file, seen, time.time())
    # The planner does not know how a model scales, and a replay must.
    entries = [
        entry.model_copy(update={"scaling": specs[entry.name].range, "slots": specs[entry.name].slots})
        for entry in file.models
    ]
    return file.model_copy(update={"models": entries})
