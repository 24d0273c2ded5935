"""One round: an operation begins, faults overlap in it, and the cluster must become whole again."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.chaos import faults, invariants
from tests.chaos.invariants import HOLDS, OPERATIONS, OWNERS, SIGHT
from tests.chaos.site import SERVED

PATIENCE = 240.0
"""For recovery. It only keeps a cluster that is stuck from hanging the run."""
LASTING = ("Reconcile", "Facility", "Replica", "HoldDomain", "SlurmCluster", "SlurmHandover", "SlurmAuto")
"""These workflows run for as long as their subject is there."""


class Stuck(Exception):
    pass


def unrest(watch, operation=None):
    """What keeps the cluster from being whole, as pairs of an invariant and evidence."""
    ask = watch.site.command
    found = []
    if operation:
        view = ask(f"/operations/{operation.id}")
        if operation.goes_on_after(view):
            return [(OPERATIONS, f"{operation.id} had failed: {view['step']}")]
        if view["state"] != "done":
            parts = "".join(f"; {part['id']}: {part['step']}" for part in view["parts"])
            return [(OPERATIONS, f"{operation.id} is {view['state']}: {view['step']}{parts}")]
        censuses = watch.count_hosts()
        watch.check(HOLDS, invariants.left_behind(censuses, operation.nodes))
        found += [(OPERATIONS, words) for words in operation.unfinished(censuses)]
    look, censuses = watch.look(ask), watch.count_hosts()
    found += [(OWNERS, words) for words in invariants.disagreements(look, censuses)]
    waits = [
        f"{o['id']}: {o['step']}"
        for o in look.operations
        if o["state"] == "running" and o["kind"] not in LASTING
    ]
    waits += [f"{r['id']} is {r['state']}: {r['detail']}" for r in look.replicas if r["state"] != "serving"]
    for node in look.nodes:
        if node["state"] in ("unreachable", "lost") or any(c["owner"] == "health" for c in node["claims"]):
            waits.append(f"{node['id']} is {node['state']}: {node['claims']}")
    for model, wanted in (SERVED | {"bait": operation.bait if operation else 0}).items():
        if (count := sum(replica["model"] == model for replica in look.replicas)) != wanted:
            waits.append(f"{model} has {count} replicas of {wanted}")
    healthy = {engine.model for engine in watch.healthy}
    waits += [f"{model} has no healthy replica" for model in SERVED if model not in healthy]
    return found + [(OPERATIONS, words) for words in waits]


def settle(watch, operation=None, patience=PATIENCE):
    began, told = time.monotonic(), 0
    while found := unrest(watch, operation):
        assert not watch.errors, watch.errors[0]
        waited = time.monotonic() - began
        if waited > patience:
            for invariant, words in found:
                watch.check(invariant, [f"{patience:g} s after the last fault, {words}"])
            for each in watch.site.command("/operations"):
                if each["state"] == "running":
                    watch.say(f"  {each['id']}: {watch.site.command('/operations/' + each['id'])['step']}")
            raise Stuck
        if waited > told + 20:
            told = waited
            watch.say(f"  waiting: {'; '.join(words for _, words in found)}")
        time.sleep(1)


class Round:
    def __init__(self, watch, operation, dice, longest=1.0):
        self.watch, self.site, self.operation, self.dice = watch, watch.site, operation, dice
        self.longest = longest
        """The share of each fault's longest time that it may last."""
        self.log, self._active = [], []

    def play(self, kinds, at_most, node=None):
        """Yields the kind of each fault that met the operation under way."""
        watch, dice = self.watch, self.dice
        watch.harmed = frozenset()
        busy = [each.node for each in watch.count_hosts() if each.replicas]
        self.node = node or busy[int(dice.random() * len(busy))]
        self.operation.begin(self.node)
        watch.say(f"  {self.operation.id} is acknowledged")
        with ThreadPoolExecutor(at_most) as pool:
            healing, pause = [], dice.uniform(0, 2)
            for kind in kinds:
                time.sleep(pause)
                share, pick, pause = dice.random() * self.longest, dice.random(), 0
                censuses = watch.count_hosts()
                if len(healing) == at_most or not self.operation.under_way(censuses):
                    break
                if (target := self._aim(kind, censuses, pick)) and (undo := self._strike(kind, target)):
                    counts = self.operation.under_way(watch.count_hosts())
                    seconds = faults.lasts(kind, share)
                    healing.append(pool.submit(self._heal, undo, seconds))
                    self.log.append(f"{kind} ({target.name}{f', {target.nodes}' * (kind == faults.BLIND)})")
                    watch.say(
                        f"  {self.log[-1]} for {seconds:.1f} s{'' if counts else ', too late to count'}"
                    )
                    if counts:
                        yield kind
                    pause = dice.uniform(0, 1)
            for each in healing:
                each.result()
        watch.say("  the faults are over")
        settle(watch, self.operation)
        watch.withdraw_promises()
        self.operation.end()

    def _aim(self, kind, censuses, pick):
        """It spares `chat` one healthy replica, so that its requests have no excuse. `batch` gets no mercy."""
        active = list(self._active)
        off = {node for t in active if t.name.startswith("the power") for node in t.nodes}
        healthy = {engine.replica for engine in self.watch.healthy if engine.model == "chat"}
        healthy -= {replica for target in active for replica in target.stops}
        free = [
            target
            for target in faults.targets(self.site, kind, [c for c in censuses if c.node not in off])
            if target.name not in {each.name for each in active}
            and not (healthy and healthy <= set(target.stops))
        ]
        # Those that the operation is working on come up three times as often.
        serving = {engine.replica for engine in self.watch.healthy}
        involved = {self.node, *self.operation.nodes, *(c.node for c in censuses if c.replicas - serving)}
        free += 2 * [target for target in free if involved.intersection(target.nodes)]
        return free[int(pick * len(free))] if free else None

    def _strike(self, kind, target):
        watch = self.watch
        with ExitStack() as undo:
            self._active.append(target)
            undo.callback(self._active.remove, target)
            watch.harm(target.stops)
            if target.whole_node:
                watch.cut.append(target.nodes[0])
                undo.callback(watch.cut.remove, target.nodes[0])
            try:
                undo.enter_context(target.harm())
            except faults.Missed:
                return None
            if kind == faults.BLIND:
                undo.callback(self.check_sight, self.staying())
            return undo.pop_all()

    def staying(self):
        nodes = {engine: each.node for each in self.watch.count_hosts() for engine in each.of("engine")}
        return [e for e in self.watch.healthy if e in nodes and not self.operation.leaving(e, nodes[e])]

    def check_sight(self, before):
        self.watch.check(
            SIGHT, invariants.stopped_unseen(before, self.watch.count_hosts(), self.watch.harmed)
        )

    def _heal(self, undo, seconds):
        with undo:
            time.sleep(seconds)
