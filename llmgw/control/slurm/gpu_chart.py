"""Who had the GPUs over time, laid out for the dashboard and for `llmgw plan --chart`.

Inference fills the fleet from the bottom and Slurm from the top, and each side's demand is a line measured from
its own edge. So the gap between them is idle, and a line inside the other side's area is a shortage.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmgw.proto.slurm_auto import GpuSample
from llmgw.util import plotting
from llmgw.util.plotting import Shape


class Layout(NamedTuple):
    """The chart's shapes, and its scale's labels by their percentage from the top."""

    shapes: list[Shape]
    levels: list[tuple[float, str]]


def _tightness(sample: GpuSample) -> float:
    return (sample.needed or 0) + sample.lent - sample.total


def thinned(samples: Sequence[GpuSample], steps: range) -> list[GpuSample | None]:
    """Of each step, the sample in which inference had least room. A mean would hide a short shortage."""
    found: list[GpuSample | None] = [None] * len(steps)
    for sample in samples:
        place = int((sample.at - steps.start) // steps.step)
        if not 0 <= place < len(steps):
            continue
        if (kept := found[place]) is None or _tightness(sample) >= _tightness(kept):
            found[place] = sample
    return found


def lay_out(points: Sequence[GpuSample | None], frame: plotting.Frame = plotting.SQUARE) -> Layout:
    def series(value: Callable[[GpuSample], float | None]) -> list[float | None]:
        return [None if point is None else value(point) for point in points]

    fleet = max((point.total for point in points if point), default=0)
    needed = max((point.needed or 0 for point in points if point), default=0)
    top = fleet if fleet and needed <= fleet else plotting.ceiling(needed)

    def area(lower: Callable[[GpuSample], float], upper: Callable[[GpuSample], float]) -> str:
        return plotting.band(series(lower), series(upper), top, frame)

    def line(value: Callable[[GpuSample], float | None]) -> str:
        return plotting.line(series(value), top, frame)

    shapes = [
        Shape("inference had", "band serving", area(lambda _: 0, lambda p: p.serving)),
        Shape(
            "neither had",
            "band neither",
            area(lambda p: p.serving, lambda p: max(p.serving, p.total - p.lent)),
        ),
        Shape("Slurm had", "band slurm", area(lambda p: p.total - p.lent, lambda p: p.total)),
        Shape("inference needed", "line needed", line(lambda p: p.needed)),
        Shape(
            "Slurm wanted, from the top",
            "line wanted",
            line(lambda p: None if p.wanted is None else max(0, p.total - p.wanted)),
        ),
    ]
    levels = [(round(100 - 100 * gpus / top, 2), f"{gpus:,.0f}") for gpus in sorted({top, top // 2, 0})]
    return Layout([shape for shape in shapes if shape.path], levels)


def describe(sample: GpuSample) -> str:
    needed, wanted = ("?" if gpus is None else f"{gpus:,.0f}" for gpus in (sample.needed, sample.wanted))
    return (
        f"inference had {sample.serving:,.0f} and needed {needed}, "
        f"Slurm had {sample.lent:,.0f} and wanted {wanted}, of {sample.total:,}"
    )
