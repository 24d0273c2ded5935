"""Charts as SVG files that need no other file, font or script."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from llmgw.cli.output import say
from llmgw.util.errors import BadInput

LEFT = 64
"""Where the title starts."""


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {more}>{escape(words)}</text>'


def document(width: int, height: int, title: str, captions: Sequence[str], parts: Sequence[str]) -> str:
    """`captions` are up to two lines under the title."""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'role="img" font-family="sans-serif" font-size="12" fill="#4a5363">',
        f"<title>{escape(title)}</title><desc>{escape(' '.join(captions))}</desc>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        text(LEFT, 30, title, 'font-size="17" font-weight="bold" fill="#1b212c"'),
        *(text(LEFT, 52 + 18 * place, line, 'font-size="13"') for place, line in enumerate(captions)),
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)


def check(chart: Path) -> None:
    """Before any long work. The ending also keeps a slip from overwriting an input."""
    if chart.suffix.lower() != ".svg":
        raise BadInput(f"--chart draws an SVG file; give {chart} the ending .svg")
    if not chart.parent.is_dir():
        raise BadInput(f"--chart: there is no folder {chart.parent}; make it, or name another")


def save(chart: Path, drawn: str) -> None:
    try:
        chart.write_bytes(drawn.encode())
    except OSError as error:
        raise BadInput(f"--chart: cannot write {chart}: {error.strerror}") from None
    say(f"The chart is in {chart}.")
