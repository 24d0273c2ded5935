"""`Replica`: from a reservation to a routed engine, and back."""

import asyncio
from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import calls
from llmgw.proto.calls import (
    Call,
    Ref,
    Rendezvous,
    ReplicaIntent,
    ReplicaNote,
    ShardLaunch,
    ShardRef,
    ShardStop,
)
from llmgw.workflows.operation import Operation, cancellable, reason
from llmgw.workflows.waiting import CHECK_DOWNLOAD_EVERY, ask_until_done, growing_pause

CHECK_STOP_EVERY = 60.0
"""A runner that hangs is killed only while its node is being asked."""


@workflow.defn
class Replica(Operation):
    """Starts one replica, waits while it serves, and stops it when the store says so."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._intent = ReplicaIntent(generation=0)

    @workflow.signal
    async def stop(self, *_: Any) -> None:
        """Stops this replica. The planner starts another if its model still wants one."""
        await self.local_activity(
            calls.ASK_TO_STOP, ReplicaNote(replica=self.ref.subject, detail="stopped by a signal")
        )

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            intent = self._intent = await self.read(calls.READ_REPLICA)
            patience = None
            if intent.phase is None:
                await self.run_task("gone")
                if await self.finish(intent.generation, intent.detail or "stopped", failed=intent.failed):
                    return
            elif intent.install_ended:
                await self.local_activity(calls.GIVE_UP_ON_ENGINE, ref)
                self.stale = True
            elif intent.phase in ("pending", "starting"):
                if intent.phase == "pending":
                    await self.local_activity(calls.BEGIN_REPLICA, ref)
                await self.run_task("up", self._bring_up())
            elif intent.phase == "serving":
                await self.run_task("serve")
                await self.step("serving" if intent.loaded else "waiting for the engine to restart")
            else:
                now = intent.read_at or workflow.time()
                at_once = intent.deadline is not None and intent.deadline <= now
                patience = intent.deadline - now if intent.deadline and not at_once else None
                at_once = at_once or intent.broken
                if not self.busy():
                    # A report from before the stop can reserve a released replica anew, as a stray.
                    await self.run_task(None)
                await self.run_task(("down", at_once, *intent.nodes), self._take_down(intent.nodes, at_once))
            await self.wait(patience, "The drain's deadline comes")
            await self.renew_if_long()

    async def _bring_up(self) -> None:
        where = ", ".join(self._intent.nodes)
        try:
            await self.step("fetching the weights")
            staged = await self.ask_server_until_done(calls.PREPARE_WEIGHTS, self.ref, CHECK_DOWNLOAD_EVERY)
            launches = [ShardLaunch(shard=shard, weights=staged.weights) for shard in staged.shards]
            await self.step(f"copying the weights to {where}")
            await self._on_each(calls.FETCH_WEIGHTS, launches)
            if not self._intent.engine_ready:
                await self.step(f"waiting for the engine's install on {where}")
                await workflow.wait_condition(lambda: self._intent.engine_ready)
            await self.step(f"loading on {where}")
            if len(launches) > 1:
                launches = await self._with_rendezvous(launches)
            await self._on_each(calls.START_SHARD, launches)
            # A runner that gives up says so in its node's report, and that fails the replica.
            await workflow.wait_condition(lambda: self._intent.loaded)
            await self.step("asking for a first token")
            await self.on_server(calls.PROVE_AND_ROUTE, self.ref)
        except ActivityError as error:
            await self.local_activity(
                calls.FAIL_REPLICA, ReplicaNote(replica=self.ref.subject, detail=reason(error))
            )

    async def _with_rendezvous(self, launches: Sequence[ShardLaunch]) -> list[ShardLaunch]:
        """Every node has claimed its GPUs once this returns, so no rank waits for one that was refused."""
        offers = await asyncio.gather(
            *(self.on_node(launch.shard.node, calls.OFFER_RANK, launch.shard) for launch in launches)
        )
        addresses = [offer.on_fabric for offer in offers if offer.on_fabric]
        if len(addresses) < len(offers):
            addresses = [offer.otherwise for offer in offers]
        peers = sorted({*addresses, *(address for offer in offers for address in offer.addresses)})
        joined = []
        for launch, own in zip(launches, addresses, strict=True):
            meeting = Rendezvous(host=addresses[0], port=offers[0].port or 0, own_address=own, peers=peers)
            shard = launch.shard.model_copy(update={"rendezvous": meeting})
            joined.append(ShardLaunch(shard=shard, weights=launch.weights))
        return joined

    async def _on_each(self, call: Call[ShardLaunch, None], launches: Sequence[ShardLaunch]) -> None:
        await asyncio.gather(*(self.on_node(launch.shard.node, call, launch) for launch in launches))

    async def _take_down(self, nodes: list[str], at_once: bool) -> None:
        order = ShardStop(replica=self.ref.subject, at_once=at_once, keep_log=self._intent.failed)
        how = "cutting" if at_once else "finishing"
        await self.step(f"{how} open requests and stopping on {', '.join(nodes)}")
        stopped: set[str] = set()

        async def stop_on(node: str) -> None:
            if node != nodes[0] and not at_once:
                await workflow.wait_condition(lambda: nodes[0] in stopped or not self._intent.leader_serves)
            began = workflow.time()
            while node not in stopped:
                try:
                    await ask_until_done(
                        lambda: self.on_node(node, calls.STOP_SHARD, order),
                        lambda: node not in self._intent.running_on,
                        CHECK_STOP_EVERY,
                    )
                    stopped.add(node)
                except ActivityError as error:
                    # Without the node's word the reservation must stay, so all that is left is to ask again.
                    await self.step(f"cannot stop yet on {node}: {reason(error)}")
                    await workflow.sleep(growing_pause(began, 15), summary="Ask the node again")
            await workflow.wait_condition(lambda: len(stopped) == len(nodes) or not self._intent.answers)
            if len(stopped) < len(nodes):
                # Or a node that never comes back would keep all the others' GPUs reserved.
                await self.local_activity(calls.RELEASE_SHARD, ShardRef(replica=self.ref.subject, node=node))

        await asyncio.gather(*map(stop_on, nodes))
        await self.local_activity(calls.RELEASE_REPLICA, self.ref)
