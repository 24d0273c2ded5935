"""Removing a node: one that is gone at once, and one that runs by draining and uninstalling it."""

import asyncio
from contextlib import suppress
from itertools import compress

from sqlalchemy import Connection

from llmgw.clients.runners import RunnerClient
from llmgw.config.server import ServerConfig
from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import drains, turns
from llmgw.control.nodes import membership
from llmgw.control.slurm import cluster as slurm_cluster
from llmgw.control.slurm import handover_status
from llmgw.proto.calls import Outcome
from llmgw.proto.maintenance import OPERATOR, DrainRequest
from llmgw.proto.removal import FEATURE, Removal, removal_ref
from llmgw.proto.routes import ReplicaBackend
from llmgw.proto.slurm import Started
from llmgw.slurm.conf import NODE_PORT
from llmgw.store import claims, events, operations, replicas, slurm
from llmgw.store import nodes as stored_nodes
from llmgw.store import turns as stored_turns
from llmgw.util.errors import Refused, Unavailable

DIAL_SECONDS = 3.0


def _to_ask(db: Connection, id: str) -> tuple[list[ReplicaBackend], str | None]:
    """A lost node's runners, whatever their replicas' phases, and its address if Slurm may have jobs there."""
    node, member = stored_nodes.get(db, id), slurm.member(db, id)
    if node is None or node.presence != "lost":
        return [], None
    address = node.machine.address
    runners = [
        ReplicaBackend(id=replica.id, node=id, host=address, port=shard.status.port)
        for replica in replicas.on_node(db, id)
        for shard in replica.shards
        if shard.node == id and shard.status
    ]
    # A runner proves whose it is. A slurmd does not, and may be that of the machine that has the address now.
    taken = any(
        each.presence == "here" and each.machine.address == address for each in stored_nodes.every(db)
    )
    return runners, address if member and member.may_have_jobs and not taken else None


async def _runner_answers(client: RunnerClient, runner: ReplicaBackend) -> bool:
    with suppress(Unavailable):
        return (await client.status(runner)).state != "failed"
    return False


async def _slurmd_answers(address: str) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(DIAL_SECONDS):
            _, writer = await asyncio.open_connection(address, NODE_PORT)
        writer.close()
        return True
    return False


async def remove_lost(cluster: Cluster, author: str, id: str) -> None:
    runners, address = await cluster.store.read(_to_ask, id)
    async with RunnerClient(cluster.credentials) as client:
        answers = await asyncio.gather(*(_runner_answers(client, each) for each in runners))
    if alive := list(compress(runners, answers)):
        raise Refused(
            f"replica {alive[0].id} on {id} still answers; start the agent there and run "
            f"`llmgw node remove {id} --uninstall`, or switch the machine off"
        )
    if address and await _slurmd_answers(address):
        raise Refused(
            f"{id} is lent to Slurm and its slurmd still answers, so jobs may run there; start its agent and run "
            f"`llmgw node remove {id} --uninstall`, or switch it off when `squeue` shows no job on it"
        )
    await cluster.store.write(membership.remove, author, id)


def _refuse_if_needed(db: Connection, id: str) -> None:
    settings = slurm.settings(db)
    if id == settings.controller:
        raise Refused(f"{id} is Slurm's controller; `llmgw ctl slurm disable` first")
    if settings.controller and settings.shared and id == settings.shared.server:
        raise Refused(f"{id} serves {settings.shared.path}; move that first with `llmgw ctl slurm shared`")
    membership.refuse_while_added(db, id)


def uninstall(db: Connection, config: ServerConfig, author: str, id: str) -> Started:
    """The drain is the operator's own, so `ctl drain` can give it times and `ctl uncordon` calls it off."""
    node = stored_nodes.require(db, id)
    if node.presence == "lost":
        raise Refused(
            f"{id} is lost, and only its agent can uninstall it; start that, or leave out --uninstall if the "
            "machine is gone for good"
        )
    if FEATURE not in node.machine.features:
        raise Refused(f"the agent of {id} is too old to uninstall it; run `llmgw node upgrade {id}` first")
    _refuse_if_needed(db, id)
    if turn := stored_turns.under_way(db, id):
        raise Refused(
            f"{turn.ref.id} is under way; wait for it, or end it with `llmgw ctl cancel {turn.ref.id}`"
        )
    turns.refuse_while_script_may_run(db, id)
    events.record(db, author, f"uninstalling node {id}", node=id)
    earlier = claims.get(db, id, OPERATOR)
    drains.drain(db, config, author, id, DrainRequest(reason="being removed"))
    if not (earlier and earlier.effect == "drain") and (claim := claims.get(db, id, OPERATOR)):
        # `drain_grace` in server.yaml is for drains. A removal stops no replica unless it is told to.
        claims.put(db, claim.model_copy(update={"keeps": "all"}))
    operations.request(db, removal_ref(id), author)
    return Started(operations=[removal_ref(id).id])


def status(db: Connection, id: str) -> Removal:
    generation = operations.acknowledge(db, removal_ref(id).id)
    try:
        _refuse_if_needed(db, id)
    except Refused as error:
        return Removal(generation=generation, state="called off", words=str(error))
    if (node := stored_nodes.get(db, id)) is None:
        words = f"{id} was removed before it was uninstalled"
        return Removal(generation=generation, state="called off", words=words)
    drain = drains.status(db, id, OPERATOR, generation)
    if drain.cancelled:
        return Removal(generation=generation, state="called off", words=drain.words, cancelled=True)
    if not drain.ended:
        return Removal(generation=generation, state="in use", words=drain.words)
    if node.presence != "here":
        words = (
            f"waiting for {id}, which is {node.presence}; if it is gone for good, `llmgw node remove {id}`"
        )
        return Removal(generation=generation, state="in use", words=words)
    member, report = slurm.member(db, id), slurm.report(db, id)
    if member:
        words = f"leaving Slurm: {handover_status.describe(db, member)}"
        return Removal(generation=generation, state="in Slurm", words=words)
    if report and report.applied != "":
        words = f"removing Slurm: {report.error}" if report.error else "removing Slurm"
        return Removal(generation=generation, state="in Slurm", words=words)
    return Removal(generation=generation, state="empty", words=drain.words)


def _author(db: Connection, id: str) -> str:
    operation = operations.get(db, removal_ref(id).id)
    return operation.author if operation else operations.SYSTEM


def leave_slurm(db: Connection, id: str) -> None:
    """Leaving is what stops slurmd there, deletes its munge key, and changes the key of the others."""
    if (member := slurm.member(db, id)) and not member.leaving:
        slurm_cluster.leave(db, _author(db, id), member)


def forget(db: Connection, outcome: Outcome) -> bool:
    """The machine has begun to uninstall, so no later command undoes this."""
    operation = operations.get(db, outcome.id)
    if operation and operation.state == "running":
        id = operation.subject
        membership.forget(db, operation.author, id)
        if id in (excluded := slurm.settings(db).excluded):
            slurm.configure(db, excluded=[each for each in excluded if each != id])
        # Forgetting the node has woken this operation.
        generation = operations.generation(db, outcome.id)
        operations.finish(db, outcome.model_copy(update={"generation": generation}))
    return True
