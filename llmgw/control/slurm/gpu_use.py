"""Who has the GPUs now, and how many each side wants."""

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.planning import fleet
from llmgw.control.slurm import queue
from llmgw.placement.lending.need import gpus_needed
from llmgw.proto.fleet import Fleet
from llmgw.proto.slurm_auto import GpuSample
from llmgw.store import demand, models, slurm


def _needed(db: Connection, seen: Fleet, now: float) -> int | None:
    load = demand.present(db, now)
    if not load.known:
        return None
    specs = {model.name: model.spec for model in models.every(db)}
    return gpus_needed(seen, specs, {model: asked.requests for model, asked in load.models.items()})


def _wanted(db: Connection) -> int | None:
    jobs = queue.read(db)
    if jobs.error:
        return None
    return sum(job.gpus for job in jobs.running) + sum(each.count * each.gpus for each in jobs.waiting)


def sample(db: Connection, config: ServerConfig, now: float) -> GpuSample:
    """A silent node's GPUs are of use to nobody, unless Slurm has them: its jobs need no agent."""
    seen = fleet.snapshot(db, config)
    lent = {id for id, member in slurm.members(db).items() if member.phase in ("lent", "reclaiming")}
    gpus = {
        (node.id, gpu.index) for node in seen.nodes for gpu in node.gpus if node.id in lent or not node.silent
    }
    reserved = {(shard.node, gpu) for each in seen.replicas for shard in each.shards for gpu in shard.gpus}
    return GpuSample(
        at=now,
        total=len(gpus),
        serving=len(reserved & gpus),
        lent=sum(node in lent for node, _ in gpus),
        needed=_needed(db, seen, now),
        wanted=_wanted(db),
    )
