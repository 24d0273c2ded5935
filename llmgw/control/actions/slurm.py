"""Slurm's settings, lends, reclaims and schedules."""

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, implements, writes
from llmgw.control.jobs import count_jobs, observed_state
from llmgw.control.slurm import cluster, handover, lending, lines, schedules, site
from llmgw.proto.actions import slurm as declared
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.slurm import DeleteSchedule, SetSchedule
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.slurm import (
    ConfigRequest,
    ContainersRequest,
    EnableRequest,
    Lending,
    LendRequest,
    MembersRequest,
    ReclaimRequest,
    ScheduleView,
    SharedRequest,
    Started,
    UsersRequest,
)
from llmgw.proto.slurm_site import SiteView
from llmgw.proto.views import Body
from llmgw.store import slurm
from llmgw.store.decisions import Change
from llmgw.util.errors import Refused
from llmgw.util.readable import count, few, format_duration


def _started(call: Invocation, started: Started, would: str, doing: str) -> Answer[Started]:
    return Answer(
        result=started, summary=f"Would {would}." if call.dry else f"{doing}.", operations=started.operations
    )


def _configured(call: Invocation, started: Started) -> Answer[Started]:
    return _started(call, started, "change Slurm's settings", "Changing Slurm's settings")


def _with_mismatches(db: Connection, answer: Answer[Started]) -> Answer[Started]:
    """Only a machine that has had Slurm before has said which. It may have been upgraded since."""
    settings, warnings = slurm.settings(db), []
    reports = slurm.reports(db, [*settings.added, settings.controller or ""])
    for id in sorted(reports.keys() & set(settings.added)):
        why = lines.mismatch(settings, reports[id], reports.get(settings.controller or ""))
        if why and slurm.member(db, id):
            warnings.append(f"By its last report, {id} cannot run jobs: {why}")
    return answer.model_copy(update={"warnings": warnings})


@writes(declared.ENABLE)
def enable(db: Connection, call: Invocation, request: EnableRequest) -> Answer[Started]:
    started = cluster.enable(db, call.author, request)
    return _with_mismatches(db, _started(call, started, "enable Slurm", "Enabling Slurm"))


@writes(declared.DISABLE)
def disable(db: Connection, call: Invocation, _: Body) -> Answer[Started]:
    return _started(call, cluster.disable(db, call.author), "disable Slurm", "Disabling Slurm")


@writes(declared.CHANGE_NODES)
def change_nodes(db: Connection, call: Invocation, request: MembersRequest) -> Answer[Started]:
    return _with_mismatches(db, _configured(call, cluster.change_members(db, call.author, request)))


@writes(declared.SET_SHARED_PATH)
def set_shared_path(db: Connection, call: Invocation, request: SharedRequest) -> Answer[Started]:
    return _configured(call, cluster.set_shared(db, call.author, request))


@writes(declared.SET_USERS)
def set_users(db: Connection, call: Invocation, request: UsersRequest) -> Answer[Started]:
    return _configured(call, cluster.set_users(db, call.author, request))


@writes(declared.SET_CONTAINERS)
def set_containers(db: Connection, call: Invocation, request: ContainersRequest) -> Answer[Started]:
    return _configured(call, cluster.set_containers(db, call.author, request))


@writes(declared.SET_CONFIG)
def set_config(db: Connection, call: Invocation, request: ConfigRequest) -> Answer[SiteView]:
    view = site.put(db, call.author, request.text)
    would = "llmgw takes the file. Slurm would check it too, and then be given these lines:"
    return Answer(
        result=view,
        summary=would if call.dry else "Having Slurm check the site's settings.",
        details=view.lines if call.dry else [],
        warnings=view.notes,
        operations=[SLURM_CLUSTER.id],
    )


@writes(declared.REMOVE_CONFIG)
def remove_config(db: Connection, call: Invocation, _: Body) -> Answer[SiteView]:
    earlier = slurm.settings(db)
    view = site.remove(db, call.author)
    if earlier.site is None and earlier.site_proposal is None:
        return Answer(result=view, summary="Slurm has no settings of the site's.", changes=False)
    summary = f"{'Would remove' if call.dry else 'Removing'} the site's settings for Slurm."
    return Answer(result=view, summary=summary, operations=[SLURM_CLUSTER.id])


