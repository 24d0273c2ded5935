"""One node's trial of a release, as the server follows it in the node's reports."""

import secrets
import time

from sqlalchemy import Connection

from llmgw.config.server import Timings
from llmgw.control.upgrades import rolling
from llmgw.host.upgrade.trial import GUARD_UNIT
from llmgw.proto.events import SYSTEM
from llmgw.proto.onboarding import AGENT_UNIT
from llmgw.proto.reports import TrialReport
from llmgw.proto.upgrades import Attempt, Batch, Roll, Switch, TrialError, TrialStage, TrialStatus
from llmgw.store import claims, events, nodes, replicas, slurm, upgrades
from llmgw.store.nodes import Node

LONGEST_GAP = 10.0
"""Between two looks at a trial. After a longer one, the control plane was down."""
MOST_TRIALS = 3


def begin(db: Connection, batch: Batch, now: float) -> None:
    """For the batch's first node that has the release and can still be upgraded, if no other is on trial."""
    copied, roll = rolling.select(db, batch).copied, upgrades.of_run(db, batch.run)
    if copied and roll and roll.attempt is None:
        attempt = _new_attempt(db, nodes.require(db, copied[0]), 1, now)
        upgrades.save(db, roll.marked(attempt.node, "trying").with_attempt(attempt))


def _new_attempt(db: Connection, node: Node, number: int, now: float) -> Attempt:
    ready = _ready(db, node.id)
    return Attempt(
        id=secrets.token_hex(8),
        node=node.id,
        number=number,
        gpus=_usable_gpus(node),
        healthy=claims.get(db, node.id, claims.HEALTH) is None,
        engines={each.id: each.model for each in replicas.on_node(db, node.id) if ready.get(each.id)},
        slurm_works=_slurm_fault(db, node.id) is None,
        began_at=time.time(),
        looked_at=now,
    )


def judge(db: Connection, timings: Timings, now: float) -> TrialStatus | None:
    """Records how the trial stands. None once it is over, or if there is none."""
    roll = upgrades.under_way(db)
    if roll is None or roll.attempt is None:
        return None
    node = nodes.get(db, roll.attempt.node)
    if node is None:
        upgrades.save(db, rolling.fail(db, roll, roll.attempt.node, "it was removed"))
        return None
    roll = _end_if_over(db, roll, _count_time(roll.attempt, now), node, timings)
    if roll.attempt is None:
        upgrades.save(db, roll)
        return None
    stop = roll.stop_of(node.id)
    release = roll.releases[stop.platform]
    attempt, stage, words = _examine(db, roll.attempt, node, release.name, timings)
    upgrades.save(db, roll.with_attempt(attempt))
    switch = Switch(attempt=attempt.id, release=release, patience=timings.upgrade_trial)
    return TrialStatus(node=node.id, rack=stop.rack, stage=stage, words=words, switch=switch)


def _count_time(attempt: Attempt, now: float) -> Attempt:
    gap = max(now - attempt.looked_at, 0)
    return attempt.model_copy(
        update={
            "looked_at": now,
            "watched": attempt.watched + min(gap, LONGEST_GAP),
            "interrupted": attempt.interrupted or gap > LONGEST_GAP,
        }
    )


def _report_of(node: Node, attempt: Attempt) -> TrialReport | None:
    report = node.machine.trial
    return report if report and report.attempt == attempt.id else None


def _end_if_over(db: Connection, roll: Roll, attempt: Attempt, node: Node, timings: Timings) -> Roll:
    """Gives the roll with `attempt`, with the next one, or with none."""
    stop, report = roll.stop_of(node.id), _report_of(node, attempt)
    if report and report.state == "kept":
        what = f"upgraded {node.id} from {stop.was} to {roll.releases[stop.platform].name}"
        events.record(db, SYSTEM, what, node=node.id)
        return roll.marked(node.id, "upgraded").with_attempt(None)
    if report and report.state == "undone":
        timed_out = report.cause == "timeout"
        # With nobody to confirm it, a sound release is rolled back too.
        if timed_out and attempt.interrupted and attempt.number < MOST_TRIALS and not roll.cancelled_by:
            return roll.with_attempt(_new_attempt(db, node, attempt.number + 1, attempt.looked_at))
        why = "; ".join(filter(None, [report.why, attempt.complaint if timed_out else ""]))
        why += f". It is rolled back to {report.old}; see `journalctl -u {AGENT_UNIT}` there"
        return rolling.fail(db, roll, node.id, why)
    if attempt.watched > 2 * timings.upgrade_trial + timings.lost_after:
        why = (
            "it has not said how its trial ended. Unless it was told to keep the release, it rolls itself "
            f"back to {stop.was}, also after a restart; see `journalctl -u {GUARD_UNIT}` there"
        )
        return rolling.fail(db, roll, node.id, why)
    return roll.with_attempt(attempt)


