"""Finds the context and the slots with which a profile fits a given amount of memory."""

from bisect import bisect_left
from typing import NamedTuple

from llmgw.engines.memory import MIB, Workload
from llmgw.engines.node_kinds import NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.engines.slots import engine_slots
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile
from llmgw.util.errors import BadInput

GOOD_CONTEXT = 32_768
"""A model gets enough GPUs for this many tokens, if the fleet has them."""
SHORT_CONTEXT = 4096
"""Slots are given up before the context falls below this."""
MARGIN = 0.02
"""Of the memory. An engine does not start if its context is too long, so one that llmgw chooses leaves this free."""

_STEP = 1024


class Option(NamedTuple):
    """One way to run a model, with what the dry run shows of it."""

    profile: Profile
    kind: NodeKind | None
    """The nodes that it was sized for."""
    need: Need | None


class Attempt(NamedTuple):
    """Sets the shortest context and the most slots for one try at fitting a profile."""

    tokens: int
    most_slots: int | None = None


_CAPS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_FAIR_SLOTS = 32


def attempts_for(wish: Profile) -> list[Attempt]:
    """Best first. A short context fails a request, and few slots only delay it, so the usual slots go first."""
    if wish.context or wish.slots:
        first = [Attempt(GOOD_CONTEXT), Attempt(SHORT_CONTEXT)]
    else:
        fewer = [Attempt(GOOD_CONTEXT, slots) for slots in _CAPS if slots >= _FAIR_SLOTS]
        first = [Attempt(GOOD_CONTEXT), *fewer, Attempt(SHORT_CONTEXT, _FAIR_SLOTS)]
    last = [Attempt(tokens, slots) for tokens in (GOOD_CONTEXT, SHORT_CONTEXT) for slots in _CAPS]
    return list(dict.fromkeys([*first, *last, Attempt(_STEP, 1)]))


def changed(profile: Profile, **fields: object) -> Profile:
    return profile.model_copy(update=fields)


def completed(profile: Profile, context: int) -> Profile:
    """With the slots that the engine will really have, and with `context` unless it has its own."""
    return changed(profile, context=profile.context or context, slots=engine_slots(profile))


def need_of(work: Workload, profile: Profile, gpu_size: int | None = None) -> Need | None:
    """None when the engine cannot run the weights so. An unknown GPU counts as a large one."""
    try:
        return ENGINES[profile.engine].memory.need(work, profile, gpu_size)
    except BadInput:
        # `apply` refuses such arguments. Stored ones must not keep the other models from being planned.
        return None


def limit_of(work: Workload, profile: Profile) -> int:
    return ENGINES[profile.engine].memory.longest_context(work)


def pool_for(wish: Profile, tokens: int) -> int:
    """Of a short context that the operator chose, a shared KV cache holds four requests, up to so many tokens."""
    return min(4 * (wish.context or 0), tokens)


def room_on(kind: NodeKind, profile: Profile) -> int:
    """What the profile's need may come to on one of these GPUs."""
    return profile.gpu_memory or int(kind.memory * ENGINES[profile.engine].memory.usable(profile))


def nearly_all(kind: NodeKind) -> int:
    """The share that keeps a profile off the smaller GPUs of a class, since a class names no size."""
    return int(kind.memory * 0.9) // MIB * MIB


def unfitted(work: Workload, profile: Profile, tokens: int, kind: NodeKind | None = None) -> Option:
    """The profile with its own context, or with `tokens`, whether or not that fits."""
    profile = completed(profile, min(tokens, limit_of(work, profile)))
    return Option(profile, kind, need_of(work, profile, kind.memory if kind and kind.memory else None))


def longest(work: Workload, profile: Profile, room: int, gpu_size: int | None) -> int:
    """The longest context that leaves the margin of `room` free, and 0 if there is none."""

    def too_long(context: int) -> bool:
        need = need_of(work, changed(profile, context=context), gpu_size)
        return need is None or need.total > room * (1 - MARGIN)

    limit = limit_of(work, profile)
    if not too_long(limit):
        return limit
    return _STEP * bisect_left(range(_STEP, limit, _STEP), True, key=too_long)


def fit(
    work: Workload, profile: Profile, room: int, kind: NodeKind | None, attempt: Attempt
) -> Option | None:
    """The complete profile, with the longest context that fits if it has none. None if the attempt fails."""
    gpu_size = kind.memory if kind else None
    if attempt.most_slots:
        profile = changed(profile, slots=min(engine_slots(profile), attempt.most_slots))
    work = work._replace(pool=pool_for(profile, attempt.tokens))
    least = unfitted(work, profile, attempt.tokens, kind)
    if least.need is None or least.need.total > room:
        return None
    if profile.context:
        return least
    return unfitted(work, profile, max(attempt.tokens, longest(work, profile, room, gpu_size)), kind)


def best_fit(work: Workload, profile: Profile, room: int, kind: NodeKind | None) -> Option | None:
    attempts = attempts_for(profile)
    return next(filter(None, (fit(work, profile, room, kind, attempt) for attempt in attempts)), None)


def falls_short(work: Workload, profile: Profile) -> bool:
    """Whether a complete profile's context is less than llmgw aims for."""
    return (profile.context or 0) < min(GOOD_CONTEXT, limit_of(work, profile))


def distinct(options: list[Option]) -> list[Option]:
    kept: list[Option] = []
    for option in options:
        if all(option.profile != earlier.profile for earlier in kept):
            kept.append(option)
    return kept
