"""Charts over time, laid out on a 100 by 100 square that the page stretches.

They are SVG from the server, so they need no script, follow the theme, and have a text for screen readers.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from llmgw.api.dashboard.wording import amount
from llmgw.control.slurm import gpu_chart
from llmgw.proto.slurm_auto import GpuSample
from llmgw.proto.traffic import Spread, TrafficPoint, UsagePoint
from llmgw.util import plotting
from llmgw.util.plotting import Shape
from llmgw.util.readable import format_duration

Period = Literal["15m", "1h", "6h", "24h", "7d", "30d"]
PERIODS = dict(zip(get_args(Period), (900, 3600, 21600, 86400, 604800, 2592000), strict=True))
POINTS = 90
GPU_POINTS = 180


@dataclass(frozen=True)
class Chart:
    """All that the template needs to draw one chart. Positions are percentages."""

    title: str
    has_data: bool
    summary: str
    """For those who cannot see it."""
    lines: list[Shape]
    area: str
    levels: list[tuple[float, str]]
    moments: list[tuple[float, str]]
    slices: list[tuple[float, float, str]]
    """Each point's left edge, width and values."""


def _empty(title: str) -> Chart:
    return Chart(title, False, "", [], "", [], [], [])


def _moments(start: float, end: float) -> list[tuple[float, str]]:
    return plotting.moments(start, end, time.localtime(end).tm_gmtoff)


def _slice(place: int, width: float, at: float, words: str) -> tuple[float, float, str]:
    clock = time.strftime("%b %d %H:%M %Z", time.localtime(at))
    return round(place * width, 2), round(width, 2), f"{clock}: {words}"


def draw(
    title: str,
    points: Sequence[TrafficPoint | UsagePoint],
    series: Mapping[str, Sequence[float | None]],
    shown: Callable[[float], str] = amount,
) -> Chart:
    peaks = {name: max((value or 0 for value in values), default=0) for name, values in series.items()}
    if not any(peaks.values()):
        return _empty(title)
    top, width = plotting.ceiling(max(peaks.values())), 100 / len(points)
    first = next(iter(series.values()))
    slices = []
    for place, point in enumerate(points):
        known = (f"{name} {shown(v)}" for name, values in series.items() if (v := values[place]) is not None)
        slices.append(_slice(place, width, point.at, ", ".join(known) or "none"))
    return Chart(
        title=title,
        has_data=True,
        summary=f"{title}. Peaks: " + ", ".join(f"{name} {shown(peak)}" for name, peak in peaks.items()),
        lines=[
            Shape(name, f"line s{number}", plotting.line(values, top) if peaks[name] else "")
            for number, (name, values) in enumerate(series.items(), 1)
        ],
        area="" if None in first else f"{plotting.line(first, top)}V100H{width / 2:.1f}Z",
        levels=[(0, shown(top)), (50, shown(top / 2)), (100, "0")],
        moments=_moments(points[0].at, points[-1].at + points[-1].step),
        slices=slices,
    )


def _rates(points: Sequence[TrafficPoint | UsagePoint], counts: Sequence[int], unit: int) -> list[float]:
    """The last step is not over yet. Dividing it by its whole length would end every chart in a fall."""
    now = time.time()
    lengths = (min(point.step, max(now - point.at, point.step / 4)) for point in points)
    return [count * unit / length for count, length in zip(counts, lengths, strict=True)]


def _tokens(points: Sequence[TrafficPoint | UsagePoint]) -> Chart:
    series = {
        "prompt": _rates(points, [point.prompt_tokens for point in points], 1),
        "completion": _rates(points, [point.completion_tokens for point in points], 1),
    }
    return draw("Tokens a second", points, series)


def _latency(title: str, points: Sequence[TrafficPoint], spreads: Sequence[Spread | None]) -> Chart:
    series = {
        name: [spread.quantile(share) if spread else None for spread in spreads]
        for name, share in (("median", 0.5), ("p95", 0.95))
    }
    return draw(title, points, series, format_duration)


def of_traffic(points: Sequence[TrafficPoint]) -> list[Chart]:
    counts = {
        "all": [sum(point.requests.values()) for point in points],
        "refused": [p.requests.get("limited", 0) + p.requests.get("rejected", 0) for p in points],
        "failed": [point.requests.get("failed", 0) for point in points],
    }
    return [
        draw("Requests a minute", points, {name: _rates(points, each, 60) for name, each in counts.items()}),
        _tokens(points),
        _latency("Time to first token", points, [point.first_token for point in points]),
        _latency("Whole request", points, [point.duration for point in points]),
    ]


def of_usage(points: Sequence[UsagePoint]) -> list[Chart]:
    requests = _rates(points, [point.requests for point in points], 60)
    return [draw("Requests a minute", points, {"requests": requests}), _tokens(points)]


def of_gpus(samples: Sequence[GpuSample], steps: range) -> Chart:
    title, points = "Who had the GPUs", gpu_chart.thinned(samples, steps)
    if not any(point and point.total for point in points):
        return _empty(title)
    shapes, levels = gpu_chart.lay_out(points)
    return Chart(
        title=title,
        has_data=True,
        summary=f"{title}. At the end, {gpu_chart.describe(samples[-1])}",
        lines=shapes,
        area="",
        levels=levels,
        moments=_moments(steps.start, steps[-1] + steps.step),
        slices=[
            _slice(place, 100 / len(points), point.at, gpu_chart.describe(point))
            for place, point in enumerate(points)
            if point
        ],
    )
