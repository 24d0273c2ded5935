"""The small notations in what Slurm's commands print. Each function raises `ValueError` for anything else."""

import re

from llmgw.util import host_lists
from llmgw.util.errors import BadInput

NOTHING = ("", "(null)", "N/A", "n/a", "None", "NONE", "*")
MOST_ALTERNATIVES = 64

_MIB = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}
_GPUS = re.compile(r"(?:gres[:/])?gpu(?::(?P<kind>[^:=]+?))??(?::no_consume)?(?:[:=](?P<count>\d+))?")


def words(text: str) -> list[str]:
    return [] if text in NOTHING else text.split(",")


def number(text: str) -> int:
    return 0 if text in NOTHING else int(text)


def hosts(text: str) -> list[str]:
    """From `a1,r[1-2]n[08-10,12]`."""
    try:
        return [] if text in NOTHING else host_lists.expand(text)
    except BadInput as error:
        raise ValueError(str(error)) from None


def array(text: str) -> tuple[int, int | None]:
    """How many tasks `1,5-20:3%2` has, and how many of the array's may run at once."""
    if text in NOTHING:
        return 1, None
    ranges, _, throttle = text.partition("%")
    tasks = 0
    for each in ranges.split(","):
        span, _, step = each.partition(":")
        first, _, last = span.partition("-")
        tasks += len(range(int(first), int(last or first) + 1, int(step or 1)))
    return tasks, int(throttle or 0) or None


def gpus(text: str) -> dict[str, int]:
    """By type, from `gpu:2(S:0)`, `gres:gpu:a100:2`, `gres/gpu=1` or `gres/gpu`. Other resources are left out."""
    found: dict[str, int] = {}
    for item in words(re.sub(r"\([^)]*\)", "", text.replace(":(null)", ""))):
        if match := _GPUS.fullmatch(item):
            kind = match["kind"] or ""
            found[kind] = found.get(kind, 0) + int(match["count"] or 1)
    return found


def mib(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", text)):
        raise ValueError("no size")
    return int(float(match[1]) * _MIB[match[2]])


def features(text: str) -> list[list[str]]:
    """The sets of features that each satisfy a constraint such as `ib&(amd|intel)`.

    Brackets divide a job's nodes among features, as in `[a*2&b*1]`. Any of those then satisfies it.
    """
    if text in NOTHING:
        return []
    text = re.sub(r"\[([^\]]*)\]", lambda inside: f"({re.sub(r'[*][0-9]+[&,]', '|', inside[1])})", text)
    tokens = re.findall(r"[()&|]|[^()&|]+", re.sub(r"\*\d+", "", text).replace(",", "&"))
    if len(tokens) > 4 * MOST_ALTERNATIVES:
        raise ValueError("too many features")
    return [sorted(wanted) for wanted in _expression(tokens[::-1])]


def _expression(tokens: list[str]) -> list[set[str]]:
    """Takes tokens from the list's end. Slurm works from left to right, and `&` binds no tighter than `|`."""
    found: list[set[str]] = [set()]
    operator = "&"
    while tokens and (token := tokens.pop()) != ")":
        if token in ("&", "|"):
            operator = token
            continue
        term = _expression(tokens) if token == "(" else [{token}]
        found = found + term if operator == "|" else [left | right for left in found for right in term]
        if len(found) > MOST_ALTERNATIVES:
            raise ValueError("too many features")
    return found
