"""What a worker knows of the tokens that each group, account and key has spent."""

import asyncio
import time
from collections.abc import Iterable

from llmgw.gateway.ledger_file import Saved
from llmgw.gateway.shared import Shared, hash_of
from llmgw.proto.budgets import PERIODS, ClusterCount, KeyBudget, is_over, period_name, renewal
from llmgw.proto.groups import Period

DAY = 86400.0


class Balance:
    """One payer's tokens in one period, at this gateway and at the others."""

    __slots__ = (
        "line",
        "others",
        "others_held",
        "own_at_least",
        "payer",
        "period",
        "row",
        "saved",
        "stored",
        "waiting",
    )

    def __init__(self, period: str, payer: str) -> None:
        self.period, self.payer = period, payer
        self.others = self.others_held = 0
        self.stored = 0
        """As much of this gateway's own count as a server has confirmed."""
        self.saved = 0
        """And as much as this worker has put on the disk."""
        self.row = 0
        """Of the own count in the shared memory, once a request has needed it."""
        self.own_at_least = 0
        """The own count until then."""
        self.waiting = 0
        self.line: asyncio.Lock | None = None
        """Gives the requests that wait for room their turns."""


class Ledger:
    """Holds the balances, and notes which of them the disk and the server have yet to hear of.

    A gateway's own count only rises within a period. So the highest of what its memory, its disk and a server say
    is right, whichever of them has been restarted or restored. A row in the shared memory has what each worker's open
    requests hold, and then what each worker has spent.
    """

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._balances: dict[tuple[str, str], Balance] = {}
        self._in_force: dict[Period, dict[str, Balance]] = {}
        self.today = self.tomorrow = 0.0
        """When they begin."""
        self.renewals: dict[Period, float] = {}
        self.gateways = 0
        """How many share what is left. It is 0 until a server or the disk has given every count."""
        self.connected = True
        """Or it has yet to try."""
        self.unsaved: set[Balance] = set()
        self.untold: set[Balance] = set()
        self.save_soon, self.tell_soon = asyncio.Event(), asyncio.Event()

    def begin_day(self, now: float) -> None:
        """Call it when `now` is not between `today` and `tomorrow`."""
        self.renewals = {period: renewal(period, now) for period in PERIODS}
        self.today, self.tomorrow = self.renewals["day"] - DAY, self.renewals["day"]
        self._in_force = {period: {} for period in PERIODS}

    def in_force(self, budget: KeyBudget) -> Balance:
        return self._in_force[budget.period].get(budget.payer) or self._share(budget)

    def _balance(self, period: str, payer: str) -> Balance:
        name = period, payer
        return self._balances.get(name) or self._balances.setdefault(name, Balance(period, payer))

    def _share(self, budget: KeyBudget) -> Balance:
        balance, counters = (
            self._balance(period_name(budget.period, self.today), budget.payer),
            self._shared.spending,
        )
        with self._shared.lock:
            balance.row = counters.find(hash_of(f"{balance.period} {balance.payer}"))
            # As if it were in use until its period ends, so that it goes to no other before that.
            ends_in = self.renewals[budget.period] - time.time()
            counters.words[balance.row - 1] = int(time.monotonic() + ends_in)
        self._raise(balance, balance.own_at_least)
        self._in_force[budget.period][budget.payer] = balance
        return balance

    def counts(self, balance: Balance) -> tuple[int, int]:
        """What this gateway has spent, and what its open requests hold."""
        row, words, workers = balance.row, self._shared.spending.words, self._shared.workers
        if not row:
            return balance.own_at_least, 0
        if workers == 1:
            return words[row + 1], words[row]
        return sum(words[row + workers : row + 2 * workers]), sum(words[row : row + workers])

    def _raise(self, balance: Balance, own: int) -> None:
        shared = self._shared
        balance.own_at_least = max(balance.own_at_least, own)
        # The row of a period that is over may have gone to another balance.
        if balance.row and own > self.counts(balance)[0] and not is_over(balance.period, time.time()):
            with shared.lock:
                lacking = max(own - self.counts(balance)[0], 0)
                shared.spending.words[balance.row + shared.workers + shared.worker] += lacking

    def load(self, gateways: int, rows: Iterable[Saved]) -> None:
        self.gateways = gateways
        for row in rows:
            balance = self._balance(row.period, row.payer)
            balance.own_at_least = balance.saved = row.own
            balance.stored, balance.others, balance.others_held = row.stored, row.others, row.others_held
            if row.own > row.stored:
                self.untold.add(balance)

    def hear(self, count: ClusterCount) -> Balance:
        balance = self._balance(count.period, count.payer)
        if (balance.stored, balance.others, balance.others_held) != count[2:]:
            balance.stored, balance.others, balance.others_held = count[2:]
            self._raise(balance, count.own)
            # Every worker hears the same.
            if self._shared.worker == 0:
                self.unsaved.add(balance)
        return balance

    def settle(self, named: set[Balance]) -> None:
        """Once a server has given every count. What it lacks, as after an outage or a restore, it is told."""
        now = time.time()
        over = {period for period in {period for period, _ in self._balances} if is_over(period, now)}
        for name, balance in list(self._balances.items()):
            if balance not in named:
                if balance.period in over:
                    del self._balances[name]
                    continue
                self.hear(ClusterCount(*name, own=0, others=0, others_held=0))
            own, held = self.counts(balance)
            if own > balance.stored or held:
                self.untold.add(balance)
        self.tell_soon.set()
