"""Upgrading nodes."""

import asyncio
from contextlib import suppress
from functools import partial

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.control.cluster import Cluster
from llmgw.control.upgrades import requests
from llmgw.proto.upgrades import Release, UpgradeRequest, UpgradeView
from llmgw.store import decisions
from llmgw.util.tasks import off_loop

router = APIRouter(tags=["nodes"])

BUILD_PATIENCE = 60.0


@router.post("/upgrade", dependencies=needs("admin"))
async def upgrade_nodes(request: UpgradeRequest, cluster: TheCluster, author: Author) -> UpgradeView:
    """Roll the server's release over nodes, rack by rack."""
    if request.dry_run:
        return await _preview(cluster, request)
    return await decisions.commit(cluster.store, requests.prepare_start, author, request)


async def _preview(cluster: Cluster, request: UpgradeRequest) -> UpgradeView:
    """A release is named by its bundle's digest, so only the bundle tells which nodes have it."""
    releases: dict[str, Release] = {}
    rough = await cluster.store.read(requests.preview, request, releases)
    # A first build can take longer. It goes on into the cache, where the upgrade finds it.
    with suppress(TimeoutError):
        async with asyncio.timeout(BUILD_PATIENCE):
            for platform in sorted({node.platform for node in rough.nodes if node.state == "waiting"}):
                obtain = partial(requests.obtain, cluster.cache, platform, request.releases, lambda _: None)
                releases[platform] = await off_loop(obtain)
    return await cluster.store.read(requests.preview, request, releases)


@router.get("/upgrade", dependencies=needs("viewer"))
async def get_upgrade(cluster: TheCluster) -> UpgradeView:
    """Show the latest upgrade, node by node."""
    return await cluster.store.read(requests.last)


@router.post("/upgrade/cancel", dependencies=needs("admin"))
async def cancel_upgrade(cluster: TheCluster, author: Author) -> UpgradeView:
    """End the upgrade after the node in hand."""
    return await cluster.store.write(requests.cancel, author)
