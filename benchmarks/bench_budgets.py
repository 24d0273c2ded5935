"""What budgets cost a request and a server, and how far clients get past one at two gateways."""

import io
import tempfile
import time
import timeit
from contextlib import closing, redirect_stdout
from pathlib import Path

from benchmarks.figures import report
from llmgw.control.usage import budgets
from llmgw.gateway.body import parse_body
from llmgw.gateway.budgets import Budgets
from llmgw.gateway.shared import Shared
from llmgw.gateway.table import Key
from llmgw.proto.accounts import Account
from llmgw.proto.budgets import KeyBudget
from llmgw.proto.keys import KeyRequest
from llmgw.proto.traffic import Batch, KeyUse
from llmgw.security.tokens import digest
from llmgw.store import accounts, keys, spending
from llmgw.store.database import Store
from tests.gateway.seats import body, key
from tests.support.places import cache_folder
from tests.support.two_gateways import WORKERS, two_gateways
from tests.support.waiting import until

ACCOUNTS, ACTIVE = 5000, 100
RUNS = 5


def cost_to_a_request(count, tokens):
    held = [KeyBudget(payer=f"p{number}", title="", tokens=tokens, period="month") for number in range(count)]
    gateway, caller = Budgets(None, Shared(), 0), Key(key(budgets=held))
    gateway.ledger.gateways = 2
    request = parse_body(body("What is the capital of France?", max_tokens=100))

    def once():
        request.estimate = None
        hold = gateway.check(caller)
        hold.take(request, True)
        hold.close(0)

    took = timeit.repeat(once, timer=time.process_time, number=20_000, repeat=RUNS)
    report(
        f"CPU for a short request under {count} of {tokens:,} tokens",
        [each / 20_000 * 1e6 for each in took],
        "µs",
    )


def cpu_ms(work):
    return [each * 1000 for each in timeit.repeat(work, timer=time.process_time, number=1, repeat=RUNS)]


def cost_to_a_server(folder):
    def batch(count):
        used = {"model": "m", "requests": 1, "prompt_tokens": 20, "completion_tokens": 10}
        usage = [KeyUse(key=digest(f"sk-{number}"), **used) for number in range(count)]
        return [Batch(sender="w", number=1, at=time.time(), usage=usage)]

    with closing(Store(folder / "store.db")) as store, store.writing() as db:
        for number in range(ACCOUNTS):
            accounts.put(db, Account(login=f"u{number}", uid=2000 + number, created_at=1, budget="1M/day"))
            keys.add(db, KeyRequest(name="app", account=f"u{number}"), f"sk-{number}", "admin")
        spending.add(db, batch(ACCOUNTS))
        active = batch(ACTIVE)
        what = f"of {ACCOUNTS:,} accounts with budgets"
        report(f"{what}, storing a second's use by {ACTIVE}", cpu_ms(lambda: spending.add(db, active)), "ms")
        before = spending.revision(db) - 1
        report(f"{what}, reading that change", cpu_ms(lambda: spending.changed_after(db, before)), "ms")
        report(f"{what}, listing all", cpu_ms(lambda: budgets.statuses(db, None)), "ms")


def overshoot(folder):
    clients, tokens = [*WORKERS] * 4, 1000
    with redirect_stdout(io.StringIO()), two_gateways(folder, cache_folder()) as site:
        made = [site.new_key(f"k{number}", budget=f"{tokens}/month") for number in range(2 * RUNS)]
        up = [site.spend(each, *clients)[0] - tokens for each in made[:RUNS]]
        until(lambda: site.spent(f"k{RUNS - 1}") == tokens + up[-1])
        site.kill("server")
        down = [site.spend(each, *clients)[0] - tokens for each in made[RUNS:]]
    what = f"{len(clients)} busy clients at two gateways, past a budget of {tokens:,}"
    report(f"{what}, with the server", up, "tokens")
    report(f"{what}, with the server killed", down, "tokens")


def main():
    for count, tokens in ((1, 500_000_000), (3, 500_000_000), (1, 200_000)):
        cost_to_a_request(count, tokens)
    with tempfile.TemporaryDirectory() as folder:
        cost_to_a_server(Path(folder))
        overshoot(Path(folder))
