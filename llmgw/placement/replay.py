"""`plan --replay`: the real scaler, planner and lending policy, run over a recorded load.

Slurm has an endless queue of one-node jobs of an hour, and each job uses all of its notice. Nothing here looks at
the load ahead of the simulated time, except to score the result.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from math import ceil

from llmgw.placement import dry_run, planner, scaling
from llmgw.placement.lending import need, policy
from llmgw.placement.lending.situation import Member, Scaled, Situation
from llmgw.placement.replay_score import JOB_TIME, score
from llmgw.proto.fleet import Claim, Fleet, Model, Node, Replica
from llmgw.proto.models import ModelSpec, ReplicaRange
from llmgw.proto.slurm import OWNER
from llmgw.proto.slurm_auto import AutoMemory, AutoSettings, Decision, Loan, RecordedLoad, Replay
from llmgw.proto.slurm_queue import Queue, Running, SlurmNode, Waiting
from llmgw.proto.traffic import Peak, Trend
from llmgw.util.errors import BadInput, did_you_mean

STEP = 10
"""Seconds between two looks at the load."""
LOOK_EVERY = 300
"""The policy decides at least this often, and whenever something that it reads has changed."""
_ENDLESS = [Waiting(count=10**6, first="next", gpus_per_node=1, exclusive=True)]


def replay(
    fleet: Fleet, specs: Mapping[str, ModelSpec], load: RecordedLoad, settings: AutoSettings, load_time: float
) -> Replay:
    known = [node.id for node in fleet.nodes]
    for node in settings.nodes or ():
        if node not in known:
            raise BadInput(f"the fleet has no node {node!r}{did_you_mean(node, known)}")
    cluster, minutes = None, []
    for now, requests in _interpolated(load):
        cluster = cluster or _Cluster(fleet, specs, settings, load_time, requests)
        cluster.step(now, requests)
        if now % 60 == 0:
            minutes.append((requests, cluster.gpus_reserved()))
    return score(fleet, specs, load, cluster.loans if cluster else [], minutes, settings.notice, load_time)


def _interpolated(load: RecordedLoad) -> Iterator[tuple[int, dict[str, float]]]:
    """Each step's seconds after the first row, and its load."""
    times, row = load.times, 0
    for now in range(0, int(times[-1] - times[0]) + 1, STEP):
        while row + 2 < len(times) and times[row + 1] <= times[0] + now:
            row += 1
        after = min(row + 1, len(times) - 1)
        part = (times[0] + now - times[row]) / (times[after] - times[row]) if after > row else 0
        yield now, {name: at[row] + (at[after] - at[row]) * part for name, at in load.models.items()}


@dataclass
class _Scaler:
    """What the server keeps of one model that scales on its load."""

    limits: ReplicaRange
    least: int
    target: int
    peaks: list[Peak]
    trend: Trend | None = None


