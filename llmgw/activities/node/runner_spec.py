"""Turns a shard into what its runner is told."""

import os
from pathlib import Path

from llmgw.activities.node.site import Site
from llmgw.artifacts.layout import lay_out
from llmgw.engines import toolchain
from llmgw.engines.launch import Setting
from llmgw.engines.registry import ENGINES
from llmgw.host import engine_user, machine, rendezvous
from llmgw.host.files import private_dir
from llmgw.host.ledger import Entry
from llmgw.proto.calls import ShardLaunch, ShardSpec
from llmgw.proto.errors import Refused
from llmgw.proto.runner import GpuUse, RunnerSpec, Watch
from llmgw.runner import weights as runner_weights
from llmgw.uplink.env import fetch_env

WORKDIR = "run"


def adapters_of(site: Site, shard: ShardSpec) -> list[str]:
    if shard.fabric not in site.config.fabrics:
        raise Refused(f"{shard.node} is no longer on the fabric {shard.fabric}; see `fabrics` in agent.yaml")
    return site.config.fabrics[shard.fabric]


def _program(site: Site, engine: str) -> Path:
    if engine in site.config.disable_engines:
        raise Refused(f"{engine} is disabled on {site.config.node}")
    if engine in site.config.supplied_engines:
        return site.config.supplied_engines[engine]
    install = site.installs.current().get(engine)
    if install is None:
        raise Refused(f"{engine} is not installed on {site.config.node}")
    return site.installs.prefix(engine, install.prefix) / ENGINES[engine].builds.PROGRAM


def _interface(shard: ShardSpec) -> str | None:
    if shard.rendezvous is None:
        return None
    if not (name := rendezvous.interface_of(shard.rendezvous.own_address)):
        raise Refused(f"{shard.node} no longer has the address {shard.rendezvous.own_address}")
    return name


def _pooling(site: Site, order: ShardLaunch) -> str | None:
    """Reads the header of a shared GGUF file that embeds, because only the nodes may be able to."""
    served = order.weights
    if order.shard.task != "embed" or served.blobs or served.shared_files:
        return None
    from llmgw.artifacts import weights  # Here, so that other agents do not hold httpx in memory.

    return weights.pin(site.cache, f"shared:{served.entry}").pooling


def runner_spec(site: Site, order: ShardLaunch, entry: Entry, folder: Path) -> RunnerSpec:
    shard, engine = order.shard, order.shard.profile.engine
    # The engine runs in a folder of its own.
    folder, data_dir = folder.absolute(), site.config.data_dir.absolute()
    program = _program(site, engine).absolute()
    weights = lay_out(site.cache, order.weights, folder / "weights")
    runner_weights.record(folder, weights.digests)
    user = engine_user.find_or_make(site.config.engine_user)
    workdir = engine_user.own_folder(folder / WORKDIR, user)
    # It outlives the replica, because the kernels that are cached in it take minutes to compile.
    home = private_dir(data_dir / "homes") / f"{engine}-{user.pw_uid if user else os.geteuid()}"
    engine_user.own_folder(home, user)
    sizes = [
        (machine.total_memory() if gpu.unified_memory else gpu.memory) or 0
        for gpu in site.gpus
        if gpu.uuid in entry.gpus
    ]
    meets_alone = ENGINES[engine].command.NEEDS_PORTS and shard.rendezvous is None
    setting = Setting(
        program=str(program),
        weights=str(weights.entry),
        projector=str(weights.projector) if weights.projector else None,
        pooling=_pooling(site, order),
        lora_adapters={name: str(path) for name, path in weights.adapters.items()},
        home=str(home),
        gpus=list(entry.gpus),
        gpu_size=min(sizes, default=None),
        port=site.runners.ledger.port_of(shard.replica, rendezvous.free_port) if meets_alone else None,
        interface=_interface(shard),
        rdma_adapters=adapters_of(site, shard) if shard.rendezvous else (),
        cuda_home=toolchain.cuda_home(program.parent.parent),
    )
    launch = ENGINES[engine].command.launch(shard, setting)
    env = fetch_env(site.server, site.credentials, shard.replica) if shard.has_env else {}
    gpus = GpuUse(
        uuids=list(entry.gpus),
        nvidia_smi=site.config.nvidia_smi and site.config.nvidia_smi.absolute(),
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
        host=site.address(),
        pki=site.credentials.folder,
        workdir=WORKDIR,
        confinement=engine_user.confinement(user, program, weights.files, [workdir, home]) if user else None,
        gpus=gpus if entry.gpus else None,
        rank=shard.rank if shard.rendezvous else None,
        peers=shard.rendezvous.peers if shard.rendezvous else [],
        open_ports=site.config.open_engine_ports,
        watch=None if shard.rank else watch,
        alias=launch.alias,
        engine=engine,
        load_timeout=shard.load_timeout,
        backoff=shard.backoff,
        finish_streams=shard.finish_streams,
    )
