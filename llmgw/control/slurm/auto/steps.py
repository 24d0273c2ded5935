"""The two steps of `SlurmAuto`: asking the policy, and carrying out what it decides."""

import time
from dataclasses import replace

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.slurm import handover, lending, lines
from llmgw.control.slurm.auto import situation
from llmgw.placement.lending import policy
from llmgw.placement.lending.policy import Verdict
from llmgw.placement.lending.situation import Situation
from llmgw.proto.slurm_auto import AutoSettings, Decision
from llmgw.proto.slurm_calls import DemandStatus
from llmgw.store import claims, clock, events, models, scaling, slurm, slurm_auto
from llmgw.store.decisions import Change, Overtaken
from llmgw.util.readable import format_duration

AUTHOR = "slurm auto"
DECISIONS_KEPT = 20


def _decide(db: Connection, config: ServerConfig, settings: AutoSettings) -> tuple[Situation, Verdict]:
    """A node's hardware is looked at only once it is chosen, since that is slow for a whole fleet."""
    seen, memory = situation.read(db, config, settings, time.time()), slurm_auto.state(db).memory
    while True:
        verdict = policy.decide(seen, memory)
        unfit = {id: why for id in verdict.lent if (why := lines.obstacle(db, handover.require(db, id)))}
        if not unfit:
            return seen, verdict
        barred = {id: replace(seen.members[id], off_limits=why) for id, why in unfit.items()}
        seen = replace(seen, members={**seen.members, **barred})


def read(db: Connection, config: ServerConfig, generation: int) -> DemandStatus:
    if (settings := slurm.settings(db).auto) is None:
        return DemandStatus(generation=generation, words="lending by demand is off", ended=True)
    if clock.is_unsettled(db):
        return DemandStatus(
            generation=generation, words="waiting, because the server's clock has just jumped"
        )
    _, verdict = _decide(db, config, settings)
    return DemandStatus(
        generation=generation,
        words=verdict.detail,
        facts={"Notice": format_duration(settings.notice), "To end it": "`llmgw ctl slurm auto off`"},
        must_act=bool(verdict.decisions or verdict.shrink) or verdict.memory != slurm_auto.state(db).memory,
    )


def prepare(db: Connection, config: ServerConfig) -> Change[None]:
    """Decides afresh, so that an attempt which runs twice or late acts on what is so by then."""
    if (settings := slurm.settings(db).auto) is None:
        return lambda _: None
    seen, verdict = _decide(db, config, settings)
    concerned = {id: slurm.member(db, id) for decision in verdict.decisions for id in decision.nodes}
    sizes = {model.name: model.replicas for model in seen.fleet.models if model.name in verdict.shrink}
    capped = verdict.lent and seen.fleet.facility.budgets
    check_caps = lending.prepare_cap_check(seen.fleet, verdict.lent, seen.now) if capped else None

    def carry_out(db: Connection) -> None:
        if slurm.settings(db).auto != settings or any(
            slurm.member(db, id) != m for id, m in concerned.items()
        ):
            raise Overtaken
        if check_caps:
            check_caps(db)
        for name, size in verdict.shrink.items():
            _shrink(db, name, sizes[name], size)
        for decision in verdict.decisions:
            _act(db, seen, decision)
        latest = [*reversed(verdict.decisions), *slurm_auto.state(db).decisions][:DECISIONS_KEPT]
        slurm_auto.save(db, slurm_auto.State(memory=verdict.memory, decisions=latest))

    return carry_out


def _shrink(db: Connection, name: str, was: int, size: int) -> None:
    model = models.get(db, name)
    if model is None or model.spec.range is None or model.wanted != was:
        raise Overtaken
    scaling.resize(db, name, size)
    why = "its recent peak needed no more, and the GPUs are wanted"
    events.record(db, AUTHOR, f"scaled model {name} from {was} to {size}: {why}", model=name)


def _act(db: Connection, seen: Situation, decision: Decision) -> None:
    for id in decision.nodes:
        command = "lend" if decision.action == "lend" else "reclaim"
        member = handover.note_command(db, handover.require(db, id), command, AUTHOR, decision.reason)
        if decision.action == "lend":
            handover.enter(db, AUTHOR, member, "lending", by_demand=True, deadline=None, refusal="")
            # With no grace and no deadline, a replica is stopped only once another serves in its place.
            claims.put(db, handover.claim(id, AUTHOR, "drain"))
            events.record(db, AUTHOR, f"lending {id} to Slurm: {decision.reason}", node=id)
            continue
        deadline = None
        if decision.action == "recall":
            # A requeue's SIGTERM is the notice. Where Slurm's KillWait is shorter, the requeue comes later.
            deadline = time.time() + max(seen.settings.notice - _kill_wait(db, seen), 0)
        member = slurm.save(db, member, AUTHOR, spares_jobs=not seen.settings.cancel_jobs)
        handover.reclaim_one(db, AUTHOR, member, deadline)
        events.record(db, AUTHOR, f"reclaiming {id} from Slurm: {decision.reason}", node=id)


def _kill_wait(db: Connection, seen: Situation) -> float:
    if seen.queue.error:
        return 0 if slurm.settings(db).existing else seen.settings.notice
    return seen.queue.kill_wait
