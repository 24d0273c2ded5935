"""What gateways report, and the views of it. Times are seconds since the epoch."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field

from llmgw.proto.base import Message

MOST = 2**53 - 1
"""Sums stop here, so that one absurd count from an endpoint cannot make later ones unstorable."""
Tally = Annotated[int, Field(ge=0, le=MOST)]
Outcome = Literal["ok", "aborted", "rejected", "limited", "failed"]
"""`aborted`: the client left. `rejected`: a 4xx but 429. `limited`: 429. `failed`: a 5xx or an error event."""
BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
NO_MODEL = ""
"""Stands for the model of a request that named none that exists, so that clients cannot invent labels."""


class Spread(Message):
    """A histogram of durations, in seconds."""

    counts: list[Tally] = Field(min_length=len(BOUNDS) + 1, max_length=len(BOUNDS) + 1)
    """Not cumulative: one for each of `BOUNDS`, and one for all that is longer."""
    total: float = Field(ge=0)

    def quantile(self, q: float) -> float | None:
        """Interpolated within its bucket, and at most the last bound. None if nothing was measured."""
        rank = q * sum(self.counts)
        for low, high, count in zip((0.0, *BOUNDS), (*BOUNDS, BOUNDS[-1]), self.counts, strict=True):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return None


def _joined(spreads: list[Spread | None]) -> Spread | None:
    given = [spread for spread in spreads if spread]
    if len(given) < 2:
        return given[0] if given else None
    counts = [min(sum(column), MOST) for column in zip(*(spread.counts for spread in given), strict=True)]
    return Spread(counts=counts, total=min(sum(spread.total for spread in given), MOST))


class Pace(Message):
    """Sums that say where a model's requests spent their time."""

    served: Tally = 0
    """The requests that an engine worked on. The times and the tokens are theirs."""
    unserved: Tally = 0
    """Those that ended in the queue."""
    queue_seconds: float = Field(0, ge=0)
    engine_seconds: float = Field(0, ge=0)
    prompt_tokens: Tally = 0
    completion_tokens: Tally = 0
    cached_tokens: Tally = 0
    cache_samples: Tally = 0
    """How often a busy replica said how full its KV cache was, from 0 to 1."""
    cache_sum: float = Field(0, ge=0)
    cache_peak: float = Field(0, ge=0, le=1)

    @property
    def queue_time(self) -> float | None:
        return self.queue_seconds / self.served if self.served else None

    @property
    def engine_time(self) -> float | None:
        return self.engine_seconds / self.served if self.served else None

    @property
    def tokens_a_second(self) -> float | None:
        """Generated for one request while an engine has it, the time for its prompt included."""
        if not self.completion_tokens or not self.engine_seconds:
            return None
        return self.completion_tokens / self.engine_seconds

    @property
    def cached_share(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    @property
    def cache_fullness(self) -> float | None:
        return self.cache_sum / self.cache_samples if self.cache_samples else None


def _summed(paces: list[Pace | None]) -> Pace | None:
    given = [pace for pace in paces if pace]
    if len(given) < 2:
        return given[0] if given else None
    sums = {name: min(sum(getattr(pace, name) for pace in given), MOST) for name in Pace.model_fields}
    return Pace.model_validate(sums | {"cache_peak": max(pace.cache_peak for pace in given)})


class ModelTraffic(Message):
    """Counts one model's requests, tokens and latencies over some period."""

    requests: dict[Outcome, Tally] = Field(default_factory=dict)
    prompt_tokens: Tally = 0
    completion_tokens: Tally = 0
    retries: Tally = 0
    continued: Tally = 0
    """Streams that went on at another replica."""
    first_token: Spread | None = None
    duration: Spread | None = None
    pace: Pace | None = None
    """None from release 0.1.0."""

    def plus(self, *others: "ModelTraffic") -> "ModelTraffic":
        parts = (self, *others)
        requests: Counter[Outcome] = Counter()
        for part in parts:
            requests.update(part.requests)
        return ModelTraffic(
            requests={outcome: min(count, MOST) for outcome, count in requests.items()},
            prompt_tokens=min(sum(part.prompt_tokens for part in parts), MOST),
            completion_tokens=min(sum(part.completion_tokens for part in parts), MOST),
            retries=min(sum(part.retries for part in parts), MOST),
            continued=min(sum(part.continued for part in parts), MOST),
            first_token=_joined([part.first_token for part in parts]),
            duration=_joined([part.duration for part in parts]),
            pace=_summed([part.pace for part in parts]),
        )


class KeyUse(Message):
    """Counts one key's use of one model within a batch."""

    key: str
    """The key's digest."""
    model: str
    requests: Tally
    prompt_tokens: Tally
    completion_tokens: Tally
    cached_tokens: Tally = 0
    seconds: float = Field(0, ge=0)
    """How long the requests took, as a mean weighted by their tokens. Zero from release 0.1.0."""
    group: str | None = None
    """The key's when the requests began, or empty if it had none. Release 0.1.0 does not say."""


class Batch(Message):
    """The requests that ended within about a second."""

    sender: str
    """New for each start of a worker. With `number`, it lets the server count a resent batch once."""
    number: int = Field(ge=1, le=MOST)
    """Rises by one. A sender's batches are sent in order."""
    at: float
    source: str = ""
    """The gateway whose share of the budgets it spends. That outlasts its senders."""
    usage: list[KeyUse] = Field(default_factory=list)
    models: dict[str, ModelTraffic] = Field(default_factory=dict)


class Demand(Message):
    """Counts the requests that run or wait for one model."""

    in_flight: Tally = 0
    queued: Tally = 0
    peak: Tally = 0
    """The most, in flight and queued together, since the last report."""

    @property
    def requests(self) -> int:
        return max(self.peak, self.in_flight + self.queued)


class TableStatus(Message):
    """Tells the server whether a gateway's routes and keys are current."""

    trouble: str | None = Field(None, max_length=500)
    """Why the sender's routes and keys are out of date. None if they are current."""
    stopped: bool = False
    """The sender serves no more requests."""
    revision: int | None = Field(None, ge=0, le=MOST)
    """Of the last table that a server has sent it."""


class OutdatedGateway(Message):
    """Names a gateway whose routes or keys are out of date, and says why."""

    name: str
    why: str


class TrafficReport(Message):
    """Tells the server one gateway worker's usage and load.

    It is sent at least every 2 s, even if empty, and at once when a request waits for a model to wake.
    """

    sender: str
    batches: list[Batch] = Field(default_factory=list)
    demand: dict[str, Demand] = Field(default_factory=dict)
    """The sender's present load by model. It replaces its last, and is never kept for later."""
    table: TableStatus | None = None
    """None from release 0.1.0."""
    endpoints_down: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Why the sender gets no answer from an endpoint, by model and by URL."""


class Load(Message):
    """The demand at all gateways together."""

    known: bool
    """False while a gateway is silent, or none is heard. `models` is then only the least that there is."""
    known_since: float
    gateways: int
    """How many are heard."""
    models: dict[str, Demand]


class Trend(Message):
    """Records since when a model's load has called for another size, in one direction and without a break."""

    rising: bool
    since: float
    load: int
    """The lowest since then if rising, else the highest."""


class Peak(Message):
    """How many replicas a model's load has filled, and until when room is kept for as many."""

    replicas: int
    until: float


class UsageView(Message):
    """Sums up one key's use of one model over a period."""

    key: str
    """Its name."""
    account: str | None
    model: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    """Those of `prompt_tokens` that an engine had in its cache."""


class UsagePoint(Message):
    """The usage in one step of a chart."""

    at: float
    step: int
    """Its length in seconds."""
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


class TrafficPoint(ModelTraffic):
    """The traffic in one step of a chart."""

    at: float
    step: int
    """Its length in seconds."""


class LoadHistory(Message):
    """The most requests that each model had at a time, minute by minute."""

    times: list[int]
    """The start of each minute, in seconds since the epoch."""
    models: dict[str, list[int | None]]
    """A value for each of `times`. It is null where a gateway was not heard, or no server ran."""
