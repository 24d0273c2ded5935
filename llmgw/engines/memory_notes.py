"""What the dry run says when a profile has less context, fewer slots or less memory than it could use."""

from collections.abc import Iterator, Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import Option, changed
from llmgw.engines.memory import Workload
from llmgw.engines.registry import ENGINES
from llmgw.engines.slots import engine_slots
from llmgw.proto.models import Profile
from llmgw.util.readable import format_size


def notes(work: Workload, wishes: Sequence[Profile], options: Sequence[Option]) -> list[str]:
    """`wishes` has, for each option, what the operator asked for."""
    found, first = [], options[0].profile
    if not wishes[0].context and (first.context or 0) < work.context_limit:
        found.append(_short_context(work, wishes[0], options[0]))
    shorter = [
        str(number)
        for number, (wish, option) in enumerate(zip(wishes, options, strict=True), 1)
        if not wish.context and (option.profile.context or 0) < (first.context or 0)
    ]
    if shorter:
        found.append(
            f"the context is shorter in profile {', '.join(shorter)}, for when no node has room for an earlier "
            "one; `context` gives every replica the same"
        )
    for number, (wish, option) in enumerate(zip(wishes, options, strict=True), 1):
        found += [f"profile {number} {remark}" for remark in _remarks(work, wish, option)]
    return found


def _short_context(work: Workload, wish: Profile, option: Option) -> str:
    reason, fix = _reason_and_fix(work, wish, option)
    return f"its context is {option.profile.context:,} of the model's {work.context_limit:,} tokens, {reason}; {fix}"


def _reason_and_fix(work: Workload, wish: Profile, option: Option) -> tuple[str, str]:
    profile = option.profile
    if profile.context == fitting.limit_of(work, profile):
        return "since longer inputs take far more memory", "for more, set `context`"
    if not profile.gpu_count:
        if wish.memory is not None:
            return "which is what fits its `memory`", "for more, raise `memory`"
        return "which is what fits beside other models on a host", "for more, set `context` or lower `slots`"
    if wish.gpu_memory:
        return "which is what fits its `gpu_memory`", "for more, raise `gpu_memory`"
    if option.kind is None or not option.kind.memory:
        return "since no GPU is known that it fits", "it becomes what fits when such a node joins"
    if wish.gpu_count and (wish.gpus or wish.gpu_class):
        return "which is what fits its GPUs", "for more, raise `gpus`"
    if fitting.falls_short(work, profile):
        return (
            "which is what fits this fleet's GPUs",
            "for more, add GPUs, use smaller weights, or keep the KV cache in 8 bits",
        )
    return (
        "which is what fits the memory that it is given",
        "for more, set `context`, which may take more GPUs",
    )


def _remarks(work: Workload, wish: Profile, option: Option) -> Iterator[str]:
    profile, kind, need = option
    usual = engine_slots(changed(profile, slots=wish.slots))
    if (profile.slots or usual) < usual:
        yield f"has {profile.slots} of the usual {usual} slots, since the memory holds no more"
    if need is None:
        return
    reserved = profile.gpu_memory if profile.gpu_count else profile.memory
    if reserved is not None and reserved < need.total:
        yield f"reserves {format_size(reserved)}, less than the estimate"
    elif kind and kind.memory and fitting.room_on(kind, profile) < need.total:
        yield f"can use {format_size(fitting.room_on(kind, profile))} of each GPU, less than the estimate"
    if kind and profile.engine not in kind.engines:
        yield f"waits for {profile.engine}, which those nodes do not have yet; see `llmgw ctl nodes`"
    if kind and profile.nodes > kind.connected:
        yield f"needs {profile.nodes} such nodes on one fabric, and the fleet has {kind.connected}"
    if profile.gpu_count and not ENGINES[profile.engine].memory.can_split(work.shape, profile):
        yield "has a number of GPUs that may not divide the model's matrices"
