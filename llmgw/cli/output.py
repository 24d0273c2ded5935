"""Printing. Names, details and logs come from elsewhere, so none of them may steer the terminal."""

import json
import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence

from llmgw.util.readable import format_duration

_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# Control characters, those that reorder text or break lines, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize(text: object) -> str:
    """Drops escape sequences and spells out other control characters. Lines and tabs stay."""
    plain = re.sub(r"\r\n?", "\n", _SEQUENCE.sub("", str(text)))
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: object) -> str:
    return re.sub(r"[\n\t]+", " ", sanitize(text)).strip()


def show(text: object) -> None:
    """A result, on stdout."""
    print(sanitize(text), flush=True)


def say(text: object) -> None:
    """Progress, a note or an error, on stderr."""
    print(sanitize(text), file=sys.stderr, flush=True)


def show_json(data: object, *, indent: int | None = 2) -> None:
    print(json.dumps(data, indent=indent), flush=True)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    """One line a row and nothing cut short, so that `grep` works. With no rows, says `empty` instead."""
    cells = [["-" if cell is None else one_line(cell) or "-" for cell in row] for row in rows]
    if not cells and empty:
        say(empty)
        return
    cells.insert(0, list(headers))
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    padded = ([c + " " * (width - _width(c)) for c, width in zip(row, widths, strict=True)] for row in cells)
    print("\n".join("  ".join(row).rstrip() for row in padded), flush=True)


def ago(moment: float) -> str:
    return f"{format_duration(max(0, round(time.time() - moment)))} ago"
