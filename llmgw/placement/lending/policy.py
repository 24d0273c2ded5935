"""`decide`: what to lend, what to take back and what slack to give up. It keeps nothing between calls.

It does not flap. A lend must leave room for the recent peak and more than the spare, while a take-back waits until
the present load lacks room, and no lend follows one at once. A node must stay unwanted for a while before it returns
by itself. And a job that did not start on the nodes that it got is passed over, for longer each time.
"""

from dataclasses import dataclass

from llmgw.placement.lending import recall
from llmgw.placement.lending.lend import Lender
from llmgw.placement.lending.room import Room
from llmgw.placement.lending.situation import Situation
from llmgw.proto.slurm_auto import AutoMemory, Decision, Pause
from llmgw.slurm.demand import Demand
from llmgw.util.readable import count, format_duration

IDLE_AFTER = 120.0
"""A node that no job runs on or waits for comes back after this long."""
START_WITHIN = 600.0
"""A node also comes back if the job that seems to fit it has not started after this long."""
LATE_AFTER = 120.0
"""Beyond the notice. The models no longer count on a node that is not back by then."""
SHORTEST_CALM = 30.0
"""After a take-back for room, nothing is lent for this long, or for the models' longest `down_after`."""
FIRST_PAUSE = 600.0
LONGEST_PAUSE = 4 * 3600.0


@dataclass(frozen=True)
class Verdict:
    """The policy's result."""

    decisions: list[Decision]
    shrink: dict[str, int]
    """The new size of each model whose slack must go."""
    memory: AutoMemory
    """For the next call."""
    detail: str

    @property
    def lent(self) -> list[str]:
        return [node for decision in self.decisions if decision.action == "lend" for node in decision.nodes]


def decide(seen: Situation, memory: AutoMemory) -> Verdict:
    now, room = seen.now, Room(seen)
    memory = _brought_up_to_date(seen, memory)
    returning = {node for node in memory.recalled_at if _returns_soon(seen, memory, node)}
    away = {node.id for node in seen.fleet.nodes if node.lent} - returning
    late = {node for node in memory.recalled_at if node in away and not seen.nodes[node].silent}

    if recalls := recall.choose(seen, room, away, late):
        recalled = [node for decision in recalls for node in decision.nodes]
        memory.recalled_at.update(dict.fromkeys(recalled, now))
        memory = memory.model_copy(update={"short_at": now})
        shrink = _slack(seen, room, away.difference(recalled))
        return Verdict(recalls, shrink, memory, recalls[0].reason)
    if seen.unknown:
        return Verdict([], {}, memory, f"nothing is lent, and no idle node returns, while {seen.unknown}")

    waiting = [job for job in seen.queue.waiting if not _paused(memory.passed_over.get(job.first), now)]
    open_to_jobs = [n for n, m in seen.members.items() if m.phase in ("lending", "lent") and seen.is_fit(n)]
    demand = Demand(seen.queue.model_copy(update={"waiting": waiting}), open_to_jobs)
    if returns := _unwanted(seen, memory, demand.used()):
        return Verdict(returns, {}, memory, returns[0].reason)

    lender = Lender(seen, room, away)
    calm = max([SHORTEST_CALM, *(scaled.down_after for scaled in seen.scaled.values())])
    if waiting and memory.short_at is not None and 0 <= now - memory.short_at < calm:
        lender.obstacle = f"the models have lacked room within the last {format_duration(calm)}"
    elif waiting:
        lender.lend(demand, _candidates(seen, memory, late))
    for decision, match in lender.lends:
        memory.lent_for.update(dict.fromkeys(decision.nodes, match.job.first))
    lends = [decision for decision, _ in lender.lends]
    has_loans = lends or any(member.by_demand for member in seen.members.values())
    shrink = _slack(seen, room, lender.away) if has_loans else {}
    return Verdict(lends, shrink, memory, _in_words(seen, len(waiting), demand, lender))


def _brought_up_to_date(seen: Situation, memory: AutoMemory) -> AutoMemory:
    """A copy, without what has lapsed. A time in the future is from before the clock went back."""
    now, members = seen.now, seen.members
    lent = {node for node, each in members.items() if each.by_demand and each.phase in ("lending", "lent")}
    reclaiming = [node for node, member in members.items() if member.phase == "reclaiming"]

    def recent(pauses: dict[str, Pause]) -> dict[str, Pause]:
        return {name: each for name, each in pauses.items() if 0 <= now - each.since < 2 * LONGEST_PAUSE}

    # Time in which a demand was unknown does not count as idle.
    idle = {} if seen.unknown else memory.idle_since
    return AutoMemory(
        recalled_at={node: min(memory.recalled_at.get(node, now), now) for node in reclaiming},
        idle_since={node: min(since, now) for node, since in idle.items() if node in lent},
        lent_for={
            node: job for node, job in memory.lent_for.items() if node in lent and node not in seen.jobs
        },
        passed_over=recent(memory.passed_over),
        stuck=recent(memory.stuck),
        short_at=memory.short_at,
    )


