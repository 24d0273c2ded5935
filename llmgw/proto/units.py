"""Durations, sizes and power: text with a unit outside; seconds, bytes and watts inside.

Text always needs its unit. A Python number is taken as seconds, bytes or watts, so that code can pass one.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, PlainSerializer, SerializationInfo

from llmgw.util.readable import format_duration, format_power

_TERM = r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]+)"
_LONGEST_TEXT = 400


class _Quantity(NamedTuple):
    """Says how one kind of amount is written: its units, its limit, and the words for its errors."""

    noun: str
    example: str
    units: Mapping[str, int | Fraction]
    most: int
    most_in_words: str
    ambiguous: tuple[str, ...] = ()
    """Spellings that mean something else than their lower case does."""
    terms: int = 1


def _spellings(units: dict[str, int | Fraction]) -> dict[str, int | Fraction]:
    return {name: factor for names, factor in units.items() for name in names.split()}


_DURATION = _Quantity(
    "a duration",
    "90s, 10m or 1h30m",
    _spellings(
        {
            "ms": Fraction(1, 1000),
            "s sec secs second seconds": 1,
            "m min mins minute minutes": 60,
            "h hr hrs hour hours": 3600,
            "d day days": 86400,
            "w week weeks": 7 * 86400,
        }
    ),
    36500 * 86400,
    "100 years",
    ambiguous=("M",),
    terms=6,
)
_SIZE = _Quantity(
    "a size",
    "80GiB or 80 GB",
    _spellings(
        {"b byte bytes": 1}
        | {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgtp", 1)}
        | {f"{prefix}ib {prefix}i": 1024**power for power, prefix in enumerate("kmgtp", 1)}
    ),
    2**60,
    "1024 PiB",
)
_POWER = _Quantity(
    "a power",
    "700W or 17.3 kW",
    _spellings({"w watt watts": 1, "kw": 10**3, "mw": 10**6}),
    10**10,
    "10000 MW",
    ambiguous=("mW",),
)


def _read(text: str, kind: _Quantity) -> Fraction:
    shown = repr(text[:40])
    if text.startswith("-"):
        raise ValueError(f"{shown} is negative; write {kind.noun} such as {kind.example}")
    if re.fullmatch(r"[0-9.]+", text):
        raise ValueError(f"{shown} needs a unit, such as {kind.example}")
    if len(text) <= _LONGEST_TEXT and re.fullmatch(f"(?:{_TERM}){{1,{kind.terms}}}", text):
        terms = re.findall(_TERM, text)
        if all(unit.lower() in kind.units and unit not in kind.ambiguous for _, unit in terms):
            factors = [kind.units[unit.lower()] for _, unit in terms]
            # `1m1m` or `30m1h` is more likely a slip than a sum.
            if factors == sorted(set(factors), reverse=True):
                return sum((Fraction(n) * f for (n, _), f in zip(terms, factors, strict=True)), Fraction())
    raise ValueError(f"{shown} is not {kind.noun}; write a number and a unit, such as {kind.example}")


def _parse(value: object, kind: _Quantity) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"write {kind.noun} as a number and a unit, such as {kind.example}")
    amount = _read(value.strip(), kind) if isinstance(value, str) else value
    if not 0 <= amount <= kind.most:
        raise ValueError(f"{kind.noun} must lie between 0 and {kind.most_in_words}")
    return Fraction(amount)


def parse_duration(value: object) -> float:
    return float(_parse(value, _DURATION))


def parse_size(value: object) -> int:
    return round(_parse(value, _SIZE))


def parse_power(value: object) -> float:
    return float(_parse(value, _POWER))


def _digits(value: float) -> str:
    """The shortest digits that give `value` back, with no exponent."""
    return format(Decimal(repr(value)), "f").removesuffix(".0")


def _exact_size(size: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "TB", "GB", "MB"):
        if size and size % (factor := _SIZE.units[unit.lower()]) == 0:
            return f"{size // factor}{unit}"
    return f"{size}B"


READABLE = "readable"
"""As the context of `model_dump`, gives `5m` for `300s` and `20 kW` for `20000W`."""


def readable_power(watts: float) -> str:
    """Rounded only where that loses nothing."""
    return format_power(watts) if parse_power(format_power(watts)) == watts else f"{_digits(watts)}W"


def _power_text(watts: float, info: SerializationInfo) -> str:
    return readable_power(watts) if info.context == READABLE else f"{_digits(watts)}W"


def _duration_text(seconds: float, info: SerializationInfo) -> str:
    if info.context == READABLE and parse_duration(format_duration(seconds)) == seconds:
        return format_duration(seconds)
    return f"{_digits(seconds)}s"


Duration = Annotated[
    float, BeforeValidator(parse_duration), PlainSerializer(_duration_text, when_used="json")
]
Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(_exact_size, when_used="json")]
Power = Annotated[float, BeforeValidator(parse_power), PlainSerializer(_power_text, when_used="json")]
