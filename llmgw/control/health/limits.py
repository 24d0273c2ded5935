"""Whether a node with a sick GPU may be repaired without anybody's asking. It is pure."""

from collections.abc import Collection, Mapping

from llmgw.config.health import HealthSettings
from llmgw.proto.gpu_faults import Remedy
from llmgw.store.fault_history import History
from llmgw.util.readable import count, few, format_duration

MENDED: tuple[Remedy, ...] = ("reset", "reboot")
DAY = 86400.0
TOGETHER = 600.0
"""Faults that begin within this long of one another may have one cause: the power, the cooling, a driver or a job."""


def fell_sick_with(node: str, histories: Mapping[str, History]) -> int:
    """On how many nodes, this one included, a fault began in the busiest period that holds this node's onset.

    Those that have recovered count too, or mending some by hand would set off the repair of the others.
    """
    began = histories[node].onsets[-1]
    near = [(at, id) for id, each in histories.items() for at in each.onsets if abs(at - began) <= TOGETHER]
    starts = (at for at, _ in near if at <= began)
    return max(len({id for at, id in near if start <= at <= start + TOGETHER}) for start in starts)


def futility(
    node: str, remedies: Collection[Remedy], histories: Mapping[str, History], settings: HealthSettings
) -> str | None:
    """Why a repair would not help. It also ends one that has begun."""
    if not set(remedies).issubset(MENDED):
        return "no reset or reboot mends a card that must be replaced or accepted"
    if (sick := fell_sick_with(node, histories)) >= settings.many_nodes:
        return (
            f"faults began on {sick} nodes within {format_duration(TOGETHER)}, which points to a common cause"
        )
    return None


def objection(
    node: str,
    remedies: Collection[Remedy],
    histories: Mapping[str, History],
    out: Collection[str],
    settings: HealthSettings,
    now: float,
) -> str | None:
    """Why the node is not repaired now. `out` has the nodes that repairs keep out of service."""
    history = histories[node]
    if why := futility(node, remedies, histories, settings):
        return why
    if (repairs := sum(now - at < DAY for at in history.repairs)) >= settings.per_day:
        return f"it has had {count(repairs, 'repair')} in 24 hours, so the card may have to be replaced"
    if now - history.onsets[-1] < settings.delay:
        return f"a repair begins once the fault has lasted {format_duration(settings.delay)}"
    if len(out) >= settings.at_once:
        return f"it waits until the repair of {few(sorted(out), 3)} has passed, or an operator has ended it"
    return None
