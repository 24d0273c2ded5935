"""CSV as spreadsheets save and open it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from llmgw.util.text import decode

SEPARATORS = ",;\t|"

# Also after a separator: where spreadsheets split on `;`, they cut a quoted cell there.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0b\uff0d\uff1d\uff20])""")
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_INVISIBLE = dict.fromkeys((0xFEFF, 0x200B, 0x200E, 0x200F, 0x1A))
_GROUP_MARKS = " '\u2019\u00a0\u202f\u2009"


class Cell(NamedTuple):
    """One cell's text, with its line for error messages."""

    line: int
    text: str

    def __str__(self) -> str:
        return repr(self.text[:60])


class Row(NamedTuple):
    """The cells that start on one line, with no space around them."""

    line: int
    cells: list[str]


class Unreadable(ValueError):
    """Says why a table cannot be read, and how to mend it. Whoever knows the file's name adds that."""

    def __init__(self, line: int | None, why: str) -> None:
        if "\ufffd" in why:
            why += ". The file is not in Unicode, so save it as CSV UTF-8"
        super().__init__(why)
        self.line = line


def as_text(text: str) -> str:
    """A cell that no spreadsheet runs as a formula."""
    return _FORMULA.sub(r"\1'", text)


def write(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def text_and_separators(content: bytes) -> tuple[str, str]:
    """A file's text, and the separators that it may have: the one that a `sep=` line names, or all."""
    if content.startswith(_NOT_TEXT):
        raise Unreadable(None, "this is a workbook or an archive; save the sheet as CSV")
    text = decode(content).translate(_INVISIBLE)
    if named := re.match(r'"?sep=([^\w\r\n"])', text, re.IGNORECASE):
        return re.sub(r"[^\r\n]*", "", text, count=1), named[1]
    return text, SEPARATORS


def rows(text: str, separator: str) -> Iterator[Row]:
    """Those that hold anything."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(line, f"this is not CSV ({error}); look for a quote that is not closed") from None


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    mark = f"[{group}{_GROUP_MARKS}]"
    # The second form of grouping is India's.
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:{mark}\d\d)+{mark}\d{{3}}"
    return re.compile(
        rf"(?P<sign>[-+]?)(?=[{decimal}]?\d)(?P<whole>{whole})?(?:[{decimal}](?P<part>\d*))?(?P<power>[eE][-+]?\d+)?",
        re.ASCII,
    )


_POINT, _COMMA = _number_pattern(".", ","), _number_pattern(",", ".")


def _number(text: str, pattern: re.Pattern[str]) -> float | None:
    # An apostrophe or `="…"` is how a spreadsheet is told to keep a number as it is typed.
    if not (found := pattern.fullmatch(text.removeprefix("=").strip('"').removeprefix("'"))):
        return None
    whole = re.sub(r"\D", "", found["whole"] or "0")
    return float(f"{found['sign']}{whole}.{found['part'] or 0}{found['power'] or ''}")


def is_number(text: str) -> bool:
    return _number(text, _POINT) is not None or _number(text, _COMMA) is not None


def _is_plain_csv(texts: Iterable[str], separator: str) -> bool:
    """Between commas a point is a decimal one, unless it stands beside whole hundreds, as in 987 and 1.024."""
    return separator == "," and not any("," in text or (text.isdigit() and len(text) == 3) for text in texts)


def numbers(cells: Iterable[Cell], separator: str) -> Mapping[str, float]:
    """By their text. All have the same decimal mark, so one that shows which it is settles it for the rest."""
    first: dict[str, Cell] = {}
    for cell in cells:
        first.setdefault(cell.text, cell)
    by_point, by_comma = (
        {text: value for text in first if (value := _number(text, pattern)) is not None}
        for pattern in (_POINT, _COMMA)
    )
    for text, cell in first.items():
        if text not in by_point and text not in by_comma:
            raise Unreadable(cell.line, f"{cell} is not a number; write one such as 12 or 12.5")
    with_comma = next((cell for text, cell in first.items() if text not in by_point), None)
    with_point = next((cell for text, cell in first.items() if text not in by_comma), None)
    if with_comma and with_point:
        raise Unreadable(
            with_comma.line,
            f"{with_comma} has another decimal mark than {with_point} on line {with_point.line}; "
            "write all numbers in one way",
        )
    if with_comma:
        return by_comma
    if with_point or _is_plain_csv(first, separator):
        return by_point
    for text, cell in first.items():
        if by_point[text] != by_comma[text]:
            small, large = sorted((by_point[text], by_comma[text]))
            raise Unreadable(
                cell.line,
                f"{cell} may be {small:g} or {large:g}; save the numbers with no thousands separator, "
                "and with more or fewer than three decimals",
            )
    return by_point