class _Cluster:
    """Carries out plans and lending decisions, with the delays of loading and of the notice."""

    def __init__(
        self,
        fleet: Fleet,
        specs: Mapping[str, ModelSpec],
        settings: AutoSettings,
        load_time: float,
        requests: Mapping[str, float],
    ) -> None:
        self._settings, self._load_time = settings, load_time
        self._scalers: dict[str, _Scaler] = {}
        self._models: dict[str, Model] = {}
        for model in fleet.models:
            spec, size = specs[model.name], model.replicas
            if limits := spec.range:
                target = need.target_of(model, spec, limits)
                self._scalers[model.name] = _Scaler(limits, spec.wanted, target, [])
                size = need.replicas_needed(model, spec, limits, requests.get(model.name, 0))
            self._models[model.name] = replace(model, replicas=size, failures=(), fallback=None)
        # It starts as a cluster that has settled on the first row's load, with nothing lent.
        self._nodes = {node.id: _unlent(node) for node in fleet.nodes}
        self._replicas = {each.id: replace(each, created_at=0) for each in fleet.replicas}
        self._base = fleet
        self._base = dry_run.filled(self._fleet(), 0)
        self._replicas = {each.id: replace(each, created_at=0) for each in self._base.replicas}
        self._members = {
            node.id: Member() for node in fleet.nodes if settings.nodes is None or node.id in settings.nodes
        }
        self._slurm_nodes = {id: SlurmNode(gpus={"": len(self._nodes[id].gpus)}) for id in self._members}
        self.loans: list[Loan] = []
        self._open_loans: dict[str, int] = {}
        self._reasons: dict[str, str] = {}
        self._loaded_at: dict[str, float] = {}
        self._back_at: dict[str, float] = {}
        self._memory = AutoMemory()
        self._scaled: dict[str, Scaled] = {}
        self._numbers = count()
        self._must_plan, self._decide_at = False, 0.0

    def _fleet(self) -> Fleet:
        return replace(
            self._base,
            nodes=tuple(self._nodes.values()),
            models=tuple(self._models.values()),
            replicas=tuple(self._replicas.values()),
        )

    def gpus_reserved(self) -> int:
        return len({(s.node, gpu) for each in self._replicas.values() for s in each.shards for gpu in s.gpus})

    def step(self, now: float, requests: Mapping[str, float]) -> None:
        self._finish_waits(now)
        self._scale(now, requests)
        self._plan(now)
        if self._decide_at <= now:
            self._decide(now)
            self._plan(now)

    def _finish_waits(self, now: float) -> None:
        for id in [id for id, at in self._loaded_at.items() if at <= now]:
            self._replicas[id] = replace(self._replicas[id], phase="serving")
            del self._loaded_at[id]
            self._must_plan |= any(member.phase == "lending" for member in self._members.values())
        for node in [node for node, at in self._back_at.items() if at <= now]:
            del self._back_at[node]
            self._give_back(node)

    def _scale(self, now: float, requests: Mapping[str, float]) -> None:
        loading = {self._replicas[id].model for id in self._loaded_at}
        for name, scaler in self._scalers.items():
            load, size = ceil(requests.get(name, 0)), self._models[name].replicas
            seen = scaling.Situation(
                scaler.limits, scaler.least, size, scaler.target, load, 0, name in loading
            )
            decision = scaling.decide(seen, scaler.trend, now)
            scaler.trend = decision.trend
            if decision.replicas != size:
                self._resize(name, decision.replicas)
            scaler.peaks = need.with_peak(scaler.peaks, scaling.in_use(seen, decision), scaler.limits, now)
            scaled = Scaled(
                need.highest(scaler.peaks, scaler.limits, now), scaler.limits.max, scaler.limits.down_after
            )
            if scaled != self._scaled.get(name):
                self._scaled[name], self._decide_at = scaled, now

    def _resize(self, name: str, size: int) -> None:
        self._models[name] = replace(self._models[name], replicas=size)
        self._scalers[name].trend = None
        self._must_plan = True

    def _plan(self, now: float) -> None:
        while self._must_plan:
            plan = planner.plan(self._fleet(), now)
            for stop in plan.stop:
                del self._replicas[stop.replica]
                self._loaded_at.pop(stop.replica, None)
            for start in plan.start:
                id = f" replay {next(self._numbers)}"
                self._replicas[id] = Replica(
                    id, start.model, start.version, start.profile, start.shards, "starting", now
                )
                self._loaded_at[id] = now + self._load_time
            self._must_plan = bool(plan.stop and (plan.unplaced or plan.leaving))
            stuck = {
                s.node: e.why for e in plan.leaving if e.blocked for s in self._replicas[e.replica].shards
            }
            self._follow_lends(now, stuck)
            if plan.unplaced:
                self._decide_at = now

    def _follow_lends(self, now: float, stuck: Mapping[str, str]) -> None:
        in_use = {shard.node for replica in self._replicas.values() for shard in replica.shards}
        for node in [node for node, member in self._members.items() if member.phase == "lending"]:
            if node not in in_use:
                self._enter(node, Member("lent", by_demand=True), Claim(OWNER))
                self._open_loans[node] = len(self.loans)
                self.loans.append(Loan(node=node, lent_at=now, recalled_at=None, reason=self._reasons[node]))
                self._decide_at = now
            elif node in stuck:
                self._members[node] = replace(self._members[node], stuck=stuck[node])
                self._decide_at = now

    def _decide(self, now: float) -> None:
        running = [self._job_on(self.loans[index], now) for index in self._open_loans.values()]
        queue = Queue(pending=10**6, waiting=_ENDLESS, running=running, nodes=self._slurm_nodes)
        seen = Situation(now, self._settings, self._fleet(), self._members, queue, self._scaled)
        verdict = policy.decide(seen, self._memory)
        self._memory = verdict.memory
        self._decide_at = now + LOOK_EVERY
        for name, size in verdict.shrink.items():
            self._resize(name, size)
        for decision in verdict.decisions:
            for node in decision.nodes:
                self._carry_out(decision, node)

    def _job_on(self, loan: Loan, now: float) -> Running:
        started_at = now - (now - loan.lent_at) % JOB_TIME
        gpus = len(self._nodes[loan.node].gpus)
        return Running(id=loan.node, nodes=[loan.node], gpus=gpus, started_at=started_at)

    def _carry_out(self, decision: Decision, node: str) -> None:
        if decision.action == "lend":
            self._reasons[node] = decision.reason
            self._enter(node, Member("lending", by_demand=True), Claim(OWNER, "drain", keeps="all"))
            self._must_plan = True
        elif (index := self._open_loans.pop(node, None)) is None:
            self._give_back(node)
        else:
            recalled = {"recalled_at": decision.at, "recall_reason": decision.reason}
            self.loans[index] = self.loans[index].model_copy(update=recalled)
            self._enter(node, Member("reclaiming", by_demand=True, has_notice=True), Claim(OWNER))
            self._back_at[node] = decision.at + self._settings.notice

    def _enter(self, node: str, member: Member, claim: Claim) -> None:
        unlent = _unlent(self._nodes[node])
        self._nodes[node] = replace(unlent, lent=True, claims=(*unlent.claims, claim))
        self._members[node] = member

    def _give_back(self, node: str) -> None:
        self._nodes[node], self._members[node] = _unlent(self._nodes[node]), Member()
        self._must_plan = True


def _unlent(node: Node) -> Node:
    return replace(node, lent=False, claims=tuple(claim for claim in node.claims if claim.owner != OWNER))
