"""The kinds of node in a fleet, which is all that deriving a profile needs to know of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llmgw.proto import names
from llmgw.proto.fleet import Node

MAX_NODES = 16
"""The most that a derived profile spans."""


class NodeKind(NamedTuple):
    """Nodes that have the same GPUs and engines."""

    gpu_class: str
    """Empty when unknown."""
    memory: int
    """Of one GPU, and 0 when unknown. For unified memory, the host's."""
    per_node: int
    unified: bool = False
    engines: tuple[str, ...] = tuple(sorted(names.ENGINES))
    capability: str | None = None
    """The GPUs' compute capability, such as 9.0."""
    connected: int = MAX_NODES
    """How many nodes with these GPUs share a fabric, and so can run one replica. It stops at `MAX_NODES`."""


class Hardware(NamedTuple):
    """What a fleet's serving nodes are made of. It does not change with their load, so it can key a cache."""

    gpus: tuple[NodeKind, ...] = ()
    hosts: tuple[int, ...] = ()
    """The sizes that their host memory comes in, the largest first."""


def hardware_of(nodes: Iterable[Node]) -> Hardware:
    """Silent, drained and lent nodes count: their absence must not send a large model to the CPU."""
    kinds: set[NodeKind] = set()
    hosts: set[int] = set()
    on_fabric: dict[tuple[str, int, int], Counter[str]] = defaultdict(Counter)
    for node in nodes:
        if not node.serve:
            continue
        if size := _host_size(node):
            hosts.add(size)
        for kind in _kinds_on(node):
            kinds.add(kind)
            # Engines come and go with installs, so a node counts here without them.
            on_fabric[kind[:3]].update(node.fabrics)
    gpus = [kind._replace(connected=_connected(kind, on_fabric)) for kind in kinds]
    gpus.sort(key=lambda kind: (kind[:5], kind.capability or ""))
    return Hardware(tuple(gpus), tuple(sorted(hosts, reverse=True)))


def _connected(kind: NodeKind, on_fabric: dict[tuple[str, int, int], Counter[str]]) -> int:
    """A node with more or larger GPUs of the class can stand in for one of this kind."""
    nodes: Counter[str] = Counter()
    for (gpu_class, memory, per_node), counts in on_fabric.items():
        if gpu_class == kind.gpu_class and memory >= kind.memory and per_node >= kind.per_node:
            nodes += counts
    return min(max(nodes.values(), default=1), MAX_NODES)


def _host_size(node: Node) -> int:
    """Its five leading binary digits, so that equal machines whose kernels reserve unequal amounts count as one."""
    size = node.total_memory or node.memory or 0
    dropped = max(size.bit_length() - 5, 0)
    return size >> dropped << dropped


def _kinds_on(node: Node) -> Iterator[NodeKind]:
    gpus = (*node.gpus, *node.sick_gpus)
    alike = Counter((gpu.gpu_class, gpu.memory, gpu.unified, gpu.capability) for gpu in gpus)
    for (name, memory, unified, capability), count in alike.items():
        gpu_class = (name or "").lower()
        size = (node.total_memory or node.memory or 0) // count >> 30 << 30 if unified else memory or 0
        installed = sorted(names.ENGINES if node.engines is None else node.engines)
        engines = tuple(engine for engine in installed if node.runs_on(engine, gpu_class))
        yield NodeKind(gpu_class, size, count, unified, engines, capability)
