"""A report of usage as an SVG file: bars of each row's GPU-hours, energy and tokens."""

import time
from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any, NamedTuple

from llmgw.cli import svg
from llmgw.cli.output import one_line
from llmgw.control.usage.usage_csv import HOW_MEASURED, NAMES
from llmgw.proto.chargeback import NOBODY

MOST_BARS = 30
WIDTH, NAMES_WIDTH, PANEL, LONGEST_BAR = 1140, 290, 270, 170
TOP, ROW = 100, 22
LONGEST_NAME = 38
_PANELS = ("GPU-hours", "kWh", "Tokens")


class Bar(NamedTuple):
    """One line of the chart, with a value for each panel."""

    name: str
    values: tuple[float, ...]
    charged: bool = True


def _bars(rows: Sequence[Mapping[str, Any]], by: str) -> list[Bar]:
    """The largest, then the rest as one, then those that charge nobody. So the bars add up as the rows do."""
    every = [
        Bar(
            one_line(" / ".join(dict.fromkeys(filter(None, (row[name] for name in NAMES[by]))))),
            (row["gpu_hours"], row["kwh"], row["prompt_tokens"] + row["completion_tokens"]),
            charged=row.get("account", row[by]) not in NOBODY,
        )
        for row in rows
    ]
    every.sort(key=lambda bar: bar.values, reverse=True)
    charged = [bar for bar in every if bar.charged]
    if len(rest := charged[MOST_BARS:]) > 1:
        sums = tuple(map(sum, zip(*(bar.values for bar in rest), strict=True)))
        charged[MOST_BARS:] = [Bar(f"({len(rest):,} others)", sums)]
    return charged + [bar for bar in every if not bar.charged]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3f}".rstrip("0").rstrip(".")


def _panel(bars: Sequence[Bar], place: int) -> list[str]:
    left, values = NAMES_WIDTH + PANEL * place, [bar.values[place] for bar in bars]
    parts = [
        svg.text(left, TOP - 12, f"{_PANELS[place]}: {_number(sum(values))} in all", 'font-weight="bold"')
    ]
    for line, (bar, value) in enumerate(zip(bars, values, strict=True)):
        y, width = TOP + ROW * line, LONGEST_BAR * max(value, 0) / (max(values) or 1)
        fill = "#3b6fc4" if bar.charged else "#b4bac6"
        parts.append(f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{ROW - 6}" fill="{fill}"/>')
        parts.append(svg.text(round(left + width + 6), y + 12, _number(value)))
    return parts


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))


def draw(rows: Sequence[Mapping[str, Any]], by: str, since: float | None, until: float | None) -> str:
    bars = _bars(rows, by)
    period = (
        f"From {_when(since) if since else 'the start'} to {_when(time.time() if until is None else until)}"
    )
    parts = []
    for line, bar in enumerate(bars):
        name = bar.name if len(bar.name) <= LONGEST_NAME else bar.name[: LONGEST_NAME - 1] + "…"
        parts.append(svg.text(NAMES_WIDTH - 10, TOP + ROW * line + 12, name, 'text-anchor="end"'))
    for place in range(len(_PANELS)):
        parts += _panel(bars, place)
    bottom = TOP + ROW * len(bars) + 24
    parts += [svg.text(svg.LEFT, bottom + 16 * n, line) for n, line in enumerate(wrap(HOW_MEASURED, 140))]
    return svg.document(WIDTH, bottom + 36, f"Usage by {by}", [period], parts)
