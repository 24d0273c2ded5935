"""What the dry run says when a profile has less context, fewer slots or less memory than it could use."""

from collections.abc import Iterator, Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import Option, changed
from llmgw.engines.memory import Workload
from llmgw.engines.registry import ENGINES
from llmgw.engines.slots import engine_slots
from llmgw.proto.models import Profile
from llmgw.proto.readable import format_size


def notes(work: Workload, wishes: Sequence[Profile], options: Sequence[Option]) -> list[str]:
    """`wishes` has, for each option, what the operator asked for."""
    found, first = [], options[0].profile
    if not wishes[0].context and (first.context or 0) < fitting.limit_of(work, first):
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
    profile = option.profile
    if wish.memory is not None and not profile.gpu_count:
        reason, fix = "fits its `memory`", "raise `memory`"
    elif not profile.gpu_count:
        reason, fix = "fits half of a host's memory", "set `context`, or lower `slots`"
    elif wish.gpu_memory:
        reason, fix = "fits its `gpu_memory`", "raise `gpu_memory`"
    elif wish.gpu_count and wish.gpus:
        reason, fix = "fits its GPUs", "raise `gpus`"
    elif fitting.falls_short(work, profile):
        reason, fix = (
            "fits this fleet's GPUs",
            "add GPUs, use smaller weights, or keep the KV cache in 8 bits",
        )
    else:
        reason, fix = "fits the GPU memory that it is given", "set `context`, and it gets what that takes"
    limit = fitting.limit_of(work, profile)
    tokens = f"{profile.context:,} of the model's {limit:,} tokens"
    return f"its context is {tokens}, which is what {reason}; for more, {fix}"


def _remarks(work: Workload, wish: Profile, option: Option) -> Iterator[str]:
    profile, kind, need = option
    usual = engine_slots(changed(profile, slots=wish.slots))
    if (profile.slots or usual) < usual:
        yield f"works on {profile.slots} requests at a time, since the memory does not hold {usual}"
    if need is None:
        return
    reserved = profile.gpu_memory if profile.gpu_count else profile.memory
    if reserved is not None and reserved < need.total:
        yield f"reserves {format_size(reserved)}, less than the estimate"
    elif kind and kind.memory and fitting.room_on(kind, profile) < need.total:
        yield f"can use {format_size(fitting.room_on(kind, profile))} of each GPU, less than the estimate"
    if kind and profile.nodes > kind.connected:
        yield f"needs {profile.nodes} such nodes on one fabric, and the fleet has {kind.connected}"
    if profile.gpu_count and not ENGINES[profile.engine].memory.can_split(work.shape, profile):
        yield "has a number of GPUs that does not divide the model's heads or matrices"
