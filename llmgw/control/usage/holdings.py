"""Who has each GPU of the fleet now, and what it draws. Every GPU of every node is counted exactly once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Connection

from llmgw.control.slurm import queue
from llmgw.proto.chargeback import IDLE, SLURM, UNAVAILABLE, UNKNOWN, UNOBSERVED, UNUSED, Holding, Payer
from llmgw.proto.facility import Estimates
from llmgw.proto.reports import Gpu, Load
from llmgw.proto.slurm_queue import Running
from llmgw.store import groups, nodes, replicas, slurm
from llmgw.store.nodes import Node
from llmgw.store.parsed import ParseCache
from llmgw.store.replicas import Replica

Shares = Mapping[Payer, float]
_IDLE, _UNOBSERVED = Payer.nobody(IDLE), Payer.nobody(UNOBSERVED)
_DRAW_NOTHING = (IDLE, UNAVAILABLE, UNOBSERVED)
"""No draw is estimated for a GPU in one of these rows."""


def _of_model(replica: Replica, node: Node) -> Payer:
    if node.presence != "here" and not replica.answers:
        return _UNOBSERVED
    return Payer.nobody(UNUSED, replica.model)


def _reserved(node: Node, gpu: Gpu, holders: Sequence[Replica]) -> Shares:
    """Replicas that share a GPU have as much of its time as they reserve of its memory."""
    size = gpu.memory or (node.machine.memory if gpu.unified_memory else 0)
    parts = [each.profile.gpu_memory / size if size and each.profile.gpu_memory else 1.0 for each in holders]
    shares: dict[Payer, float] = defaultdict(float)
    for replica, part in zip(holders, parts, strict=True):
        shares[_of_model(replica, node)] += part / max(sum(parts), 1.0)
    if sum(parts) < 1:
        shares[_IDLE if node.presence == "here" else _UNOBSERVED] += 1 - sum(parts)
    return shares


def _jobs_on(
    jobs: Sequence[Running], free: Mapping[str, int], group_of: Mapping[str, str]
) -> dict[str, Shares]:
    """For each node, how many GPUs each user's jobs have there.

    Slurm gives only a job's total. That is spread evenly over its nodes, and what does not fit goes where it does.
    """
    room: dict[str, float] = defaultdict(float, free)
    found: dict[str, dict[Payer, float]] = defaultdict(lambda: defaultdict(float))

    def give(job: Running, node: str, most: float) -> float:
        payer = Payer(job.user or UNKNOWN, SLURM, "", group_of.get(job.user, ""))
        given = min(most, room[node])
        found[node][payer] += given
        room[node] -= given
        return given

    short = []
    for job in sorted(jobs, key=lambda job: len(job.nodes)):
        shares = [(node, job.gpus / len(job.nodes)) for node in job.nodes if node in free]
        short.append((job, sum(share - give(job, node, share) for node, share in shares)))
    for job, missing in short:
        for node in job.nodes:
            missing -= give(job, node, missing)
    return dict(found)


def _draw(gpu: Gpu, load: Load, busy: bool, estimates: Estimates) -> tuple[float, float]:
    """The watts, and how many of them are estimated."""
    for each in load.gpus:
        if each.index == gpu.index and each.power_draw is not None:
            return each.power_draw, 0.0
    by_class = {name.lower(): watts for name, watts in estimates.gpu_power.items()}
    limit = (gpu.power_limit or by_class.get((gpu.gpu_class or "").lower(), 0.0)) if busy else 0.0
    return limit, limit


def _of_node(
    node: Node, gpus: Sequence[tuple[Gpu, Shares]], cpu_only: Sequence[Replica], estimates: Estimates
) -> Iterator[tuple[Payer, Holding]]:
    """A GPU's draw goes to those who work on it. What the rest of the machine draws goes with the GPUs' time."""
    heard = node.presence == "here"
    load, drawn = node.load if heard else Load(), []
    for gpu, shares in gpus:
        working = {
            payer: part for payer, part in shares.items() if part and payer.account not in _DRAW_NOTHING
        }
        drawn.append((working or shares, *_draw(gpu, load, bool(working), estimates)))
        yield from ((payer, Holding(gpus=part)) for payer, part in shares.items())
    by_gpus = sum(watts for _, watts, _ in drawn)
    if load.power:
        scale = min(load.power / by_gpus, 1.0) if by_gpus else 1.0
        rest, estimated = load.power - by_gpus, False
    else:
        base = estimates.base_power if node.machine.base_power is None else node.machine.base_power
        # A silent node that does no known work may be switched off.
        scale, rest, estimated = 1.0, (base or 0.0) if heard or by_gpus else 0.0, True
    for shares, watts, guessed in drawn:
        for payer, part in shares.items():
            fraction = scale * part / sum(shares.values())
            yield payer, Holding(0.0, watts * fraction, guessed * fraction if estimated else 0.0)
    sharers = (
        [shares for _, shares in gpus]
        or [{_of_model(each, node): 1.0} for each in cpu_only]
        or [{_IDLE: 1.0}]
    )
    for shares in sharers:
        for payer, part in shares.items():
            watts = max(rest, 0.0) * part / len(sharers)
            yield payer, Holding(0.0, watts, watts if estimated else 0.0)


def _total(parts: Sequence[Holding]) -> Holding:
    return Holding(*map(sum, zip(*parts, strict=True)))


def _holders(node: Node, reserved: Sequence[Replica]) -> Mapping[int, Sequence[Replica]]:
    on_gpu = defaultdict(list)
    for replica in reserved:
        for index in (index for shard in replica.shards if shard.node == node.id for index in shard.gpus):
            on_gpu[index].append(replica)
    return on_gpu


def _free_gpus(node: Node, reserved: Sequence[Replica]) -> int:
    on_gpu = _holders(node, reserved)
    return sum(not (gpu.unusable or on_gpu[gpu.index]) for gpu in node.machine.gpus)


def _divide_node(
    node: Node, reserved: Sequence[Replica], of_jobs: Shares, unseen: bool, estimates: Estimates
) -> dict[Payer, Holding]:
    on_gpu, free = _holders(node, reserved), _free_gpus(node, reserved)
    # Slurm does not say which of a node's GPUs a job has, so each job has a part of all the free ones.
    of_free = {payer: gpus / free for payer, gpus in of_jobs.items() if gpus}
    if (left := 1 - sum(of_free.values())) > 1e-9:
        of_free[_IDLE if node.presence == "here" and not unseen else _UNOBSERVED] = left
    gpus: list[tuple[Gpu, Shares]] = []
    for gpu in node.machine.gpus:
        if holders := on_gpu[gpu.index]:
            gpus.append((gpu, _reserved(node, gpu, holders)))
        else:
            gpus.append((gpu, {Payer.nobody(UNAVAILABLE): 1.0} if gpu.unusable else of_free))
    parts = defaultdict(list)
    for payer, part in _of_node(node, gpus, reserved, estimates):
        parts[payer].append(part)
    return {payer: _total(each) for payer, each in parts.items()}


_divided = ParseCache(_divide_node)


def divide(
    fleet: Sequence[Node],
    reserved: Sequence[Replica],
    jobs: Sequence[Running],
    unseen: set[str],
    group_of: Mapping[str, str],
    estimates: Estimates,
) -> dict[Payer, Holding]:
    """`unseen` are the nodes that Slurm has while its queue cannot be read."""
    on_node = defaultdict(list)
    for replica in reserved:
        for node_id in replica.nodes:
            on_node[node_id].append(replica)
    with_jobs = {node for job in jobs for node in job.nodes}
    free = {node.id: _free_gpus(node, on_node[node.id]) for node in fleet if node.id in with_jobs}
    of_jobs = _jobs_on(jobs, free, group_of)
    parts: dict[Payer, list[Holding]] = defaultdict(list)
    for node in fleet:
        # Its time changes at each reading, and is no part of the result.
        timeless = node.model_copy(update={"seen_at": 0.0})
        given = (timeless, on_node[node.id], of_jobs.get(node.id, {}), node.id in unseen, estimates)
        for payer, holding in _divided.of(node.id, *given).items():
            parts[payer].append(holding)
    _divided.keep_only({node.id for node in fleet})
    return {payer: _total(each) for payer, each in parts.items()}


def present(db: Connection, estimates: Estimates) -> dict[Payer, Holding]:
    jobs, unseen = [], set()
    if slurm.settings(db).controller is not None:
        seen = queue.read(db)
        jobs = seen.running
        if seen.error:
            unseen = {
                id for id, member in slurm.members(db).items() if member.phase in ("lent", "reclaiming")
            }
    reserved = [replica for replica in replicas.every(db) if replica.reserved]
    users = {job.user for job in jobs}
    group_of = {user: own[0].name for user in users if (own := groups.of_account(db, user))}
    return divide(nodes.every(db), reserved, jobs, unseen, group_of, estimates)