@implements(declared.LEND)
async def lend(call: Invocation, request: LendRequest) -> Answer[Lending]:
    def answer_of(started: Lending) -> Answer[Lending]:
        accepted = [id for id in dict.fromkeys(request.nodes) if id not in started.refused]
        sentences = []
        if started.lent:
            sentences.append(f"{'Would lend' if call.dry else 'Lending'} {few(started.lent, 12)}.")
        if already := sorted(set(accepted) - set(started.lent)):
            sentences.append(f"Slurm already has {few(already, 12)}.")
        return Answer(
            result=started.model_copy(update={"lent": accepted}),
            summary=" ".join(sentences) or f"No node {call.be()} lent.",
            refusals=[f"{node} is not lent: {why}" for node, why in started.refused.items()],
            operations=started.operations,
            changes=bool(started.lent),
            scope=" ".join(started.lent),
        )

    def prepare(db: Connection) -> Change[Answer[Lending]]:
        change = lending.prepare(db, call.config, call.author, request)
        return lambda db: answer_of(change(db))

    answer = await call.decide(prepare, with_moves=True)
    result = answer.result.model_copy(
        update={"moves": answer.moves, "operations": [] if call.dry else answer.operations}
    )
    warnings = []
    if request.deadline is not None and answer.changes:
        warnings.append(f"Whatever is left after {format_duration(request.deadline)} is stopped.")
    return answer.model_copy(update={"result": result, "warnings": warnings})


@writes(declared.RECLAIM, moves_replicas=True)
def reclaim(db: Connection, call: Invocation, request: ReclaimRequest) -> Answer[Started]:
    members = handover.require_all(db, request.nodes).values()
    lent = [member for member in members if member.phase != "llmgw"]
    ours = [member.node for member in members if member.phase == "llmgw"]
    details = [_outlook(db, member) for member in lent]
    started = handover.reclaim(db, call.author, request)
    sentences = []
    if lent:
        names = few([member.node for member in lent], 12)
        sentences.append(f"{'Would reclaim' if call.dry else 'Reclaiming'} {names}.")
    if ours:
        sentences.append(f"Slurm does not have {few(ours, 12)}.")
    if lent and request.deadline is not None:
        details.append(f"Jobs that are left after {format_duration(request.deadline)} are requeued.")
    return Answer(
        result=started,
        summary=" ".join(sentences),
        details=details,
        operations=started.operations,
        changes=bool(lent),
    )


def _outlook(db: Connection, member: slurm.Member) -> str:
    jobs = observed_state(db, member.node).jobs if member.may_have_jobs else 0
    if jobs == 0:
        return f"{member.node} has no Slurm job to wait for."
    return f"{member.node} runs {count_jobs(jobs)}, and comes back after the last."


@implements(declared.SET_SCHEDULE)
async def set_schedule(call: Invocation, request: SetSchedule) -> Answer[ScheduleView]:
    answer = await call.decide(lambda db: _prepare_schedule(db, call, request))
    # Replicas move when the window's lend comes, which storing the schedule does not show.
    return answer.model_copy(update={"moves": None})


def _prepare_schedule(db: Connection, call: Invocation, request: SetSchedule) -> Change[Answer[ScheduleView]]:
    put = schedules.prepare_put(db, call.config, call.author, request, request.replaces or "")

    def change(db: Connection) -> Answer[ScheduleView]:
        if request.replaces not in (None, request.name) and request.name in slurm.schedules(db):
            raise Refused(
                f"there is a window named {request.name} already; choose another name, or edit that one"
            )
        view = put(db)
        warnings = [f"As things are, {node} would not be lent: {why}" for node, why in view.refused.items()]
        warnings += [f"In the window, {model} {harm}" for model, harm in view.stops.items()]
        return Answer(
            result=view,
            summary=f"{view.name}, of {count(len(view.nodes), 'node')}: {view.detail}",
            details=[] if view.stops else ["As things are, it would stop no model."],
            warnings=warnings,
        )

    return change


@writes(declared.DELETE_SCHEDULE)
def delete_schedule(db: Connection, call: Invocation, request: DeleteSchedule) -> Answer[ScheduleView]:
    view = schedules.delete(db, call.author, request.name)
    return Answer(result=view, summary=f"The schedule {view.name} {call.be()} deleted.")
