"""What the gateways have reported."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from sqlalchemy import Connection

from llmgw.api.metrics.families import counter, gauge, single, tally
from llmgw.control.attention.snapshot import Snapshot
from llmgw.proto.budgets import BudgetState
from llmgw.proto.traffic import BOUNDS, NO_MODEL, Demand, ModelTraffic, Outcome, Spread
from llmgw.store import traffic

_EDGES = [*map(str, BOUNDS), "+Inf"]


def _histogram(name: str, meaning: str, spreads: Mapping[str, Spread | None]) -> Metric:
    family = HistogramMetricFamily(f"llmgw_{name}", meaning, labels=["model"])
    for model, spread in spreads.items():
        counts, total = (spread.counts, spread.total) if spread else ([0] * len(_EDGES), 0.0)
        family.add_metric([model], list(zip(_EDGES, accumulate(counts), strict=True)), total)
    return family


def measure(db: Connection, seen: Snapshot) -> Iterator[Metric]:
    names, stored = [model.name for model in seen.models if model.state != "deleting"], traffic.totals(db)
    # From zero, or `rate` would miss a model's first requests and its first failure.
    totals = {name: stored.get(name) or ModelTraffic() for name in (*names, NO_MODEL)}
    ended: dict[tuple[str, ...], int] = {
        (name, how): each.requests.get(how, 0) for name, each in totals.items() for how in get_args(Outcome)
    }
    yield counter(
        "requests",
        "Requests that have ended. Those that named no model that exists have an empty one.",
        "model outcome",
        ended,
    )
    del totals[NO_MODEL]
    tokens: dict[tuple[str, ...], int] = {}
    for name, each in totals.items():
        tokens |= {(name, "prompt"): each.prompt_tokens, (name, "completion"): each.completion_tokens}
    yield counter("tokens", "Tokens.", "model kind", tokens)
    yield counter("retries", "Tries at another replica.", "model", {n: t.retries for n, t in totals.items()})
    yield counter(
        "continued_streams",
        "Broken streams that went on at another replica.",
        "model",
        {name: each.continued for name, each in totals.items()},
    )
    yield _histogram(
        "time_to_first_token_seconds", "Time to first token.", {n: t.first_token for n, t in totals.items()}
    )
    yield _histogram(
        "request_duration_seconds", "Time to a request's end.", {n: t.duration for n, t in totals.items()}
    )

    states = tally(((each.state,) for each in seen.group_budgets), get_args(BudgetState))
    yield gauge("group_budgets", "Groups with a token budget, by how much of it is spent.", "state", states)

    load = seen.load
    present = {name: load.models.get(name) or Demand() for name in names} if load.known else {}
    yield single("gateways", "Gateways that are being heard from.", load.gateways)
    outdated = len(seen.outdated_gateways)
    yield single("gateways_out_of_date", "Gateways that may lack the present routes and keys.", outdated)
    yield gauge("queue_depth", "Requests that wait.", "model", {n: d.queued for n, d in present.items()})
    yield gauge(
        "requests_in_flight", "Requests at an engine.", "model", {n: d.in_flight for n, d in present.items()}
    )
