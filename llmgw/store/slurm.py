"""Slurm's settings, its members with their phases, its machines' last reports, and schedules."""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic import Field
from sqlalchemy import Connection, Text, cast, delete, select

from llmgw.proto.base import Message
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.slurm import Phase, SlurmSettings, Window, handover_ref
from llmgw.proto.slurm_node import DesiredState, SlurmReport
from llmgw.proto.slurm_node import Member as Line
from llmgw.store import bulk, operations, wakeups
from llmgw.store.database import upsert
from llmgw.store.parsed import ParseCache, unparsed
from llmgw.store.tables import nodes, slurm_members, slurm_reports, slurm_schedules, slurm_settings
from llmgw.store.wakeups import Changed


class Member(Message):
    """One of Slurm's nodes, and how far its handover has got."""

    node: str
    phase: Phase = "llmgw"
    posture: DesiredState | None = None
    """The node's desired state. None means that Slurm has never been given it."""
    confirmed: bool = True
    force: bool = False
    deadline: float | None = None
    """Of a reclaim."""
    until: float | None = None
    """When a schedule takes it back."""
    by_demand: bool = False
    """Lending by demand has lent it, and may take it back."""
    spares_jobs: bool = False
    """At `deadline`, jobs that cannot be requeued are left to end."""
    kept: bool = False
    """An operator has reclaimed it, so it is not lent by demand."""
    asked_by: str = ""
    reason: str = ""
    """Of the last lend or reclaim."""
    refusal: str = ""
    """Why the last lend did not happen."""
    leaving: bool = False
    """It stops being a member once it is llmgw's."""
    line: Line | None = None
    """The hardware that Slurm's files give it. It changes only while the node is empty."""
    line_pending: bool = False
    """`line` has changed, and the controller or the node has yet to apply it."""

    @property
    def may_have_jobs(self) -> bool:
        return self.posture is not None and not (self.posture.want == "ours" and self.confirmed)


class Schedule(Message):
    """A weekly window in which some nodes are lent, and what has been done in it."""

    name: str
    nodes: list[str]
    window: Window
    lead: float
    grace: float | None
    force: bool
    set_at: float
    opened: float | None = None
    """The start of the last window that it acted on."""
    pending: dict[str, str] = Field(default_factory=dict)
    """The nodes that it could not lend in that window, and why."""


_SETTINGS = select(cast(slurm_settings.c.settings, Text))
_settings = ParseCache(SlurmSettings.model_validate_json)


def settings(db: Connection) -> SlurmSettings:
    return _settings.of("", db.scalar(_SETTINGS) or "{}")


def configure(db: Connection, /, author: str = operations.SYSTEM, **changes: Any) -> SlurmSettings:
    earlier = settings(db)
    made_users = earlier.made_users or earlier.users == "llmgw"
    if author != operations.SYSTEM:
        # A command does not fail for what went wrong with the one before it.
        changes = {"added": [], "site_refusal": ""} | changes
    changed = earlier.model_copy(update=changes | {"made_users": made_users})
    upsert(db, slurm_settings, {"id": 1}, settings=changed.model_dump(mode="json"))
    operations.request(db, SLURM_CLUSTER, author)
    if "auto" in changes:
        wakeups.notify(db, Changed.LENDING_TERMS)
    if "containers" in changes:
        wakeups.notify(db, Changed.CONTAINERS)
    return changed


_MEMBERS = select(*unparsed(slurm_members)).order_by(slurm_members.c.node)
_SOME_MEMBERS = _MEMBERS.where(slurm_members.c.node.in_(bulk.SOME))
_DROP = delete(slurm_members).where(slurm_members.c.node.in_(bulk.SOME)).returning(slurm_members.c.node)
_REPORTS = select(*unparsed(slurm_reports))
_SOME_REPORTS = _REPORTS.where(slurm_reports.c.node.in_(bulk.SOME))
_members = ParseCache(Member.model_validate_json)
_reports = ParseCache(SlurmReport.model_validate_json)


def members(db: Connection, among: Collection[str] | None = None) -> dict[str, Member]:
    rows = db.execute(_MEMBERS).all() if among is None else bulk.rows(db, _SOME_MEMBERS, among)
    found = {node: _members.of(node, text) for node, text in rows}
    if among is None:
        _members.keep_only(found)
    return found


def member_ids(db: Connection) -> list[str]:
    return list(db.scalars(select(slurm_members.c.node).order_by(slurm_members.c.node)))


def other_node_ids(db: Connection) -> list[str]:
    """The nodes that are no members."""
    others = select(nodes.c.id).where(nodes.c.id.not_in(select(slurm_members.c.node)))
    return list(db.scalars(others.order_by(nodes.c.id)))


def member(db: Connection, node: str) -> Member | None:
    return members(db, [node]).get(node)


def save(db: Connection, earlier: Member, author: str = operations.SYSTEM, **changes: Any) -> Member:
    changed = earlier.model_copy(update=changes)
    save_all(db, [(earlier, changed)], author)
    return changed


def save_all(db: Connection, changes: Sequence[tuple[Member, Member]], author: str) -> None:
    """Each member comes as it was, and as it is to be."""
    bulk.put(
        db, slurm_members, [{"node": new.node, "state": new.model_dump(mode="json")} for _, new in changes]
    )
    operations.request_all(db, [handover_ref(new.node) for _, new in changes], author)
    other_access = [
        new.node for old, new in changes if (new.posture, new.confirmed) != (old.posture, old.confirmed)
    ]
    wakeups.notify_all(db, Changed.SLURM_ACCESS, other_access)


def drop(db: Connection, *ids: str) -> None:
    if dropped := [node for (node,) in bulk.rows(db, _DROP, ids)]:
        wakeups.notify_all(db, Changed.SLURM_LEFT, dropped)
        operations.request(db, SLURM_CLUSTER)


def reports(db: Connection, among: Collection[str] | None = None) -> dict[str, SlurmReport]:
    rows = db.execute(_REPORTS).all() if among is None else bulk.rows(db, _SOME_REPORTS, among)
    found = {node: _reports.of(node, text) for node, text in rows}
    if among is None:
        _reports.keep_only(found)
    return found


def report(db: Connection, node: str) -> SlurmReport | None:
    return reports(db, [node]).get(node)


def save_report(db: Connection, node: str, new: SlurmReport) -> None:
    upsert(db, slurm_reports, {"node": node}, report=new.model_dump(mode="json"))
    wakeups.notify(db, Changed.SLURM_REPORT, node)


def forget_report(db: Connection, node: str) -> None:
    db.execute(delete(slurm_reports).filter_by(node=node))
    wakeups.notify(db, Changed.SLURM_REPORT, node)


def schedules(db: Connection) -> dict[str, Schedule]:
    rows = db.execute(select(slurm_schedules).order_by(slurm_schedules.c.name))
    return {row.name: Schedule.model_validate(row.schedule) for row in rows}


def save_schedule(db: Connection, schedule: Schedule) -> None:
    upsert(db, slurm_schedules, {"name": schedule.name}, schedule=schedule.model_dump(mode="json"))


def drop_schedule(db: Connection, name: str) -> None:
    db.execute(delete(slurm_schedules).filter_by(name=name))
    wakeups.notify(db, Changed.SCHEDULE_DELETED, name)
