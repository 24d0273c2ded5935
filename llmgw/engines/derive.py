"""Chooses how a model with no profile runs on the GPUs that a fleet has."""

import math
from collections.abc import Iterator, Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import GOOD_CONTEXT, SHORT_CONTEXT, Attempt, Option, changed, need_of, room_on
from llmgw.engines.memory import GIB, Workload
from llmgw.engines.node_kinds import MAX_NODES, NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.proto.errors import BadInput
from llmgw.proto.models import Profile

SHARE_REQUESTS, SHARE_TOKENS = 16, 65_536
"""A share's KV cache cannot grow into the rest of the GPU, so it gets the lesser of these from the start."""

_STEP = GIB // 4
_MAX_GPUS = 64
_USUAL_NODE = NodeKind("", 0, per_node=8)


def derive(work: Workload, wish: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """`wish` has the engine, and the model's arguments, context and slots. Best first, and empty if none fits."""
    suitable = [kind for kind in kinds if wish.engine in kind.engines and kind.memory]
    for attempts in (fitting.WITH_ALL_SLOTS, fitting.WITH_FEWER_SLOTS):
        fits = [option for kind in suitable if (option := _smallest(work, wish, kind, kinds, attempts))]
        if fits:
            break
    # The smaller GPUs first, which leaves the larger ones to the models that need them.
    fits.sort(key=lambda fit: (_is_less(work, fit), fit.profile.nodes, fit.profile.gpu_count, _size(fit)))
    ways = [_as_shares(work, wish, option) or [option] for option in fits]
    return fitting.distinct([way[0] for way in ways] + [later for way in ways for later in way[1:]])


def unmet(work: Workload, wish: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """What a model that fits nowhere would take, so that the planner can say what each node lacks."""
    as_it_is = {kind._replace(connected=MAX_NODES): kind for kind in kinds}
    if on_more_nodes := derive(work, wish, list(as_it_is)):
        return [option._replace(kind=option.kind and as_it_is[option.kind]) for option in on_more_nodes]
    profile = next(_splits(work, wish, _USUAL_NODE), changed(wish, gpus=1))
    option = fitting.unfitted(work, profile, GOOD_CONTEXT)
    if option.need is None:
        return [option]
    if not ENGINES[wish.engine].memory.can_share(wish):
        # Without a share to ask for, it would be started on GPUs that are known to be too small.
        return [option._replace(profile=changed(option.profile, gpu_class="larger" if kinds else None))]
    return [option._replace(profile=changed(option.profile, gpu_memory=option.need.total))]


def _is_less(work: Workload, option: Option) -> tuple[int, int]:
    """Orders the options that had to give up slots or context after the others."""
    profile = option.profile
    each = (profile.slots or 0) // ENGINES[profile.engine].command.layout(profile).data
    return -each, -(profile.context or 0) if fitting.falls_short(work, profile) else -(2**31)


def _size(option: Option) -> int:
    return option.kind.memory if option.kind else 0


def _smallest(
    work: Workload, wish: Profile, kind: NodeKind, kinds: Sequence[NodeKind], attempts: Sequence[Attempt]
) -> Option | None:
    splits = list(_splits(work, wish, kind))
    for attempt in attempts:
        fits = filter(None, (_fit(work, split, kind, kinds, attempt) for split in splits))
        if attempt.tokens == GOOD_CONTEXT:
            found = next(fits, None)
        else:
            found = max(fits, key=lambda option: option.profile.context or 0, default=None)
        if found:
            return found
    return None


def _fit(
    work: Workload, profile: Profile, kind: NodeKind, kinds: Sequence[NodeKind], attempt: Attempt
) -> Option | None:
    option = fitting.fit(work, profile, room_on(kind, profile), kind, attempt)
    if option is None or option.need is None:
        return None
    alike = (other for other in kinds if not kind.gpu_class or other.gpu_class == kind.gpu_class)
    fits_all = all(room_on(other, profile) >= option.need.total for other in alike)
    can_share = ENGINES[profile.engine].memory.can_share(profile)
    # Whole, a GPU with unified memory would take the host's with it.
    if fits_all and not (kind.unified and can_share):
        return option
    if not can_share:
        return None
    share = fitting.nearly_all(kind)
    return fitting.fit(work, changed(profile, gpu_memory=share), share, kind, attempt)


def _splits(work: Workload, wish: Profile, kind: NodeKind) -> Iterator[Profile]:
    """The ways to lay the model out that the engine and the arguments allow, the fewest GPUs first."""
    for nodes in range(1, kind.connected + 1):
        profiles = (
            changed(wish, nodes=nodes, gpus=gpus, gpu_class=kind.gpu_class or None)
            for gpus in range(1, min(kind.per_node, _MAX_GPUS) + 1)
        )
        possible = [profile for profile in profiles if _can_split(work, profile)]
        # A further node is taken only when the GPUs of the others are used up.
        yield from possible if nodes == 1 else possible[-1:]


def _can_split(work: Workload, profile: Profile) -> bool:
    try:
        return ENGINES[profile.engine].memory.can_split(work.shape, profile)
    except BadInput:  # The parallel sizes in its arguments call for another number of GPUs.
        return False


def _as_shares(work: Workload, wish: Profile, whole: Option) -> list[Option]:
    """A small model's share of a GPU, and then a lesser one for a GPU that others have filled.

    Empty for a model that is not small: one that cannot hold a good context in half of one GPU.
    """
    kind, profile = whole.kind, changed(whole.profile, gpu_memory=1, context=wish.context)
    if kind is None or not ENGINES[wish.engine].memory.can_share(wish):
        return []
    most = fitting.nearly_all(kind) if kind.unified else kind.memory // 2
    context = wish.context or min(whole.profile.context or 0, GOOD_CONTEXT)
    lean = _share(work, profile, kind, context, pool=min(4 * context, GOOD_CONTEXT) if wish.context else 0)
    if not kind.unified and (profile.nodes * profile.gpu_count > 1 or (lean.profile.gpu_memory or 0) > most):
        return []
    if not wish.context:
        # Up to three quarters of the GPU go to reaching the model's own limit.
        stretched = kind.memory * 3 // 4
        longest = fitting.longest(work, profile, stretched, kind.memory)
        if longest == fitting.limit_of(work, profile):
            most = (
                max(most, stretched) if longest > fitting.longest(work, profile, most, kind.memory) else most
            )
        elif not kind.unified:
            longest = fitting.longest(work, profile, most, kind.memory)
        context = max(context, longest)
    roomy = _share(work, profile, kind, context, pool=min(SHARE_REQUESTS * context, SHARE_TOKENS))
    if (roomy.profile.gpu_memory or 0) > most:
        tight = _share(work, profile, kind, context, pool=0)
        roomy = tight._replace(profile=changed(tight.profile, gpu_memory=most))
    is_less = (lean.profile.gpu_memory or 0) < (roomy.profile.gpu_memory or 0)
    return [roomy, lean] if is_less and (kind.unified or lean.profile.context != context) else [roomy]


def _share(work: Workload, profile: Profile, kind: NodeKind, context: int, pool: int) -> Option:
    profile = changed(profile, context=context)
    need = need_of(work._replace(pool=pool), profile, kind.memory)
    assert need is not None, "it has fitted the whole GPU"
    size = need.total
    if context > max(pool // 2, SHORT_CONTEXT):
        # The engine would not start with a cache that is any shorter.
        size += int(kind.memory * fitting.MARGIN)
    return Option(changed(profile, gpu_memory=math.ceil(size / _STEP) * _STEP), kind, need)
