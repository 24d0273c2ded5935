"""Values as the pages show them. These are the templates' filters; each returns text, never markup."""

import re
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import Any
from urllib.parse import quote, urlencode

from llmgw.proto.insight import Move, Place
from llmgw.proto.views import ShardView
from llmgw.util.readable import count, few, format_duration, format_moment, format_power, format_size

_TONES = {
    "good": "ready serving done llmgw active empty open upgraded current vouched",
    "busy": "running starting updating pending installing stopping deleting start move copying copied trying",
    "warn": "warning cordoned draining drained held restarting blocked stop skipped ending refused",
    "bad": "critical failed unreachable lost unplaced unhealthy unknown suspended",
    "lent": "lending lent reclaiming",
}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states.split()}
# Colours and cursor moves in engines' logs, and the marks that would reverse the text around them.
_CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_IN_THE_DASHBOARD = {
    r"`llmgw ctl (models|replicas)`": "the Models page",
    r"`llmgw ctl nodes`": "the Cluster page",
    r"`llmgw ctl slurm status`": "the Slurm page",
    r"`llmgw ctl budgets`": "the Budgets page",
    r"`llmgw ctl keys`": "the Keys page",
    r"`llmgw ctl accounts list`": "the Accounts page",
    r"`llmgw ctl explain-placement[^`]*`": "the model's page",
    r"`llmgw ctl logs [^`]*`": "its log",
    r"`llmgw server confirm-restore --dry-run`": "The Restore page",
    r"`llmgw ctl rollback [^`]*`": "“Roll back”",
    r"`llmgw ctl drain [^`]*`": "“Drain”",
    r"`llmgw ctl slurm reclaim[^`]*`": "“Reclaim”",
    r"`llmgw ctl engine-build [^`]*`": "choosing a build on the node's page",
    r"`llmgw node remove [^` ]*`": "“Remove” on its page",
    r"apply it again with --yes": "edit it again, and tick the box that allows this",
    r"(; use|; set the schedule with) --force": "; tick the box in its form",
    r"add --drain": "choose “Drain”",
    r"only --drain": "only “Drain”",
    r"repeat the command": "drain it again",
    r"--grace\b(?!-)": "“Grace”",
    r"--deadline\b(?!-)": "“Deadline”",
}
"""Steps, details and events are stored as sentences for a terminal, some of them by older agents."""


def tone(state: str) -> str:
    return _TONE_OF.get(state, "idle")


def plain(text: str) -> str:
    return _CONTROLS.sub("", text)


def message(text: str) -> str:
    """One of llmgw's own sentences, naming the dashboard's control in place of a command or flag that has one."""
    if "`llmgw " in text or "--" in text:
        for command, control in _IN_THE_DASHBOARD.items():
            text = re.sub(command, control, text)
    return plain(text)


def url(path: str = "", /, **query: object) -> str:
    """Names travel in the query, because a browser would resolve a model named `..` in a path."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return "/admin" + quote(path) + ("?" + urlencode(given, doseq=True) if given else "")


def amount(number: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def relative(moment: float) -> str:
    seconds = time.time() - moment
    if 0 <= seconds < 10:
        return "just now"
    span = re.sub(r"(?<=[dhm])[0-9].*", "", format_duration(max(1, round(abs(seconds)))))
    return f"{span} ago" if seconds > 0 else f"in {span}"


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def ranges(numbers: Iterable[int]) -> str:
    """`0-3,6`"""
    runs = (
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def where(shards: Iterable[Place | ShardView]) -> str:
    return " ".join(s.node + (f"[{ranges(s.gpus)}]" if s.gpus else "") for s in shards)


def harm_first(moves: Iterable[Move]) -> list[Move]:
    """What costs a model a replica must not be scrolled out of sight."""
    return sorted(moves, key=lambda move: (not move.at, not move.is_shortfall))


def short_source(source: str) -> str:
    return re.sub(r"(@[0-9a-f]{7})[0-9a-f]{33,}", r"\1", source)


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        tone,
        plain,
        message,
        count,
        few,
        amount,
        relative,
        iso,
        ranges,
        where,
        harm_first,
        short_source,
    )
} | {"size": format_size, "power": format_power, "duration": format_duration, "moment": format_moment}
