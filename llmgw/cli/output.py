"""Printing. Names, details and logs come from elsewhere, so none of them may steer the terminal."""

import json
import re
import shutil
import sys
import time
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from llmgw.util.readable import format_duration

_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# Control characters, those that reorder text or break lines, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP = "  "
_INDENT = "    "
_NONE = "-"


def sanitize(text: object) -> str:
    """Drops escape sequences and spells out other control characters. Lines and tabs stay."""
    plain = re.sub(r"\r\n?", "\n", _SEQUENCE.sub("", str(text)))
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], plain)


def one_line(text: object) -> str:
    if (plain := str(text)).isprintable():
        return plain.strip()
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


def _widths(lines: list[list[str]]) -> list[int]:
    return [max(map(_width, column)) for column in zip(*lines, strict=True)]


def _aligned(lines: list[list[str]]) -> list[str]:
    widths = _widths(lines)
    padded = (
        [c + " " * (width - _width(c)) for c, width in zip(line, widths, strict=True)] for line in lines
    )
    return [_GAP.join(line).rstrip() for line in padded]


def _columns_that_fit(lines: list[list[str]], room: int) -> list[int]:
    """Empty columns go first. Then go very wide ones, those that tell no rows apart, and the widest of the rest.

    The first two say what a row is, so they go last.
    """
    widths = _widths(lines)
    kept = list(range(len(widths)))

    def too_wide() -> bool:
        return sum(widths[column] for column in kept) + len(_GAP) * (len(kept) - 1) > room

    if too_wide():
        kept = [column for column in kept if column == 0 or any(line[column] != _NONE for line in lines[1:])]
    alike = [len(lines) > 2 and len(set(column)) == 1 for column in zip(*lines[1:], strict=True)]
    while too_wide() and len(kept) > 1:
        kept.remove(max(kept[2:] or kept[1:], key=lambda n: (widths[n] > room / 3, alike[n], widths[n])))
    return kept


def _usual(cells: list[str]) -> str:
    """What most rows have in a column, if it is worth saying only once."""
    [(cell, times)] = Counter(cells).most_common(1)
    return cell if times > max(1, len(cells) / 2) else _NONE


def _wrapped(text: str, room: int) -> list[str]:
    # Imported late, since few tables need it and it is slow to load. Unlike `textwrap`, it knows wide characters.
    from rich.console import Console
    from rich.text import Text

    return [_INDENT + line.plain.rstrip() for line in Text(text).wrap(Console(), max(1, room - len(_INDENT)))]


def _below(headers: list[str], cells: dict[int, str], room: int) -> list[str]:
    """Cells with their headers. The last column, which is often prose, gets lines of its own."""
    told = {column: f"{headers[column].lower()}: {cell}" for column, cell in cells.items()}
    prose = told.pop(len(headers) - 1, "")
    return [line for text in ("; ".join(told.values()), prose) if text for line in _wrapped(text, room)]


def _fitted(lines: list[list[str]], room: int) -> list[str]:
    """Cells that do not fit go under their row, or under the table where most rows have the same."""
    headers, *rows = lines
    kept = _columns_that_fit(lines, room)
    usual = {n: _usual([row[n] for row in rows]) for n in range(len(headers)) if n not in kept}
    first, *aligned = _aligned([[line[column] for column in kept] for line in lines])
    found = [first]
    for line, row in zip(aligned, rows, strict=True):
        found += [line, *_below(headers, {n: row[n] for n in usual if row[n] != usual[n]}, room)]
    if common := {column: cell for column, cell in usual.items() if cell != _NONE}:
        found += ["", "Unless a row says otherwise:", *_below(headers, common, room)]
    return found


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    """Nothing is cut short. A terminal gets a table that fits it, and a pipe one line a row, so that `grep` works.

    With no rows, it says `empty` instead.
    """
    cells = [[_NONE if cell is None else one_line(cell) or _NONE for cell in row] for row in rows]
    if not cells and empty:
        say(empty)
        return
    lines = [list(headers), *cells]
    fits_terminal = cells and sys.stdout.isatty()
    shown = _fitted(lines, shutil.get_terminal_size().columns) if fits_terminal else _aligned(lines)
    print("\n".join(shown), flush=True)


def ago(moment: float) -> str:
    return f"{format_duration(max(0, round(time.time() - moment)))} ago"
