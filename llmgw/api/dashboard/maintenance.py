"""Holds, releases, drains, cordons and labels."""

import shlex

from sqlalchemy import Connection

from llmgw.api.dashboard.forms import Dialog, Field, Form, Result, action
from llmgw.api.dashboard.pages import page_router
from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.nodes import labels, removal
from llmgw.control.planning import insight
from llmgw.proto.maintenance import DrainRequest, HoldRequest, Labelled, LabelRequest, Moving, ReleaseRequest
from llmgw.proto.views import CordonRequest
from llmgw.store import claims as stored_claims
from llmgw.store import holds
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput
from llmgw.util.readable import count, few, format_moment

router = page_router()

NODES = Field("nodes", "Nodes", required=True)
GRACE = Field(
    "grace",
    "Grace",
    hint="Such as 10m. Then a replica with nowhere to go is stopped, down to keep_serving.",
    example="drain_grace, if set",
    half=True,
)
DEADLINE = Field(
    "deadline", "Deadline", hint="Such as 2h. Then all that is left is stopped.", example="none", half=True
)
_REASON = Field("reason", "Reason")


def chosen_nodes(form: Form) -> list[str]:
    if ids := form.words("nodes"):
        return ids
    raise BadInput("name at least one node")


def _times(moving: Moving) -> list[str]:
    return [f"Whatever is left at {format_moment(moving.deadline)} is stopped."] if moving.deadline else []


_HOLD = Dialog(
    "Hold {domain}",
    "Hold",
    [
        Field("domain", kind="hidden"),
        _REASON,
        Field("drain", "Also move its replicas and jobs away", "check"),
        GRACE,
        DEADLINE,
    ],
    about="Nothing new is placed there until it is released.",
    rehearsed=True,
)


@action(router, "/hold", "operator", _HOLD)
async def hold(form: Form) -> Result:
    request = form.body(HoldRequest, "domain", "reason", "drain", "grace", "deadline")
    if not request.drain and (request.grace, request.deadline) != (None, None):
        raise BadInput("a grace and a deadline are for a hold that moves replicas away; tick that box")
    moving = await insight.moving(
        form.cluster,
        lambda db: facility.hold(db, form.cluster.config, form.caller.login, request),
        dry=form.dry,
    )
    if not form.dry:
        return Result(f"{request.domain} is held.")
    words = f"Takes {count(len(moving.nodes), 'node')} out of service: {few(moving.nodes, 12)}."
    return Result(words, _times(moving), moves=moving.moves, scope=" ".join(moving.nodes))


def _hold(db: Connection, form: Form) -> list[object]:
    """An old dialog must not end a hold that someone has placed since."""
    held = holds.get(db, form["domain"])
    return [held.model_dump(mode="json", exclude={"relabelled"})] if held else []


@action(
    router,
    "/release",
    "operator",
    Dialog("Release {domain}", "Release", [Field("domain", kind="hidden")], rehearsed=True, subject=_hold),
)
async def release(form: Form) -> Result:
    domain = form.body(ReleaseRequest, "domain").domain
    released, moves = await insight.with_moves(
        form.cluster, form.guarded(lambda db: facility.release(db, form.caller.login, domain)), dry=form.dry
    )
    out = [f"{node} stays out of service, for {', '.join(by)}." for node, by in released.still_out.items()]
    return Result(f"Ends the hold on {domain}." if form.dry else f"{domain} is released.", (), out, moves)


_DRAIN = Dialog(
    "Drain",
    "Drain",
    [NODES, _REASON, GRACE, DEADLINE],
    about="Each replica is replaced elsewhere before it is stopped. The nodes stay out until uncordoned.",
    rehearsed=True,
)


@action(router, "/drain", "operator", _DRAIN)
async def drain(form: Form) -> Result:
    ids, request = chosen_nodes(form), form.body(DrainRequest, "reason", "grace", "deadline")

    def together(db: Connection) -> list[Moving]:
        # One transaction, so that no replica is moved to a node that is drained next.
        return [drains.drain(db, form.cluster.config, form.caller.login, id, request) for id in ids]

    started, moves = await insight.with_moves(form.cluster, together, dry=form.dry)
    return Result(f"{'Drains' if form.dry else 'Draining'} {few(ids)}.", _times(started[0]), moves=moves)


