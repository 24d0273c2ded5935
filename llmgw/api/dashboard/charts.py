"""Line charts over time, laid out on a 100 by 100 square that the page stretches.

They are SVG from the server, so they need no script, follow the theme, and have a text for screen readers.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, get_args

from llmgw.api.dashboard.wording import amount
from llmgw.proto.traffic import Spread, TrafficPoint, UsagePoint
from llmgw.util.readable import format_duration

Period = Literal["15m", "1h", "6h", "24h", "7d", "30d"]
PERIODS = dict(zip(get_args(Period), (900, 3600, 21600, 86400, 604800, 2592000), strict=True))
POINTS = 90
_TICKS = (300, 900, 3600, 7200, 21600, 86400, 2 * 86400, 7 * 86400)


class Line(NamedTuple):
    """One series of a chart, as an SVG path."""

    name: str
    path: str


@dataclass(frozen=True)
class Chart:
    """All that the template needs to draw one chart. Positions are percentages."""

    title: str
    has_data: bool
    summary: str
    """For those who cannot see it."""
    lines: list[Line]
    area: str
    levels: list[tuple[float, str]]
    moments: list[tuple[float, str]]
    slices: list[tuple[float, float, str]]
    """Each point's left edge, width and values."""


def ceiling(most: float) -> float:
    """The least round number that is no lower, and whose half is round too."""
    if most <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(most))
    return next(
        step * power for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * power >= most * (1 - 1e-9)
    )


def _path(values: Sequence[float | None], top: float) -> str:
    """Breaks where nothing was measured. A point that stands alone is drawn as a short stroke."""
    parts, width = [], 100 / len(values)
    for known, run in groupby(enumerate(values), lambda point: point[1] is not None):
        spots = [((place + 0.5) * width, 100 - 100 * (value or 0) / top) for place, value in run]
        if len(spots) == 1:
            spots = [(spots[0][0] + side * width / 2, spots[0][1]) for side in (-1, 1)]
        parts += ["M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in spots)] if known else []
    return "".join(parts)


def _moments(start: float, end: float) -> list[tuple[float, str]]:
    every = next((tick for tick in _TICKS if (end - start) / tick <= 4.5), _TICKS[-1])
    offset, shape = time.localtime(end).tm_gmtoff, "%H:%M" if every < 86400 else "%b %d"
    first = math.ceil((start + offset) / every) * every - offset
    return [
        (round(100 * (at - start) / (end - start), 1), time.strftime(shape, time.gmtime(at + offset)))
        for at in range(first, int(end), every)
    ]


def draw(
    title: str,
    points: Sequence[TrafficPoint | UsagePoint],
    series: Mapping[str, Sequence[float | None]],
    shown: Callable[[float], str] = amount,
) -> Chart:
    peaks = {name: max((value or 0 for value in values), default=0) for name, values in series.items()}
    if not any(peaks.values()):
        return Chart(title, False, "", [], "", [], [], [])
    top, width = ceiling(max(peaks.values())), 100 / len(points)
    first = next(iter(series.values()))
    slices = []
    for place, point in enumerate(points):
        known = (f"{name} {shown(v)}" for name, values in series.items() if (v := values[place]) is not None)
        clock = time.strftime("%b %d %H:%M %Z", time.localtime(point.at))
        slices.append((round(place * width, 2), round(width, 2), f"{clock}: {', '.join(known) or 'none'}"))
    return Chart(
        title=title,
        has_data=True,
        summary=f"{title}. Peaks: " + ", ".join(f"{name} {shown(peak)}" for name, peak in peaks.items()),
        lines=[Line(name, _path(values, top) if peaks[name] else "") for name, values in series.items()],
        area="" if None in first else f"{_path(first, top)}V100H{width / 2:.1f}Z",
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
