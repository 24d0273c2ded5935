"""What the steps of `UpgradeNodes` read and record in the stored roll. `trials` has those of one node's trial."""

from collections import Counter
from itertools import groupby

from sqlalchemy import Connection

from llmgw.control.upgrades.requests import sorted_out
from llmgw.proto.calls import Outcome
from llmgw.proto.events import SYSTEM
from llmgw.proto.upgrades import (
    UPGRADE,
    Batch,
    CopyResult,
    Fetch,
    FetchError,
    Rack,
    Release,
    Roll,
    Selection,
    UpgradeStatus,
)
from llmgw.store import events, operations, upgrades
from llmgw.util.readable import few

AT_ONCE = 8
"""Nodes that copy the bundle together."""
MOST_NOTES = 20
_AHEAD = ("waiting", "copying", "copied")


def status(db: Connection, generation: int) -> UpgradeStatus:
    operation, roll = operations.get(db, UPGRADE.id), upgrades.under_way(db)
    if operation is None or roll is None:
        return UpgradeStatus(generation=generation, words="no upgrade is under way", ended=True)
    skipped = [stop for stop in roll.stops if stop.state == "skipped"]
    notes = [f"left out {stop.node}: {stop.detail}" for stop in skipped[:MOST_NOTES]]
    left = [stop for stop in roll.stops if stop.state in (*_AHEAD, "trying")]
    if roll.attempt or (left and not roll.stopping):
        return UpgradeStatus(
            generation=generation,
            words=f"{len(roll.stops) - len(left)} of {len(roll.stops)} done",
            notes=notes,
            cancelling=roll.cancelled_by is not None,
            facts={
                "Asked by": operation.author,
                "Release": ", ".join(sorted({release.name for release in roll.releases.values()})),
                "Racks left": few(list(dict.fromkeys(stop.rack for stop in left if stop.rack)), 32),
                "Nodes left": few([stop.node for stop in left], 32),
                "To end it": "`llmgw node upgrade --cancel`; a node that is trying the release finishes first",
            },
        )
    cancelled = bool(left) and roll.failure is None
    why = f"cancelled by {roll.cancelled_by}" if cancelled else roll.failure
    tally = _tally(roll, len(left))
    return UpgradeStatus(
        generation=generation,
        words=f"{why}\n{tally}" if why else tally,
        notes=notes,
        ended=True,
        failed=why is not None,
        cancelled=cancelled,
    )


def _tally(roll: Roll, not_reached: int) -> str:
    counts = Counter(stop.state for stop in roll.stops)
    others = {
        "had the release already": counts["current"],
        "left out": counts["skipped"],
        "not reached": not_reached,
    }
    return ", ".join([f"{counts['upgraded']} upgraded", *(f"{n} {said}" for said, n in others.items() if n)])


def racks_left(db: Connection) -> list[Rack]:
    """A node's batch goes by its place in the whole rack, so a workflow that starts again finds the same batches."""
    if (roll := upgrades.under_way(db)) is None:
        return []
    racks = []
    for name, group in groupby(roll.stops, lambda stop: stop.rack):
        stops, batches = list(group), []
        for first in range(0, len(stops), AT_ONCE):
            if ahead := [stop.node for stop in stops[first : first + AT_ONCE] if stop.state in _AHEAD]:
                batches.append(Batch(run=roll.run, rack=name, nodes=ahead))
        if batches:
            racks.append(Rack(name=name, batches=batches))
    return racks


def select(db: Connection, batch: Batch) -> Selection:
    """Each node is judged when its turn comes, so one that is back by then is upgraded too."""
    if (earlier := upgrades.of_run(db, batch.run)) is None:
        return Selection()
    roll = earlier
    for node in batch.nodes:
        if not roll.stopping and roll.stop_of(node).state in _AHEAD:
            roll = _judge(db, roll, node)
    if roll != earlier:
        upgrades.save(db, roll)
    if roll.stopping:
        return Selection()
    stops = [roll.stop_of(node) for node in batch.nodes]
    platforms = {stop.platform for stop in stops if stop.state == "waiting"}
    return Selection(
        to_fetch=sorted(platforms - roll.releases.keys()),
        copying=[stop.node for stop in stops if stop.state == "copying"],
        copied=[stop.node for stop in stops if stop.state == "copied"],
    )


def _judge(db: Connection, roll: Roll, node: str) -> Roll:
    earlier = roll.stop_of(node)
    stop = sorted_out(db, earlier, roll.releases)
    roll = roll.with_stop(stop)
    if stop.state == "skipped" and roll.named:
        return fail(db, roll, node, stop.detail)
    if stop.state in _AHEAD and stop.platform != earlier.platform:
        # Another machine has the name now, and needs another bundle.
        return roll.marked(node, "waiting")
    return roll


def fail(db: Connection, roll: Roll, node: str, why: str) -> Roll:
    """Records the event, and gives the roll to save. The first failure stops it."""
    events.record(db, SYSTEM, f"the upgrade of {node} failed: {why}", node=node)
    changes = {"attempt": None, "failure": roll.failure or f"stopped at {node}: {why}"}
    return roll.marked(node, "failed", why).model_copy(update=changes)


def pin(db: Connection, fetch: Fetch, release: Release) -> None:
    """The first one stays, so that every node of a platform gets the same."""
    if roll := upgrades.of_run(db, fetch.run):
        upgrades.save(db, roll.model_copy(update={"releases": {fetch.platform: release} | roll.releases}))


def note_fetch_error(db: Connection, failed: FetchError) -> None:
    if roll := upgrades.of_run(db, failed.run):
        upgrades.save(db, roll.model_copy(update={"failure": failed.error}))


def begin_copies(db: Connection, batch: Batch) -> dict[str, Release]:
    """Gives the release for each node that has yet to copy it."""
    select(db, batch)
    if (roll := upgrades.of_run(db, batch.run)) is None or roll.stopping:
        return {}
    stops = [roll.stop_of(node) for node in batch.nodes]
    stops = [stop for stop in stops if stop.state in _AHEAD and stop.platform in roll.releases]
    copies = {stop.node: roll.releases[stop.platform] for stop in stops if stop.state != "copied"}
    for node in copies:
        roll = roll.marked(node, "copying")
    upgrades.save(db, roll)
    # Also for those that have it: a node that has tidied it away fetches it again for its trial.
    digests = {roll.releases[stop.platform].blob.sha256 for stop in stops}
    operations.grant(db, UPGRADE.id, [stop.node for stop in stops], digests)
    return copies


def note_copy(db: Connection, result: CopyResult) -> None:
    roll = upgrades.of_run(db, result.run)
    if roll is None or (stop := roll.stop_of(result.node)).state != "copying":
        return
    if result.error is None:
        upgrades.save(db, roll.marked(stop.node, "copied"))
    else:
        upgrades.save(db, fail(db, roll, stop.node, f"{result.error}. It still runs {stop.was}"))


def finish(db: Connection, outcome: Outcome) -> bool:
    if (roll := upgrades.under_way(db)) is None:
        return operations.finish(db, outcome)
    not_reached = {"state": "waiting", "detail": "not reached"}
    stops = [stop.model_copy(update=not_reached) if stop.state in _AHEAD else stop for stop in roll.stops]
    return operations.finish(db, outcome, roll.model_copy(update={"stops": stops, "source": None}))
