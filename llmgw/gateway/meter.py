"""Counts requests in plain numbers, which become a `Batch` about once a second."""

import secrets
import time
from bisect import bisect_left
from collections import defaultdict

from llmgw.proto.log_batch import Entry
from llmgw.proto.traffic import BOUNDS, Batch, KeyUse, ModelTraffic, Outcome, Pace, Spread

AT_ONCE = 200
"""Requests are counted in a loop over this many, which takes half the CPU of counting each as it ends."""


class Histogram:
    """Counts durations by bucket."""

    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self._total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._total += seconds

    def spread(self) -> Spread | None:
        return Spread(counts=self._counts, total=self._total) if any(self._counts) else None


class ModelCounts:
    """Counts one model's traffic until the next batch."""

    def __init__(self) -> None:
        self.requests: defaultdict[Outcome, int] = defaultdict(int)
        self.keys: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0, 0, 0])
        """By digest and group: requests, prompt, completion and cached tokens, and tokens times ms."""
        self.retries = self.continued = 0
        self.first_token = Histogram()
        self.duration = Histogram()
        self.queue_seconds = 0.0
        """The part of `duration` that requests spent in the queue."""
        self.unserved = 0
        self.cache_samples: list[float] = []

    def add(self, entry: Entry, outcome: Outcome, group: str) -> None:
        self.requests[outcome] += 1
        self.retries += entry.retries
        self.continued += entry.continued
        if entry.first_token is not None:
            self.first_token.add(entry.first_token)
        if entry.prompt_tokens or entry.completion_tokens or (entry.replica and outcome in ("ok", "aborted")):
            self.duration.add(entry.total)
            if entry.queue:
                self.queue_seconds += min(entry.queue, entry.total)
            use = self.keys[entry.key, group]
            use[0] += 1
            use[1] += entry.prompt_tokens
            use[2] += entry.completion_tokens
            use[3] += entry.cached_tokens
            use[4] += int((entry.prompt_tokens + entry.completion_tokens) * entry.total * 1000)
        elif entry.queue and not entry.replica:
            self.unserved += 1

    def _pace(self) -> Pace:
        uses, duration = self.keys.values(), self.duration.spread()
        return Pace(
            served=sum(use[0] for use in uses),
            unserved=self.unserved,
            queue_seconds=self.queue_seconds,
            engine_seconds=max(duration.total - self.queue_seconds, 0) if duration else 0,
            prompt_tokens=sum(use[1] for use in uses),
            completion_tokens=sum(use[2] for use in uses),
            cached_tokens=sum(use[3] for use in uses),
            cache_samples=len(self.cache_samples),
            cache_sum=sum(self.cache_samples),
            cache_peak=max(self.cache_samples, default=0),
        )

    def traffic(self) -> ModelTraffic:
        pace = self._pace()
        return ModelTraffic(
            requests=dict(self.requests),
            prompt_tokens=pace.prompt_tokens,
            completion_tokens=pace.completion_tokens,
            retries=self.retries,
            continued=self.continued,
            first_token=self.first_token.spread(),
            duration=self.duration.spread(),
            pace=pace,
        )


class Meter:
    """Counts one worker's traffic, and hands it out in numbered batches."""

    def __init__(self) -> None:
        self.sender = secrets.token_hex(12)
        self.source = ""
        """The gateway's name in the counts of budgets."""
        self.models: defaultdict[str, ModelCounts] = defaultdict(ModelCounts)
        self._ended: list[tuple[Entry, Outcome, str]] = []
        self._number = 0

    def add(self, entry: Entry, outcome: Outcome, group: str) -> None:
        """For a request that was admitted, once it has ended."""
        self._ended.append((entry, outcome, group))
        if len(self._ended) >= AT_ONCE:
            self._count_ended()

    def _count_ended(self) -> None:
        for entry, outcome, group in self._ended:
            self.models[entry.model].add(entry, outcome, group)
        self._ended.clear()

    def batch(self) -> Batch | None:
        """All that was counted since the last one."""
        self._count_ended()
        if not self.models:
            return None
        models, self.models = self.models, defaultdict(ModelCounts)
        self._number += 1
        usage = [
            KeyUse(
                key=key,
                model=name,
                requests=requests,
                prompt_tokens=prompt,
                completion_tokens=completion,
                cached_tokens=cached,
                seconds=token_ms / 1000 / (prompt + completion or 1),
                group=group,
            )
            for name, counts in models.items()
            for (key, group), (requests, prompt, completion, cached, token_ms) in counts.keys.items()
        ]
        traffic = {name: counts.traffic() for name, counts in models.items()}
        return Batch(
            sender=self.sender,
            source=self.source,
            number=self._number,
            at=time.time(),
            usage=usage,
            models=traffic,
        )
