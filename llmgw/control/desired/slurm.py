"""The sections `slurm` and `schedules`."""

from collections.abc import Callable
from difflib import unified_diff

from sqlalchemy import Connection

from llmgw.control.access import accounts
from llmgw.control.desired.draft import Draft, edit_of, fields_of
from llmgw.control.slurm import cluster, schedules, site
from llmgw.control.slurm.auto import settings as auto
from llmgw.proto.accounts import Role, UidRange
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.desired import Edit, SlurmSection
from llmgw.proto.slurm import (
    AutoOn,
    ContainersRequest,
    EnableRequest,
    MembersRequest,
    ScheduleRequest,
    SharedRequest,
    SlurmSettings,
    UsersRequest,
    Window,
)
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.slurm import windows
from llmgw.store import nodes, slurm
from llmgw.util.errors import BadInput

_DEFAULT_UIDS = UidRange(first=SlurmSettings().uids[0], last=SlurmSettings().uids[1])
_IDENTITY = ("controller", "existing", "cluster", "partition")
_MEMBERSHIP = (*_IDENTITY, "all_nodes", "excluded", "nodes", "names")


def _members(db: Connection) -> set[str]:
    return {id for id, member in slurm.members(db).items() if not member.leaving}


def _taken_by_all_nodes(db: Connection) -> set[str]:
    return {node.id for node in nodes.every(db) if node.machine.serve}


def stored_settings(db: Connection) -> SlurmSection:
    """The site's lines are the last that were asked for, although Slurm may still be checking them."""
    settings = slurm.settings(db)
    file = settings.site_proposal.file if settings.site_proposal else settings.site
    uids = UidRange(first=settings.uids[0], last=settings.uids[1])
    section = SlurmSection(
        **{key: getattr(settings, key) for key in ("shared", "users", "controller_logins", "containers")},
        uids=None if uids == _DEFAULT_UIDS else uids,
        digests=dict(sorted(settings.digests.items())),
        auto=AutoOn(**dict(settings.auto)) if settings.auto else None,
        config=file.text if file else None,
    )
    if settings.controller is None or settings.disabling:
        return section
    return section.model_copy(
        update={
            **{key: getattr(settings, key) for key in (*_IDENTITY, "all_nodes")},
            "excluded": sorted(settings.excluded) if settings.all_nodes else [],
            "nodes": sorted(_members(db) - (_taken_by_all_nodes(db) if settings.all_nodes else set())),
            "names": dict(sorted(settings.names.items())) if settings.existing else {},
        }
    )


def _wanted(draft: Draft, given: SlurmSection, stored: SlurmSection) -> SlurmSection:
    """A setting that the file lacks stays as it is, or with `prune` returns to its default."""
    values = {key: getattr(given, key) for key in given.model_fields_set if getattr(given, key) is not None}
    # No command takes a name or a digest away.
    values |= {"names": stored.names | given.names, "digests": stored.digests | given.digests}
    if given.uids == _DEFAULT_UIDS:
        values["uids"] = None
    return (SlurmSection() if draft.request.prune else stored).model_copy(update=values)


def _edit(what: str, keys: tuple[str, ...], stored: SlurmSection, wanted: SlurmSection) -> Edit:
    before, after = ({k: v for k, v in fields_of(each).items() if k in keys} for each in (stored, wanted))
    return edit_of(what, before or None, after)


def _apply_members(draft: Draft, given: SlurmSection) -> None:
    stored = stored_settings(draft.db)
    wanted, members = _wanted(draft, given, stored), _members(draft.db)
    if wanted.controller is None:
        if any(getattr(wanted, key) for key in ("all_nodes", "nodes")):
            raise BadInput("`slurm` has nodes but no `controller`; name the machine that is to be that")
        if stored.controller:
            for name in slurm.schedules(draft.db):
                draft.add(Edit(what=f"schedule {name}", action="deleted"), "admin")
            with draft.editing(
                Edit(what="slurm, which is disabled after its jobs", action="deleted"), "admin"
            ):
                draft.run(cluster.disable)
        return
    excluded = sorted(set(wanted.excluded) - set(given.nodes)) if wanted.all_nodes else []
    taken = _taken_by_all_nodes(draft.db) if wanted.all_nodes else set()
    ids = {*given.nodes, *taken, *(() if draft.request.prune else members)} - {*excluded, *given.excluded}
    # A node that `all_nodes` has had to leave out is not tried again while that stays as it is.
    is_new = any(getattr(wanted, key) != getattr(stored, key) for key in (*_IDENTITY, "all_nodes"))
    is_new = is_new or excluded != stored.excluded
    added, removed = sorted(set(given.nodes) - members), sorted(members - ids)
    renamed = {id: name for id, name in wanted.names.items() if stored.names.get(id) != name}
    if is_new or added or renamed:
        shown = wanted.model_copy(update={"excluded": excluded, "nodes": sorted({*ids, *removed} - taken)})
        with draft.editing(_edit("slurm", _MEMBERSHIP, stored, shown), "admin"):
            if is_new:
                _enable(draft, wanted, sorted(ids), excluded)
            if (added and (wanted.all_nodes or not is_new)) or renamed:
                draft.run(cluster.change_members, MembersRequest(add=added, names=renamed))
    for id in removed:
        with draft.editing(Edit(what=f"slurm node {id}", action="deleted"), "admin"):
            draft.run(cluster.change_members, MembersRequest(remove=[id]))
    if removed and wanted.all_nodes:
        draft.do(lambda db: slurm.configure(db, draft.author, excluded=excluded))


