"""Slurm's host lists, such as `gpu[01-08,12],head`."""

import re
from itertools import product
from math import prod

from llmgw.util.errors import BadInput

MOST_NAMES = 10_000
_ITEM = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")


def expand(text: str) -> list[str]:
    """The names in order, each once. Commas and spaces part them."""
    names: dict[str, None] = {}
    for item in _ITEM.findall(text):
        names |= dict.fromkeys(_expand_item(item))
        _check_size(len(names), text)
    return list(names)


def _expand_item(item: str) -> list[str]:
    choices = []
    # `split` gives what stands outside the brackets and what stands inside, in turn.
    for place, part in enumerate(_BRACKETS.split(item)):
        if place % 2:
            choices.append(_numbers(part, item))
        elif "[" in part or "]" in part:
            raise BadInput(f"{item[:80]!r} has a bracket with no partner; write a list such as gpu[01-08]")
        else:
            choices.append([part])
        _check_size(prod(map(len, choices)), item)
    return ["".join(parts) for parts in product(*choices)]


def _numbers(ranges: str, item: str) -> list[str]:
    """A range keeps the leading zeros of its first number."""
    numbers: list[str] = []
    for each in ranges.split(","):
        match = _RANGE.fullmatch(each)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise BadInput(
                f"{item[:80]!r} is not a host list: brackets hold numbers and rising ranges, as in gpu[01-08,12]"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        _check_size(len(numbers) + last - first + 1, item)
        numbers += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
    return numbers


def _check_size(size: int, text: str) -> None:
    if size > MOST_NAMES:
        raise BadInput(f"{text[:80]!r} names more than {MOST_NAMES:,} nodes, which is the most at a time")
