"""Which faults come during which operation, and the count of those that did."""

import random
from collections import Counter

from tests.chaos.faults import KINDS
from tests.chaos.operations import OPERATIONS

GROUPS = {
    "drain": ["drain"],
    "hold": ["hold"],
    "lend": ["lend", "reclaim"],
    "auto": ["auto-lend", "auto-recall"],
    "rollout": ["rollout"],
    "roll": ["roll"],
    "stage": ["stage"],
}


class Schedule:
    def __init__(self, seed, faults, groups=tuple(GROUPS)):
        self.seed, self.wanted = seed, faults
        self.groups = [GROUPS[name] for name in groups]
        self.operations = [operation for group in self.groups for operation in group]
        self.done = Counter()
        """By kind and operation."""

    def total(self, kind=None, operation=None):
        return sum(n for (k, o), n in self.done.items() if kind in (None, k) and operation in (None, o))

    def _gaps(self, operation):
        """A run that is long enough owes each kind during each operation, and a shorter one each kind."""
        if self.wanted >= len(KINDS) * len(self.operations):
            return [kind for kind in KINDS if not self.done[kind, operation]]
        return [kind for kind in KINDS if not self.total(kind)] if self.wanted >= len(KINDS) else []

    def wants(self, operation):
        return self.total() < self.wanted or bool(self._gaps(operation))

    def rounds(self):
        """Each is an operation and the dice for it, which depend on the seed and the round's number alone."""
        number, order = 0, random.Random(self.seed)
        while any(map(self.wants, self.operations)):
            for group in order.sample(self.groups, len(self.groups)):
                for operation in group if any(map(self.wants, group)) else ():
                    number += 1
                    yield number, operation, random.Random(f"{self.seed}/{number}")

    def kinds(self, operation, dice):
        """The rarest first. A fault that misses its operation is not counted, and so comes up again."""
        shuffled = dice.sample(KINDS, len(KINDS))
        if self.total() >= self.wanted:
            return [kind for kind in shuffled if kind in self._gaps(operation)]
        return sorted(shuffled, key=lambda kind: (self.done[kind, operation], self.total(kind)))

    def table(self):
        rows = [
            ["Fault", *(name.capitalize() for name in OPERATIONS), "All"],
            ["---"] * (len(OPERATIONS) + 2),
        ]
        for kind in (*KINDS, None):
            counts = [self.total(kind, operation) for operation in (*OPERATIONS, None)]
            rows.append([kind[0].upper() + kind[1:] if kind else "All", *map(str, counts)])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
