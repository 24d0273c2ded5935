"""`ctl label`."""

from sqlalchemy import Connection

from llmgw.control.maintenance import facility, locations
from llmgw.proto.maintenance import Labelled, LabelRequest
from llmgw.proto.names import LOCATION_PREFIX, check_node_id
from llmgw.store import events, labels, nodes
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, NotFound, did_you_mean


def prepare(db: Connection, author: str, ids: list[str], request: LabelRequest) -> Change[list[Labelled]]:
    wanted = {id: _outcome(db, id, request)[0].labels for id in ids}
    if any(key.startswith(LOCATION_PREFIX) for key in (*request.remove, *request.set)):
        locations.check(db, wanted)
    return lambda db: [_label(db, author, id, request) for id in ids]


def _outcome(db: Connection, id: str, request: LabelRequest) -> tuple[Labelled, labels.Overrides]:
    try:
        check_node_id(id)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if both := request.set.keys() & set(request.remove):
        raise BadInput(f"{min(both)} is both set and removed; give one of the two")
    node, overrides, notes = nodes.get(db, id), labels.of_node(db, id), []
    own = node.machine.labels if node else {}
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


def _label(db: Connection, author: str, id: str, request: LabelRequest) -> Labelled:
    labelled, overrides = _outcome(db, id, request)
    for key in (*request.remove, *request.set):
        if key in overrides:
            labels.put(db, id, key, overrides[key])
        else:
            labels.drop(db, id, key)
    if nodes.get(db, id):
        facility.follow_labels(db, id, labelled.labels)
    changes = [
        *(f"{key}={value}" for key, value in request.set.items()),
        *(f"{key}-" for key in request.remove),
    ]
    events.record(db, author, f"labelled {id}: {' '.join(changes)}", node=id)
    return labelled
