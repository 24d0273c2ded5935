"""Plans on a snapshot, and writes the plan back.

If the fleet's revision is still the snapshot's, all of the plan is written. On a busy fleet it seldom is, so then
each start and stop is written whose own model and nodes are as the planner saw them. The next plan does the rest.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control import installs
from llmgw.control.planning import fleet
from llmgw.placement import planner
from llmgw.placement.rejections import in_words
from llmgw.proto import slurm
from llmgw.proto.fleet import Fleet, Node, Plan, Replica, Stop, Unplaced
from llmgw.store import claims, models, operations, power_budgets, replica_plans, replicas, routes


@dataclass(frozen=True)
class Proposal:
    """A plan that has yet to be written, with what it was made from."""

    revision: int
    seen: Fleet
    stored: dict[str, models.Model]
    plan: Plan
    placements: dict[str, models.Placement]
    """Those that differ from what is stored."""
    undecided: frozenset[str] = frozenset()
    """Replicas on their way out of which the plan no longer speaks. What is stored of them stays."""


def propose(db: Connection, config: ServerConfig, now: float) -> Proposal:
    seen, stored = fleet.snapshot(db, config), {model.name: model for model in models.every(db)}
    plan = planner.plan(seen, now)
    unplaced = defaultdict(list)
    for entry in plan.unplaced:
        unplaced[entry.model].append(entry)
    placements = {name: _placement(db, unplaced[name]) for name in stored}
    changed = {name: each for name, each in placements.items() if each != stored[name].placement}
    return Proposal(operations.revision(db), seen, stored, plan, changed)


def _placement(db: Connection, unplaced: list[Unplaced]) -> models.Placement:
    if not unplaced:
        return models.Placement()
    return models.Placement(
        unplaced=len(unplaced),
        why=in_words(unplaced[-1].rejections) + _failed_install(db, unplaced[-1]),
        waits=any(entry.waits for entry in unplaced),
        needs_consent=any(entry.needs_consent for entry in unplaced),
    )


def _failed_install(db: Connection, entry: Unplaced) -> str:
    """The planner knows only that a node lacks the engine."""
    lacking = any(rejection.rule == "engine" for rejection in entry.rejections)
    failed = [each for each in installs.by_id(db).values() if each.state == "failed"] if lacking else []
    return f" ({failed[-1].step})" if failed else ""


def commit(db: Connection, proposal: Proposal) -> bool:
    """False if the fleet has changed since the snapshot, and so needs another plan."""
    current = operations.revision(db) == proposal.revision
    if current:
        _write(db, proposal)
    elif not _room_was_taken(db, proposal.seen):
        _write(db, _still_valid(db, proposal))
    return current


def _write(db: Connection, proposal: Proposal) -> None:
    plan = proposal.plan
    making_room = replicas.among(db, [stop.replica for stop in plan.stop if stop.cause == "update"])
    for name in {replica.model for replica in making_room.values()}:
        models.set_made_room(db, name, True)
    replica_plans.stop_all(db, {stop.replica: stop.reason for stop in plan.stop})
    replicas.reserve_all(db, {replicas.new_id(start.model): start for start in plan.start})
    for name in {start.model for start in plan.start}:
        models.set_made_room(db, name, False)
    replica_plans.set_leaving(db, plan.leaving, proposal.undecided)
    for name, placement in proposal.placements.items():
        models.set_placement(db, name, placement)
    if proposal.placements:
        # Whether requests should wait for a model depends on them.
        routes.changed(db)


def _room_was_taken(db: Connection, seen: Fleet) -> bool:
    """By another plan, a lend or a new power budget. Each can concern nodes that have not changed themselves."""
    if any(seen.facility.budgets.get(domain) != watts for domain, watts in power_budgets.stored(db).items()):
        return True
    if replicas.reserved_ids(db) - {replica.id for replica in seen.replicas}:
        return True
    lent = {node.id for node in seen.nodes if node.lent}
    return bool(seen.facility.budgets) and not lent.issuperset(claims.nodes_of(db, slurm.OWNER))


def _outline(node: Node | None) -> object:
    """Without the load, which changes all the time and raises no revision."""
    return node and (node.labels, node.claims, node.silent, node.serve, [gpu.index for gpu in node.gpus])


def _still_valid(db: Connection, proposal: Proposal) -> Proposal:
    """Reads only the models and the nodes that the plan names."""
    plan, seen = proposal.plan, proposal.seen
    nodes, by_id = {node.id: node for node in seen.nodes}, {replica.id: replica for replica in seen.replicas}

    going = [by_id[each.replica] for each in plan.stop] + [by_id[each.replica] for each in plan.leaving]
    named = {shard.node for replica in going for shard in replica.shards}
    nodes_now = fleet.nodes_now(db, named | {shard.node for start in plan.start for shard in start.shards})
    replicas_now = fleet.replicas_now(db, [stop.replica for stop in plan.stop])
    counted_on = defaultdict(set)
    for old in seen.replicas:
        if old.phase == "serving" and old.answers and not old.restarting:
            counted_on[old.model].add(old.id)

    @cache
    def same_node(id: str) -> bool:
        return _outline(nodes.get(id)) == _outline(nodes_now.get(id))

    @cache
    def same_model(name: str) -> bool:
        then, now = proposal.stored.get(name), models.get(db, name)
        return (then and (then.updated_at, then.wanted)) == (now and (now.updated_at, now.wanted))

    def same_intent(replica: Replica) -> bool:
        return same_model(replica.model) and all(same_node(shard.node) for shard in replica.shards)

    @cache
    def none_fell_out(model: str) -> bool:
        """The planner has counted on each replica that took requests."""
        now = replicas.of_model(db, model)
        up = {each.id for each in now if each.phase == "serving" and each.answers and each.loaded}
        return counted_on[model] <= up

    def may_stop(stop: Stop) -> bool:
        replica = by_id[stop.replica]
        unchanged = same_intent(replica) and replicas_now.get(replica.id) == replica
        return unchanged and none_fell_out(replica.model)

    stops = [stop for stop in plan.stop if may_stop(stop)]
    leaving = [each for each in plan.leaving if same_intent(by_id[each.replica])]
    starts = [
        start
        for start in plan.start
        if same_model(start.model) and all(same_node(shard.node) for shard in start.shards)
    ]
    # These make room together, for a replica that waits or a drain's replacement, so all of them go or none does.
    evictions = {stop for stop in plan.stop if stop.cause in ("preempted", "update")}
    still_needed = len(leaving) == len(plan.leaving) and all(
        same_model(each.model) for each in plan.unplaced if each.waits
    )
    if not (still_needed and evictions.issubset(stops)):
        stops = [stop for stop in stops if stop not in evictions]
    return replace(
        proposal,
        plan=replace(plan, start=tuple(starts), stop=tuple(stops), leaving=tuple(leaving)),
        placements={name: each for name, each in proposal.placements.items() if same_model(name)},
        undecided=frozenset(each.replica for each in plan.leaving) - {each.replica for each in leaving},
    )
