"""Takes a gateway's report: counts its requests, notes its load, and scales models on that."""

from sqlalchemy import Connection

from llmgw.engines.slots import default_target
from llmgw.placement.lending import need
from llmgw.placement.scaling import Situation, decide, in_use
from llmgw.proto.traffic import Demand, Load, TrafficReport
from llmgw.store import (
    clock,
    demand,
    endpoints,
    events,
    keys,
    load_history,
    models,
    replicas,
    scaling,
    spending,
    traffic,
    usage,
)
from llmgw.store.operations import SYSTEM

PLAYGROUND_KEYS_KEPT = 7 * 86400.0
"""After their end, so that usage which arrives late still finds its account."""


def take(db: Connection, gateway: str, report: TrafficReport, now: float) -> None:
    """One transaction holds both the counts and the note that they were counted."""
    # A gateway whose clock is ahead would put usage where no report of today looks.
    latest = now - min(clock.lead(db, 86400.0), 0.0) if report.batches else now
    fresh = [
        batch.model_copy(update={"at": min(max(batch.at, 0), latest)})
        for batch in traffic.uncounted(db, report.batches, now)
    ]
    usage.add(db, fresh)
    spending.add(db, fresh)
    keys.note_use(db, fresh)
    traffic.add(db, fresh, now)
    demand.put(db, gateway, report.sender, report.demand, now)
    endpoints.put(db, report.sender, report.endpoints_down)
    load = demand.present(db, now)
    if load.known:
        load_history.note(db, {model: asked.requests for model, asked in load.models.items()}, now)
    _scale(db, load, now)


def _scale(db: Connection, load: Load, now: float) -> None:
    """Reports are its only clock. So it sees every peak, and with no reports nothing changes."""
    if not (trends := scaling.trends(db)):
        return
    idle, peaks = Demand(), scaling.peaks(db)
    for model in models.with_range(db):
        if not (limits := model.spec.range):
            continue
        asked = load.models.get(model.name, idle)
        if asked == idle and model.wanted == model.spec.wanted and trends[model.name] is None:
            continue
        active = [each for each in replicas.of_model(db, model.name) if each.phase in replicas.ACTIVE]
        seen = Situation(
            limits=limits,
            least=model.spec.wanted,
            replicas=model.wanted,
            target=limits.target or default_target(model.spec, [each.profile for each in active]),
            load=asked.requests,
            known_since=load.known_since if load.known else None,
            unsettled=any(each.phase != "serving" and each.answers for each in active),
        )
        decision = decide(seen, trends[model.name], now)
        earlier, filled = peaks[model.name], in_use(seen, decision)
        if (later := need.with_peak(earlier, filled, limits, now)) != earlier:
            scaling.set_peaks(db, model.name, later, higher=filled > need.highest(earlier, limits, now))
        if decision.replicas != model.wanted:
            scaling.resize(db, model.name, decision.replicas)
            what = f"scaled model {model.name} from {model.wanted} to {decision.replicas}: {decision.why}"
            events.record(db, SYSTEM, what, model=model.name)
        elif decision.trend != trends[model.name]:
            scaling.set_trend(db, model.name, decision.trend)


def tidy(db: Connection, now: float) -> bool:
    """True if there may be more to do."""
    traffic.forget(db, now)
    spending.forget(db, now)
    demand.forget(db, now)
    load_history.forget(db, now)
    keys.forget_playground(db, clock.before(db, PLAYGROUND_KEYS_KEPT, now))
    return usage.tidy(db, now)
