"""Decides an upgrade's next step, from the stored roll and the nodes' reports."""

import secrets
import time
from collections import Counter
from typing import Any

from sqlalchemy import Connection

from llmgw.config.server import Timings
from llmgw.control.upgrades.requests import sorted_out
from llmgw.host.upgrade.trial import GUARD_UNIT
from llmgw.proto.events import SYSTEM
from llmgw.proto.onboarding import AGENT_UNIT
from llmgw.proto.upgrades import UPGRADE, Attempt, Done, Fetch, Release, Roll, Stage, Stop, Switch, Turn
from llmgw.store import claims, events, nodes, operations, replicas, slurm, upgrades

AT_ONCE = 8
"""Nodes that copy the bundle together. Only one at a time switches to it."""
LOOK_EVERY = 1.0
WHILE_COPYING = 10.0
LONGEST_GAP = 10.0
"""Between two looks at a trial. After a longer one, the control plane was down."""
MOST_TRIALS = 3
MOST_NOTES = 20
_AHEAD = ("waiting", "copying", "copied")


def next_turn(db: Connection, timings: Timings, now: float) -> Turn:
    generation = operations.acknowledge(db, UPGRADE.id)
    if (roll := upgrades.under_way(db)) is None:
        return Turn(generation=generation, do="end", step="no upgrade is under way")
    rolling = _Rolling(db, roll)
    turn = rolling.follow_trial(timings, now) or rolling.go_on(timings, now)
    rolling.save()
    skipped = [f"left out {stop.node}: {stop.detail}" for stop in rolling.stops if stop.state == "skipped"]
    return turn.model_copy(update={"generation": generation, "run": roll.run, "notes": skipped[:MOST_NOTES]})


def pin(db: Connection, fetch: Fetch, release: Release) -> None:
    """The first one stays, so that every node of a platform gets the same."""
    if (roll := upgrades.under_way(db)) and roll.run == fetch.run:
        upgrades.save(db, roll.model_copy(update={"releases": {fetch.platform: release} | roll.releases}))


def note(db: Connection, done: Done) -> None:
    if (roll := upgrades.under_way(db)) and roll.run == done.run:
        rolling = _Rolling(db, roll)
        rolling.note(done)
        rolling.save()


def _sight(db: Connection, node: nodes.Node) -> tuple[int, claims.Claim | None]:
    return sum(not gpu.unusable for gpu in node.machine.gpus), claims.get(db, node.id, claims.HEALTH)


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


def _harm(db: Connection, node: nodes.Node, attempt: Attempt) -> str | None:
    """What worked under the old agent, and does not under the new. Kept, it would spread over the fleet."""
    gpus, sick = _sight(db, node)
    if sick and attempt.healthy:
        return sick.reason
    if gpus < attempt.gpus:
        return f"{gpus} usable GPUs, where the old one found {attempt.gpus}"
    ready = _ready(db, node.id)
    for id, model in attempt.engines.items():
        # The events outlast a replica's row, and tell a loss from a stop that the planner chose.
        lost = any(each.replica == id for each in events.incidents(db, model, since=attempt.began_at))
        if lost or ready.get(id) is False:
            return f"that replica {id} no longer serves"
    return _slurm_fault(db, node.id) if attempt.slurm_works else None


