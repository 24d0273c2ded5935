"""Adding, upgrading and removing nodes, and choosing their engines' builds."""

import asyncio
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from llmgw.control import installs
from llmgw.control.actions.invocation import Invocation, implements, writes
from llmgw.control.cluster import Cluster
from llmgw.control.nodes import membership, onboarding, removal
from llmgw.control.servers import server_id
from llmgw.control.upgrades import requests
from llmgw.proto.actions import nodes as declared
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.maintenance import SomeNodes
from llmgw.proto.actions.nodes import ChooseBuild, OneNode, RemovedNode
from llmgw.proto.installs import BuildChosen
from llmgw.proto.onboarding import Adding, AddRequest, FabricAnswer
from llmgw.proto.slurm import Started
from llmgw.proto.upgrades import UPGRADE, Release, UpgradeRequest, UpgradeView
from llmgw.proto.views import Body, IssuedNode, IssueRequest
from llmgw.store import decisions
from llmgw.util.readable import count, few
from llmgw.util.tasks import off_loop

BUILD_PATIENCE = 60.0


@writes(declared.ISSUE_CERTIFICATE)
def issue_certificate(db: Connection, call: Invocation, request: IssueRequest) -> Answer[IssuedNode]:
    issued = membership.issue(db, call.cluster, call.author, request)
    return Answer(result=issued, summary=f"{request.node} has a certificate.")


@writes(declared.ADD_NODES)
def add_nodes(db: Connection, call: Invocation, request: AddRequest) -> Answer[list[Adding]]:
    here = server_id(call.config) if call.cluster.store.shared else None
    adding = onboarding.add(db, call.author, request, here)
    return Answer(
        result=adding,
        summary=f"Adding {few([each.address for each in adding], 12)}.",
        operations=[each.operation for each in adding],
    )


@writes(declared.NAME_FABRICS)
def name_fabrics(db: Connection, call: Invocation, request: FabricAnswer) -> Answer[FabricAnswer]:
    onboarding.name_fabrics(db, call.author, request)
    return Answer(result=request, summary=f"The fabrics of {request.address} are named.")


@implements(declared.REMOVE_NODE)
async def remove_node(call: Invocation, request: OneNode) -> Answer[RemovedNode]:
    await removal.remove_lost(call.cluster, call.author, request.id)
    summary = f"{request.id} is removed, and its certificate is revoked."
    return Answer(result=RemovedNode(removed=request.id), summary=summary)


@writes(declared.UNINSTALL_NODE, moves_replicas=True)
def uninstall(db: Connection, call: Invocation, request: SomeNodes) -> Answer[list[Started]]:
    started = [removal.uninstall(db, call.config, call.author, id) for id in request.nodes]
    return Answer(
        result=started,
        summary=f"{'Would uninstall' if call.dry else 'Uninstalling'} {few(request.nodes, 12)}.",
        operations=[id for each in started for id in each.operations],
    )


@writes(declared.CHOOSE_BUILD, moves_replicas=True)
def choose_build(db: Connection, call: Invocation, request: ChooseBuild) -> Answer[list[BuildChosen]]:
    chosen = installs.choose(db, call.config, call.author, request.nodes, request)
    warnings = []
    for each in chosen:
        if each.view and each.view.state == "unsupported" and each.view.choice not in ("auto", "none"):
            warnings.append(f"{each.node} cannot have that build: {each.view.detail}")
        elif not each.connected:
            warnings.append(f"{each.node} is not connected; it gets the build when it next connects.")
    return Answer(
        result=chosen,
        summary=f"The build {request.build} of {request.engine} {call.be()} chosen for {few(request.nodes, 12)}.",
        warnings=warnings,
        operations=[each.operation for each in chosen if each.operation and each.connected],
    )


@implements(declared.UPGRADE_NODES)
async def upgrade(call: Invocation, request: UpgradeRequest) -> Answer[UpgradeView]:
    if call.dry:
        view = await _preview(call.cluster, request)
    else:
        view = await decisions.commit(call.cluster.store, requests.prepare_start, call.author, request)
    waiting = count(sum(node.state == "waiting" for node in view.nodes), "node")
    summary = f"{'Would upgrade' if call.dry else 'Upgrading'} {waiting}."
    return Answer(result=view, summary=summary, operations=[UPGRADE.id])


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


@writes(declared.CANCEL_UPGRADE)
def cancel_upgrade(db: Connection, call: Invocation, _: Body) -> Answer[UpgradeView]:
    view = requests.cancel(db, call.author)
    return Answer(result=view, summary="The upgrade ends after the node in hand.", operations=[UPGRADE.id])
