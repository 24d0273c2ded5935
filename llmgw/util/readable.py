"""Amounts rounded for people. Apart from `units`, so that the CLI can show them without loading pydantic."""

import re
import time
from collections.abc import Sequence


def format_duration(seconds: float) -> str:
    """`250ms`, `1.5s`, `1h30m`: at most two neighbouring units."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if 0 < round(seconds, 3) < 1:
        return f"{round(seconds * 1000)}ms"
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for large, small, size, step in (("d", "h", 86400, 3600), ("h", "m", 3600, 60), ("m", "s", 60, 1)):
        if whole >= size:
            count, rest = divmod(whole, size)
            return f"{count}{large}" + (f"{rest // step}{small}" if rest >= step else "")
    return f"{whole}s"


def _scaled(amount: float, step: int, units: tuple[str, ...]) -> str:
    while len(units) > 1 and abs(round(amount, 1)) >= step:
        amount, units = amount / step, units[1:]
    return f"{round(amount, 1):g} {units[0]}"


def format_size(size: float) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_power(watts: float) -> str:
    return _scaled(watts, 1000, ("W", "kW", "MW"))


def format_moment(moment: float) -> str:
    """In this machine's time zone, with the day unless it is today."""
    then = time.localtime(moment)
    return time.strftime("%H:%M:%S %Z" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M:%S %Z", then)


def few(names: Sequence[str], most: int = 4) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def naturally(name: str) -> list[str | int]:
    """A key that puts r2 before r10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", name))]