class _Rolling:
    def __init__(self, db: Connection, roll: Roll) -> None:
        self._db, self._roll, self._stored = db, roll, roll
        self._stops = {stop.node: stop for stop in roll.stops}

    @property
    def stops(self) -> list[Stop]:
        return list(self._stops.values())

    def save(self) -> None:
        if (roll := self._roll.model_copy(update={"stops": self.stops})) != self._stored:
            upgrades.save(self._db, roll)

    def _change(self, **changes: Any) -> None:
        self._roll = self._roll.model_copy(update=changes)

    def _mark(self, node: str, state: Stage, detail: str = "") -> None:
        self._stops[node] = self._stops[node].model_copy(update={"state": state, "detail": detail})

    def _fail(self, node: str, why: str) -> None:
        self._mark(node, "failed", why)
        self._change(attempt=None, failure=self._roll.failure or f"stopped at {node}: {why}")
        events.record(self._db, SYSTEM, f"the upgrade of {node} failed: {why}", node=node)

    def _watch(self, **changes: Any) -> Attempt:
        assert self._roll.attempt is not None
        self._change(attempt=(attempt := self._roll.attempt.model_copy(update=changes)))
        return attempt

    def _turn(self, stop: Stop, doing: str, **more: Any) -> Turn:
        over = sum(each.state not in (*_AHEAD, "trying") for each in self.stops)
        place = f"rack {stop.rack}" if stop.rack else "no rack"
        start = "cancelled, once this has ended: " if self._roll.cancelled_by else ""
        return Turn(generation=0, step=f"{start}{place}: {doing} ({over} of {len(self._stops)} done)", **more)

    def note(self, done: Done) -> None:
        attempt, stop = self._roll.attempt, self._stops.get(done.node)
        if done.do == "fetch" and done.error:
            self._change(failure=done.error)
        elif done.do == "copy" and stop and stop.state == "copying":
            if done.error:
                self._fail(stop.node, f"{done.error}. It still runs {stop.was}")
            else:
                self._mark(stop.node, "copied")
        elif done.error and stop and attempt and done.key == f"{done.do}/{attempt.id}":
            node = nodes.get(self._db, stop.node)
            armed = node and node.machine.trial and node.machine.trial.attempt == attempt.id
            if armed or done.do == "keep":
                # The guard has the last word, and the node's report brings it.
                self._watch(complaint=done.error)
            else:
                self._fail(stop.node, f"{done.error}. It stays on {stop.was}")

    def go_on(self, timings: Timings, now: float) -> Turn:
        self._sort_out_next()
        ahead = [stop for stop in self.stops if stop.state in _AHEAD]
        if self._roll.failure or self._roll.cancelled_by or not ahead:
            return self._end()
        if not (batch := [stop for stop in ahead if stop.state != "waiting"]):
            batch = [stop for stop in ahead[:AT_ONCE] if stop.rack == ahead[0].rack]
            for stop in batch:
                if stop.platform not in self._roll.releases:
                    step = f"preparing the release for {stop.platform}"
                    return Turn(generation=0, do="fetch", key=step, step=step, platform=stop.platform)
            for stop in batch:
                self._mark(stop.node, "copying")
            self._change(batch=self._roll.batch + 1)
        if copying := [stop for stop in batch if self._stops[stop.node].state == "copying"]:
            copies = {stop.node: self._roll.releases[stop.platform] for stop in copying}
            self._grant([stop for stop in self.stops if stop.state in ("copying", "copied")])
            doing, key = f"copying the release to {', '.join(copies)}", f"copy/{self._roll.batch}"
            return self._turn(batch[0], doing, do="copy", key=key, copies=copies, again_in=WHILE_COPYING)
        return self._begin_trial(batch[0], 1, timings, now)

    def _grant(self, stops: list[Stop]) -> None:
        digests = {self._roll.releases[stop.platform].blob.sha256 for stop in stops}
        operations.grant(self._db, UPGRADE.id, [stop.node for stop in stops], digests)

    def _sort_out_next(self) -> None:
        """Each node is judged when its turn comes, so one that is back by then is upgraded too."""
        rack, left = None, 0
        for stop in self.stops:
            if self._roll.failure or self._roll.cancelled_by:
                return
            if stop.state not in _AHEAD:
                continue
            if left and (left == AT_ONCE or stop.rack != rack):
                return
            judged = self._stops[stop.node] = sorted_out(self._db, stop, self._roll.releases)
            if judged.state == "skipped" and self._roll.named:
                self._fail(stop.node, judged.detail)
            elif judged.state in _AHEAD:
                rack, left = stop.rack, left + 1
                if judged.platform != stop.platform:
                    self._mark(stop.node, "waiting")

    def _begin_trial(self, stop: Stop, number: int, timings: Timings, now: float) -> Turn:
        gpus, sick = _sight(self._db, nodes.require(self._db, stop.node))
        ready = _ready(self._db, stop.node)
        attempt = Attempt(
            id=secrets.token_hex(8),
            node=stop.node,
            number=number,
            gpus=gpus,
            healthy=not sick,
            engines={
                each.id: each.model for each in replicas.on_node(self._db, stop.node) if ready.get(each.id)
            },
            slurm_works=_slurm_fault(self._db, stop.node) is None,
            began_at=time.time(),
            looked_at=now,
        )
        self._change(attempt=attempt)
        self._mark(stop.node, "trying")
        turn = self.follow_trial(timings, now)
        assert turn is not None, "a trial that has just begun has not ended"
        return turn

    def follow_trial(self, timings: Timings, now: float) -> Turn | None:
        """None once the trial is over, or if there is none."""
        if (attempt := self._roll.attempt) is None:
            return None
        gap = max(now - attempt.looked_at, 0)
        attempt = self._watch(
            looked_at=now,
            watched=attempt.watched + min(gap, LONGEST_GAP),
            interrupted=attempt.interrupted or gap > LONGEST_GAP,
        )
        stop, node = self._stops[attempt.node], nodes.get(self._db, attempt.node)
        if node is None:
            self._fail(stop.node, "it was removed")
            return None
        release, trial = self._roll.releases[stop.platform], node.machine.trial
        state = trial.state if trial and trial.attempt == attempt.id else None
        if state == "kept":
            self._mark(stop.node, "upgraded")
            self._change(attempt=None)
            events.record(
                self._db, SYSTEM, f"upgraded {node.id} from {stop.was} to {release.name}", node=node.id
            )
            return None
        if trial and state == "undone":
            # With nobody to confirm it, a sound release is rolled back too.
            unfair = trial.cause == "timeout" and attempt.interrupted
            if unfair and attempt.number < MOST_TRIALS and not self._roll.cancelled_by:
                return self._begin_trial(stop, attempt.number + 1, timings, now)
            why = "; ".join(filter(None, [trial.why, attempt.complaint if trial.cause == "timeout" else ""]))
            self._fail(
                node.id, f"{why}. It is rolled back to {trial.old}; see `journalctl -u {AGENT_UNIT}` there"
            )
            return None
        if attempt.watched > 2 * timings.upgrade_trial + timings.lost_after:
            self._fail(
                node.id,
                f"it has not said how its trial ended. Unless it was told to keep the release, it rolls itself "
                f"back to {stop.was}, also after a restart; see `journalctl -u {GUARD_UNIT}` there",
            )
            return None
        switch = Switch(attempt=attempt.id, release=release, patience=timings.upgrade_trial)
        do, doing = "switch", f"restarting the agent of {node.id} on {release.name}"
        if state == "undoing":
            do, doing = "wait", f"{node.id} is rolling back"
        elif state == "trying" and node.machine.release == release.name:
            do, doing = self._judge(node, timings, now)
        key = f"{do}/{attempt.id}"
        return self._turn(stop, doing, do=do, key=key, node=node.id, switch=switch, again_in=LOOK_EVERY)

    def _judge(self, node: nodes.Node, timings: Timings, now: float) -> tuple[str, str]:
        assert self._roll.attempt is not None
        heard_at = min(self._roll.attempt.heard_at or now, now)
        if found := _harm(self._db, node, self._watch(heard_at=heard_at)):
            complaint = self._watch(complaint=f"the new agent reports {found}").complaint
            return "wait", f"{node.id} rolls back unless this clears: {complaint}"
        if node.seen_at < heard_at + timings.upgrade_settle:
            return "wait", f"watching the new agent of {node.id}"
        # Through Temporal, so that the new agent has shown that it takes work as well as reports.
        return "keep", f"telling {node.id} to keep the release"

    def _end(self) -> Turn:
        roll = self._roll
        for stop in self.stops:
            if stop.state in _AHEAD:
                self._mark(stop.node, "waiting", "not reached")
        self._change(source=None)
        counts: Counter[str] = Counter(stop.state for stop in self.stops)
        words = {"current": "had the release already", "skipped": "left out", "waiting": "not reached"}
        tally = [f"{counts['upgraded']} upgraded"]
        tally += [f"{counts[state]} {said}" for state, said in words.items() if counts[state]]
        why = roll.failure or (
            roll.cancelled_by and counts["waiting"] and f"cancelled by {roll.cancelled_by}"
        )
        step = (f"{why}\n" if why else "") + ", ".join(tally)
        return Turn(
            generation=0, do="fail" if why else "end", step=step, cancelled=bool(why) and not roll.failure
        )
