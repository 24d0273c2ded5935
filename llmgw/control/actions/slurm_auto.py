"""Turning lending by demand on and off."""

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, writes
from llmgw.control.slurm import queue
from llmgw.control.slurm.auto import settings as auto
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.slurm_auto import AUTO_OFF, AUTO_ON
from llmgw.proto.slurm import AutoOn, Started, handover_ref
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.views import Body
from llmgw.store import slurm
from llmgw.util.readable import count, few, format_duration


@writes(AUTO_ON)
def auto_on(db: Connection, call: Invocation, request: AutoOn) -> Answer[AutoSettings]:
    settings = AutoSettings(**dict(request))
    freed = auto.turn_on(db, call.author, settings)
    nodes = "all of Slurm's nodes" if settings.nodes is None else few(settings.nodes, 12)
    spare = "the default spare" if settings.spare_gpus is None else count(settings.spare_gpus, "spare GPU")
    terms = f"with {spare} and {format_duration(settings.notice)} of notice"
    others = "cancelled" if settings.cancel_jobs else "left to end"
    return Answer(
        result=settings,
        summary=f"Lending by demand {call.be()} on for {nodes}, {terms}; jobs that cannot be requeued are {others}.",
        details=[f"It may lend {few(freed, 12)} again, which an operator had reclaimed."] if freed else [],
        warnings=_warnings(db, settings),
    )


def _warnings(db: Connection, settings: AutoSettings) -> list[str]:
    snapshot = ClusterSnapshot.read(db, with_users=False)
    seen, why = queue.read(db, snapshot), snapshot.why_not_notice(settings.notice)
    found = [f"For now, {why}."] if why else []
    if seen.error:
        return [*found, f"Nothing is lent until Slurm's queue can be read: {seen.error}"]
    if slurm.settings(db).existing and seen.kill_wait < settings.notice:
        return [
            f"Your Slurm kills a job {format_duration(seen.kill_wait)} after its SIGTERM, so that is all the time "
            f"that it has to save its state. Set KillWait={settings.notice:.0f} to give it the whole notice."
        ]
    return found


@writes(AUTO_OFF)
def auto_off(db: Connection, call: Invocation, _: Body) -> Answer[Started]:
    if slurm.settings(db).auto is None:
        return Answer(
            result=Started(operations=[]), summary="Lending by demand is off already.", changes=False
        )
    lent = auto.turn_off(db, call.author)
    back = (
        f" It had lent {few(lent, 12)}, which {call.be(len(lent))} taken back after any jobs." if lent else ""
    )
    return Answer(
        result=Started(operations=[handover_ref(id).id for id in lent]),
        summary=f"Lending by demand {call.be()} off.{back}",
    )
