"""A column of times, in the forms that spreadsheets rewrite them to. One with no offset is in UTC."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise
from typing import NamedTuple

from llmgw.util.spreadsheet import Cell, Unreadable, is_number, numbers

EXAMPLE = "2026-03-02 14:30"
UNBROKEN = 6 * 3600
"""Rows that are never further apart than this are one recording. With day and month swapped, they leap by weeks."""

_FIX = f"write the times as {EXAMPLE} (the cell format yyyy-mm-dd hh:mm:ss)"
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TIME = re.compile(
    r"(?P<date>.+?)(?:(?:t|,? | at )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<part>[.,]\d+)?)?"
    r" ?(?:(?P<half>[ap])\.? ?m\.?)? ?(?P<utc>z|utc|gmt)? ?(?:(?P<hours>[-+]\d\d?):?(?P<minutes>[0-5]\d)?)?)?",
    re.ASCII,
)
_DATE = re.compile(r"(\d{1,4}|[a-z]{3,9})[-/., ]+(\d\d?|[a-z]{3,9})[-/., ]+(\d{1,4})\.?", re.ASCII)
_ORDERS = ("dmy", "mdy", "ymd")
_DAYS_TO_1970 = 25569
"""From the day at which spreadsheets start to count."""


class _Written(NamedTuple):
    """A time whose date may still be read in several orders."""

    days: dict[str, float]
    """Its midnight, by each order that gives a date."""
    seconds: float
    offset: float | None


def _midnight(year: str, month: str, day: str) -> float | None:
    named = [number for number, name in enumerate(_MONTHS.split(), 1) if name.startswith(month)]
    if len(year) in (2, 4) and len(day) <= 2:
        with suppress(ValueError):
            full_year = int(year) + (2000 if len(year) == 2 else 0)
            return datetime(full_year, named[0] if named else int(month), int(day), tzinfo=UTC).timestamp()
    return None


def _days(date: str) -> dict[str, float]:
    if not (found := _DATE.fullmatch(date)):
        return {}
    a, b, c = found.groups()
    read = {"dmy": _midnight(c, b, a), "mdy": _midnight(c, a, b), "ymd": _midnight(a, b, c)}
    days = {order: day for order, day in read.items() if day is not None}
    if "." in date and a.isdigit():
        days.pop("mdy", None)
    # Such a date has one meaning, whatever order the column's other dates have.
    if len(days) == 1 and (len(a) == 4 or a.isalpha() or b.isalpha()):
        return dict.fromkeys(_ORDERS, *days.values())
    return days


def _written(cell: Cell) -> _Written:
    text = _WEEKDAY.sub("", " ".join(cell.text.lower().removeprefix("=").strip("'\"").split()))
    if (found := _TIME.fullmatch(text)) and (days := _days(found["date"])):
        hour, minute, second = (int(found[name] or 0) for name in ("hour", "minute", "second"))
        if hour <= (12 if found["half"] else 23) and minute < 60 and second < 60:
            if found["half"]:
                hour = hour % 12 + (12 if found["half"] == "p" else 0)
            part = float((found["part"] or "0").replace(",", "."))
            with suppress(ValueError):
                return _Written(days, hour * 3600 + minute * 60 + second + part, _offset(found))
    raise Unreadable(cell.line, f"{cell} is not a date and a time; remove the row, or {_FIX}")


def _offset(found: re.Match[str]) -> float | None:
    if not (hours := found["hours"]):
        return 0 if found["utc"] else None
    zone = timezone(timedelta(hours=int(hours), minutes=int(hours[0] + (found["minutes"] or "0"))))
    return zone.utcoffset(None).total_seconds()


def _check_offsets(cells: Sequence[Cell], written: Sequence[_Written]) -> None:
    if any(each.offset for each in written):
        for cell, each in zip(cells, written, strict=True):
            if each.offset is None:
                raise Unreadable(cell.line, f"{cell} has no offset, and other times have one; add it")


def _dates(cells: Sequence[Cell]) -> list[float]:
    written = [_written(cell) for cell in cells]
    _check_offsets(cells, written)
    orders = list(_ORDERS)
    for cell, each in zip(cells, written, strict=True):
        if not (orders := [order for order in orders if order in each.days]):
            raise Unreadable(cell.line, f"{cell} has its day and month in another order than above; {_FIX}")
    readings = {
        tuple(each.days[order] + each.seconds - (each.offset or 0) for each in written) for order in orders
    }
    unbroken = {times for times in readings if all(b - a <= UNBROKEN for a, b in pairwise(sorted(times)))}
    if len(likely := unbroken or readings) == 1:
        return list(likely.pop())
    cell, days = next(
        (cell, days)
        for cell, each in zip(cells, written, strict=True)
        if len(days := {each.days[order] for order in orders}) > 1
    )
    either = " or ".join(f"{datetime.fromtimestamp(day, UTC):%-d %B %Y}" for day in sorted(days))
    raise Unreadable(cell.line, f"{cell} may be on {either}; {_FIX}")


def _counts(cells: Sequence[Cell], separator: str) -> list[float]:
    """Seconds or milliseconds since 1970, or a spreadsheet's own days. Their size tells them apart."""
    for cell in cells:
        if re.fullmatch(r"\d[.,]?\d{0,8}e\+?\d+", cell.text, re.IGNORECASE):
            raise Unreadable(
                cell.line, f"{cell} is a time that has lost its last digits; start again, and {_FIX}"
            )
    by_text = numbers(cells, separator)
    values = [by_text[cell.text] for cell in cells]
    # With fewer than five decimals, days do not tell the second.
    exact = any(re.search(r"[.,]\d{5}", cell.text) for cell in cells)
    if exact and all(30_000 <= value < 80_000 for value in values):
        return [float(round((value - _DAYS_TO_1970) * 86400)) for value in values]
    unit = 1000 if values[0] >= 1e11 else 1
    for cell, value in zip(cells, values, strict=True):
        if not 1e9 <= value / unit < 1e10:
            raise Unreadable(cell.line, f"{cell} is neither a date nor seconds since 1970; {_FIX}")
    return [value / unit for value in values]


def times(cells: Sequence[Cell], separator: str) -> list[float]:
    """Seconds since the epoch, for each of one or more cells."""
    return _counts(cells, separator) if is_number(cells[0].text) else _dates(cells)
