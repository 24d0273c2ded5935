"""The Slurm page: phases, lends, reclaims and the weekly schedule."""

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.forms import Dialog, Field, Form, Result, action
from llmgw.api.dashboard.maintenance import DEADLINE, GRACE, NODES, chosen_nodes
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.roles import needs
from llmgw.control.planning import insight
from llmgw.control.slurm import handover, lending, schedules, status
from llmgw.proto.slurm import LendRequest, ReclaimRequest, ScheduleRequest, ScheduleView, Window
from llmgw.slurm import windows
from llmgw.store import slurm as stored
from llmgw.store.decisions import Change
from llmgw.util.errors import NotFound, Refused
from llmgw.util.readable import count, few, naturally

router = page_router()

PHASES = ("unknown", "lending", "reclaiming", "lent", "llmgw")
_FORCE = Field("force", "Even if a model falls below its keep_serving, or loses its last replica", "check")
_WEEK = 7 * 24


def week_of(window: Window) -> list[tuple[float, float]]:
    """Where each opening starts and how long it lasts, in percent of a week that begins on Monday."""
    opens, closes = (moment.hour + moment.minute / 60 for moment in (window.opens, window.closes))
    length, spans = (closes - opens) % 24 or 24, []
    for day in window.days:
        start = day * 24 + opens
        spans.append((start, min(length, _WEEK - start)))
        spans += [(0, start + length - _WEEK)] if start + length > _WEEK else []
    return [(round(100 * start / _WEEK, 2), round(100 * hours / _WEEK, 2)) for start, hours in spans]


@router.get("/slurm", dependencies=needs("viewer"))
async def slurm_page(request: Request, cluster: TheCluster, q: str = "", phase: str = "") -> Response:
    found, listed, known = await cluster.store.read(
        lambda db: (status.status(db), schedules.listing(db), stored.schedules(db))
    )
    shown = [
        node
        for node in found.nodes
        if phase in ("", node.phase) and q.lower() in f"{node.node} {node.slurm_state} {node.error}".lower()
    ]
    return render(
        request,
        "slurm.html",
        slurm=found,
        nodes=sorted(
            shown, key=lambda node: (not node.error, PHASES.index(node.phase), naturally(node.node))
        ),
        phases={name: sum(node.phase == name for node in found.nodes) for name in PHASES[::-1]},
        schedules=listed,
        weeks={name: week_of(each.window) for name, each in known.items()},
        q=q,
        phase=phase,
    )


_LEND = Dialog(
    "Lend to Slurm",
    "Lend",
    [NODES, GRACE, DEADLINE, _FORCE],
    about="The replicas move away first. Slurm gets each node once its last engine has gone.",
    rehearsed=True,
)


@action(router, "/lend", "operator", _LEND)
async def lend(form: Form) -> Result:
    request = form.body(LendRequest, "grace", "deadline", "force", nodes=chosen_nodes(form))
    started, moves = await insight.prepared_with_moves(
        form.cluster,
        lambda db: lending.prepare(db, form.cluster.config, form.caller.login, request),
        dry=form.dry,
    )
    return Result(
        f"{'Lends' if form.dry else 'Lending'} {few(started.lent, 12) or 'nothing'}.",
        warnings=[f"{node} is not lent: {why}" for node, why in started.refused.items()],
        moves=moves,
        possible=bool(started.lent),
        scope=" ".join(started.lent),
    )


_RECLAIM = Dialog(
    "Reclaim from Slurm",
    "Reclaim",
    [NODES, Field("deadline", "Deadline", hint="Then the jobs that are left are requeued.", example="none")],
    about="Slurm starts no more jobs there. Each node returns once its last job has ended.",
)


@action(router, "/reclaim", "operator", _RECLAIM)
async def reclaim(form: Form) -> Result:
    request = form.body(ReclaimRequest, "deadline", nodes=chosen_nodes(form))

    def reclaim_lent(db: Connection) -> list[str]:
        lent = [id for id in request.nodes if handover.require(db, id).phase != "llmgw"]
        handover.reclaim(db, form.caller.login, request)
        return lent

    lent = await form.cluster.store.write(reclaim_lent)
    words = [f"Reclaiming {few(lent)}."] if lent else []
    if others := [id for id in request.nodes if id not in lent]:
        words.append(f"Slurm does not have {few(others)}.")
    return Result(" ".join(words))


def _schedule(db: Connection, name: str) -> float | None:
    found = stored.schedules(db).get(name)
    return found.set_at if found else None


_SCHEDULE = Dialog(
    "Lend on a schedule",
    "Set the schedule",
    [
        Field("was", kind="hidden"),
        Field("name", "Name", example="nights", required=True),
        NODES,
        Field("days", "Days", example="mon-fri", required=True, half=True),
        Field("zone", "Time zone", example="Europe/Berlin", required=True, half=True),
        Field("opens", "From", example="20:00", required=True, half=True),
        Field("closes", "To", example="07:00", required=True, half=True),
        Field("lead", "Lead", hint="Jobs are gone this long before the end.", example="10m", half=True),
        GRACE,
        _FORCE,
    ],
    rehearsed=True,
    subject=lambda db, form: _schedule(db, form["was"]),
)


async def _as_it_is(form: Form) -> dict[str, str]:
    if not form["was"]:
        return {}
    found = (await form.cluster.store.read(stored.schedules)).get(form["was"])
    if found is None:
        raise NotFound(f"there is no schedule {form['was'][:80]!r}")
    return {
        "name": found.name,
        "nodes": " ".join(found.nodes),
        "days": windows.days_in_words(found.window),
        "zone": found.window.zone,
        "opens": windows.time_in_words(found.window.opens),
        "closes": windows.time_in_words(found.window.closes),
        "lead": f"{found.lead:.12g}s",
        "grace": "" if found.grace is None else f"{found.grace:.12g}s",
        "force": "on" * found.force,
    }


@action(router, "/schedule", "operator", _SCHEDULE, _as_it_is)
async def set_schedule(form: Form) -> Result:
    names = ("name", "days", "opens", "closes", "zone", "lead", "grace", "force")
    request = form.body(ScheduleRequest, *names, nodes=chosen_nodes(form))
    author, was = form.caller.login, form["was"]

    def prepare(db: Connection) -> Change[ScheduleView]:
        put = schedules.prepare_put(db, form.cluster.config, author, request, was)

        def add_or_edit(db: Connection) -> ScheduleView:
            if request.name != was and request.name in stored.schedules(db):
                raise Refused(
                    f"there is a window named {request.name} already; choose another name, or edit that one"
                )
            return put(db)

        return form.guarded(add_or_edit)

    view, _ = await insight.prepared_with_moves(form.cluster, prepare, dry=form.dry)
    warnings = [f"{model} {what} while it is open." for model, what in view.stops.items()]
    warnings += [f"{node} would not be lent now: {why}" for node, why in view.refused.items()]
    return Result(f"{view.name}, of {count(len(view.nodes), 'node')}: {view.detail}.", warnings=warnings)


@action(
    router,
    "/delete-schedule",
    "operator",
    Dialog(
        "Delete the schedule {name}",
        "Delete",
        [Field("name", kind="hidden")],
        about="Nodes that it has lent still return when their window ends.",
        harmful=True,
        subject=lambda db, form: _schedule(db, form["name"]),
    ),
)
async def delete_schedule(form: Form) -> Result:
    await form.write(schedules.delete, form.caller.login, form["name"])
    return Result(f"Deleted the schedule {form['name']}.")
