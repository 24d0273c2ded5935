"""The geometry of charts over time."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

_TICKS = (300, 900, 3600, 7200, 21600, *(days * 86400 for days in (1, 2, 7, 14, 28, 91, 364)))
Spot = tuple[float, float]


class Shape(NamedTuple):
    """An area or a line of a chart, as an SVG path."""

    name: str
    look: str
    """Its CSS classes."""
    path: str


class Frame(NamedTuple):
    """The rectangle that a chart's paths fill."""

    left: float
    top: float
    width: float
    height: float


SQUARE = Frame(0, 0, 100, 100)
"""For a page, which stretches it."""


def ceiling(most: float) -> float:
    """The least round number that is no lower, and whose half is round too."""
    if most <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(most))
    return next(
        step * power for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * power >= most * (1 - 1e-9)
    )


def _runs(values: Sequence[float | None], top: float) -> Iterator[list[Spot]]:
    """Breaks where nothing was measured. A point that stands alone becomes a short stroke."""
    width = 100 / len(values)
    for known, run in groupby(enumerate(values), lambda point: point[1] is not None):
        spots = [((place + 0.5) * width, 100 - 100 * (value or 0) / top) for place, value in run]
        if len(spots) == 1:
            spots = [(spots[0][0] + side * width / 2, spots[0][1]) for side in (-1, 1)]
        if known:
            yield spots


def _through(spots: Sequence[Spot], frame: Frame) -> str:
    return "M" + "L".join(
        f"{frame.left + x * (frame.width / 100):.1f} {frame.top + y * (frame.height / 100):.1f}"
        for x, y in spots
    )


def line(values: Sequence[float | None], top: float, frame: Frame = SQUARE) -> str:
    """An SVG path through values at even steps."""
    return "".join(_through(spots, frame) for spots in _runs(values, top))


def band(lower: Sequence[float | None], upper: Sequence[float | None], top: float, frame: Frame) -> str:
    """An SVG path around what lies between two series, which are unknown in the same places."""
    edges = zip(_runs(lower, top), _runs(upper, top), strict=True)
    return "".join(_through(above + below[::-1], frame) + "Z" for below, above in edges)


def moments(start: float, end: float, offset: int, most: float = 4.5) -> list[tuple[float, str]]:
    """Round times to label, each with its place, in a zone that is `offset` seconds ahead of UTC."""
    every = next((tick for tick in _TICKS if (end - start) / tick <= most), _TICKS[-1])
    shape = "%H:%M" if every < 86400 else "%b %d"
    first = math.ceil((start + offset) / every) * every - offset
    return [
        (round(100 * (at - start) / (end - start), 1), time.strftime(shape, time.gmtime(at + offset)))
        for at in range(first, int(end), every)
    ]
