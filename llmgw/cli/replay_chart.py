"""A replay as an SVG file."""

from collections.abc import Sequence

from llmgw.cli import svg
from llmgw.control.slurm import gpu_chart
from llmgw.proto.slurm_auto import GpuSample
from llmgw.util import plotting

WIDTH, HEIGHT = 1100, 480
LEFT, TOP, RIGHT, BOTTOM = svg.LEFT, 116, 36, 40
POINTS = 700
_INSIDE_WIDTH, _INSIDE_HEIGHT = WIDTH - LEFT - RIGHT, HEIGHT - TOP - BOTTOM
# As attributes, since some viewers know no style sheets.
_LOOKS = {
    "band serving": 'fill="#a9c4ee"',
    "band neither": 'fill="#eceef2"',
    "band slurm": 'fill="#e6b9dc"',
    "line needed": 'fill="none" stroke="#123d85" stroke-width="1.3" stroke-linejoin="round"',
    "line wanted": 'fill="none" stroke="#8a2a74" stroke-width="1.3" stroke-dasharray="4 3"',
}


def _legend(shapes: Sequence[plotting.Shape]) -> list[str]:
    parts = []
    for place, shape in enumerate(shapes):
        x, y = LEFT + 140 * place, TOP - 20
        mark = f"M{x} {y}h18" if shape.look.startswith("line") else f"M{x} {y - 6}h18v12h-18Z"
        parts += [f'<path d="{mark}" {_LOOKS[shape.look]}/>', svg.text(x + 24, y + 4, shape.name)]
    return parts


def _axes(levels: Sequence[tuple[float, str]], steps: range) -> list[str]:
    parts = [svg.text(LEFT - 8, TOP - 16, "GPUs", 'text-anchor="end"')]
    for share, label in levels:
        y = TOP + _INSIDE_HEIGHT * share / 100
        parts.append(f'<path d="M{LEFT} {y:g}h{_INSIDE_WIDTH}" stroke="#1b212c" opacity="0.15"/>')
        parts.append(svg.text(LEFT - 8, y + 4, label, 'text-anchor="end"'))
    for share, label in plotting.moments(steps.start, steps[-1] + steps.step, offset=0, most=10):
        x = LEFT + _INSIDE_WIDTH * share / 100
        parts.append(f'<path d="M{x:g} {TOP}v{_INSIDE_HEIGHT + 5}" stroke="#1b212c" opacity="0.15"/>')
        parts.append(svg.text(x, HEIGHT - BOTTOM + 20, label, 'text-anchor="middle"'))
    return [*parts, svg.text(WIDTH - RIGHT, TOP - 16, "Times are in UTC", 'text-anchor="end"')]


def draw(samples: Sequence[GpuSample], start: float, seconds: float, captions: Sequence[str]) -> str:
    """`captions` are up to two lines under the title."""
    minutes = int(seconds // 60) + 1
    steps = range(int(start), int(start) + 60 * minutes, 60 * -(-minutes // POINTS))
    frame = plotting.Frame(LEFT, TOP, _INSIDE_WIDTH, _INSIDE_HEIGHT)
    shapes, levels = gpu_chart.lay_out(gpu_chart.thinned(samples, steps), frame)
    parts = [
        *_legend(shapes),
        *(f'<path d="{shape.path}" {_LOOKS[shape.look]}/>' for shape in shapes),
        *_axes(levels, steps),
    ]
    return svg.document(WIDTH, HEIGHT, "Who would have had the GPUs", captions, parts)
