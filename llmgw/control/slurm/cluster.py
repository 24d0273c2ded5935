"""Turning Slurm on and off, its membership, and its settings."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection

from llmgw.artifacts import containers as container_files
from llmgw.control.jobs import count_jobs, observed_state
from llmgw.control.slurm import handover, lines, munge_key, site, uids
from llmgw.control.slurm.snapshot import machines_of
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.slurm import (
    OWNER,
    ContainersRequest,
    EnableRequest,
    MembersRequest,
    SharedRequest,
    SlurmSettings,
    Started,
    UsersRequest,
    handover_ref,
)
from llmgw.proto.slurm_node import SlurmReport
from llmgw.slurm import conf
from llmgw.store import claims, events, nodes, operations, slurm
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import BadInput, Refused

_CLUSTER = Started(operations=[SLURM_CLUSTER.id])


def enable(db: Connection, author: str, request: EnableRequest, excluded: Sequence[str] = ()) -> Started:
    """Enabling again adds nodes. What would strand running jobs, such as another controller, is refused."""
    earlier = slurm.settings(db)
    if bool(request.nodes) == request.all_nodes:
        raise BadInput("give either --nodes or --all-nodes")
    if request.existing and (request.cluster or request.partition):
        raise BadInput("--cluster and --partition are for a Slurm that llmgw configures, not for --existing")
    if earlier.disabling:
        raise Refused("Slurm is being disabled; wait for `llmgw ctl operations slurm` to end")
    fixed = {"controller": request.controller, "existing": request.existing}
    fixed |= {
        "cluster": request.cluster or earlier.cluster,
        "partition": request.partition or earlier.partition,
    }
    conf.check_names(str(fixed["cluster"]), str(fixed["partition"]))
    for key, value in fixed.items() if earlier.controller else ():
        if getattr(earlier, key) != value:
            raise Refused(
                f"Slurm is enabled with {key} {getattr(earlier, key)}; `llmgw ctl slurm disable` it first"
            )
    # Nothing of llmgw's is set up for a site's own Slurm.
    unused = {"shared": None, "users": "site", "containers": False} if request.existing else {}
    slurm.configure(
        db,
        author,
        **fixed,
        **unused,
        all_nodes=request.all_nodes or earlier.all_nodes,
        excluded=list(excluded),
    )
    site.follow_enable(db, author)
    _add(db, author, request.nodes, request.names)
    if request.all_nodes or earlier.all_nodes:
        _enrol(db, list(nodes.among(db, slurm.other_node_ids(db)).values()))
    slurm.configure(db, author, added=request.nodes or slurm.member_ids(db))
    what = "the existing Slurm" if request.existing else "Slurm"
    what = f"enabled {what}, with the controller on {request.controller}"
    events.record(db, author, what, node=request.controller, nodes=slurm.member_ids(db))
    return _CLUSTER


def _claim_name(taken: set[str], name: str) -> None:
    conf.check_node_name(name)
    if name in taken:
        raise BadInput(f"two nodes would be {name} in Slurm; check --name")
    taken.add(name)


def _add(db: Connection, author: str, ids: list[str], names: dict[str, str]) -> None:
    settings = slurm.settings(db)
    if names and not settings.existing:
        raise BadInput("--name is for --existing; a Slurm that llmgw configures uses the nodes' own names")
    for id, member in slurm.members(db, names).items():
        if member.phase in ("lending", "lent") and names[id] != settings.names.get(id, id):
            raise Refused(f"{id} may have jobs under its present name; reclaim it first")
    all_names, taken = settings.names | names, set[str]()
    for id in {*slurm.member_ids(db), *ids}:
        _claim_name(taken, all_names.get(id, id))
    slurm.configure(db, author, names=all_names, excluded=sorted(set(settings.excluded) - set(ids)))
    known = slurm.members(db, ids)
    slurm.save_all(
        db, [(each, each.model_copy(update={"leaving": False})) for each in known.values()], author
    )
    _join(db, author, [id for id in dict.fromkeys(ids) if id not in known], settings)


def _join(db: Connection, author: str, ids: list[str], settings: SlurmSettings) -> None:
    members = [slurm.Member(node=id) for id in ids]
    if settings.existing:
        # The site's Slurm may be running jobs there now, so the nodes start as Slurm's.
        handover.take_from_slurm(db, author, members)
    else:
        slurm.save_all(db, [(member, member) for member in members], author)


def _enrol(db: Connection, newcomers: list[nodes.Node]) -> None:
    """Adds those that --all-nodes covers."""
    settings = slurm.settings(db)
    ids = [node.id for node in newcomers if node.machine.serve and node.id not in settings.excluded]
    taken = {settings.names.get(id, id) for id in slurm.member_ids(db)} if ids else set()
    joining = []
    for id in ids:
        try:
            _claim_name(taken, settings.names.get(id, id))
        except BadInput as error:
            # Raising would refuse the node's report, and so keep it out of llmgw as well.
            events.record(db, SYSTEM, f"{id} is left out of Slurm: {error}", node=id)
        else:
            joining.append(id)
    _join(db, SYSTEM, joining, settings)


def follow_node(db: Connection, node: nodes.Node) -> None:
    """Call it when a node has joined or changed."""
    settings = slurm.settings(db)
    enabled = settings.controller and not settings.disabling
    if enabled and settings.all_nodes and slurm.member(db, node.id) is None:
        _enrol(db, [node])


def follow_report(db: Connection, node: str, report: SlurmReport | None, *, first: bool) -> None:
    if report is None and not (first and slurm.report(db, node)):
        return
    # A first report with nothing on Slurm is from a machine that was reinstalled, and must be set up again.
    earlier = slurm.report(db, node) or SlurmReport()
    report = report or SlurmReport(key_number=earlier.key_number)
    # The last known hardware stays: leaving a busy node out of slurm.conf would fail its jobs.
    report = report.model_copy(update={"hardware": report.hardware or earlier.hardware, "accounts": None})
    report = site.with_line(db, report)
    lines.remember(db, node)
    slurm.save_report(db, node, report)
    if uids.taken(report) != uids.taken(earlier) and slurm.member(db, node):
        operations.request(db, handover_ref(node))
    munge_key.follow_report(db, node, report)
    if report.verdict:
        site.follow_report(db)
    if report.hardware != earlier.hardware and node == slurm.settings(db).controller:
        lines.follow_controller(db, first=earlier.hardware is None)
    if first or report.model_copy(update={"tenancy": earlier.tenancy}) != earlier:
        operations.request(db, SLURM_CLUSTER)
    if report.tenancy:
        handover.follow_ledger(db, node, report.tenancy, None if first else earlier.tenancy)


def forget_node(db: Connection, id: str) -> None:
    settings = slurm.settings(db)
    if id == settings.controller and not settings.disabling:
        raise Refused(f"{id} is Slurm's controller; `llmgw ctl slurm disable` first")
    serves_files = settings.shared is not None and settings.shared.server == id
    # One that is lost has taken the files with it already, and must stay removable.
    if serves_files and (node := nodes.get(db, id)) and node.presence != "lost":
        keep_shared_for_jobs(db, but=id)
    if slurm.member(db, id) or serves_files:
        munge_key.must_change(db)
    slurm.drop(db, id)
    slurm.forget_report(db, id)


def _jobs_on(db: Connection, member: slurm.Member) -> str | None:
    """Says that it has jobs, or may have, and what to do."""
    if not member.may_have_jobs:
        return None
    id, jobs = member.node, observed_state(db, member.node).jobs
    if jobs == 0 or slurm.report(db, id) is None:
        return None
    count = "may have jobs" if jobs is None else f"has {count_jobs(jobs)}"
    return f"{id} {count}; take it back first with `llmgw ctl slurm reclaim {id}`"


def keep_shared_for_jobs(db: Connection, but: str | None = None) -> None:
    """Refuses while jobs would lose their files with the export or the mount that llmgw made."""
    shared = slurm.settings(db).shared
    if shared and (shared.server or shared.nfs):
        for member in slurm.members(db).values():
            if member.node != but and (jobs := _jobs_on(db, member)):
                raise Refused(f"running jobs would lose {shared.path}: {jobs}")


def change_members(db: Connection, author: str, request: MembersRequest) -> Started:
    handover.enabled(db)
    _add(db, author, request.add, request.names)
    leaving = handover.require_all(db, request.remove).values()
    for member in leaving:
        if jobs := _jobs_on(db, member):
            raise Refused(jobs)
    leave(db, author, *leaving)
    slurm.configure(db, author, added=request.add)
    changes = [*(f"+{id}" for id in request.add), *(f"-{id}" for id in request.remove)]
    events.record(
        db, author, f"changed Slurm's nodes: {' '.join(changes)}", nodes=[*request.add, *request.remove]
    )
    return _CLUSTER


def leave(db: Connection, author: str, *members: slurm.Member) -> None:
    """For good: --all-nodes does not bring them back."""
    excluded = {*slurm.settings(db).excluded, *(member.node for member in members)}
    slurm.configure(db, author, excluded=sorted(excluded))
    _leave(db, author, members)


def _leave(db: Connection, author: str, members: Collection[slurm.Member]) -> None:
    joined = nodes.known(db, [member.node for member in members])
    # A name that never became a node has nothing to give back, and would be waited for in vain.
    absent = [member.node for member in members if member.node not in joined]
    claims.lift_all(db, absent, OWNER)
    slurm.drop(db, *absent)
    leaving = [each.model_copy(update={"leaving": True}) for each in members if each.node in joined]
    handover.reclaim_all(db, author, leaving)


def disable(db: Connection, author: str) -> Started:
    if slurm.settings(db).controller is None:
        raise Refused("Slurm is not enabled")
    slurm.configure(db, author, disabling=True, auto=None, site_proposal=None)
    for name in slurm.schedules(db):
        slurm.drop_schedule(db, name)
    members = slurm.members(db)
    _leave(db, author, members.values())
    events.record(db, author, "disabling Slurm", nodes=members)
    return _CLUSTER


def _managed(db: Connection, what: str) -> SlurmSettings:
    settings = slurm.settings(db)
    if settings.controller and settings.existing:
        raise Refused(f"with --existing, {what} stay with the site; llmgw only drains and resumes nodes")
    return settings


def set_shared(db: Connection, author: str, request: SharedRequest) -> Started:
    earlier = _managed(db, "file systems").shared
    if request.shared and request.shared.server:
        if request.shared.nfs:
            raise BadInput("give --server or --nfs, not both")
        nodes.require(db, request.shared.server)
    if request.shared != earlier:
        keep_shared_for_jobs(db)
    slurm.configure(db, author, shared=request.shared)
    if earlier and earlier.server:
        munge_key.left(db, earlier.server)
    events.record(
        db, author, f"set Slurm's shared path to {request.shared.path if request.shared else 'none'}"
    )
    return _CLUSTER


def set_users(db: Connection, author: str, request: UsersRequest) -> Started:
    _managed(db, "users")
    slurm.configure(db, author, users=request.users, controller_logins=request.controller_logins)
    logins = ", and can log in to the controller while it serves" if request.controller_logins else ""
    events.record(db, author, f"Slurm's users are now kept by {request.users}{logins}")
    return _CLUSTER


def set_containers(db: Connection, author: str, request: ContainersRequest) -> Started:
    settings = _managed(db, "containers")
    digests = settings.digests | request.digests
    if request.on:
        machines = set(machines_of(settings, slurm.member_ids(db)))
        concerned = [node for node in nodes.every(db) if node.id in machines or not settings.controller]
        container_files.check_digests(digests, {node.machine.platform for node in concerned})
    loaded = settings.pyxis_loaded and request.on
    files = settings.container_files if digests == settings.digests else {}
    slurm.configure(
        db,
        author,
        containers=request.on,
        digests=digests,
        container_files=files,
        containers_error="",
        pyxis_loaded=loaded,
    )
    events.record(db, author, f"turned Slurm's containers {'on' if request.on else 'off'}")
    return _CLUSTER
