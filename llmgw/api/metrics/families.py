"""Short ways to write a metric."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import product

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

Values = Mapping[str, float | None] | Mapping[tuple[str, ...], float | None]
"""By label, or by labels. None is unknown, and gives no sample: a zero would be taken for a reading."""


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if isinstance(key, str) else key, value)
    return family


def gauge(name: str, meaning: str, labels: str, values: Values) -> Metric:
    return _fill(GaugeMetricFamily(f"llmgw_{name}", meaning, labels=labels.split()), values)


def counter(name: str, meaning: str, labels: str, values: Values) -> Metric:
    return _fill(CounterMetricFamily(f"llmgw_{name}", meaning, labels=labels.split()), values)


def single(name: str, meaning: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"llmgw_{name}", meaning, value)


def single_counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"llmgw_{name}", meaning, value)


def tally(found: Iterable[tuple[str, ...]], *possible: Iterable[str]) -> dict[tuple[str, ...], int]:
    """With a zero for each combination that is not found, so that an alert on `== 0` has a series to see."""
    counts = Counter(found)
    return {key: counts[key] for key in product(*possible)}