def _returns_soon(seen: Situation, memory: AutoMemory, node: str) -> bool:
    if seen.nodes[node].silent:
        return False
    if seen.queue.error:
        # The controller may be down. No other node would then come back any sooner.
        return True
    if seen.now - memory.recalled_at[node] > seen.settings.notice + LATE_AFTER:
        return False
    if seen.members[node].has_notice:
        return not seen.must_wait_for_jobs(node)
    return node not in seen.jobs


def _paused(pause: Pause | None, now: float) -> bool:
    return pause is not None and now < pause.since + pause.seconds


def _longer(pause: Pause | None, now: float) -> Pause:
    if pause and _paused(pause, now):
        return pause
    return Pause(since=now, seconds=min(2 * pause.seconds, LONGEST_PAUSE) if pause else FIRST_PAUSE)


def _unwanted(seen: Situation, memory: AutoMemory, used: set[str]) -> list[Decision]:
    """The lent nodes that are of no use to Slurm. It notes in `memory` since when, and what to pass over."""
    now, reasons = seen.now, {}
    ours = {node: member for node, member in seen.members.items() if member.by_demand}
    # The nodes of one job wait for the last of them to be emptied.
    emptying = {shard.node for replica in seen.fleet.replicas for shard in replica.shards}.intersection(ours)
    incomplete = {memory.lent_for.get(node) for node in emptying}
    for node, member in ours.items():
        job = memory.lent_for.get(node)
        if member.phase == "reclaiming":
            continue
        if member.stuck:
            memory.stuck[node] = _longer(memory.stuck.get(node), now)
            reasons[node] = f"a replica cannot leave it: {member.stuck}"
        elif node in seen.jobs or (node in used and job is not None and job in incomplete):
            memory.idle_since.pop(node, None)
        elif (idle := now - memory.idle_since.setdefault(node, now)) >= IDLE_AFTER and node not in used:
            reasons[node] = f"no job has run on it or waited for it for {format_duration(idle)}"
        elif idle >= IDLE_AFTER and member.phase == "lending" and node not in emptying:
            memory.stuck[node] = _longer(memory.stuck.get(node), now)
            reasons[node] = f"it has not opened to jobs in {format_duration(idle)}"
        elif idle >= START_WITHIN:
            reasons[node] = f"Slurm has started no job on it for {format_duration(idle)}"
            if job is not None:
                pause = memory.passed_over[job] = _longer(memory.passed_over.get(job), now)
                reasons[node] += f", so job {job} is passed over for {format_duration(pause.seconds)}"
    return [Decision(at=now, action="return", nodes=[node], reason=why) for node, why in reasons.items()]


def _candidates(seen: Situation, memory: AutoMemory, late: set[str]) -> list[str]:
    """A node that waits long for its last job can be lent again, once the models no longer need it."""
    return [
        node
        for node, member in seen.members.items()
        if not member.off_limits and not _paused(memory.stuck.get(node), seen.now)
        if member.phase == "llmgw" or (member.by_demand and node in late and node in seen.jobs)
    ]


def _slack(seen: Situation, room: Room, away: set[str]) -> dict[str, int]:
    """The scaler's slack counts as spare, so it goes when its GPUs are wanted, and not before."""
    if seen.unknown:
        return {}
    sizes = {model.name: room.size(model, "trimmed") for model in seen.fleet.models}
    smaller = {
        model.name: sizes[model.name] for model in seen.fleet.models if sizes[model.name] < model.replicas
    }
    # It is quicker to stop a replica that is not needed than to move it.
    must_move = {r.model for r in seen.fleet.replicas if any(shard.node in away for shard in r.shards)}
    unplaced = room.without(away, "present").unplaced if smaller else {}
    if unplaced and unplaced != room.without(away, "trimmed").unplaced:
        return smaller
    return {name: size for name, size in smaller.items() if name in must_move}


def _in_words(seen: Situation, kinds: int, demand: Demand, lender: Lender) -> str:
    if lender.obstacle:
        return f"no more nodes are lent: {lender.obstacle}"
    if not seen.queue.waiting:
        others = f"; no node would help the {count(seen.queue.pending, 'pending job')}"
        return "no job waits for a node" + (others if seen.queue.pending else "")
    if not kinds:
        return "the waiting jobs are passed over, since Slurm did not start them on the nodes that they got"
    unlent = [node for node, member in seen.members.items() if member.phase == "llmgw"]
    if match := next(iter(demand.matches(unlent)), None):
        why = [f"{node}: {off}" for node in match.nodes if (off := seen.members[node].off_limits)]
        example = f" ({why[0]})" if why else ""
        return f"job {match.job.first} fits only nodes that cannot be lent now{example}"
    return "every node that a waiting job fits is lent"
