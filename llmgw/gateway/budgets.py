"""Holds keys to their token budgets, from what is in memory.

Of what is left of a budget, a gateway spends no more than its share until a server has confirmed that and told it
the rest. An open request holds as many tokens as it may use, and one that finds no room beside those waits.
"""

import asyncio
import math
import time

from llmgw.gateway.body import Body
from llmgw.gateway.estimate import most_tokens
from llmgw.gateway.ledger import Balance, Ledger
from llmgw.gateway.shared import Shared
from llmgw.gateway.table import Key, Table
from llmgw.proto.budgets import KeyBudget, format_renewal
from llmgw.relay.errors import ApiError

LOOK_EVERY = 0.01
PRESSING = 8
"""Once this much of the room (an eighth) is used, the disk and the server hear of it at once."""
NEGLIGIBLE = 1 / 64
"""Of the room. A request that cannot use more is not worth a close estimate."""
SERVER_BACK_IN = 60

_HEADERS = b"x-budget-limit-tokens: %d\r\nx-budget-remaining-tokens: %d\r\nx-budget-reset-tokens: %ds\r\n"


class Hold:
    """What one open request holds of each of its key's budgets."""

    __slots__ = ("_balances", "_budgets", "_key", "_slack", "_tokens", "_until", "headers")

    def __init__(
        self, budgets: "Budgets", key: Key, balances: list[Balance], slack: float, headers: bytes
    ) -> None:
        self._budgets = budgets
        self._key = key
        self._balances = balances
        self._until = budgets.ledger.tomorrow
        self._slack = slack
        self._tokens = 0
        self.headers = headers
        """The lines that tell the client of the budget with the least left."""

    def take(self, body: Body, generates: bool) -> None:
        budgets, ledger = self._budgets, self._budgets.ledger
        self._tokens = tokens = most_tokens(body, generates, self._slack * NEGLIGIBLE)
        for balance in self._balances:
            budgets.words[balance.row + budgets.held] += tokens
        if ledger.gateways > 1:
            ledger.untold.update(self._balances)
            if PRESSING * tokens >= self._slack:
                ledger.tell_soon.set()

    def close(self, tokens: int) -> None:
        """The tokens count in the period in which the request ends, as its usage does."""
        budgets, ledger = self._budgets, self._budgets.ledger
        words, charged = budgets.words, self._balances
        if (now := time.time()) >= self._until:
            charged = budgets.balances_at(self._key, now)
        # In this order, another worker never sees less than is used.
        for balance in charged:
            words[balance.row + budgets.spent] += tokens
        for balance in self._balances:
            words[balance.row + budgets.held] -= self._tokens
        ledger.unsaved.update(charged)
        ledger.untold.update(charged)
        if PRESSING * (tokens + self._tokens) >= self._slack:
            ledger.save_soon.set()
            if ledger.gateways > 1:
                ledger.tell_soon.set()


