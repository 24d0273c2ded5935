"""Weekly windows in which nodes are lent. A schedule only opens them: each node's handover keeps its own end."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import terms
from llmgw.control.planning import fleet
from llmgw.control.slurm import handover, lending
from llmgw.placement import dry_run
from llmgw.proto.maintenance import Status
from llmgw.proto.slurm import LendRequest, ScheduleRequest, ScheduleView, handover_ref, schedule_ref
from llmgw.slurm import windows
from llmgw.slurm.lending import running
from llmgw.store import clock, events, intent_times, operations, slurm
from llmgw.store.decisions import Change, Overtaken
from llmgw.store.slurm import Schedule
from llmgw.util.errors import NotFound, did_you_mean
from llmgw.util.readable import few, format_moment

RETRY_EVERY = 60.0


def _jobs_end(schedule: Schedule, start: float, end: float) -> float:
    return end - min(schedule.lead, (end - start) / 2)


def view(schedule: Schedule, now: float) -> ScheduleView:
    window = schedule.window
    start, end = windows.current_or_next(window, now)
    detail = f"opens at {format_moment(start)}"
    if start <= now:
        detail = (
            f"open until {format_moment(end)}; jobs end by {format_moment(_jobs_end(schedule, start, end))}"
        )
        detail += "".join(f"; {node} is not lent: {why}" for node, why in list(schedule.pending.items())[:5])
    return ScheduleView(
        name=schedule.name,
        nodes=schedule.nodes,
        days=windows.days_in_words(window),
        opens=windows.time_in_words(window.opens),
        closes=windows.time_in_words(window.closes),
        zone=window.zone,
        lead=schedule.lead,
        is_open=start <= now,
        next_edge=end if start <= now else start,
        detail=detail,
    )


def listing(db: Connection) -> list[ScheduleView]:
    return [view(schedule, time.time()) for schedule in slurm.schedules(db).values()]


def _ends(known: Iterable[Schedule], id: str, now: float) -> list[float]:
    """When the jobs on a node must be gone, for each of its windows that is open."""
    spans = ((each, windows.current_or_next(each.window, now)) for each in known if id in each.nodes)
    return [_jobs_end(each, start, end) for each, (start, end) in spans if start <= now]


def _replace(db: Connection, author: str, schedule: Schedule, was: str) -> None:
    """A lend only ever moves a node's end later, so a window that is cut short moves it here."""
    now, before = time.time(), slurm.schedules(db)
    if was != schedule.name:
        delete(db, author, was)
    slurm.save_schedule(db, schedule)
    after = slurm.schedules(db)
    for id in schedule.nodes if was in before else ():
        member, ends = slurm.member(db, id), _ends(after.values(), id, now)
        if member and ends and member.until in _ends([before[was]], id, now):
            slurm.save(db, member, author, until=max(ends))


def prepare_put(
    db: Connection, config: ServerConfig, author: str, request: ScheduleRequest, was: str = ""
) -> Change[ScheduleView]:
    """`was` is the schedule's old name, if this renames it."""
    window = windows.parse(request.days, request.opens, request.closes, request.zone)
    ids = list(handover.require_all(db, request.nodes))
    handover.enabled(db)
    forecast = _forecast(db, config, ids, request.force)

    def put(db: Connection) -> ScheduleView:
        # Slurm may have been disabled, or a node taken out, during the forecast.
        handover.enabled(db)
        handover.require_all(db, ids)
        schedule = Schedule(
            name=request.name,
            nodes=ids,
            window=window,
            lead=request.lead,
            grace=request.grace,
            force=request.force,
            set_at=time.time(),
        )
        _replace(db, author, schedule, was or schedule.name)
        operations.request(db, schedule_ref(schedule.name), author)
        when = f"{request.days} from {request.opens} to {request.closes} {request.zone}{terms(force=request.force)}"
        events.record(db, author, f"set the schedule {schedule.name}: {when}", nodes=ids)
        return view(schedule, time.time()).model_copy(update=forecast)

    return put


def _forecast(db: Connection, config: ServerConfig, ids: list[str], force: bool) -> dict[str, dict[str, str]]:
    """What a window would cost if it opened now."""
    now, seen = time.time(), fleet.snapshot(db, config)
    refused = lending.refusals(db, seen, ids, force, now, keep_last=True)
    before = running(dry_run.filled(seen, now))
    after = running(dry_run.filled(lending.lent_out(seen, [id for id in ids if id not in refused], now), now))
    stops = {
        model: f"would run {after[model]} of its {count} replicas" if after[model] else "would stop"
        for model, count in sorted(before.items())
        if after[model] < count
    }
    return {"stops": stops, "refused": refused}


def delete(db: Connection, author: str, name: str) -> ScheduleView:
    known = slurm.schedules(db)
    if name not in known:
        raise NotFound(
            f"there is no schedule {name!r}{did_you_mean(name, known)}; `llmgw ctl slurm schedule list` lists them"
        )
    slurm.drop_schedule(db, name)
    events.record(db, author, f"deleted the schedule {name}", nodes=known[name].nodes)
    return view(known[name], time.time())


class _Opening(NamedTuple):
    """The lend that an open window calls for."""

    request: LendRequest
    until: float
    at: float


def _opening(db: Connection, schedule: Schedule, now: float) -> _Opening | None:
    """None if the window is shut, or has no node left to lend."""
    start, end = windows.current_or_next(schedule.window, now)
    if not start <= now < (until := _jobs_end(schedule, start, end)):
        return None
    wanted = schedule.nodes if schedule.opened != start else list(schedule.pending)
    # An operator's lend or reclaim within the window is newer than the window, and stands.
    ids = [
        id
        for id in wanted
        if slurm.member(db, id) and intent_times.last(db, handover_ref(id).id) <= max(start, schedule.set_at)
    ]
    if not ids:
        return None
    return _Opening(LendRequest(nodes=ids, force=schedule.force, grace=schedule.grace), until, start)


def prepare_run(db: Connection, config: ServerConfig, name: str) -> Change[Status]:
    """Acts on the window that is open now, however long ago it opened, so an outage misses nothing."""
    seen = slurm.schedules(db).get(name)
    planned = _opening(db, seen, time.time()) if seen else None
    lend = lending.prepare(db, config, f"schedule {name}", *planned) if planned else None

    def run(db: Connection) -> Status:
        now, schedule = time.time(), slurm.schedules(db).get(name)
        generation = operations.acknowledge(db, schedule_ref(name).id)
        if schedule is None:
            return Status(generation=generation, words="deleted", ended=True)
        if clock.is_unsettled(db):
            words = "waiting, because the server's clock has just jumped"
            return Status(generation=generation, words=words, due=now + RETRY_EVERY)
        if _opening(db, schedule, now) != planned:
            raise Overtaken
        start, end = windows.current_or_next(schedule.window, now)
        due = start if now < start else end
        if start <= now < _jobs_end(schedule, start, end):
            refused = lend(db).refused if lend else {}
            schedule = schedule.model_copy(update={"opened": start, "pending": refused})
            slurm.save_schedule(db, schedule)
            due = min(end, now + RETRY_EVERY) if refused else end
        shown = view(schedule, now)
        facts = {
            "Nodes": few(schedule.nodes, 20),
            "Window": f"{shown.days} from {shown.opens} to {shown.closes} {shown.zone}",
            "To delete it": f"`llmgw ctl slurm schedule delete {name}`",
        }
        return Status(generation=generation, words=shown.detail, facts=facts, due=due)

    return run
