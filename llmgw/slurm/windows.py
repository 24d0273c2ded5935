"""Weekly windows in a time zone. Their edges are wall-clock times, so twice a year a night's length differs."""

import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from llmgw.proto.slurm import Window
from llmgw.util.errors import BadInput
from llmgw.util.times import time_zone

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"daily": "mon-sun", "all": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise BadInput(f"{word!r} is not a day; write days as in mon-fri, sat,sun or daily")


def _days(text: str) -> list[int]:
    found = set()
    for part in (part.strip() for part in text.lower().split(",")):
        first, dash, last = _GROUPS.get(part, part).partition("-")
        start = _day(first.strip())
        length = (_day(last.strip()) - start) % 7 if dash else 0
        found |= {(start + offset) % 7 for offset in range(length + 1)}
    return sorted(found)


def _time(text: str) -> time:
    match = re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?", text.strip())
    if match is None:
        raise BadInput(f"{text!r} is not a time of day; write it as in 07:00 or 20:30")
    return time(int(match[1]), int(match[2]), int(match[3] or 0))


def parse(days: str, opens: str, closes: str, zone: str) -> Window:
    time_zone(zone)
    window = Window(
        days=_days(days), opens=_time(opens), closes=_time("0:00" if closes == "24:00" else closes), zone=zone
    )
    if window.opens == window.closes and closes != "24:00":
        raise BadInput("--from and --to are the same time; for whole days, write --from 00:00 --to 24:00")
    return window


def days_in_words(window: Window) -> str:
    return ",".join(_DAYS[day][:3] for day in window.days)


def time_in_words(moment: time) -> str:
    return moment.isoformat("seconds" if moment.second else "minutes")


def _spans(window: Window, now: float) -> Iterator[tuple[float, float]]:
    zone = ZoneInfo(window.zone)
    today = datetime.fromtimestamp(now, zone).date()
    for day in (today + timedelta(offset) for offset in range(-7, 16)):
        if day.weekday() in window.days:
            last = day if window.closes > window.opens else day + timedelta(1)
            start = datetime.combine(day, window.opens, zone).timestamp()
            end = datetime.combine(last, window.closes, zone).timestamp()
            # A window that lies wholly in the hour that spring skips does not happen.
            if start < end:
                yield start, end


def current_or_next(window: Window, now: float) -> tuple[float, float]:
    """Whole days that touch are one window, so that midnight interrupts nothing. A whole week ends on Monday."""
    merged: list[tuple[float, float]] = []
    for start, end in _spans(window, now):
        new_week = (
            len(window.days) == 7 and datetime.fromtimestamp(start, ZoneInfo(window.zone)).weekday() == 0
        )
        if merged and merged[-1][1] == start and not new_week:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return next(span for span in merged if span[1] > now)
