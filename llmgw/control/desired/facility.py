"""The sections `labels` and `power_budgets`."""

from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.control.desired.draft import Draft, edit_of
from llmgw.control.maintenance import facility, locations, power
from llmgw.proto.desired import Edit
from llmgw.proto.units import readable_power
from llmgw.store import events, holds, labels, nodes, power_budgets
from llmgw.store.labels import Overrides
from llmgw.util.readable import few


def apply_labels(draft: Draft, wanted: Mapping[str, Overrides]) -> None:
    """Each label is an entry of its own, so one that the file lacks goes only with `prune`."""
    stored, changed = labels.by_node(draft.db), dict[str, Overrides]()
    by_change = defaultdict(list)
    for id in sorted({*stored, *wanted}):
        before, given = stored[id], wanted.get(id, {})
        new = {key: value for key, value in given.items() if key not in before or before[key] != value}
        gone = sorted(before.keys() - given.keys()) if draft.request.prune else []
        if new:
            draft.add(edit_of(f"labels of {id}", before or None, before | new), "operator")
        for key in gone:
            draft.add(Edit(what=f"label {key} of {id}", action="deleted"), "operator")
        if new or gone:
            changed[id] = {key: value for key, value in (before | new).items() if key not in gone}
            words = [
                f"{key}={value}" if value else f"{key}-" for key, value in (new | dict.fromkeys(gone)).items()
            ]
            by_change[" ".join(words)].append(id)
    if not changed:
        return
    own = labels.given_by_nodes(draft.db)
    locations.check(draft.db, {id: labels.merged(own.get(id, {}), each) for id, each in changed.items()})
    if absent := [id for id, each in changed.items() if each and id not in own]:
        draft.warnings.append(f"Not joined, so their labels apply only when they do: {few(absent, 12)}.")

    def change(db: Connection) -> None:
        labels.replace(db, changed)
        joined = nodes.among(db, changed) if holds.every(db) else {}
        facility.follow_all_labels(
            db, {id: labels.merged(n.machine.labels, changed[id]) for id, n in joined.items()}
        )
        entries = [events.Entry(f"labelled {few(ids, 12)}: {words}", ids) for words, ids in by_change.items()]
        events.record_many(db, draft.author, entries)

    draft.do(change)


def apply_power_budgets(draft: Draft, wanted: Mapping[str, float]) -> None:
    stored = power_budgets.in_force(draft.db, draft.config.facility.budgets)
    for domain in sorted({*wanted, *(stored if draft.request.prune else ())}):
        old, new = stored.get(domain), wanted.get(domain)
        if old != new:
            before, after = (None if each is None else {"power": readable_power(each)} for each in (old, new))
            with draft.editing(edit_of(f"power budget {domain}", before, after), "admin"):
                draft.run(power.put, domain, new)