class Budgets:
    """Lets a request in while all of its key's budgets have room, has it wait, or refuses it."""

    def __init__(self, table: Table, shared: Shared, longest_wait: float) -> None:
        self.ledger = Ledger(shared)
        self.words = shared.spending.words
        self.held, self.spent = shared.worker, shared.workers + shared.worker
        """Where in a balance's row this worker counts."""
        self._table = table
        self._longest_wait = longest_wait

    def balances_at(self, key: Key, now: float) -> list[Balance]:
        if not self.ledger.today <= now < self.ledger.tomorrow:
            self.ledger.begin_day(now)
        return list(map(self.ledger.in_force, key.budgets))

    def check(self, key: Key, has_waited: bool = False) -> Hold | Balance:
        """Gives a hold to take, or the balance to wait for. Raises `ApiError` if waiting is of no use."""
        ledger, now = self.ledger, time.time()
        balances, gateways = self.balances_at(key, now), ledger.gateways
        if not gateways:
            if ledger.connected:
                return balances[0]
            message = (
                "this key has a budget, and the gateway has not yet heard from a server how much is spent"
            )
            raise ApiError(503, "gateway_starting", message, retry_after=2)
        full, tightest, least, slack = None, key.budgets[0], math.inf, math.inf
        for budget, balance in zip(key.budgets, balances, strict=True):
            own, held = ledger.counts(balance)
            if (left := budget.tokens - balance.others - own) <= 0:
                raise self._spent(key, balances, now)
            room = self._unspent_share(balance, left, own) - held
            if room <= 0 or (balance.waiting and not has_waited):
                full = balance
            if left < least:
                tightest, least = budget, left
            if (spare := room - PRESSING * (own - balance.saved + held)) < slack:
                slack = spare
        if full is None:
            headers = _HEADERS % (tightest.tokens, least, ledger.renewals[tightest.period] - now + 1)
            return Hold(self, key, balances, slack, headers)
        if not ledger.connected:
            self._require_shares(key, balances, now)
        return full

    def _unspent_share(self, balance: Balance, left: int, own: int) -> int:
        unconfirmed = own - balance.stored
        share = -(-(left + unconfirmed) // self.ledger.gateways) - unconfirmed
        beside_the_others = left - balance.others_held
        return share if share < beside_the_others else beside_the_others

    async def wait(self, key: Key, balance: Balance, since: float) -> None:
        """Until `check` is worth calling again. Only the first in a line looks, so a long one costs nothing."""
        balance.line = balance.line or asyncio.Lock()
        balance.waiting += 1
        # The worker that spent the share may have died before it told a server.
        self.ledger.untold.add(balance)
        try:
            async with asyncio.timeout(since + self._longest_wait - time.monotonic()), balance.line:
                # The request before this one has yet to take its hold.
                await asyncio.sleep(0)
                while (present := self._table.keys.get(key.sha256)) and present.budgets:
                    if self.check(present, has_waited=True) is not balance:
                        break
                    await asyncio.sleep(LOOK_EVERY)
        except TimeoutError:
            title = next(budget.title for budget in key.budgets if budget.payer == balance.payer)
            message = (
                f"open requests hold what is left of the budget of {title}; try again when some have ended"
            )
            raise ApiError(429, "rate_limit_exceeded", message, retry_after=1) from None
        finally:
            balance.waiting -= 1

    def _spent(self, key: Key, balances: list[Balance], now: float) -> ApiError:
        """Names a paused budget, or else the spent one that renews last, since the key is of no use before that."""
        ledger = self.ledger
        pairs = zip(key.budgets, balances, strict=True)
        spent = [budget for budget, each in pairs if each.others + ledger.counts(each)[0] >= budget.tokens]
        budget = max(spent, key=lambda each: (not each.tokens, ledger.renewals[each.period]))
        renews_at = ledger.renewals[budget.period]
        if budget.tokens:
            message = f"{_in_words(budget)} is spent; it renews at {format_renewal(renews_at)}"
        else:
            message = f"the budget of {budget.title} is 0 tokens, so this key is paused until that is raised"
        return _no_quota(message, math.ceil(renews_at - now))

    def _require_shares(self, key: Key, balances: list[Balance], now: float) -> None:
        for budget, balance in zip(key.budgets, balances, strict=True):
            own = self.ledger.counts(balance)[0]
            if self._unspent_share(balance, budget.tokens - balance.others - own, own) <= 0:
                renews_at = self.ledger.renewals[budget.period]
                message = (
                    f"this gateway reaches no server, and has spent its share of {_in_words(budget)}; "
                    f"any rest comes with a server, and the budget renews at {format_renewal(renews_at)}"
                )
                raise _no_quota(message, min(math.ceil(renews_at - now), SERVER_BACK_IN))


def _in_words(budget: KeyBudget) -> str:
    return f"the budget of {budget.title} ({budget.tokens:,} tokens a {budget.period})"


def _no_quota(message: str, retry_after: int) -> ApiError:
    """OpenAI's and Anthropic's clients try any other 429 again, after sleeping."""
    headers = [(b"x-should-retry", b"false")]
    return ApiError(429, "insufficient_quota", message, headers=headers, retry_after=retry_after)
