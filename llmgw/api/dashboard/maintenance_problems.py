"""Drains and labels that wait for an operator, for the list of what needs attention."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.api.dashboard.wording import count, url
from llmgw.control.maintenance import drains, facility, locations
from llmgw.store import holds, replicas
from llmgw.util.readable import few, format_moment


class Finding(NamedTuple):
    subject: str
    what: str
    detail: str
    advice: str
    page: str


def _last_replicas(db: Connection) -> Iterator[Finding]:
    for model in sorted({replica.model for replica in replicas.to_be_stopped(db)}):
        live = [r for r in replicas.of_model(db, model) if r.phase in replicas.ACTIVE and r.answers]
        if live and all(replica.stops_at for replica in live):
            last = max(live, key=lambda replica: replica.stops_at or 0)
            detail = f"a drain of {few(last.nodes)} stops it at {format_moment(last.stops_at or 0)}"
            advice = "make room for it, or end the drain; `llmgw ctl nodes` shows whose that is"
            yield Finding(model, "loses its last replica", detail, advice, url("/model", name=model))


def findings(db: Connection) -> list[Finding]:
    by_model = defaultdict(list)
    for replica in replicas.blocked(db):
        by_model[replica.model].append(replica)
    found = list(_last_replicas(db))
    for model, blocked in by_model.items():
        nodes = few(sorted({node for replica in blocked for node in replica.nodes}), 3)
        detail = f"{count(len(blocked), 'replica')} cannot leave {nodes}: {blocked[0].leaving}"
        found.append(Finding(model, "holds up a drain", detail, drains.UNBLOCK, url("/model", name=model)))
    for held in holds.every(db):
        if held.relabelled:
            view, words = facility.standing(db, held)
            if view.state == "relabelled":
                advice = "restore the labels with `llmgw ctl label`, or release the hold"
                found.append(Finding(held.domain, "relabelled", words, advice, url(q=held.domain)))
    for clash in locations.stored_clashes(db):
        found.append(Finding(clash.domain, "is in two places", clash.what, clash.advice, url(q=clash.domain)))
    return found
