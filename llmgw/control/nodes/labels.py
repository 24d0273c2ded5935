"""`ctl label`."""

from sqlalchemy import Connection

from llmgw.control.maintenance import facility, locations
from llmgw.proto.maintenance import Labelled, LabelRequest
from llmgw.proto.names import LOCATION_PREFIX, check_node_id
from llmgw.store import events, labels, nodes
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, NotFound, did_you_mean


def prepare(db: Connection, author: str, ids: list[str], request: LabelRequest) -> Change[list[Labelled]]:
    wanted = {id: each.labels for id, (each, _) in _outcomes(db, ids, nodes.among(db, ids), request).items()}
    if any(key.startswith(LOCATION_PREFIX) for key in (*request.remove, *request.set)):
        locations.check(db, wanted)
    return lambda db: _label(db, author, ids, request)


def _outcomes(
    db: Connection, ids: list[str], joined: dict[str, nodes.Node], request: LabelRequest
) -> dict[str, tuple[Labelled, labels.Overrides]]:
    stored = labels.of_nodes(db, ids)
    return {id: _outcome(db, id, joined.get(id), stored[id], request) for id in ids}


def _outcome(
    db: Connection, id: str, node: nodes.Node | None, overrides: labels.Overrides, request: LabelRequest
) -> tuple[Labelled, labels.Overrides]:
    try:
        check_node_id(id)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if both := request.set.keys() & set(request.remove):
        raise BadInput(f"{min(both)} is both set and removed; give one of the two")
    own, notes = node.machine.labels if node else {}, []
    for key in dict.fromkeys(request.remove):
        if overrides.get(key) is not None:
            del overrides[key]
            if key in own:
                notes.append(
                    f"{key} is back to {own[key]}, from its agent.yaml; remove it again to hide that"
                )
        elif key in own:
            overrides[key] = None
        elif node is None:
            raise NotFound(f"{id} has not joined, and has no stored label {key}")
        else:
            notes.append(f"{id} has no label {key}{did_you_mean(key, labels.merged(own, overrides))}")
    overrides.update(request.set)
    if node is None:
        near = did_you_mean(id, (known for known, _, _ in nodes.last_seen(db)))
        notes.append(f"{id} has not joined{near}; its labels are stored, and apply when it does")
    return Labelled(node=id, labels=labels.merged(own, overrides), notes=notes), overrides


def _label(db: Connection, author: str, ids: list[str], request: LabelRequest) -> list[Labelled]:
    joined = nodes.among(db, ids)
    outcomes = _outcomes(db, ids, joined, request)
    labels.replace(db, {id: overrides for id, (_, overrides) in outcomes.items()})
    facility.follow_all_labels(db, {id: outcomes[id][0].labels for id in joined})
    changes = [
        *(f"{key}={value}" for key, value in request.set.items()),
        *(f"{key}-" for key in request.remove),
    ]
    events.record_many(db, author, [events.Entry(f"labelled {id}: {' '.join(changes)}", [id]) for id in ids])
    return [outcomes[id][0] for id in ids]
