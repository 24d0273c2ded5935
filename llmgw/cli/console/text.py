"""Turning strings into what is drawn. Nothing here reads markup, and escape sequences are dropped."""

from collections.abc import Iterable

from rich.text import Text

from llmgw.cli.console.fleet import Tone
from llmgw.cli.output import one_line, sanitize

# Textual draws the terminal's own red and magenta alike.
_STYLES = {"": "", "quiet": "dim", "lent": "#af87ff", "held": "cyan", "warn": "yellow", "bad": "bold #ff6b6b"}
_MARKS = {"warn": "! ", "bad": "✗ "}


def line(words: object, tone: Tone = "") -> Text:
    return Text(one_line(words), _STYLES[tone], no_wrap=True, overflow="ellipsis")


def mark(tone: Tone) -> Text:
    """For those who cannot tell the colours apart."""
    return Text(_MARKS.get(tone, "  "), _STYLES[tone])


def prose(lines: Iterable[object], tone: Tone = "") -> Text:
    return Text("\n".join(map(sanitize, lines)), _STYLES[tone])


def hints(keys: Iterable[tuple[str, str]]) -> Text:
    return Text("  ").join(
        Text.assemble((key, "bold yellow"), f"\N{NO-BREAK SPACE}{what}") for key, what in keys
    )
