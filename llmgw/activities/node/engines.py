"""The node's half of installing an engine."""

import os
from pathlib import Path

from llmgw.activities.node.gpu_reader import GpuReader
from llmgw.activities.support import implements, in_thread
from llmgw.agent.context import AgentContext
from llmgw.agent.installs import Install
from llmgw.artifacts import conda, proof, wheels
from llmgw.artifacts.cache import key_of
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.engines import toolchain
from llmgw.engines.packages import CPU
from llmgw.engines.registry import ENGINES
from llmgw.host.nvidia import Fault
from llmgw.proto import installs as calls
from llmgw.proto.files import OnTransfer
from llmgw.proto.installs import EnginePackages, Trial, Unpacked
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import exclusive
from llmgw.util.readable import format_size

ROOM_BESIDE_REPLICAS = 3 * 2**30
"""A proof takes a CUDA context, under 1 GiB. The rest is left for a replica whose use is still growing."""
_CONDA_UNPACKED = 4
"""How many times larger a conda package is once unpacked. Its record does not say."""


class Engines:
    """Installs engines on this node, and proves them."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context

    @implements(calls.INSTALL_ENGINE)
    async def install_engine(self, packages: EnginePackages) -> Unpacked:
        return await in_thread(lambda tell: self._install(packages, tell))

    def _install(self, packages: EnginePackages, on_transfer: OnTransfer) -> Unpacked:
        context, target = self._context, packages.target
        digests = sorted(blob.sha256 for blob in packages.blobs)
        # Named by its packages, so that it never overwrites a prefix that engines are running from.
        name = f"{packages.version}-{target.build}-{key_of(digests)[:8]}"
        prefix = context.installs.prefix(target.engine, name)
        with context.storage.fetching([*digests, name]):
            context.fetch(packages.blobs, str(target), on_transfer)
            if prefix.is_dir():
                os.utime(prefix)  # What was touched lately is not cleaned up.
            room = wheels.room_needed(context.cache, packages.wheels, prefix)
            if not conda.installed(packages.lock, prefix):
                room += _CONDA_UNPACKED * sum(package.blob.size for package in packages.lock.packages)
            context.make_room(room, str(target))
            conda.install(context.cache, packages.lock, prefix, on_transfer)
            if packages.wheels:
                wheels.install(context.cache, packages.wheels, prefix, on_transfer)
                toolchain.lay_out(prefix)
        with_heartbeats(
            lambda: context.installs.open_to_all(target.engine, name),
            Meter(f"installing {name}", None, on_transfer).beat,
        )
        return Unpacked(prefix=name)

    @implements(calls.PROVE_ENGINE)
    async def prove_engine(self, trial: Trial) -> None:
        await in_thread(lambda tell: self._prove(trial, tell))
        self._context.changed.set()

    def _prove(self, trial: Trial, on_transfer: OnTransfer) -> None:
        context, target = self._context, trial.target
        prefix = context.installs.prefix(target.engine, trial.prefix)
        meter = Meter("waiting for another engine's proof", None, on_transfer)
        # One at a time: together they could take the room that each had counted on.
        with exclusive(context.config.proof_lock, meter.beat):
            os.utime(prefix)
            if target.build == CPU:
                proof.starts(prefix / ENGINES[target.engine].builds.PROGRAM)
            elif not trial.gpu_classes:
                raise Refused("there is no GPU to prove it on")
            for name in trial.gpu_classes:
                self._compute(target.engine, prefix, name, on_transfer)
            # Raises if the install was called off meanwhile.
            meter.report()
            install = Install(
                version=trial.version, build=target.build, asked=target.version, prefix=trial.prefix
            )
            context.installs.switch(target.engine, install)

    def _compute(self, engine: str, prefix: Path, gpu_class: str, on_transfer: OnTransfer) -> None:
        index, uuid = self._spare_gpu(gpu_class)
        proof.computes(engine, prefix, uuid, f"computing on GPU {index}", on_transfer)

    def _spare_gpu(self, gpu_class: str) -> tuple[int, str]:
        """One that no replica has, or else one with room to spare whose replicas have all loaded."""
        context = self._context
        if context.runners.ledger.read().slurm.has_node:
            raise Unavailable(
                f"waiting for {context.config.node} to come back from Slurm, whose jobs have its GPUs"
            )
        reading = GpuReader(context.config).read()
        if isinstance(reading, Fault):
            raise Unavailable(str(reading))
        used = {card.gpu.uuid: card.used_memory for card in reading.cards}
        holders, shards = context.runners.ledger.read().replicas, context.runners.reports()
        loaded = {id for id, shard in shards.items() if shard.status and shard.status.state == "ready"}
        found = []
        for gpu in context.gpus:
            if gpu.unusable or gpu.uuid not in used or (gpu.gpu_class or "").lower() != gpu_class:
                continue
            users, taken = {id for id, entry in holders.items() if gpu.uuid in entry.gpus}, used[gpu.uuid]
            free = None if gpu.memory is None or taken is None else gpu.memory - taken
            roomy = free is not None and free >= ROOM_BESIDE_REPLICAS
            idle = not users and (free is None or (taken or 0) < free)
            if gpu.uuid and (idle or (roomy and users <= loaded)):
                found.append((bool(users), taken or 0, gpu.index, gpu.uuid))
        if not found:
            raise Unavailable(
                f"waiting for one {gpu_class} GPU that is idle, or has {format_size(ROOM_BESIDE_REPLICAS)} free "
                f"and no replica loading; `llmgw ctl drain {context.config.node}` makes room"
            )
        return min(found)[2:]
