"""Reads the store into the lending policy's terms."""

from collections.abc import Iterable

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.planning import fleet
from llmgw.control.slurm import queue
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.placement.lending import need
from llmgw.placement.lending.situation import Member, Scaled, Situation
from llmgw.proto.slurm_auto import DEFAULT_NOTICE, AutoSettings
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.traffic import Load
from llmgw.slurm import windows
from llmgw.store import demand, models, replicas, scaling, slurm


def read(db: Connection, config: ServerConfig, settings: AutoSettings, now: float) -> Situation:
    load, cluster = demand.present(db, now), ClusterSnapshot.read(db)
    scheduled = _in_open_windows(slurm.schedules(db).values(), now)
    allowed = None if settings.nodes is None else set(settings.nodes)
    seen = fleet.snapshot(db, config)
    known = {node.id for node in seen.nodes}

    def off_limits(member: slurm.Member) -> str | None:
        if allowed is not None and member.node not in allowed:
            return "it is not among --nodes"
        if member.node in scheduled:
            return f"the window {scheduled[member.node]} is open"
        return _off_limits(member, cluster.reports.get(member.node), settings)

    members = {
        id: Member(
            phase=member.phase,
            by_demand=member.by_demand,
            off_limits=off_limits(member),
            has_notice=member.phase == "reclaiming" and _has_notice(member, settings, now),
            stuck=_stuck(db, id) if member.by_demand and member.phase == "lending" else None,
        )
        for id, member in cluster.members.items()
        if id in known
    }
    return Situation(
        now, settings, seen, members, queue.read(db, cluster), _scaled(db, load, now), load.known
    )


def _in_open_windows(schedules: Iterable[slurm.Schedule], now: float) -> dict[str, str]:
    """The schedule of each such node. A window's last minutes are for the models to load."""
    found = {}
    for schedule in schedules:
        start, _ = windows.current_or_next(schedule.window, now)
        if start <= now:
            found.update(dict.fromkeys(schedule.nodes, schedule.name))
    return found


def _off_limits(member: slurm.Member, report: SlurmReport | None, settings: AutoSettings) -> str | None:
    if member.leaving:
        return "it is leaving Slurm"
    if member.kept:
        return f"an operator has reclaimed it; `{_command(settings)}` lets it be lent again"
    if report is None or report.tenancy is None or not report.tenancy.connected:
        return "its slurmd is not in touch with the controller"
    if report.key_number is None:
        return f"its agent would cancel jobs that cannot be requeued; run `llmgw node upgrade {member.node}`"
    return None


def _command(settings: AutoSettings) -> str:
    """The one that leaves the settings as they are."""
    words = ["llmgw ctl slurm auto on"]
    if settings.nodes is not None:
        words.append(f"--nodes {','.join(settings.nodes) if len(settings.nodes) <= 20 else 'NODES'}")
    if settings.spare_gpus is not None:
        words.append(f"--spare-gpus {settings.spare_gpus}")
    if settings.notice != DEFAULT_NOTICE:
        words.append(f"--notice {settings.notice:g}s")
    if settings.cancel_jobs:
        words.append("--cancel-jobs")
    return " ".join(words)


def _has_notice(member: slurm.Member, settings: AutoSettings, now: float) -> bool:
    return member.deadline is not None and member.deadline <= now + settings.notice


def _stuck(db: Connection, id: str) -> str | None:
    return next((replica.leaving for replica in replicas.on_node(db, id) if replica.blocked), None)


def _scaled(db: Connection, load: Load, now: float) -> dict[str, Scaled]:
    found, peaks = {}, scaling.peaks(db)
    for model in models.with_range(db):
        if limits := model.spec.range:
            peak = max(need.highest(peaks.get(model.name, ()), limits, now), model.spec.wanted)
            # While a gateway was silent, the load may have filled every replica.
            if now - load.known_since < need.lasts(limits):
                peak = max(peak, model.wanted)
            found[model.name] = Scaled(min(peak, limits.max), limits.max, limits.down_after)
    return found
