"""Keeps each room, row and rack in one place, since holds and caps know a domain by its name alone."""

from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.proto.facility import Clash, clashes
from llmgw.store import labels
from llmgw.util.errors import Refused


def _every_node(db: Connection) -> dict[str, dict[str, str]]:
    """Also those that were labelled before they joined."""
    waiting = {id: labels.merged({}, overrides) for id, overrides in labels.by_node(db).items()}
    return waiting | labels.in_force(db)


def stored_clashes(db: Connection) -> list[Clash]:
    """Those from an `agent.yaml`, which no command could refuse, or from an earlier release."""
    return clashes(labels.in_force(db))


def check(db: Connection, wanted: Mapping[str, Mapping[str, str]]) -> None:
    """Refuses labels, by node, that put a domain in one more place. A stored clash can so be mended node by node."""
    before = _every_node(db)
    known = {(each.domain, place) for each in clashes(before) for place in each.places}
    for clash in clashes({**before, **wanted}):
        if any(
            wanted.keys() & ids and (clash.domain, place) not in known for place, ids in clash.places.items()
        ):
            raise Refused(
                f"{clash.what}; {clash.advice}. To move or rename all of it, first remove its nodes' label with "
                f"`llmgw ctl label NODE {clash.outer_key}-`"
            )
