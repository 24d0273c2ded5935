"""The node's half of a replica's life, up to its word that none is left."""

import time

from llmgw.activities.node.gpu_reader import GpuReader
from llmgw.activities.support import Patience, Waiting, implements, in_thread
from llmgw.agent.context import AgentContext
from llmgw.agent.failed_logs import FailedLogs
from llmgw.agent.gpu_release import in_use, out_of_use, still_held
from llmgw.agent.ledger import Entry
from llmgw.agent.runner_spec import adapters_of, runner_spec
from llmgw.clients.logs import send_log
from llmgw.host import machine, rendezvous
from llmgw.host.network import address_towards, interface_addresses
from llmgw.host.nvidia import Fault
from llmgw.proto import calls, maintenance
from llmgw.proto.address import Address
from llmgw.proto.calls import RankOffer, Ref, ShardLaunch, ShardSpec, ShardStop
from llmgw.proto.files import OnTransfer, Transfer
from llmgw.proto.maintenance import Leftovers
from llmgw.util.errors import Refused

MOST_ADDRESSES = 32
RELEASE_PATIENCE = 10.0
"""After this, the workflow shows what the stop waits for, and asks again."""


class Shards:
    """Starts and stops this node's parts of replicas."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._gpus = GpuReader(context.config)

    @implements(calls.FETCH_WEIGHTS)
    async def fetch_weights(self, launch: ShardLaunch) -> None:
        await in_thread(lambda tell: self._context.fetch_weights(launch.shard.model, launch.weights, tell))

    @implements(calls.OFFER_RANK)
    async def offer_rank(self, shard: ShardSpec) -> RankOffer:
        return await in_thread(lambda _: self._offer(shard))

    def _offer(self, shard: ShardSpec) -> RankOffer:
        context, ledger = self._context, self._context.runners.ledger
        on_fabric = rendezvous.fabric_address(adapters_of(context, shard), context.config.ib_root)
        ledger.claim(shard.replica, self._entry(shard), self._sizes())
        # `mgmt_addr` may be a name, or a router's address. A rank must be able to listen on its own.
        if not rendezvous.interface_of(otherwise := context.address()):
            otherwise = address_towards(Address.parse(context.server))
        port = None if shard.rank else ledger.port_of(shard.replica, rendezvous.free_port)
        own = [each for addresses in interface_addresses().values() for each in addresses]
        return RankOffer(on_fabric=on_fabric, otherwise=otherwise, port=port, addresses=own[:MOST_ADDRESSES])

    @implements(calls.START_SHARD)
    async def start_shard(self, launch: ShardLaunch) -> None:
        await in_thread(lambda _: self._start(launch))
        self._context.changed.set()

    def _start(self, launch: ShardLaunch) -> None:
        context, entry = self._context, self._entry(launch.shard)
        context.runners.start(
            launch.shard.replica,
            entry,
            self._sizes(),
            lambda folder: runner_spec(context, launch, entry, folder),
        )

    def _entry(self, shard: ShardSpec) -> Entry:
        state = self._context.inventory.state
        usable = {gpu.index: gpu.uuid for gpu in state.gpus if gpu.uuid and not gpu.unusable}
        if absent := [index for index in shard.gpus if index not in usable]:
            raise Refused(f"{shard.node} has no usable GPU {absent[0]}")
        foreign = {load.index: load.foreign_memory or 0 for load in state.loads}
        return Entry(
            model=shard.model,
            gpus={usable[index]: index for index in shard.gpus},
            engine=shard.profile.engine,
            rank=shard.rank,
            ranks=shard.profile.nodes,
            gpu_memory=shard.profile.gpu_memory,
            memory=shard.profile.memory,
            power=shard.profile.power,
            foreign_memory={usable[index]: foreign.get(index, 0) for index in shard.gpus},
        )

    def _sizes(self) -> dict[str, int | None]:
        return {
            gpu.uuid: machine.total_memory() if gpu.unified_memory else gpu.memory
            for gpu in self._context.gpus
            if gpu.uuid
        }

    @implements(calls.STOP_SHARD)
    async def stop_shard(self, order: ShardStop) -> None:
        def stop(tell: OnTransfer) -> None:
            if order.keep_log:
                self._keep_log(order.replica)
            patience = Patience()

            def tick() -> None:
                tell(Transfer(what="open requests"))
                if patience.is_over() and not order.at_once:
                    raise Waiting("open requests")

            self._context.runners.stop(
                order.replica,
                tick,
                at_once=order.at_once,
                confirm_free=lambda: self._confirm_free(order.replica, tell),
            )

        await in_thread(stop)
        self._context.changed.set()

    def _keep_log(self, replica: str) -> None:
        context = self._context
        if content := FailedLogs(context.config.data_dir).keep(replica, context.runners.folder(replica)):
            send_log(context.server, context.credentials, replica, content)

    def _confirm_free(self, replica: str, tell: OnTransfer) -> None:
        deadline = time.monotonic() + RELEASE_PATIENCE
        while (entry := (book := self._context.runners.ledger.read()).replicas.get(replica)) and entry.gpus:
            written_off = out_of_use(self._context.gpus)
            if written_off.issuperset(entry.gpus):
                return
            tell(Transfer(what="waiting for the GPUs' memory to be free"))
            # Not the inventory's last poll, which may be from before the engine took its memory.
            reading = self._gpus.read()
            if (held := still_held(replica, book, reading, written_off)) is None:
                return
            if time.monotonic() > deadline:
                raise Refused(held)
            time.sleep(0.5)

    @implements(maintenance.CONFIRM_EMPTY, give_up_after=1)
    async def confirm_empty(self, _: Ref) -> Leftovers:
        return Leftovers(found=await in_thread(lambda _: self._leftovers()))

    def _leftovers(self) -> list[str]:
        context = self._context
        found = [f"the engine of {replica}" for replica in context.runners.ledger.read().replicas]
        if context.slurm and context.slurm.tenancy and (jobs := context.slurm.tenancy.jobs):
            found.append(f"{jobs} of Slurm's jobs")
        if found or not context.gpus:
            return found
        reading = self._gpus.read()
        if isinstance(reading, Fault):
            raise Refused(str(reading))
        return in_use(reading, out_of_use(context.gpus))
