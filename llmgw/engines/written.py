"""Completes a profile on GPUs that the operator wrote, and refuses one that is sure not to fit them."""

from collections.abc import Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import GOOD_CONTEXT, SHORT_CONTEXT, Option, changed, room_on
from llmgw.engines.memory import Workload
from llmgw.engines.node_kinds import NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import Profile
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_size


def on_gpus(work: Workload, profile: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """The profile itself if it runs alike on every kind of node that it could get, or else one for each kind."""
    suitable = _suitable(profile, kinds)
    if not suitable:
        fitted = fitting.best_fit(work, profile, profile.gpu_memory, None) if profile.gpu_memory else None
        return [fitted or fitting.unfitted(work, profile, GOOD_CONTEXT)]
    possible = [kind for kind in suitable if not _is_too_small(work, profile, kind)] or suitable
    options = {kind: _on_kind(work, profile, kind) for kind in possible}
    first = options[possible[0]]
    if possible == suitable and all(option.profile == first.profile for option in options.values()):
        return [first]
    for kind, option in options.items():
        own = changed(profile, gpu_class=profile.gpu_class or kind.gpu_class or None)
        smaller = [other for other in _suitable(own, suitable) if other.memory < kind.memory]
        differs = any(other not in options or _terms(options[other]) != _terms(option) for other in smaller)
        if differs and not profile.gpu_memory and ENGINES[profile.engine].memory.can_share(profile):
            own = changed(own, gpu_memory=fitting.nearly_all(kind))
        options[kind] = _on_kind(work, own, kind)
    return fitting.distinct(sorted(options.values(), key=lambda option: _rank(work, option)))


def misfit(work: Workload, profile: Profile, kinds: Sequence[NodeKind]) -> str | None:
    """Why the profile cannot start on any node that it could get, with the fix. None unless that is sure."""
    least, suitable = _least(work, profile), _suitable(profile, kinds)
    if profile.gpu_memory and least > profile.gpu_memory:
        has, fix = f"its `gpu_memory` is {format_size(profile.gpu_memory)}", "raise or remove `gpu_memory`"
    elif suitable and all(_is_too_small(work, profile, kind) for kind in suitable):
        largest = suitable[-1]
        has = (
            f"{ENGINES[profile.engine].title} can use {format_size(_most(profile, largest))} of the largest "
            f"that it could get ({largest.gpu_class or 'GPU'}, {format_size(largest.memory)})"
        )
        fix = "give it more `gpus` or `nodes`"
    else:
        return None
    weights = _least(work, changed(profile, context=None))
    parts = " for its weights"
    if least > weights:
        parts = (
            f" ({format_size(weights)} for its weights and {format_size(least - weights)} for the KV cache of "
            f"{profile.context:,} tokens)"
        )
        fix += ", lower or remove `context`"
    return (
        f"needs at least {format_size(least)} of each GPU{parts}, and {has}; "
        f"{fix}, or remove `profiles` so that llmgw chooses"
    )


def _suitable(profile: Profile, kinds: Sequence[NodeKind]) -> list[NodeKind]:
    """The smallest first. A node that lacks the engine counts, since it may get it."""
    wanted = (profile.gpu_class or "").lower()
    found = [
        kind
        for kind in kinds
        if wanted in ("", kind.gpu_class)
        and kind.per_node >= profile.gpu_count
        and kind.memory >= (profile.gpu_memory or 0)
    ]
    return sorted(found, key=lambda kind: kind.memory)


def _least(work: Workload, profile: Profile) -> int:
    try:
        return ENGINES[profile.engine].memory.least(work, profile)
    except BadInput:
        return 0


def _most(profile: Profile, kind: NodeKind) -> int:
    """Only vLLM keeps to a part of the GPU. For the others, `room_on` is llmgw's own caution."""
    return room_on(kind, profile) if profile.engine == "vllm" else kind.memory


def _is_too_small(work: Workload, profile: Profile, kind: NodeKind) -> bool:
    return bool(kind.memory) and _least(work, profile) > _most(profile, kind)


def _on_kind(work: Workload, profile: Profile, kind: NodeKind) -> Option:
    """The estimate is cautious, so a profile that does not fit by it is still tried."""
    if not kind.memory:
        return fitting.unfitted(work, profile, GOOD_CONTEXT, kind)
    fitted = fitting.best_fit(work, profile, room_on(kind, profile), kind)
    return fitted or fitting.unfitted(work, profile, SHORT_CONTEXT, kind)


def _terms(option: Option) -> tuple[int | None, int | None]:
    return option.profile.context, option.profile.slots


def _rank(work: Workload, option: Option) -> tuple[bool, int, bool]:
    profile, kind, need = option
    doubtful = bool(need and kind and need.total > room_on(kind, profile))
    return doubtful, -(profile.slots or 0), fitting.falls_short(work, profile)
