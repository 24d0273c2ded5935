"""Of nodes that are otherwise equal, take one that has the weights.

It ranks below fullness. A copy is made once, but a node that is broken into stays lost to large replicas and Slurm.
"""

from collections.abc import Container, Iterable, Iterator
from itertools import groupby

from llmgw.placement.host import Emptiness, Host


def rank(host: Host, have_weights: Container[str]) -> Emptiness:
    if host.id in have_weights:
        return host.emptiness._replace(lacks_weights=False)
    return host.emptiness


def in_order(
    fullest_first: Iterable[Emptiness], hosts: list[Host], have_weights: Container[str]
) -> Iterator[Emptiness]:
    """Turns the index's order into that of `rank`. It reads on only to the next fullness."""
    for _, equals in groupby(fullest_first, Emptiness.fullness):
        others = []
        for each in equals:
            if hosts[each.position].id in have_weights:
                yield each._replace(lacks_weights=False)
            else:
                others.append(each)
        yield from others
