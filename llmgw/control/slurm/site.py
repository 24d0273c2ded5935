"""A site's own settings. A change is first a proposal, and comes into force once Slurm itself has taken it."""

import time
import uuid

from sqlalchemy import Connection

from llmgw.control.slurm.snapshot import ClusterSnapshot, machines_of
from llmgw.proto.slurm import SlurmSettings
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.slurm_site import SLURM_SAYS, Proposal, Site, SiteFile, SiteView, Verdict
from llmgw.slurm import conf, site_file, site_lines, versions
from llmgw.store import events, slurm
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import Refused
from llmgw.util.readable import few


def _subject(settings: SlurmSettings) -> list[str]:
    return [settings.controller or "", settings.cluster, settings.partition]


def _checkers(snapshot: ClusterSnapshot) -> list[str]:
    """Every slurmd reads the file too, and exits at a word that its release does not know."""
    settings = snapshot.settings
    if settings.controller is None or settings.disabling:
        raise Refused("Slurm must check the settings, and is not enabled; run `llmgw ctl slurm enable` first")
    if settings.existing:
        raise Refused("with --existing, Slurm's settings stay with the site; edit its slurm.conf")
    if not snapshot.in_files:
        raise Refused("Slurm must check the settings, and has no node yet; see `llmgw ctl slurm status`")
    by_release: dict[versions.Release | None, str] = {}
    for id in (settings.controller, *snapshot.in_files):
        if snapshot.is_here(id) and id in snapshot.versions and id not in snapshot.incompatible:
            by_release.setdefault(versions.release(snapshot.versions[id]), id)
    if settings.controller not in by_release.values():
        raise Refused(
            f"the controller {settings.controller} must check the settings, and is not being heard from"
        )
    return list(by_release.values())


def _propose(db: Connection, author: str, file: SiteFile | None, checkers: list[str]) -> None:
    proposal = Proposal(id=uuid.uuid4().hex, file=file, author=author, checkers=checkers)
    slurm.configure(db, author, site_proposal=proposal)


def put(db: Connection, author: str, text: str) -> SiteView:
    """Gives the settings as they will be."""
    snapshot = ClusterSnapshot.read(db, with_users=False)
    settings, checkers = snapshot.settings, _checkers(snapshot)
    if old := snapshot.old_agents:
        raise Refused(
            f"the agents of {few(old)} are too old to write a site's settings; run `llmgw node upgrade`"
        )
    site = site_file.parse(text, settings.partition)
    file = SiteFile(text=text, site=site, author=author, at=time.time(), checked_for=_subject(settings))
    _propose(db, author, file, checkers)
    return _view(snapshot, file)


def remove(db: Connection, author: str) -> SiteView:
    snapshot = ClusterSnapshot.read(db, with_users=False)
    if snapshot.settings.site is None or snapshot.settings.controller is None:
        slurm.configure(db, author, site=None, site_proposal=None)
    else:
        _propose(db, author, None, _checkers(snapshot))
    return _view(snapshot, None)


def follow_enable(db: Connection, author: str) -> None:
    """They outlast a `disable`, as the queue does. Another Slurm has not checked them."""
    settings = slurm.settings(db)
    if settings.site and (settings.existing or settings.site.checked_for != _subject(settings)):
        slurm.configure(db, author, site=None)
        events.record(db, author, "dropped the site's settings of the earlier Slurm")


def _explain(proposal: Proposal, id: str, verdict: Verdict) -> str:
    if not verdict.by_slurm or proposal.file is None:
        return verdict.refusal
    line = site_file.line_of(verdict.refusal, proposal.file.text)
    return f"{f'line {line}: ' if line else ''}Slurm on {id} says: {verdict.refusal}"


def with_line(db: Connection, report: SlurmReport) -> SlurmReport:
    """Names the line that a machine's Slurm cannot read. The machine does not have the site's file."""
    before, _, complaint = report.error.partition(SLURM_SAYS)
    file = slurm.settings(db).site if complaint else None
    if file is None or (line := site_file.line_of(complaint, file.text)) is None:
        return report
    return report.model_copy(update={"error": f"{before}Of line {line} it says: {complaint}"[:2000]})


def follow_report(db: Connection) -> None:
    settings = slurm.settings(db)
    if (proposal := settings.site_proposal) is None:
        return
    machines, unheard = machines_of(settings, slurm.member_ids(db)), False
    for id in (id for id in proposal.checkers if id in machines):
        report = slurm.report(db, id)
        if report is None or report.verdict is None or report.verdict.id != proposal.id:
            unheard = True
        elif report.verdict.refusal:
            refusal = f"the site's settings stay as they were: {_explain(proposal, id, report.verdict)}"
            slurm.configure(db, site_proposal=None, site_refusal=refusal)
            events.record(db, SYSTEM, refusal, node=id)
            return
    if not unheard:
        slurm.configure(db, site=proposal.file, site_proposal=None)
        what = "took" if proposal.file else "removed"
        events.record(
            db, proposal.author, f"{what} the site's settings for Slurm, which has checked the change"
        )


def _partition_notes(snapshot: ClusterSnapshot, site: Site) -> list[str]:
    notes, covered = [], set[str]()
    for partition in site_lines.every_partition(site, snapshot.settings.partition):
        named = list(snapshot.in_files) if partition.nodes is None else partition.nodes
        covered.update(named)
        if absent := [name for name in named if name not in snapshot.in_files]:
            empty = ", and so no node at all" if absent == named else ""
            notes.append(
                f"The partition {partition.name} lacks {few(absent)}, which Slurm does not have{empty}."
            )
    if unused := [name for name in snapshot.in_files if name not in covered]:
        notes.append(f"No partition has {few(unused)}, so no job can run there.")
    return notes


def _accounting_notes(settings: SlurmSettings, site: Site) -> list[str]:
    notes = []
    if site_lines.needs_associations(site) and settings.users == "site":
        notes.append(
            "These settings know a user only by an association; give each of yours one with "
            f"`sacctmgr add user LOGIN account={conf.ACCOUNT}`."
        )
    partitions = site_lines.every_partition(site, settings.partition)
    free = [
        each.name
        for each in partitions
        if "gres/gpu" not in each.options.get("TRESBillingWeights", "").lower()
    ]
    if site_lines.has_fair_share(site) and free:
        notes.append(
            f"Fair share does not count the GPUs that jobs use in {few(free)}; "
            "give weights such as TRESBillingWeights=CPU=1,GRES/gpu=16."
        )
    return notes


def _view(snapshot: ClusterSnapshot, file: SiteFile | None) -> SiteView:
    settings, members = snapshot.settings, list(snapshot.in_files.values())
    site = file.site if file else Site()
    notes = _partition_notes(snapshot, site) + _accounting_notes(settings, site) if members else []
    return SiteView(
        text=file.text if file else None,
        author=file.author if file else None,
        at=file.at if file else None,
        lines=site_lines.general(site, []) + conf.partition_lines(site, settings.partition, members),
        notes=notes,
    )


def view(db: Connection) -> SiteView:
    snapshot = ClusterSnapshot.read(db, with_users=False)
    return _view(snapshot, snapshot.settings.site)