def _examine(
    db: Connection, attempt: Attempt, node: Node, release: str, timings: Timings
) -> tuple[Attempt, TrialStage, str]:
    report = _report_of(node, attempt)
    if report and report.state == "undoing":
        return attempt, "watching", f"{node.id} is rolling back"
    if report is None or report.state != "trying" or node.machine.release != release:
        return attempt, "restarting", f"restarting the agent of {node.id} on {release}"
    heard_at = min(attempt.heard_at or attempt.looked_at, attempt.looked_at)
    attempt = attempt.model_copy(update={"heard_at": heard_at})
    if harm := _harm(db, node, attempt):
        attempt = attempt.model_copy(update={"complaint": f"the new agent reports {harm}"})
        return attempt, "watching", f"{node.id} rolls back unless this clears: {attempt.complaint}"
    if node.seen_at < heard_at + timings.upgrade_settle:
        return attempt, "watching", f"watching the new agent of {node.id}"
    # Through Temporal, so that the new agent has shown that it takes work as well as reports.
    return attempt, "sound", f"telling {node.id} to keep the release"


def note_error(db: Connection, failed: TrialError) -> None:
    roll = upgrades.under_way(db)
    if roll is None or roll.attempt is None or roll.attempt.id != failed.attempt:
        return
    stop, node = roll.stop_of(roll.attempt.node), nodes.get(db, roll.attempt.node)
    if node and _report_of(node, roll.attempt):
        # Its guard is armed and has the last word, which the node's report brings.
        upgrades.save(db, roll.with_attempt(roll.attempt.model_copy(update={"complaint": failed.error})))
    else:
        upgrades.save(db, rolling.fail(db, roll, stop.node, f"{failed.error}. It stays on {stop.was}"))


def _usable_gpus(node: Node) -> int:
    """A fault of the hardware is not the new release's doing, even if only that release can see it."""
    return sum(bool(gpu.fault) or not gpu.unusable for gpu in node.machine.gpus)


def _ready(db: Connection, node: str) -> dict[str, bool]:
    """Of each replica that is meant to serve there."""
    return {
        replica.id: shard.status is not None and shard.status.state == "ready"
        for replica in replicas.on_node(db, node)
        for shard in replica.shards
        if replica.phase == "serving" and shard.node == node
    }


def _slurm_fault(db: Connection, node: str) -> str | None:
    report = slurm.report(db, node)
    if report and report.error:
        return f"an error of Slurm's: {report.error}"
    return "nothing on its Slurm jobs" if slurm.member(db, node) and not (report and report.tenancy) else None


def _harm(db: Connection, node: Node, attempt: Attempt) -> str | None:
    """What worked under the old agent, and does not under the new. Kept, it would spread over the fleet."""
    if attempt.healthy and (sick := claims.get(db, node.id, claims.HEALTH)):
        return sick.reason
    if (gpus := _usable_gpus(node)) < attempt.gpus:
        return f"{gpus} usable GPUs, where the old one found {attempt.gpus}"
    ready = _ready(db, node.id)
    for id, model in attempt.engines.items():
        # The events outlast a replica's row, and tell a loss from a stop that the planner chose.
        lost = any(each.replica == id for each in events.incidents(db, model, since=attempt.began_at))
        if lost or ready.get(id) is False:
            return f"that replica {id} no longer serves"
    return _slurm_fault(db, node.id) if attempt.slurm_works else None
