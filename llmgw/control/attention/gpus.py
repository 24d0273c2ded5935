"""GPUs whose hardware has a fault."""

from collections import defaultdict
from collections.abc import Iterator

from llmgw.control.attention.problem import Problem, Remedy
from llmgw.control.attention.snapshot import Snapshot
from llmgw.control.health.faults import identity
from llmgw.control.health.repairs import OWNER
from llmgw.control.models.model_status import serving
from llmgw.proto import gpu_faults
from llmgw.proto.views import GpuView
from llmgw.store.replicas import Replica
from llmgw.util.readable import count, few

_ADVICE: dict[gpu_faults.Remedy, str] = {
    "reset": "{repair}, or reset the GPU yourself and then {accept}",
    "reboot": "{repair}, or drain and reboot the node; if the GPU was removed on purpose, {accept}",
    "replace": "replace the card, then {accept}; `llmgw ctl events --node {node}` has the evidence",
    "accept": "{accept}",
}


def sick_replicas(seen: Snapshot) -> dict[str, set[str]]:
    """By the id of each replica on a GPU with a fault, the nodes of such GPUs."""
    sick = {(node.id, gpu.index) for node in seen.nodes for gpu in node.gpus if gpu.fault}
    found = defaultdict(set)
    for replica in (replica for own in seen.replicas.values() for replica in own) if sick else ():
        for shard in replica.shards:
            if any((shard.node, index) in sick for index in shard.gpus):
                found[replica.id].add(shard.node)
    return dict(found)


def _without_a_healthy_replica(seen: Snapshot, sick: dict[str, set[str]]) -> list[Replica]:
    each_models = (serving(own) for own in seen.replicas.values())
    return [replica for up in each_models if all(each.id in sick for each in up) for replica in up]


def faults(seen: Snapshot) -> Iterator[Problem]:
    alike: dict[tuple[gpu_faults.Remedy, str, str], list[tuple[str, GpuView]]] = defaultdict(list)
    for node in seen.nodes:
        for gpu in node.gpus:
            if fault := gpu.fault:
                # Each card to replace has an entry of its own, for its serial number.
                card = f"{node.id}/{gpu.index}" if fault.remedy == "replace" else ""
                alike[fault.remedy, fault.cause, card].append((node.id, gpu))
    sick = sick_replicas(seen)
    exposed = _without_a_healthy_replica(seen, sick) if sick else []
    for (remedy, cause, _), found in alike.items():
        ids, (_, gpu) = list(dict.fromkeys(id for id, _ in found)), found[0]
        which = f"GPU {gpu.index} ({identity(gpu)})" if len(found) == 1 else count(len(found), "GPU")
        details = [f"{cause}, on {which}"]
        if models := sorted({each.model for each in exposed if sick[each.id].intersection(ids)}):
            details.insert(0, f"requests for {few(models)} still go there, since no other replica serves")
        if out := [id for id in ids if any(claim.owner == OWNER for claim in seen.claims.get(id, ()))]:
            details.append(f"out for repair: {few(out)}")
        if why := next((seen.unrepaired[id] for id in ids if id in seen.unrepaired), None):
            details.append(f"not being repaired: {why}")
        accept = f"`llmgw ctl accept-gpus {' '.join(ids[:5])}`"
        yield Problem(
            kind="gpu_fault",
            severity="critical" if models else "warning",
            about="node",
            names=ids,
            title=f"a GPU {gpu_faults.NEEDS[remedy]}",
            detail="; ".join(details),
            advice=_ADVICE[remedy].format(accept=accept, repair=f"`llmgw ctl repair {ids[0]}`", node=ids[0]),
            remedy=Remedy("accept-gpus" if remedy == "accept" else "drain", {"nodes": " ".join(ids)}),
        )
