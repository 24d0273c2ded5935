"""Turns one look at the problems after another into few messages. It keeps nothing between calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from llmgw.control.attention.problem import Problem
from llmgw.proto.notify import Level, Notification, Trouble
from llmgw.proto.views import ProblemKind
from llmgw.util.readable import count, few, format_duration

TOLD_AFTER = 15.0
"""What mends itself sooner, as a restart does, is not told. What begins meanwhile joins the same message."""
ENDED_AFTER = 20.0
"""It is four times as long after each return, so that a trouble which comes and goes is told as one."""
REMEMBERED = 1800.0
"""How long after its end a trouble counts as returning, and the longest that its end is waited for."""
MOST_LINES = 20
MOST_NAMES = 12
_Key = tuple[ProblemKind, str]


@dataclass(frozen=True)
class News:
    """What to tell after a look, and what to remember for the next."""

    troubles: list[Trouble]
    notification: Notification | None


def follow(earlier: Sequence[Trouble], problems: Sequence[Problem], now: float) -> News:
    # A time in the future is from before the clock went back.
    troubles = {(each.kind, each.name): _no_later_than(each, now) for each in earlier}
    present = {(problem.kind, name): problem for problem in reversed(problems) for name in problem.names}
    for key, problem in present.items():
        troubles[key] = _seen(troubles.get(key), problem, key[1], now)

    untold = [
        key for key, problem in present.items() if troubles[key].told not in ("critical", problem.severity)
    ]
    gone = [key for key, trouble in troubles.items() if trouble.told and key not in present]
    begun = _due({key: (now - troubles[key].first_seen) / TOLD_AFTER for key in untold})
    ended = _due({key: (now - troubles[key].last_seen) / _ended_after(troubles[key]) for key in gone})

    notification = _in_words(
        [(problem, names) for problem in problems if (names := _names_of(problem, begun, present))],
        [troubles[key] for key in ended],
    )
    for key in begun:
        troubles[key] = troubles[key].model_copy(update={"told": present[key].severity})
    for key in ended:
        troubles[key] = troubles[key].model_copy(update={"told": None, "returns": troubles[key].returns + 1})
    kept = [
        trouble
        for key, trouble in troubles.items()
        if key in present or trouble.told or now - trouble.last_seen < _remembered(trouble)
    ]
    return News(kept, notification)


def _no_later_than(trouble: Trouble, now: float) -> Trouble:
    if trouble.last_seen <= now:
        return trouble
    return trouble.model_copy(update={"first_seen": min(trouble.first_seen, now), "last_seen": now})


def _seen(earlier: Trouble | None, problem: Problem, name: str, now: float) -> Trouble:
    if earlier is None:
        return Trouble(kind=problem.kind, name=name, title=problem.title, first_seen=now, last_seen=now)
    is_back = earlier.returns and not earlier.told and now - earlier.last_seen >= ENDED_AFTER
    return earlier.model_copy(update={"first_seen": now if is_back else earlier.first_seen, "last_seen": now})


def _ended_after(trouble: Trouble) -> float:
    return min(ENDED_AFTER * 4.0 ** min(trouble.returns, 10), REMEMBERED)


def _remembered(trouble: Trouble) -> float:
    return _ended_after(trouble) + REMEMBERED if trouble.returns else TOLD_AFTER


def _due(waited: dict[_Key, float]) -> set[_Key]:
    """By the share of its wait that each has behind it. One that is due takes along those a third of the way."""
    if max(waited.values(), default=0) < 1:
        return set()
    return {key for key, share in waited.items() if share >= 1 / 3}


def _names_of(problem: Problem, keys: set[_Key], present: dict[_Key, Problem]) -> list[str]:
    return [n for n in problem.names if (problem.kind, n) in keys and present[problem.kind, n] is problem]


def _in_words(begun: list[tuple[Problem, list[str]]], ended: list[Trouble]) -> Notification | None:
    headlines, lines = [], []
    for problem, names in begun:
        headlines.append(f"{few(names, 3)}: {problem.title}")
        detail = f": {problem.detail[:500]}" if problem.detail else ""
        lines.append(
            f"{problem.severity}: {few(names, MOST_NAMES)}: {problem.title}{detail}\nFix: {problem.advice}"
        )
    alike = defaultdict(list)
    for trouble in sorted(ended, key=lambda trouble: trouble.name):
        alike[trouble.title].append(trouble)
    for title, troubles in alike.items():
        names = [trouble.name for trouble in troubles]
        lasted = format_duration(max(trouble.last_seen - trouble.first_seen for trouble in troubles))
        headlines.append(f"ended: {few(names, 3)}: {title}")
        lines.append(f"ended: {few(names, MOST_NAMES)}: {title}, after {lasted}")
    if not lines:
        return None
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"and {count(len(lines) - MOST_LINES, 'other')}; see `llmgw ctl status`"]
    level: Level = "warning" if begun else "success"
    if any(problem.severity == "critical" for problem, _ in begun):
        level = "failure"
    more = f", and {len(headlines) - 1} more" if len(headlines) > 1 else ""
    title = " ".join(f"llmgw: {headlines[0]}"[:150].split()) + more
    return Notification(level=level, title=title, body="\n\n".join(lines))
