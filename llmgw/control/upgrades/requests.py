"""Asking for an upgrade, calling it off, and seeing how it stands."""

import secrets
from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.artifacts import bundle_releases, web
from llmgw.artifacts.cache import Cache
from llmgw.proto.files import OnTransfer
from llmgw.proto.names import LOCATION_PREFIX
from llmgw.proto.upgrades import UPGRADE, NodeUpgrade, Release, Roll, Stop, UpgradeRequest, UpgradeView
from llmgw.store import events, labels, machines, nodes, operations, rolls, servers, turns, upgrades
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, NotFound, Refused
from llmgw.util.readable import few, naturally


def obtain(cache: Cache, platform: str, source: str | None, on_transfer: OnTransfer) -> Release:
    found = bundle_releases.obtain(cache, platform, source, on_transfer)
    return Release(name=found.release, blob=found.blob, unpacked_size=found.unpacked_size)


def obstacle(db: Connection, node: nodes.Node | None) -> str | None:
    """Why a node cannot be upgraded just now."""
    if node is None:
        return "it was removed"
    if not node.machine.upgradable:
        return "`llmgw node add` did not install its agent; upgrade it the way that it was installed"
    if node.presence != "here":
        return f"it is {node.presence}; upgrade it when it is back"
    if node.machine.trial and node.machine.trial.open:
        return "it is still ending an earlier upgrade; try again in a few minutes"
    if turn := turns.under_way(db, node.id):
        return f"{turn.ref.id} is under way; upgrade it afterwards"
    if machines.onboarding_of(db, node.id):
        return "it is being added, which gives it this release"
    return None


def draft(db: Connection, request: UpgradeRequest) -> Roll:
    if (source := request.releases) and "://" in source:
        web.shown(source, "--releases")
    elif source and not (source.startswith("/") and source.isprintable()):
        raise BadInput("--releases must be a URL, or the absolute path of a folder on the server")
    if len(mixed := {server.release for server in servers.up(db)}) > 1:
        raise Refused(f"the servers run llmgw {' and '.join(sorted(mixed))}; upgrade all of them first")
    chosen = [nodes.require(db, id) for id in dict.fromkeys(request.nodes)] or nodes.every(db)
    if not chosen:
        raise Refused("no node has joined; add one with `llmgw node add USER@ADDRESS`")
    for node in chosen if request.nodes else ():
        if why := obstacle(db, node):
            raise Refused(f"{node.id} cannot be upgraded: {why}")
    in_force = labels.in_force(db)
    stops = [
        Stop(
            node=node.id,
            rack=in_force[node.id].get(f"{LOCATION_PREFIX}rack"),
            platform=node.machine.platform,
            was=node.machine.release,
        )
        for node in chosen
    ]
    stops.sort(key=lambda s: (s.rack is None, naturally(s.rack or ""), s.rack or "", naturally(s.node)))
    return Roll(run=secrets.token_hex(8), named=bool(request.nodes), source=source, stops=stops)


def prepare_start(db: Connection, author: str, request: UpgradeRequest) -> Change[UpgradeView]:
    if upgrades.under_way(db):
        raise Refused(
            f"an upgrade is under way; follow it with `llmgw ctl operations {UPGRADE.id}`, "
            "or end it with `llmgw node upgrade --cancel`"
        )
    if rolls.under_way(db):
        raise Refused(
            "a roll is under way, whose reboots would undo an upgrade; wait for `llmgw ctl operations roll`"
        )
    roll = draft(db, request)
    return lambda db: _start(db, author, roll)


def _start(db: Connection, author: str, roll: Roll) -> UpgradeView:
    operations.request(db, UPGRADE, author, roll)
    names = [stop.node for stop in roll.stops]
    what = f"began upgrading {few(names, 10) if roll.named else 'all nodes'}"
    if source := roll.source:
        what += f" from {web.shown(source, '--releases') if '://' in source else source}"
    events.record(db, author, what, nodes=names)
    return last(db)


def cancel(db: Connection, author: str) -> UpgradeView:
    """A node that is trying the release ends its trial first, so that none is left between two releases."""
    if (roll := upgrades.under_way(db)) is None:
        raise Refused("no upgrade is under way")
    if roll.cancelled_by is None:
        operations.request(db, UPGRADE, author, roll.model_copy(update={"cancelled_by": author}))
        events.record(db, author, "cancelled the upgrade")
    return last(db)


def abandon(db: Connection, why: str) -> None:
    """For a roll that the fleet may have left far behind, and that would take nodes back to its release.

    A node that is on trial is never told to keep the release, so its guard rolls it back.
    """
    if roll := upgrades.under_way(db):
        stops = [s.model_copy(update={"state": "waiting"}) if s.state == "trying" else s for s in roll.stops]
        upgrades.save(db, roll.model_copy(update={"stops": stops, "attempt": None, "failure": why}))


def _rows(stops: list[Stop], releases: Mapping[str, Release]) -> list[NodeUpgrade]:
    names = {platform: release.name for platform, release in releases.items()}
    return [NodeUpgrade(**dict(stop), to=names.get(stop.platform)) for stop in stops]


def last(db: Connection) -> UpgradeView:
    if (found := operations.get(db, UPGRADE.id)) is None or found.intent is None:
        raise NotFound("there has been no upgrade lately; `llmgw ctl nodes` shows each node's release")
    roll = Roll.model_validate(found.intent)
    return UpgradeView(operation=UPGRADE.id, state=found.state, nodes=_rows(roll.stops, roll.releases))


def sorted_out(db: Connection, stop: Stop, releases: Mapping[str, Release]) -> Stop:
    """Marks a node that needs no upgrade, or can have none."""
    node = nodes.get(db, stop.node)
    if node:
        stop = stop.model_copy(update={"was": node.machine.release, "platform": node.machine.platform})
    release, why = releases.get(stop.platform), obstacle(db, node)
    on_trial = node is not None and node.machine.trial is not None and node.machine.trial.open
    if node and release and stop.was == release.name and not on_trial:
        return stop.model_copy(update={"state": "current"})
    return stop.model_copy(update={"state": "skipped", "detail": why}) if why else stop


def preview(db: Connection, request: UpgradeRequest, releases: Mapping[str, Release]) -> UpgradeView:
    stops = [sorted_out(db, stop, releases) for stop in draft(db, request).stops]
    return UpgradeView(operation=None, state=None, nodes=_rows(stops, releases))
