"""Chooses how a model with no profile runs on the GPUs that a fleet has."""

from collections.abc import Callable, Sequence

from llmgw.engines import fitting
from llmgw.engines.fitting import GOOD_CONTEXT, SHORT_CONTEXT, Attempt, Option, changed, room_on
from llmgw.engines.memory import Workload
from llmgw.engines.node_kinds import MAX_NODES, NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.engines.shares import as_shares
from llmgw.proto.models import Profile
from llmgw.util.errors import BadInput

_MAX_GPUS = 64
_USUAL_NODE = NodeKind("", 0, per_node=8)


def derive(work: Workload, wish: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """`wish` has the engine, and the model's arguments, context and slots. Best first, and empty if none fits."""
    suitable = [kind for kind in kinds if wish.engine in kind.engines and kind.memory]
    fits = [option for kind in suitable if (option := _smallest(work, wish, kind, kinds))]
    fits.sort(key=_rank)
    ways = [as_shares(work, wish, option) or [option] for option in fits]
    return fitting.distinct([way[0] for way in ways] + [later for way in ways for later in way[1:]])


def unmet(work: Workload, wish: Profile, kinds: Sequence[NodeKind]) -> list[Option]:
    """What a model that fits nowhere would take, so that the planner can say what each node lacks."""
    with_engine = {kind._replace(engines=(wish.engine,)): kind for kind in kinds}
    with_more_nodes = {kind._replace(connected=MAX_NODES): real for kind, real in with_engine.items()}
    for real_kind in (with_engine, with_more_nodes):
        if options := derive(work, wish, list(real_kind)):
            return [option._replace(kind=option.kind and real_kind[option.kind]) for option in options]
    profile = next(iter(_splits(work, wish, _USUAL_NODE)), changed(wish, gpus=1))
    if not ENGINES[wish.engine].memory.can_share(wish):
        # Whoever sets the engine's memory by hand may know better than the estimate, so it gets its best chance.
        largest = max(kinds, key=lambda kind: kind.memory * kind.per_node, default=_USUAL_NODE)
        splits = [profile, *_splits(work, wish, largest._replace(connected=1))]
        return [fitting.unfitted(work, splits[-1], SHORT_CONTEXT, largest if kinds else None)]
    option = fitting.unfitted(work, profile, GOOD_CONTEXT)
    if option.need is None:
        return [option]
    return [option._replace(profile=changed(option.profile, gpu_memory=option.need.total))]


def _rank(option: Option) -> tuple[int, ...]:
    """What gave up slots or context comes last. Smaller GPUs come first, which leaves the larger to large models."""
    profile, kind = option.profile, option.kind
    slots = (profile.slots or 0) // ENGINES[profile.engine].command.layout(profile).data
    context = min(profile.context or 0, GOOD_CONTEXT)
    return -slots, -context, profile.nodes, profile.gpu_count, kind.memory if kind else 0


def _smallest(work: Workload, wish: Profile, kind: NodeKind, kinds: Sequence[NodeKind]) -> Option | None:
    splits = _splits(work, wish, kind)
    for attempt in fitting.attempts_for(wish):
        fits = filter(None, (_fit(work, split, kind, kinds, attempt) for split in splits))
        found = next(fits, None) if attempt.tokens == GOOD_CONTEXT else _nearly_longest(list(fits))
        if found:
            return found
    return None


def _nearly_longest(fits: list[Option]) -> Option | None:
    """Further GPUs are not worth a context that is only a little longer."""
    longest = max((option.profile.context or 0 for option in fits), default=0)
    return next((option for option in fits if (option.profile.context or 0) >= 0.75 * longest), None)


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


def _splits(work: Workload, wish: Profile, kind: NodeKind) -> list[Profile]:
    """The ways to lay the model out, the fewest GPUs first."""
    memory = ENGINES[wish.engine].memory
    by_the_rules = _allowed(wish, kind, lambda profile: memory.can_split(work.shape, profile))
    # The rules are cautious, so sizes that the operator gave in `args` are kept even against them.
    return by_the_rules or _allowed(wish, kind, lambda _: True)


def _allowed(wish: Profile, kind: NodeKind, can_split: Callable[[Profile], bool]) -> list[Profile]:
    found = []
    for nodes in range(1, kind.connected + 1):
        profiles = (
            changed(wish, nodes=nodes, gpus=gpus, gpu_class=kind.gpu_class or None)
            for gpus in range(1, min(kind.per_node, _MAX_GPUS) + 1)
        )
        possible = [profile for profile in profiles if _suits_its_args(profile) and can_split(profile)]
        # A further node is taken only when the GPUs of the others are used up.
        found += possible if nodes == 1 else possible[-1:]
    return found


def _suits_its_args(profile: Profile) -> bool:
    try:
        ENGINES[profile.engine].command.layout(profile)
    except BadInput:  # The parallel sizes in its arguments call for another number of GPUs.
        return False
    return True