@action(
    router,
    "/cordon",
    "operator",
    Dialog("Cordon", "Cordon", [NODES, _REASON], about="Nothing new is placed there. What runs stays."),
)
async def cordon(form: Form) -> Result:
    ids, reason = chosen_nodes(form), form.body(CordonRequest, "reason").reason

    def together(db: Connection) -> None:
        for id in ids:
            claims.cordon(db, form.caller.login, id, reason)

    await form.cluster.store.write(together)
    return Result(f"Cordoned {few(ids)}.")


@action(
    router,
    "/uncordon",
    "operator",
    Dialog("Uncordon", "Uncordon", [NODES], about="Ends a cordon or a drain.", rehearsed=True),
)
async def uncordon(form: Form) -> Result:
    ids = chosen_nodes(form)

    def together(db: Connection) -> tuple[list[str], list[str]]:
        lifted = [id for id in ids if claims.uncordon(db, form.caller.login, id)]
        left = {id: stored_claims.on_node(db, id) for id in ids}
        return lifted, [
            f"{id} stays out of service, for {', '.join(claim.owner for claim in left[id])}."
            for id in ids
            if left[id]
        ]

    (lifted, out), moves = await insight.with_moves(form.cluster, together, dry=form.dry)
    words = [f"{'Uncordons' if form.dry else 'Uncordoned'} {few(lifted)}."] if lifted else []
    if others := [id for id in ids if id not in lifted]:
        words.append(f"No operator had cordoned {few(others)}.")
    return Result(" ".join(words), (), out, moves)


_LABEL = Dialog(
    "Label",
    "Label",
    [
        NODES,
        Field(
            "labels",
            "Changes",
            hint="key=value sets a label and key- removes one; quote a value with spaces. "
            "The locations are llmgw.io/site, room, row, rack and pdu.",
            example="llmgw.io/rack=r1 team=nlp",
            required=True,
        ),
    ],
    rehearsed=True,
)


def _label_request(form: Form) -> LabelRequest:
    try:
        changes = shlex.split(form["labels"])
    except ValueError:
        raise BadInput("a quote is not closed; write a value with spaces as key='two words'") from None
    odd = [each for each in changes if "=" not in each and not each.endswith("-")]
    if odd or not changes:
        raise BadInput(f"{''.join(odd[:1])!r} is neither key=value nor key-")
    return form.body(
        LabelRequest,
        set=dict(each.split("=", 1) for each in changes if "=" in each),
        remove=[each[:-1] for each in changes if "=" not in each],
    )


@action(router, "/label", "operator", _LABEL)
async def label(form: Form) -> Result:
    ids, request = chosen_nodes(form), _label_request(form)

    def held(db: Connection) -> set[tuple[str, str]]:
        return {(id, claim.owner) for id in ids for claim in stored_claims.on_node(db, id)}

    def prepare(db: Connection) -> Change[tuple[list[Labelled], list[str]]]:
        label_all = labels.prepare(db, form.caller.login, ids, request)

        def change(db: Connection) -> tuple[list[Labelled], list[str]]:
            before, labelled, after = held(db), label_all(db), held(db)
            entered = [f"{id} comes under {owner}." for id, owner in sorted(after - before)]
            return labelled, entered + [f"{id} leaves {owner}." for id, owner in sorted(before - after)]

        return change

    (labelled, warnings), moves = await insight.prepared_with_moves(form.cluster, prepare, dry=form.dry)
    holds = " ".join(["holds:", *warnings])
    warnings += [note for each in labelled for note in each.notes]
    after = [
        f"{each.node}: {' '.join(f'{key}={value}' for key, value in each.labels.items()) or 'no labels'}"
        for each in labelled
    ]
    words = "The labels would be:" if form.dry else f"Labelled {few(ids)}."
    return Result(words, after, warnings, moves, scope=holds)


_REMOVE = Dialog(
    "Remove {node}",
    "Remove",
    [Field("node", kind="hidden")],
    about="Its certificate is revoked and its reservations are freed. Be sure that it is off.",
    harmful=True,
)


@action(router, "/remove-node", "admin", _REMOVE)
async def remove(form: Form) -> Result:
    await removal.remove_lost(form.cluster, form.caller.login, form["node"])
    return Result(f"Removed {form['node']}.", goes_to="/admin")
