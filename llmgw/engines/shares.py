"""Gives a small model a share of a GPU, so that others can have the rest."""

import math

from llmgw.engines import fitting
from llmgw.engines.fitting import GOOD_CONTEXT, SHORT_CONTEXT, Option, changed, need_of
from llmgw.engines.memory import GIB, Workload, is_split
from llmgw.engines.node_kinds import NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import Profile

_REQUESTS, _TOKENS = 16, 65_536
"""A share's KV cache cannot grow into the rest of the GPU, so it gets the lesser of these from the start."""
_STEP = GIB // 4


def as_shares(work: Workload, wish: Profile, whole: Option) -> list[Option]:
    """The share to take in place of `whole`, and then perhaps a lesser one for a GPU that others have filled.

    Empty for a model that is not small: one that cannot hold a good context in half of one GPU. A small one
    whose own limit takes over three quarters keeps `whole` first. Unified memory is the host's too, so any model
    takes a share of that.
    """
    # Any size makes it a share, for which an engine may count otherwise. The real size follows from the need.
    kind, profile = whole.kind, changed(whole.profile, gpu_memory=1, context=wish.context)
    if kind is None or not ENGINES[wish.engine].memory.can_share(wish):
        return []
    most = fitting.nearly_all(kind) if kind.unified else kind.memory // 2
    context = wish.context or min(whole.profile.context or 0, GOOD_CONTEXT)
    lean = _share(work, profile, kind, context, fitting.pool_for(wish, GOOD_CONTEXT))
    if not kind.unified and (is_split(profile) or _size(lean) > most):
        return []
    if not wish.context:
        three_quarters = kind.memory * 3 // 4
        longest = fitting.longest(work, profile, three_quarters, kind.memory)
        if not kind.unified and longest < fitting.limit_of(work, profile):
            return [whole, lean]
        if not kind.unified and longest > fitting.longest(work, profile, most, kind.memory):
            most = three_quarters
        context = max(context, longest)
    best = _share(work, profile, kind, context, min(_REQUESTS * context, _TOKENS))
    if _size(best) > most:
        best = _share(work, profile, kind, context, pool=0)
        best = best._replace(profile=changed(best.profile, gpu_memory=most))
    if _size(lean) < _size(best) and (kind.unified or lean.profile.context != context):
        return [best, lean]
    return [best]


def _size(option: Option) -> int:
    return option.profile.gpu_memory or 0


def _share(work: Workload, profile: Profile, kind: NodeKind, context: int, pool: int) -> Option:
    profile = changed(profile, context=context)
    need = need_of(work._replace(pool=pool), profile, kind.memory)
    assert need is not None, "the engine could run it on the whole GPU"
    size = need.total
    if context > max(pool // 2, SHORT_CONTEXT):
        # The engine would not start with a cache that is much shorter than this.
        size += int(kind.memory * fitting.MARGIN)
    return Option(changed(profile, gpu_memory=math.ceil(size / _STEP) * _STEP), kind, need)
