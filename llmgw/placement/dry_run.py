"""Plays plans through to the end, as if every start served and every stop were confirmed."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.explain import as_places
from llmgw.placement.plan_series import PlanSeries
from llmgw.placement.rejections import in_words
from llmgw.proto.fleet import Fleet, Plan, Replica, Stop
from llmgw.proto.insight import Move


@dataclass(slots=True)
class _Step:
    """Pairs a replica that stops with the one that takes its place, so that the two are shown as one move."""

    old: Replica | None = None
    new: Replica | None = None
    stop: Stop | None = None
    at: float | None = None


class Outcome(NamedTuple):
    """Where a fleet comes to rest, and the moves that take it there."""

    moves: list[Move]
    fleet: Fleet
    plan: Plan
    """The last one, which starts and stops nothing."""


def moves(fleet: Fleet, now: float) -> list[Move]:
    """In the order in which they begin, then what is left without a place."""
    return play(fleet, now).moves


def filled(fleet: Fleet, now: float) -> Fleet:
    """The fleet once it has settled. New replicas are named after their models."""
    after = play(fleet, now).fleet
    existing = {replica.id for replica in fleet.replicas}
    numbers = defaultdict[str, int](int)
    replicas = []
    for replica in sorted(after.replicas, key=lambda replica: replica.id):
        if replica.id not in existing:
            while (id := f"{replica.model}#{numbers[replica.model] + 1}") in existing:
                numbers[replica.model] += 1
            numbers[replica.model] += 1
            replica = replace(replica, id=id)
        replicas.append(replica)
    return replace(after, replicas=tuple(replicas))


def play(fleet: Fleet, now: float) -> Outcome:
    existing = {replica.id for replica in fleet.replicas}
    loading = [replica for replica in fleet.replicas if replica.phase in ("pending", "starting")]
    steps = [_Step(new=replica) for replica in sorted(loading, key=lambda replica: replica.id)]
    series = PlanSeries(_without_measurements(fleet))
    turn, clock = 0, max([now, *(replica.created_at for replica in fleet.replicas)])
    while True:
        result, fleet = series.plan(now), series.changing
        started = [
            Replica(
                f" dry run {turn:06}.{n:06}",
                start.model,
                start.version,
                start.profile,
                start.shards,
                "serving",
                max(clock, now) + turn + 1,
            )
            for n, start in enumerate(result.start)
        ]
        _record(steps, fleet, result, started, now, existing)
        after = _carried_out(fleet, result, started)
        if after == fleet:
            if result.wake_at is None:
                break
            now = result.wake_at
        series.changing, turn = after, turn + 1
    fleet = series.whole
    done = [_as_move(step, existing) for step in steps]
    return Outcome([move for move in done if move] + _left_over(fleet, result, steps), fleet, result)


def _without_measurements(fleet: Fleet) -> Fleet:
    """A measurement would not follow the moves, so what it shows beyond the shards becomes base power."""
    if all(node.measured_power is None for node in fleet.nodes):
        return fleet
    hosts = CapacityIndex(fleet).hosts
    nodes = (
        node
        if node.measured_power is None
        else replace(node, base_power=hosts[node.id].idle, measured_power=0.0)
        for node in fleet.nodes
    )
    return replace(fleet, nodes=tuple(nodes))


def _carried_out(fleet: Fleet, result: Plan, started: list[Replica]) -> Fleet:
    stopped = {stop.replica for stop in result.stop}
    silent = {node.id for node in fleet.nodes if node.silent}
    replicas = list(started)
    for replica in fleet.replicas:
        if replica.id not in stopped and replica.phase not in ("stopping", "failed"):
            serves = replica.phase == "serving" and not replica.restarting
            replicas.append(replica if serves else replace(replica, phase="serving", restarting=False))
        elif any(shard.node in silent for shard in replica.shards):
            replicas.append(replace(replica, phase="stopping"))
    served = {(each.model, each.version) for each in replicas if each.phase == "serving" and each.answers}
    by_id = {replica.id: replica for replica in fleet.replicas}
    made_room = {by_id[stop.replica].model for stop in result.stop if stop.cause == "update"}
    starting = {start.model for start in result.start}
    models = (
        replace(
            model,
            fallback=None if (model.name, model.version) in served else model.fallback,
            made_room=model.name in made_room or (model.made_room and model.name not in starting),
        )
        for model in fleet.models
    )
    return replace(fleet, models=tuple(models), replicas=tuple(replicas))


def _record(
    steps: list[_Step], fleet: Fleet, result: Plan, started: list[Replica], now: float, existing: set[str]
) -> None:
    """Pairs each stop with the start that makes up for it."""
    by_id = {replica.id: replica for replica in fleet.replicas}
    of_model = defaultdict(list)
    for earlier in steps:
        if replica := earlier.old or earlier.new:
            of_model[replica.model].append(earlier)
    for stop in result.stop:
        old = by_id[stop.replica]
        mine = of_model[old.model]
        stood_in = old.id not in existing
        step = next((each for each in mine if stood_in and each.new and each.new.id == old.id), None)
        spare = [each for each in mine if each.new and not each.old and each.new.id != old.id]
        if stop.cause == "replaced" and spare:
            # A replica that only stood in for a while hands its own predecessor on.
            spare[-1].old, spare[-1].stop = (step.old, step.stop) if step else (old, stop)
            if step:
                step.old = step.new = step.stop = None
        elif step:
            step.new = None
        else:
            timed = stop.cause == "drain" and old.phase == "serving"
            steps.append(_Step(old, None, stop, now if timed else None))
            mine.append(steps[-1])
    for new in started:
        owed = (each for each in of_model[new.model] if each.stop and each.stop.cause != "unwanted")
        if step := next((each for each in owed if not each.new), None):
            step.new = new
        else:
            steps.append(_Step(new=new))


def _as_move(step: _Step, existing: set[str]) -> Move | None:
    goes_to = as_places(step.new.shards) if step.new else []
    if step.old and step.stop:
        return Move(
            action="move" if step.new else "stop",
            model=step.old.model,
            replica=step.old.id,
            leaves=as_places(step.old.shards),
            goes_to=goes_to,
            at=step.at,
            reason=step.stop.reason,
        )
    if step.new and step.new.id not in existing:
        return Move(action="start", model=step.new.model, goes_to=goes_to, reason="a replica is missing")
    return None


def _left_over(fleet: Fleet, result: Plan, steps: list[_Step]) -> list[Move]:
    by_id = {replica.id: replica for replica in fleet.replicas}
    told = [step.old.model for step in steps if step.old and step.at is not None and not step.new]
    found = []
    for each in result.unplaced:
        why = in_words(each.rejections)
        if each.needs_consent:
            serving = sum(r.model == each.model and r.phase == "serving" for r in fleet.replicas)
            needed = "the one replica that serves" if serving == 1 else "a replica that keep_serving protects"
            reason = f"the new version fits only in place of {needed} ({why})"
            found.append(Move(action="blocked", model=each.model, reason=reason))
        elif each.model in told:
            # Its stop has said already that it has nowhere to go.
            told.remove(each.model)
        else:
            found.append(Move(action="unplaced", model=each.model, reason=why))
    for leaving in result.leaving:
        old = by_id[leaving.replica]
        found.append(
            Move(
                action="unplaced",
                model=old.model,
                replica=old.id,
                leaves=as_places(old.shards),
                reason=leaving.why,
            )
        )
    return found