def _enable(draft: Draft, wanted: SlurmSection, ids: list[str], excluded: list[str]) -> None:
    assert wanted.controller
    request = EnableRequest(
        controller=wanted.controller,
        existing=wanted.existing,
        all_nodes=wanted.all_nodes,
        nodes=[] if wanted.all_nodes else ids,
        names=wanted.names if wanted.existing else {},
        cluster=None if wanted.existing else wanted.cluster,
        partition=None if wanted.existing else wanted.partition,
    )
    # Enabling again only ever adds to this.
    draft.do(lambda db: slurm.configure(db, draft.author, all_nodes=wanted.all_nodes))
    draft.run(cluster.enable, request, excluded)


def _lines(text: str | None) -> list[str]:
    return (text or "").strip().splitlines()


def apply_settings(draft: Draft, given: SlurmSection) -> None:
    edits_before = len(draft.edits)
    _apply_members(draft, given)
    if draft.edits[edits_before:]:
        draft.follow(SLURM_CLUSTER.id)
    # Read again, since enabling an existing Slurm and disabling one both reset some settings.
    stored = stored_settings(draft.db)
    wanted = _wanted(draft, given, stored)

    def setting(
        keys: tuple[str, ...], role: Role, command: Callable[..., object], *arguments: object
    ) -> None:
        if not (differing := {key for key in keys if getattr(stored, key) != getattr(wanted, key)}):
            return
        what = f"slurm {keys[0]}"
        edit = _edit(what, keys, stored, wanted)
        if keys == ("config",):
            lines = list(unified_diff(_lines(stored.config), _lines(wanted.config), n=0, lineterm=""))
            if not lines:
                return
            edit = edit.model_copy(update={"fields": [line for line in lines[2:] if line[0] != "@"]})
        if any(key not in given.model_fields_set or getattr(given, key) is None for key in differing):
            edit = edit.model_copy(update={"action": "deleted"})
        with draft.editing(edit, role, may_wait=True):
            draft.run(command, *arguments)
            if keys[0] not in ("uids", "auto"):
                draft.follow(SLURM_CLUSTER.id)

    setting(("uids",), "admin", accounts.set_uid_range, wanted.uids or _DEFAULT_UIDS)
    setting(("shared",), "admin", cluster.set_shared, SharedRequest(shared=wanted.shared))
    users = UsersRequest(users=wanted.users, controller_logins=wanted.controller_logins)
    setting(("users", "controller_logins"), "admin", cluster.set_users, users)
    containers = ContainersRequest.model_construct(on=wanted.containers, digests=given.digests)
    setting(("containers", "digests"), "admin", cluster.set_containers, containers)
    if wanted.auto:
        setting(("auto",), "operator", auto.turn_on, AutoSettings(**dict(wanted.auto)))
    else:
        setting(("auto",), "operator", auto.turn_off)
    if wanted.config is None:
        setting(("config",), "admin", site.remove)
    else:
        setting(("config",), "admin", site.put, wanted.config)


def _in_words(window: Window) -> dict[str, str]:
    opens, closes = windows.time_in_words(window.opens), windows.time_in_words(window.closes)
    closes = "24:00" if closes == "00:00" else closes
    return {"days": windows.days_in_words(window), "opens": opens, "closes": closes, "zone": window.zone}


def stored_schedules(db: Connection) -> dict[str, ScheduleRequest]:
    return {
        name: ScheduleRequest(
            **each.model_dump(include={"name", "lead", "grace", "force"}) | _in_words(each.window),
            nodes=sorted(each.nodes),
        )
        for name, each in sorted(slurm.schedules(db).items())
    }


def apply_schedules(draft: Draft, wanted: list[ScheduleRequest]) -> None:
    stored = stored_schedules(draft.db)
    for name in sorted(stored.keys() - {each.name for each in wanted}) if draft.request.prune else ():
        with draft.editing(Edit(what=f"schedule {name}", action="deleted"), "operator"):
            draft.run(schedules.delete, name)
    for given in wanted:
        what, earlier = f"schedule {given.name}", stored.get(given.name)
        try:
            window = windows.parse(given.days, given.opens, given.closes, given.zone)
        except BadInput as error:
            raise BadInput(f"{what}: {error}") from None
        request = given.model_copy(update=_in_words(window) | {"nodes": sorted(set(given.nodes))})
        if request == earlier:
            continue
        edit = edit_of(what, fields_of(earlier) if earlier else None, fields_of(request))
        with draft.editing(edit, "operator", may_wait=True):
            view = draft.do(schedules.prepare_put(draft.db, draft.config, draft.author, request))
            draft.warnings += [
                f"In the window {view.name}, {model} {harm}." for model, harm in view.stops.items()
            ]
