"""The part of a model's page that says why it is slow."""

from collections.abc import Sequence

from llmgw.api.dashboard.charts import Chart, draw
from llmgw.proto.traffic import Pace, TrafficPoint
from llmgw.util.readable import count, format_duration

MUCH_IN_QUEUE = 0.2
"""Of a request's time."""
NEARLY_FULL = 0.9


def percent(share: float) -> str:
    return f"{share:.0%}"


def verdict(pace: Pace) -> list[str]:
    """Where the time went, and what would help."""
    found = []
    if whole := pace.queue_seconds + pace.engine_seconds:
        queued = pace.queue_seconds / whole
        if queued >= MUCH_IN_QUEUE:
            found.append(
                f"Requests spent {percent(queued)} of their time in the queue, because all slots were busy or no "
                "replica was ready. More replicas would shorten that."
            )
        else:
            found.append(f"Requests spent {percent(1 - queued)} of their time in the engine.")
    if pace.unserved:
        found.append(f"{count(pace.unserved, 'request')} ended in the queue, and never reached an engine.")
    if pace.cache_peak >= NEARLY_FULL:
        found.append(
            f"A KV cache was {percent(pace.cache_peak)} full. An engine then holds requests back or computes them "
            "again, which counts as its time. More replicas or more GPU memory would help."
        )
    return found


def charts_of(points: Sequence[TrafficPoint]) -> list[Chart]:
    paces = [point.pace or Pace() for point in points]
    times = {"engine": [pace.engine_time for pace in paces], "queue": [pace.queue_time for pace in paces]}
    caches = {
        "prompt cached": [pace.cached_share for pace in paces],
        "KV cache full": [pace.cache_fullness for pace in paces],
    }
    return [
        draw("Mean time of a request", points, times, format_duration),
        draw(
            "Tokens a second for one request", points, {"generated": [pace.tokens_a_second for pace in paces]}
        ),
        draw("The engine's cache", points, caches, percent),
    ]
