"""Turns a shard into what its runner is told."""

import os
from pathlib import Path

from llmgw.agent import engine_user
from llmgw.agent.context import AgentContext
from llmgw.agent.ledger import Entry
from llmgw.artifacts.layout import lay_out
from llmgw.clients.env import fetch_env
from llmgw.engines import toolchain
from llmgw.engines.launch import Setting
from llmgw.engines.registry import ENGINES
from llmgw.host import machine, rendezvous
from llmgw.proto.calls import ShardLaunch, ShardSpec
from llmgw.proto.runner import GpuUse, RunnerSpec, Watch
from llmgw.runner import weights as runner_weights
from llmgw.util.errors import Refused
from llmgw.util.files import private_dir

WORKDIR = "run"


def adapters_of(context: AgentContext, shard: ShardSpec) -> list[str]:
    if shard.fabric not in context.config.fabrics:
        raise Refused(f"{shard.node} is no longer on the fabric {shard.fabric}; see `fabrics` in agent.yaml")
    return context.config.fabrics[shard.fabric]


def _program(context: AgentContext, engine: str) -> Path:
    if engine in context.config.disable_engines:
        raise Refused(f"{engine} is disabled on {context.config.node}")
    if engine in context.config.supplied_engines:
        return context.config.supplied_engines[engine]
    install = context.installs.current().get(engine)
    if install is None:
        raise Refused(f"{engine} is not installed on {context.config.node}")
    return context.installs.prefix(engine, install.prefix) / ENGINES[engine].builds.PROGRAM


def _interface(shard: ShardSpec) -> str | None:
    if shard.rendezvous is None:
        return None
    if not (name := rendezvous.interface_of(shard.rendezvous.own_address)):
        raise Refused(f"{shard.node} no longer has the address {shard.rendezvous.own_address}")
    return name


def _pooling(context: AgentContext, order: ShardLaunch) -> str | None:
    """Reads the header of a shared GGUF file that embeds, because only the nodes may be able to."""
    served = order.weights
    if order.shard.task != "embed" or served.blobs or served.shared_files:
        return None
    from llmgw.artifacts import weights  # Here, so that other agents do not hold httpx in memory.

    return weights.pin(context.cache, f"shared:{served.entry}").pooling


def runner_spec(context: AgentContext, order: ShardLaunch, entry: Entry, folder: Path) -> RunnerSpec:
    shard, engine = order.shard, order.shard.profile.engine
    # The engine runs in a folder of its own.
    folder, data_dir = folder.absolute(), context.config.data_dir.absolute()
    program = _program(context, engine).absolute()
    weights = lay_out(context.cache, order.weights, folder / "weights")
    runner_weights.record(folder, weights.digests)
    user = engine_user.find_or_make(context.config.engine_user)
    workdir = engine_user.own_folder(folder / WORKDIR, user)
    # It outlives the replica, because the kernels that are cached in it take minutes to compile.
    home = private_dir(data_dir / "homes") / f"{engine}-{user.pw_uid if user else os.geteuid()}"
    engine_user.own_folder(home, user)
    sizes = [
        (machine.total_memory() if gpu.unified_memory else gpu.memory) or 0
        for gpu in context.gpus
        if gpu.uuid in entry.gpus
    ]
    meets_alone = ENGINES[engine].command.NEEDS_PORTS and shard.rendezvous is None
    setting = Setting(
        program=str(program),
        weights=str(weights.entry),
        projector=str(weights.projector) if weights.projector else None,
        pooling=_pooling(context, order),
        lora_adapters={name: str(path) for name, path in weights.adapters.items()},
        home=str(home),
        gpus=list(entry.gpus),
        gpu_size=min(sizes, default=None),
        port=context.runners.ledger.port_of(shard.replica, rendezvous.free_port) if meets_alone else None,
        interface=_interface(shard),
        rdma_adapters=adapters_of(context, shard) if shard.rendezvous else (),
        cuda_home=toolchain.cuda_home(program.parent.parent),
    )
    launch = ENGINES[engine].command.launch(shard, setting)
    env = fetch_env(context.server, context.credentials, shard.replica) if shard.has_env else {}
    gpus = GpuUse(
        uuids=list(entry.gpus),
        nvidia_smi=context.config.nvidia_smi and context.config.nvidia_smi.absolute(),
        # A later rank never waits: two replicas could each hold the turn on the node that the other needs.
        turns=private_dir(data_dir / "turns") if entry.gpu_memory and not shard.rank else None,
        by_index=launch.by_index,
        share_of_free=launch.share_of_free,
    )
    watch = Watch(
        model=launch.alias or shard.model,
        task=shard.task,
        patience=shard.stall,
        counters=list(launch.counters),
        cpu_is_work=launch.cpu_is_work,
        probe_idle=launch.probe_idle,
    )
    return RunnerSpec(
        replica=shard.replica,
        command=launch.command,
        env=launch.env | env,
        secrets=sorted(env),
        host=context.address(),
        ports=context.runner_ports,
        pki=context.credentials.folder,
        workdir=WORKDIR,
        confinement=engine_user.confinement(user, program, weights.files, [workdir, home]) if user else None,
        gpus=gpus if entry.gpus else None,
        rank=shard.rank if shard.rendezvous else None,
        peers=shard.rendezvous.peers if shard.rendezvous else [],
        open_ports=context.config.open_engine_ports,
        watch=None if shard.rank else watch,
        alias=launch.alias,
        engine=engine,
        load_timeout=shard.load_timeout,
        backoff=shard.backoff,
        finish_streams=shard.finish_streams,
    )
